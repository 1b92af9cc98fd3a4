"""`--bits` and `--size`, from the options to the checkpoint."""

import copy
import json
import math
import pickle
import re
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

import structsurgeon
from structsurgeon.checkpoint.loader import unmark_converted
from structsurgeon.cli.main import main
from structsurgeon.data.tasks import task_for
from structsurgeon.errors import UserError
from structsurgeon.measure.scores import as_is
from structsurgeon.measure.timing import compare_speed
from structsurgeon.models.source import Source
from structsurgeon.nn.cores.quantized import Quantized
from structsurgeon.nn.embedding import EmbeddingMatrix
from structsurgeon.registry import FORMATS, MIXERS
from structsurgeon.report.screen import summarize
from structsurgeon.surgery.densify import densify

from ..baselines import error_ratio, inputs_from, rounded_to_nearest
from ..tiny import FAMILIES, build, dense_equivalent, outputs, processor_for, reads, same_weights
from .test_families import FIXTURES, continuation

WIDER = {"hidden_size": 72, "initializer_range": 0.1}  # No group size divides it.


def file_size(folder):
    return Path(folder, "model.safetensors").stat().st_size


@pytest.fixture(scope="module")
def wide(tmp_path_factory, tokenizer):
    folder = tmp_path_factory.mktemp("models") / "wide"
    build("gpt2", **WIDER).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def four_bits(wide, text_file):
    """A folder for each format."""
    options = ["--bits=4", "--effort=fast", "--calibration-tokens=1024", f"--data={text_file}"]
    for core in FORMATS:
        assert main(["convert", str(wide), *options, f"--core={core}", f"--out={wide}-{core}"]) == 0
    return {core: Path(f"{wide}-{core}") for core in FORMATS}


@pytest.fixture(params=FORMATS)
def quantized(request, four_bits):
    return four_bits[request.param]


def load(folder, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **options)


@pytest.mark.usefixtures("float_activations")
@pytest.mark.parametrize(
    ("family", "core"),
    [
        *((family, "trellis") for family in FAMILIES),
        *((family, "low-bit") for family in ("gpt2", "mixtral", "t5", "swin", "wavlm")),
    ],
)
def test_every_family_converts_equals_its_dense_equivalent_reloads_and_exports(
    family, core, request, tokenizer, tmp_path
):
    original = build(family)
    model, data = copy.deepcopy(original), request.getfixturevalue(FIXTURES[reads(original)])
    report = structsurgeon.convert(model, core=core, bits=4, data=data, tokenizer=processor_for(model, tokenizer))
    rounded = rounded_to_nearest(original, model, 4)
    assert error_ratio(original, model, rounded, inputs_from(data, original, tokenizer)) < 0.5
    sizes = [math.prod(layer["shape"]) for layer in report["layers"]]
    bits = sum(size * layer["bits"] for size, layer in zip(sizes, report["layers"], strict=True)) / sum(sizes)
    is_coarse = core == "trellis" and family in ("swin", "wavlm")  # Their layers have few tiles to take what is left.
    assert (3.9 if is_coarse else 3.92) < bits <= 4
    assert not any("an embedding table" in entry["reason"] for entry in report["skipped"])
    dense = dense_equivalent(original, model)
    assert_close(outputs(model), outputs(dense), atol=1e-4, rtol=1e-4)

    model.save_pretrained(tmp_path)
    loaded, loading = type(model).from_pretrained(tmp_path, output_loading_info=True)
    assert not any(loading.values())
    loaded.tie_weights()
    assert torch.equal(outputs(loaded), outputs(model))
    if loaded.can_generate():
        assert torch.equal(continuation(loaded), continuation(dense))

    unmark_converted(loaded)
    densify(loaded)
    loaded.save_pretrained(tmp_path / "dense")
    exported = type(model).from_pretrained(tmp_path / "dense")
    assert exported.num_parameters() == original.num_parameters()
    assert_close(outputs(exported), outputs(dense), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    "option",
    [
        "--size=110kB",
        "--size=0.06MB",
        "--bits=3.3",
        "--bits=8",
        "--size=0.09MB --core=low-bit",
        "--bits=8 --mixer=none",
    ],
)
def test_a_size_is_an_upper_bound_that_inspect_foretells(run, wide, text_file, option):
    foretold = run("inspect", wide, *option.split(), "--json")["bytes"]["after"]
    report = run("convert", wide, *option.split(), "--data", text_file, "--out", "out", "--json")
    assert report["bytes"]["after"] == file_size("out") == pytest.approx(foretold, 0.02)
    assert report["bits"]["after"] == pytest.approx(8 * file_size("out") / report["values"]["before"], 1e-3)
    if size := report["recipe"]["size"]:
        assert 0.98 * size <= file_size("out") <= size
    run("convert", wide, "--patch", "out", "--out", "again")
    assert same_weights(load("out"), load("again"))


@pytest.mark.parametrize(("core", "most"), [("trellis", 3), ("low-bit", 4)])
@pytest.mark.parametrize("option", ["--size=9kB", "--bits=1.2"])
def test_a_size_out_of_reach_is_refused_with_the_least_that_works(run, wide, option, core, most):
    least = re.search(r"is ([\d.]+(kB)?)\.$", run("convert", wide, option, "--core", core, status=2))[1]
    assert not Path("wide-bidiag").exists()
    assert run("convert", wide, option.partition("=")[0], least, "--core", core, "--json")["bits"]["after"] < most


@pytest.mark.parametrize("core", FORMATS)
def test_more_bits_lose_less_and_far_less_than_as_many_bytes_of_kept_values(core, tokenizer, text):
    def divergence(**size):
        return structsurgeon.convert(build("gpt2", **WIDER), data=[text], tokenizer=tokenizer, **size)["quality"][
            "divergence"
        ]

    assert 4 * divergence(core=core, bits=6) < divergence(core=core, bits=4) < divergence(keep=0.125) / 5


@pytest.mark.parametrize("mixer", MIXERS)
def test_every_mixer_is_at_least_as_good_as_none_at_equal_bytes(mixer, tokenizer, text):
    original, errors = build("gpt2", vocab_size=3000, num_hidden_layers=1), []
    table = original.transformer.wte.weight.data
    table[:, 1:] += 0.8 * table[:, :-1].clone()
    for each in (mixer, "none"):
        model = copy.deepcopy(original)
        report = structsurgeon.convert(
            model, each, core="low-bit", bits=3, targets="wte", data=[text], tokenizer=tokenizer
        )
        errors.append(report["layers"][0]["error"])
        assert report["layers"][0]["bits"] <= 3
        assert_close(outputs(model), outputs(dense_equivalent(original, model)), atol=0.02, rtol=0)
    assert errors[0] < (1.05 if mixer == "sprugnoli" else 0.95) * errors[1]


@pytest.mark.parametrize("target", ["wte", "h.0.mlp.c_fc"])
def test_the_reports_comparison_is_with_a_conversion_that_has_no_mixer(target, tokenizer, text):
    options = {"bits": 3, "targets": target, "data": [text], "tokenizer": tokenizer}
    mixed, plain = (structsurgeon.convert(build("gpt2", **WIDER), each, **options) for each in ("bidiag", "none"))
    ([ours], [theirs]), contribution = (mixed["layers"], plain["layers"]), mixed["mixer_contribution"]
    assert (ours["core"], theirs["core"]) == ("trellis", "low-bit") and plain["mixer_contribution"] is None
    assert contribution["error_ratio"] == pytest.approx(ours["error"] / theirs["error"], 0.02)
    assert contribution["error_ratio"] < 0.9 and "less layer error than --mixer none, at equal bytes" in summarize(
        mixed
    )


def test_there_is_no_comparison_at_a_size_that_grouped_integers_cannot_reach():
    with pytest.raises(UserError, match="cannot be reached"):
        structsurgeon.convert(build("gpt2", **WIDER), "none", bits=2)
    assert structsurgeon.convert(build("gpt2", **WIDER), bits=2, calibration_tokens=0)["mixer_contribution"] is None


def test_narrow_layers_take_grouped_integers_beside_the_others(run):
    build("gpt2", n_inner=24, max_position_embeddings=12).save_pretrained("narrow")
    report, foretold = (run(command, "narrow", "--json") for command in ("convert", "inspect"))
    saved = Source("narrow-bidiag").record()["layers"]
    expected = {name: "low-bit" if name.endswith(("c_fc", "mlp.c_proj", "wpe")) else "trellis" for name in saved}
    assert {name: layer["core"]["kind"] for name, layer in saved.items()} == expected and len(saved) == 10
    assert all({layer["name"]: layer["core"] for layer in each["layers"]} == expected for each in (report, foretold))
    assert report["recipe"]["core"] == "trellis" and outputs(load("narrow-bidiag")).isfinite().all()


def test_a_tied_table_is_stored_once_and_shared_after_every_copy(quantized, tmp_path):
    assert not any(name.startswith("lm_head") for name in load_file(quantized / "model.safetensors"))
    model = load(quantized)
    model.save_pretrained(tmp_path / "again")
    assert file_size(tmp_path / "again") == file_size(quantized)
    base = transformers.AutoModel.from_pretrained(quantized)
    base.save_pretrained(tmp_path / "base")
    pickled = pickle.loads(pickle.dumps(model.transformer.wte))
    assert torch.equal(pickled(torch.arange(5)), base.wte(torch.arange(5)))
    for other in (copy.deepcopy(model), load(tmp_path / "again"), load(tmp_path / "base")):
        assert other.lm_head.table is other.transformer.wte.table is not model.lm_head.table
        assert torch.equal(outputs(other), outputs(model))


@pytest.mark.parametrize("core", FORMATS)
def test_a_lookup_keeps_the_subclass_and_the_padding_and_builds_no_table(core, monkeypatch):
    original = build("gemma3", pad_token_id=7)
    model, ids = copy.deepcopy(original), torch.tensor([[3, 7, 3]])
    structsurgeon.convert(model, core=core, bits=8)
    monkeypatch.setattr(EmbeddingMatrix, "to_dense", None)
    embedding = model.get_input_embeddings()
    assert embedding.padding_idx == 7 and not embedding(ids)[0, 1].any() and not outputs(model)[..., 7].any()
    assert_close(embedding(ids), original.get_input_embeddings()(ids), atol=0.02, rtol=0)
    assert_close(embedding.weight[ids] * 32**0.5, embedding(ids))
    with pytest.raises(IndexError):
        embedding(torch.tensor([120]))


@pytest.mark.parametrize("exclude", [None, "head", "embeddings"])
@pytest.mark.parametrize("family", ["gpt2", "t5"])
def test_a_head_stays_apart_where_the_config_calls_it_tied(family, exclude, tmp_path):
    """As in Flan-T5."""
    model = build(family)
    model.lm_head.weight = torch.nn.Parameter(torch.randn_like(model.lm_head.weight))
    structsurgeon.convert(model, bits=6, exclude=exclude)
    model.save_pretrained(tmp_path / "small")
    assert torch.equal(outputs(type(model).from_pretrained(tmp_path / "small")), outputs(model))
    assert main(["export", str(tmp_path / "small"), f"--out={tmp_path}/dense"]) == 0
    assert (outputs(type(model).from_pretrained(tmp_path / "dense")) - outputs(model)).norm() < 0.05 * outputs(
        model
    ).norm()


def test_a_base_model_loads_under_a_tied_head_with_a_bias(tmp_path):
    model = build("bert-encoder")
    structsurgeon.convert(model, bits=6)
    model.save_pretrained(tmp_path)
    masked = transformers.BertForMaskedLM.from_pretrained(tmp_path)
    head = masked.get_output_embeddings()
    assert head.table is masked.get_input_embeddings().table and not head.bias.any()
    assert outputs(masked).isfinite().all()


def test_a_size_counts_the_header_of_split_experts(run):
    build("qwen3-moe", num_experts=64).bfloat16().save_pretrained("experts")
    size = int(run("inspect", "experts", "--bits=7", "--json")["bytes"]["after"])
    report = run("convert", "experts", "--size", size, "--out=out", "--json")
    assert 0.98 * size <= file_size("out") <= size and not any("--size" in each for each in report["warnings"])
    assert "No row takes more than 8 bits" in run("convert", "experts", "--size=1GB")


def test_an_offloaded_embedding_is_refused(quantized, tmp_path):
    places = {
        "transformer.wpe": "disk",
        **dict.fromkeys(("transformer.wte", "transformer.h", "transformer.ln_f", "lm_head"), "cpu"),
    }
    with pytest.raises(UserError, match="cannot be offloaded"):
        load(quantized, device_map=places, offload_folder=tmp_path)


def test_resizing_is_refused_unless_the_tables_were_left(quantized):
    assert load(quantized).resize_token_embeddings(120).num_embeddings == 120
    with pytest.raises(UserError, match="cannot be resized"):
        load(quantized).resize_token_embeddings(121)
    model = build("llama")
    structsurgeon.convert(model, bits=4, exclude=["embeddings", "head"])
    model.resize_token_embeddings(121)
    assert outputs(model).shape[-1] == 121


@pytest.mark.parametrize(
    ("options", "names"),
    [
        ({"bits": 4, "targets": "embeddings"}, ["model.embed_tokens"]),
        ({"bits": 4, "targets": "head"}, ["lm_head"]),
        ({"keep": 0.5, "targets": "head", "exclude": "embeddings"}, ["lm_head"]),
    ],
)
def test_the_words_for_tables(options, names):
    assert [layer["name"] for layer in structsurgeon.convert(build("llama"), **options)["layers"]] == names


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_a_cast_leaves_the_cores_as_they_are(quantized, dtype):
    model = load(quantized)
    for cast in (copy.deepcopy(model).to(dtype), load(quantized, dtype=dtype)):
        assert_close(outputs(cast).float(), outputs(model), atol=0.1, rtol=0)
        cores = [[each for each in one.modules() if isinstance(each, Quantized)] for one in (model, cast.float())]
        assert all(map(same_weights, *cores)) and len(cores[1]) == 10


@pytest.mark.parametrize("method", ["full", "mixers", "lora"])
def test_finetuning_trains_floats_and_leaves_the_codes(run, quantized, text_file, method):
    options = ("--method", method, "--max-steps", 4, "--task-weight", 1, "--learning-rate", 0.003, "--json")
    report = run("finetune", quantized, "--data", text_file, "--out", "out", *options)
    before, after = (load_file(Path(folder, "model.safetensors")) for folder in (quantized, "out"))
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    assert report["training"][0]["best_step"] and all(before[name].is_floating_point() for name in changed)
    assert ("transformer.wte.table.core.column_scales" in changed) == (method == "full")
    assert (file_size("out") == file_size(quantized)) == (method != "lora")
    assert outputs(load("out")).isfinite().all()


@pytest.mark.usefixtures("float_activations")
def test_export_and_push_keep_the_model(run, quantized, wide, hub):
    run("export", quantized, "--out", "dense")
    dense = load("dense")
    assert file_size("dense") == file_size(wide) and dense.lm_head.weight is dense.transformer.wte.weight
    assert_close(outputs(dense), outputs(load(quantized)), atol=1e-3, rtol=0)
    run("push", quantized, "tests/small")
    assert same_weights(load("tests/small"), load(quantized))


def test_a_limit_on_quality_searches_the_bits(run, wide, text_file):
    report = run("convert", wide, "--core=low-bit", "--max-perplexity-ratio=1.002", "--data", text_file, "--json")
    bits, tries = report["search"]["bits"], {each["bits"]: each["spent"] for each in report["search"]["tries"]}
    assert bits == report["recipe"]["bits"] and tries[bits] <= 1.002 and len(tries) > 1
    assert all(spent > 1.002 for tried, spent in tries.items() if tried < bits)
    assert f"--bits {bits} is the least" in Path("wide-bidiag/README.md").read_text(encoding="utf-8")


def test_a_rule_gives_its_layers_their_own_bits_and_flags_override_a_recipes_size(run, wide):
    Path("recipe.yaml").write_text("size: 100 kB\nrules: [{targets: embeddings, bits: 7}, {targets: mlp, mixer: none}]")
    report = run("convert", wide, "--patch", "recipe.yaml", "--json")
    assert 98e3 < report["bytes"]["after"] <= 100e3
    assert all(6 < layer["bits"] < 8 for layer in report["layers"][-2:])
    assert run("inspect", wide, "--patch", "recipe.yaml", "--bits", 3, "--json")["recipe"]["size"] is None
    Path("recipe.yaml").write_text("bits: 3\nrules: [{targets: mlp, bits: 5}]")
    assert run("inspect", wide, "--patch", "recipe.yaml", "--keep", 0.25, "--json")["layers"][-1]["core"] == "sparse"
    Path("recipe.yaml").write_text("core: lu\nkeep: 0.7\nrules: [{targets: mlp, keep: 0.5, core: sparse}]")
    assert run("inspect", wide, "--patch", "recipe.yaml", "--bits", 5, "--json")["layers"][3]["core"] == "trellis"


def test_a_report_on_kept_values_ends_with_the_size_at_four_bits(run, wide, four_bits):
    quantized = four_bits["trellis"]
    assert run("inspect", wide, "--keep=0.5", "--json")["low_bit_bytes"] == pytest.approx(file_size(quantized), 0.02)
    assert re.search(r"--bits 4 in place of --keep would give \S+ kB.\n\nSaved", run("convert", wide, "--keep=0.5"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--bits 4 --keep 0.5", "not both"),
        ("--bits 4 --size 1MB", "not both"),
        ("--size 1MB --core lu", "Leave out --core lu"),
        ("--core low-bit --keep 0.5", "keeps every parameter"),
        ("--core trellis --mixer none", "--mixer none needs --core low-bit"),
        ("--bits 8.5", "at most 8"),
        ("--bits nan", "at most 8"),
        ("--size large", "such as 60MB"),
        ("--bits 4 --insert before-mlp", "replaces nothing"),
        ("--bits 4 --max-perplexity-ratio 1.1", "leave out --bits."),
        ("--keep 0.5 --targets embeddings", "needs --bits or --size"),
    ],
)
def test_mistakes(run, source, options, message):
    assert message in run("convert", source, *options.split(), status=2)


def test_every_checkpoint_has_the_present_versions(quantized, checkpoint):
    for folder in (checkpoint, quantized):
        assert json.loads((folder / "config.json").read_text())["quantization_config"]["format_version"] == 4
        assert "version: 3" in (folder / "recipe.yaml").read_text()


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("widths", lambda tensor: tensor.index_fill(0, torch.tensor(0), 7)),
        ("widths", lambda tensor: torch.full_like(tensor, 8)),
        ("scales", lambda tensor: tensor.index_fill(0, torch.tensor(3), 255)),
        ("scales", lambda tensor: tensor.float() * math.nan),
        ("codes", lambda tensor: tensor[1:].clone()),
        ("codes", lambda tensor: tensor ^ 1),
        ("column_scales", lambda tensor: tensor / 0),
        ("outlier_positions", lambda tensor: tensor + 2**20),
        ("outlier_positions", lambda tensor: -1 - tensor),
    ],
)
def test_damage_to_grouped_integers_is_refused_at_loading(tmp_path, name, damage):
    model = build("gpt2")
    model.transformer.wte.weight.data[5, 5] = 3
    structsurgeon.convert(model, core="low-bit", bits=5)
    model.save_pretrained(tmp_path)
    assert_damage_is_refused(tmp_path, f"transformer.wte.table.core.{name}", damage)


@pytest.mark.parametrize("layer", ["wte.table", "h.0.mlp.c_fc"])
@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("rates", lambda tensor: tensor.index_fill(0, torch.tensor(0), 11)),
        ("rates", lambda tensor: torch.full_like(tensor, 16)),
        ("rates", lambda tensor: tensor.index_fill(0, torch.tensor(0), 9)),
        ("scales", lambda tensor: tensor.index_fill(0, torch.tensor(3), 255)),
        ("scales", lambda tensor: tensor.float() * math.nan),
        ("codes", lambda tensor: tensor[1:].clone()),
        ("codes", lambda tensor: tensor ^ 1),
        ("column_scales", lambda tensor: tensor / 0),
        ("tail", lambda tensor: torch.full_like(tensor, 255)),
        ("tail", lambda tensor: tensor ^ 1),
        ("tail", lambda tensor: tensor[:, 1:].clone()),
    ],
)
def test_damage_to_trellis_codes_is_refused_at_loading(tmp_path, layer, name, damage):
    folder = shutil.copytree(Path(__file__).parents[1] / "stored/v4/trellis", tmp_path / "copy")
    assert_damage_is_refused(folder, f"transformer.{layer}.core.{name}", damage)


def assert_damage_is_refused(folder, key, damage):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    save_file({**tensors, key: damage(tensors[key])}, folder / "model.safetensors", {"format": "pt"})
    with pytest.raises(UserError, match="damaged"):
        load(folder)


def test_compiled_generation_is_one_graph_for_each_model(quantized, wide, tokenizer, monkeypatch):
    graphs, compile_with = [], torch.compile

    def backend(graph, _):
        graphs.append(sum("structsurgeon" in str(node.target) for node in graph.graph.nodes))
        return graph.forward

    monkeypatch.setattr(torch, "compile", lambda call, **_: compile_with(call, fullgraph=True, backend=backend))
    torch.compiler.reset()
    original, converted = load(wide), load(quantized)
    speed = compare_speed(as_is(original), as_is(converted), task_for(original, tokenizer), 2, compiled=True)
    assert graphs == [0, 9 + 2] and speed["compiled"].keys() == {"before", "after"}  # The products, and the lookups.


def test_a_runtime_holds_the_rows_to_its_widths(run, wide, four_bits, text_file):
    quantized = four_bits["low-bit"]
    options = ["--bits=4", "--effort=fast", "--calibration-tokens=1024", f"--data={text_file}"]
    report = run("convert", wide, *options, "--runtime=onnx", "--out=held", "--json")

    def widths(folder):
        tensors = load_file(Path(folder, "model.safetensors"))
        return {width for name, each in tensors.items() if name.endswith(".widths") for width in each.tolist()}

    assert report["speed"] is None
    screen = run("convert", wide, "--calibration-tokens=0", "--runtime=onnx", "--out=quick")
    assert screen.rstrip().endswith("structsurgeon export quick --format onnx --out quick-onnx")
    assert {2, 4} <= widths("held") <= {2, 4, 8} and 3 in widths(quantized)
    assert file_size("held") == pytest.approx(file_size(quantized), rel=0.02)
    assert run("inspect", wide, "--patch=held", "--json")["recipe"] == report["recipe"]
    assert "runtime" not in run("inspect", wide, "--patch=held", "--keep=0.5", "--json")["recipe"]
    assert "needs --bits or --size" in run("inspect", wide, "--keep=0.5", "--runtime=onnx", status=2)
    assert "onnx" in run("inspect", wide, "--bits=4", "--runtime=tflite", status=2)
