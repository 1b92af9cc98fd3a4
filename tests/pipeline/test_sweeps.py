"""Calibration block by block, against passes through the whole model."""

from collections import Counter
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import structsurgeon
from structsurgeon.data.calibration import tokens_for
from structsurgeon.models.walk import find_slots
from structsurgeon.pipeline import calibrate, conversion, sweeps
from structsurgeon.pipeline.cache import Cache
from structsurgeon.recipes.effort import EFFORTS
from structsurgeon.recipes.recipe import Recipe
from structsurgeon.solvers.statistics import Statistics

from ..tiny import build
from .test_scaling import weights

BLOCK = "model.layers.1"


class Calibrated(Exception):
    pass


@pytest.fixture
def calibrated(tokenizer, text, tmp_path_factory, monkeypatch):
    """Gives a model's statistics from three batches, and whether its blocks ran apart."""

    def calibrated(model, *, whole=False, **options):
        cache, ran, run = tmp_path_factory.mktemp("cache"), [], sweeps.Sweeps.run
        (cache / "recipe.yaml").write_text("calibration_tokens: 2200\nbits: 6")

        def stop(job, plan, statistics):
            raise Calibrated(statistics)

        with monkeypatch.context() as patch, pytest.raises(Calibrated) as stopped:
            patch.setattr(sweeps.Sweeps, "run", lambda self: not whole and not ran.append(self) and run(self))
            patch.setattr(conversion, "run_trials", stop)
            recipe = cache / "recipe.yaml"
            structsurgeon.convert(model, data=[text], tokenizer=tokenizer, cache=cache, patch=recipe, **options)
        assert not (cache / "borders").exists()
        return stopped.value.args[0], bool(ran)

    return calibrated


def as_if_wide(monkeypatch):
    monkeypatch.setattr(calibrate, "_WIDEST_FISHER", 40)
    monkeypatch.setattr(calibrate, "_FEWEST_WITH_GRADIENTS", 0)
    monkeypatch.setitem(EFFORTS, "default", EFFORTS["default"]._replace(gradient_share=0.5))


def moments_of(model, statistics):
    slots = (
        slot for slot in find_slots(model, embeddings=True) if Path(statistics.folder, f"{slot.name}.json").exists()
    )
    return {slot.name: statistics.moments(slot.name, slot.weight.shape) for slot in slots}


@pytest.mark.parametrize(
    ("family", "effort"),
    [
        *((each, "default") for each in ("gpt2", "llama", "gemma3", "opt", "bloom", "mixtral", "bert", "modernbert")),
        ("llama", "best"),
    ],
)
def test_blocks_that_run_apart_give_the_statistics_of_the_whole_model(calibrated, family, effort):
    model = build(family, initializer_range=0.2)
    (apart, ran_apart), (whole, _) = (calibrated(model, whole=whole, effort=effort) for whole in (False, True))
    found, expected = moments_of(model, apart), moments_of(model, whole)
    assert ran_apart and len(found) > 8
    for name in expected:
        assert_close(found[name], expected[name], rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("family", ["t5", "bart", "albert"])
def test_other_models_are_calibrated_whole(calibrated, family):
    statistics, ran_apart = calibrated(model := build(family))
    assert not ran_apart and all(statistics.rows_seen(name, "gradients") for name in moments_of(model, statistics))


@pytest.mark.parametrize("way", ["between", "round", "argument"])
def test_blocks_with_another_way_for_values_or_gradients_are_no_chain(calibrated, way):
    model, kept = build("llama"), []
    if way == "between":
        model.model.layers[1].register_forward_pre_hook(lambda _, args: (2 * args[0], *args[1:]))
    elif way == "round":
        model.model.rotary_emb.register_forward_pre_hook(lambda _, args: kept.append(args[0]))
        model.model.norm.register_forward_pre_hook(lambda _, args: args[0] + kept[-1])
    else:
        model.model.rotary_emb.register_forward_hook(
            lambda _, args, turns: tuple(each + args[0][..., :8] for each in turns)
        )
    assert not calibrated(model)[1]


def test_a_16_bit_models_rounded_borders_change_its_statistics_little(calibrated):
    model = build("llama", initializer_range=0.2, num_hidden_layers=6).bfloat16()
    found, expected = (moments_of(model, calibrated(model, whole=whole)[0]) for whole in (False, True))
    for name in (name for name in expected if "layers" in name):
        for ours, theirs in zip(found[name][1:3], expected[name][1:3], strict=True):
            assert (ours - theirs).norm() < 0.1 * theirs.norm()


def test_layers_that_read_one_input_share_a_hessian_and_its_column_scales(calibrated, tokenizer, text):
    statistics, _ = calibrated(model := build("llama"))
    stored = {file.stem.rpartition(".")[2] for file in statistics.folder.glob(f"{BLOCK}.*.inputs")}
    assert stored == {"q_proj", "o_proj", "gate_proj", "down_proj"}
    structsurgeon.convert(model, "bidiag", data=[text], tokenizer=tokenizer, bits=6)
    attention = model.get_submodule(f"{BLOCK}.self_attn")
    q, k, v, o = (getattr(attention, f"{name}_proj").core.column_scales for name in "qkvo")
    assert torch.equal(q, k) and torch.equal(q, v) and not torch.equal(q, o)


def test_a_wide_mlp_keeps_the_diagonal_of_g_from_half_the_tokens(calibrated, monkeypatch):
    model, name = build("llama", initializer_range=0.2), f"{BLOCK}.mlp.up_proj"
    full = moments_of(model, calibrated(model)[0])[name]
    as_if_wide(monkeypatch)
    found, whole = (moments_of(model, calibrated(model, whole=whole)[0])[name] for whole in (False, True))
    assert_close(found, whole, rtol=1e-3, atol=1e-5)
    assert_close(found.inputs, full.inputs)
    assert full.tokens / 2 <= found.tokens < full.tokens == found.input_tokens
    assert (found.gradients - full.gradients.diagonal()).norm() < 0.2 * found.gradients.norm()


@pytest.mark.parametrize("size", [{"bits": 4}, {"bits": 4, "core": "low-bit"}, {"keep": 0.5}])
def test_every_core_fits_a_diagonal_g_about_as_well(tokenizer, text, monkeypatch, size):
    def divergence():
        model = build("llama", initializer_range=0.1, intermediate_size=96)
        return structsurgeon.convert(model, data=[text], tokenizer=tokenizer, **size)["quality"]["divergence"]

    full = divergence()
    monkeypatch.setattr(calibrate, "_WIDEST_FISHER", 40)
    assert full != divergence() < 1.3 * full


@pytest.mark.shipped_efforts
def test_the_tokens_follow_the_widest_layer_unless_they_are_given():
    with torch.device("meta"):
        narrow, wide = build("llama", vocab_size=50_000), build("llama", intermediate_size=14336)
    efforts = [Recipe.of(effort=name).resolved_effort for name in ("fast", "default", "best")]
    assert [tokens_for(narrow, each) for each in efforts] == [6144, 24576, 98304]
    assert [tokens_for(wide, each) for each in efforts] == [21504, 57344, 172032]
    assert tokens_for(wide, Recipe.of(calibration_tokens=1000).resolved_effort) == 1000


def test_a_causal_model_writes_what_a_short_file_lacks(tokenizer, text):
    options = {"data": [text[:600]], "eval_data": [text[600:1200]], "tokenizer": tokenizer}
    filled, alone = (structsurgeon.convert(build("gpt2"), sample_share=share, **options) for share in (None, 0))
    assert alone["calibration"]["tokens"] < 600 and 1024 <= filled["calibration"]["tokens"] < 1100
    assert "samples" in filled["calibration"]["data"]


def test_a_killed_calibration_repeats_one_step_at_most(run, tokenizer, text_file, monkeypatch):
    build("llama", num_hidden_layers=4).bfloat16().save_pretrained("deep")
    tokenizer.save_pretrained("deep")
    as_if_wide(monkeypatch)
    command = ("convert", "deep", "--data", text_file, "--calibration-tokens", 3072, "--targets", "mlp", "--out")
    write, written, kills = Cache.write, [], []

    def noting(cache, file, *more):
        written.append(file.stem)
        write(cache, file, *more)
        if kills and file.stem.startswith(kills[0]):
            del kills[0]
            raise KeyboardInterrupt

    monkeypatch.setattr(Cache, "write", noting)
    run(*command, "unbroken")
    unbroken, kills[:] = Counter(written), ["hidden-3-1", "gradient-5-0", "gradient-3-1", "gradient-1-1", "estimates"]
    written.clear()
    while kills:
        run(*command, "broken", status=130)
    run(*command, "broken")
    again = {name.rpartition("-")[0] for name in Counter(written) - unbroken}
    assert weights("broken") == weights("unbroken") and again == {"hidden-3", "gradient-5", "gradient-3", "gradient-1"}


def test_each_sum_is_written_once(calibrated, monkeypatch):
    write, keys = Statistics._write, []
    monkeypatch.setattr(Statistics, "_write", lambda self, key, sums: (keys.append(key), write(self, key, sums)))
    calibrated(build("llama"))
    assert len(keys) == len({*keys}) > 20


def test_another_size_needs_no_new_statistics_or_estimates(tokenizer, text, tmp_path, monkeypatch):
    options = {"data": [text], "tokenizer": tokenizer, "cache": tmp_path}
    structsurgeon.convert(build("llama"), bits=4, **options)
    monkeypatch.delattr(calibrate, "survey")
    monkeypatch.setattr("structsurgeon.pipeline.allocate._curve", None)
    assert structsurgeon.convert(build("llama"), bits=6, **options)["quality"]["divergence"] < 1e-3
