from pathlib import Path

import pytest
import yaml

import structsurgeon
from structsurgeon import UserError
from structsurgeon.recipes.file import read_recipe, shipped, write_recipe
from structsurgeon.recipes.recipe import Recipe
from structsurgeon.surgery.plan import make_plan

from ..tiny import build

MIXED = """\ufeff# Saved on Windows.\r
mixer: vardim
keep: 0.4
rules:
  - targets: ["*.h.0.mlp.*"]
    core: 2:4
  - targets: mlp
    mixer: none
    keep: 0.75
  - {targets: attention-output, mixer: bidiag, depth: 1}
"""


def choices(report):
    return {layer["name"][14:]: (layer["mixer"], layer["core"]) for layer in report["layers"]}


def test_rules_apply_and_the_checkpoint_reproduces_itself(run, source, text_file):
    Path("mine.yaml").write_text(MIXED, encoding="utf-8")
    report = run("convert", source, "--patch", "mine.yaml", "--data", text_file, "--seed", 3, "--out", "a", "--json")
    assert choices(report)["0.mlp.c_fc"] == ("vardim", "2:4") and choices(report)["1.mlp.c_fc"] == ("none", "sparse")
    assert (report["layers"][1]["mixer"], report["layers"][1]["depth"]) == ("bidiag", 1)
    assert sum(layer["values"] for layer in report["layers"][-2:]) == 0.75 * 2 * 32 * 128
    assert run("convert", source, "--patch", "a", "--out", "b", "--json")["recipe"] == report["recipe"]
    assert Path("a/model.safetensors").read_bytes() == Path("b/model.safetensors").read_bytes()


def test_flags_override_every_rule(run, source):
    Path("mine.yaml").write_text(MIXED, encoding="utf-8")
    report = run(
        "inspect", source, "--patch", "mine.yaml", "--mixer", "sprugnoli", "--core", "sparse", "--keep", 0.25, "--json"
    )
    assert {*choices(report).values()} == {("sprugnoli", "sparse")}
    assert report["targeted_values"]["after"] * 4 == report["targeted_values"]["before"]


@pytest.mark.parametrize("name", shipped())
def test_every_shipped_recipe_is_listed_and_converts_its_family(run, tokenizer, name):
    assert run("patches", "--json")["patches"][name] in run("patches", name)
    family = "llama" if name.startswith("spec-") else name
    build(family, **{"num_layers" if family == "t5" else "num_hidden_layers": 3}).save_pretrained("model")
    assert run("convert", "model", "--patch", name, "--json")["layers"]


@pytest.mark.parametrize(
    ("family", "names"), [("gpt2", "attn.c_proj"), ("bert", "attention.output.dense"), ("llama", "o_proj")]
)
def test_attention_output_is_found_in_any_family(family, names):
    targets = make_plan(build(family), read_recipe("spec-bidiag")).targets
    assert [target.slot.name.endswith(names) for target in targets] == [True, True]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("mixer: bidiag\nkeap: 0.5", "line 2: a recipe has no key 'keap'. Did you mean keep"),
        ("rules:\n  - targets: mlp\n    mixr: none", "line 3: a rule has no key 'mixr'. Did you mean mixer"),
        ("rules:\n  - keep: 0.3", "line 2: a rule needs `targets`"),
        ("rules:\n  - targets: mlp\n    core: spars", "line 3: core must be one of .* Did you mean sparse"),
        ("keep: 50%", "line 1: keep is a fraction"),
        ("keep: 0.5\nkeep: 0.3", "line 2: keep is given twice"),
        ("depth: 1000000", "from 1 to 64"),
        ("targets: *.h.5.*", "in quotes"),
        ("a: &a [x]\nb: [*a, *a]", "no aliases"),
        pytest.param("rules: " + "[" * 30000, "nests at most", id="deep"),
        pytest.param("#" * 70000, "too large", id="large"),
        ("future: 1\nversion: 4", "Upgrade structsurgeon"),
        ("mixer: [bidiag", "line 1"),
        ("- mixer", "expected keys"),
        ("# nothing", "empty"),
        ("\0", "special characters"),
    ],
)
def test_mistakes_get_their_place(tmp_path, text, message):
    (tmp_path / "mine.yaml").write_text(text)
    with pytest.raises(UserError, match=message):
        read_recipe(str(tmp_path / "mine.yaml"))


def recipe_in(folder, text):
    (folder / "recipe.yaml").write_text(text, encoding="utf-8")
    return read_recipe(str(folder))


def meaning(recipe):
    """The core, and its size in whichever unit."""
    stored = recipe.to_json()
    return stored["core"], *(stored[name] for name in ("bits", "size", "keep") if stored[name] is not None)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ({}, ("trellis", 4)),
        ({"mixer": "vardim", "bits": 3}, ("trellis", 3)),
        ({"size": "60MB"}, ("trellis", 60_000_000)),
        ({"core": "trellis"}, ("trellis", 4)),
        ({"core": "low-bit"}, ("low-bit", 4)),
        ({"mixer": "none"}, ("low-bit", 4)),
        ({"mixer": "none", "size": 99}, ("low-bit", 99)),
        ({"runtime": "onnx"}, ("low-bit", 4)),
        ({"runtime": "onnx", "bits": 3}, ("low-bit", 3)),
        ({"keep": 0.3}, ("sparse", 0.3)),
        ({"mixer": "none", "keep": 0.3}, ("sparse", 0.3)),
        ({"core": "lu"}, ("lu", 0.5)),
        ({"insert": "before-mlp"}, ("sparse", 0.5)),
    ],
    ids=str,
)
def test_flags_and_a_recipes_keys_choose_the_same_core_and_it_is_stored(tmp_path, flags, expected):
    recipe = read_recipe(None).overridden(**flags)
    assert meaning(recipe) == expected
    assert recipe_in(tmp_path, yaml.safe_dump({"version": 3, **flags})) == recipe
    write_recipe(tmp_path, recipe.to_json())
    assert read_recipe(str(tmp_path)) == recipe


@pytest.mark.parametrize("version", ["", "version: 1\n", "version: 2\n"])
@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("mixer: bidiag", ("sparse", 0.5)),
        ("mixer: none", ("sparse", 0.5)),
        ("rules: [{targets: mlp, depth: 2}]", ("sparse", 0.5)),
        ("bits: 3", ("low-bit", 3)),
        ("size: 1MB", ("low-bit", 10**6)),
        ("core: low-bit", ("low-bit", 4)),
    ],
)
def test_a_recipe_of_an_earlier_version_keeps_its_defaults(tmp_path, version, text, expected):
    assert meaning(recipe_in(tmp_path, version + text)) == expected


@pytest.mark.parametrize("name", shipped())
def test_a_shipped_recipe_has_the_present_version_and_leans_on_no_default_size(tmp_path, name):
    assert "\nversion: 3\n" in shipped()[name]
    assert read_recipe(name) == recipe_in(tmp_path, shipped()[name].replace("version: 3", "version: 1"))


@pytest.mark.parametrize(
    ("text", "flags", "top", "ruled"),
    [
        ("rules: [{targets: mlp, keep: 0.3}]", {}, ("sparse", 0.5), ("sparse", 0.3)),
        ("rules: [{targets: mlp, core: lu}]", {}, ("sparse", 0.5), ("lu", 0.5)),
        ("rules: [{targets: mlp, bits: 3}]", {}, ("trellis", 4), ("trellis", 3)),
        ("rules: [{targets: mlp, mixer: none}]", {}, ("trellis", 4), ("low-bit", 4)),
        ("rules: [{targets: mlp, core: low-bit}]", {"bits": 3}, ("trellis", 3), ("low-bit", 3)),
        ("rules: [{targets: mlp, keep: 0.3}]", {"bits": 3}, ("trellis", 3), ("trellis", 3)),
        ("core: trellis\nrules: [{targets: mlp, bits: 3}]", {"keep": 0.3}, ("sparse", 0.3), ("sparse", 0.3)),
        ("core: trellis\nrules: [{targets: mlp, bits: 3}]", {"mixer": "none"}, ("low-bit", 4), ("low-bit", 3)),
        ("rules: [{targets: mlp, core: trellis}]", {"mixer": "none"}, ("low-bit", 4), ("low-bit", 4)),
        ("rules: [{targets: mlp, core: trellis}]", {"runtime": "onnx"}, ("low-bit", 4), ("low-bit", 4)),
    ],
    ids=str,
)
def test_rules_and_flags_choose_the_core_together(tmp_path, text, flags, top, ruled):
    recipe = recipe_in(tmp_path, f"version: 3\n{text}").overridden(**flags)
    assert (meaning(recipe), meaning(recipe.for_rule(recipe.rules[0]))) == (top, ruled)
    write_recipe(tmp_path, recipe.to_json())
    assert read_recipe(str(tmp_path)) == recipe


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"core": "trellis", "mixer": "none"}, "--mixer none needs --core low-bit"),
        ({"core": "trellis", "runtime": "onnx"}, "--runtime onnx needs --core low-bit"),
        ({"core": "trellis", "keep": 0.5}, "keeps every parameter"),
        ({"core": "trellis", "insert": "before-mlp"}, "replaces nothing"),
        ({"bits": 4, "insert": "before-mlp"}, "replaces nothing"),
    ],
    ids=str,
)
def test_choices_that_rule_each_other_out(tmp_path, flags, message):
    with pytest.raises(UserError, match=message):
        Recipe().overridden(**flags)
    with pytest.raises(UserError, match=message):
        recipe_in(tmp_path, yaml.safe_dump({"version": 3, **flags}))


def test_with_no_flags_every_entry_gives_four_bits_of_trellis_codes(run, source):
    in_python = structsurgeon.convert(build("gpt2"))
    for report in (in_python, run("inspect", source, "--json"), run("convert", source, "--json")):
        assert (report["recipe"]["core"], report["recipe"]["bits"]) == ("trellis", 4)
        assert {*choices(report).values()} == {("bidiag", "trellis")}


def test_wrong_names(run, source):
    assert "Did you mean spec-vardim" in run("convert", source, "--patch", "spec-vardin", status=2)
    Path("mine.yaml").write_text("rules: [{targets: c_fx, keep: 0.3}]")
    assert "Did you mean c_fc" in run("convert", source, "--patch", "mine.yaml", status=2)


@pytest.mark.parametrize("columns", ["a", ("a", "b")])
def test_a_recipe_keeps_its_text_columns(tmp_path, columns):
    write_recipe(tmp_path, Recipe(text_column=columns).to_json())
    assert read_recipe(str(tmp_path)).text_column == columns
