"""What `--effort best` adds: block reconstruction, which replays blocks, corrects their drift and trains them."""

import copy
import functools
import mmap
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.testing import assert_close

import structsurgeon
from structsurgeon.models.replay import Replay, off_heap, replayable_blocks
from structsurgeon.models.source import Source
from structsurgeon.models.walk import find_blocks
from structsurgeon.pipeline import final_norms, trials
from structsurgeon.pipeline import reconstruct as learn
from structsurgeon.recipes.effort import EFFORTS
from structsurgeon.solvers import descent, drift

from ..baselines import error_ratio, inputs_from, rounded_to_nearest
from ..tiny import FAMILIES, build, example, outputs, processor_for, reads, same_weights

FIXTURES = {"text": "text_file", "image": "image_folder", "audio": "audio_folder"}


@pytest.fixture
def set_best(monkeypatch):
    """Sets `best` to enough batches to train on, and to no trials."""

    def choose(**changes):
        monkeypatch.setitem(EFFORTS, "best", EFFORTS["best"]._replace(**{"tokens": 4096, "trial_tokens": 0, **changes}))

    choose()
    return choose


def one_pass(model):
    caches = {"use_cache": False} if hasattr(model.config, "use_cache") else {}
    return functools.partial(model, **example(model), **caches)


@pytest.mark.parametrize("has_bias", [True, False])
def test_the_correction_is_the_ridge_regression(has_bias):
    x = (torch.randn(600, 6) @ torch.randn(6, 6) + 3).double()
    lacking = x @ torch.randn(6, 4).double() + torch.randn(600, 4) + 2
    sums = drift.Drift(x[:100], lacking[:100])
    sums.add(x[100:], lacking[100:])
    found = sums.correction(has_bias=has_bias)
    squares = (x - has_bias * x.mean(0)).square().mean(0)
    ridge = (drift._RIDGE * 6 * (squares + squares.median()) / 2).sqrt().diag()
    design = torch.cat([nn.functional.pad(x, (0, has_bias), value=1), nn.functional.pad(ridge, (0, has_bias))])
    expected = torch.linalg.lstsq(design, nn.functional.pad(lacking, (0, 0, 0, 6))).solution
    assert_close(found.weight, expected[:6].T)
    assert_close(found.inputs, x.T.cov(correction=0))
    if has_bias:
        assert_close(found.bias, expected[6])


@pytest.mark.parametrize(("budget", "expected"), [({"keep": 0.5}, 1), ({"bits": 4}, 0)])
def test_only_layers_that_trade_parameters_are_tried_alone(budget, expected, text, tokenizer, monkeypatch):
    calls, costs_alone = [], trials.costs_alone
    monkeypatch.setattr(trials, "costs_alone", lambda *given: calls.append(given) or costs_alone(*given))
    structsurgeon.convert(build("gpt2"), data=[text], tokenizer=tokenizer, effort="best", **budget)
    assert len(calls) == expected


def test_inputs_that_are_all_zero_need_no_correction():
    assert not drift.Drift(torch.zeros(9, 4), torch.ones(9, 2)).correction(has_bias=True).weight.any()


@pytest.mark.parametrize("family", ["gpt2", "llama", "gemma3", "bert", "t5", "whisper", "vit", "clip", "mamba"])
@torch.no_grad()
def test_a_replay_gives_each_block_the_outputs_that_it_has_in_the_model(family):
    model, expected = build(family), {}
    blocks = replayable_blocks(model, one_pass(model))
    assert {*map(model.get_submodule, blocks)} == {*find_blocks(model)}
    hooks = [
        block.register_forward_hook(lambda block, _, output: expected.update({block: copy.deepcopy(output)}))
        for block in find_blocks(model)
    ]
    one_pass(model)()
    for hook in hooks:
        hook.remove()
    replay = Replay(model, blocks, [one_pass(model)])
    for name in blocks:
        calls, block = replay.calls(name), model.get_submodule(name)
        assert_close(output := calls[0].to(block), expected[block])
        replay.advance(name, calls, [output])
    assert_close(replay.result(0)[0], one_pass(model)()[0])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.bool])
def test_only_large_whole_tensors_leave_the_heap(dtype):
    large = torch.randn(2, 1024, 512).relu().to(dtype)
    others = {"small": large[0, 0].clone(), "expanded": large[:1].expand(9, -1, -1), "flag": None}
    moved, kept = off_heap((large, others))
    assert torch.equal(moved, large) and moved.data_ptr() % mmap.PAGESIZE == 0 and moved.data_ptr() != large.data_ptr()
    assert all(kept[name] is value for name, value in others.items())


def test_reconstruction_gives_the_same_weights_off_the_heap(set_best, text, tokenizer, monkeypatch):
    models = [build("gpt2"), build("gpt2")]
    for model, large in zip(models, (2**40, 1), strict=True):
        monkeypatch.setattr("structsurgeon.models.replay._LARGE", large)
        structsurgeon.convert(model, keep=0.5, data=[text], tokenizer=tokenizer, effort="best")
    assert_close(*(model.state_dict() for model in models), rtol=0, atol=0)


@torch.no_grad()
def test_a_replay_ends_where_it_would_be_wrong():
    model, seen = build("gpt2", num_hidden_layers=3), []
    first, _, third = model.transformer.h
    first.register_forward_hook(lambda *given: seen.append(given[2]))
    third.register_forward_pre_hook(lambda _, args: (args[0] + seen[-1], *args[1:]))
    assert replayable_blocks(model, one_pass(model)) == ["transformer.h.0", "transformer.h.1"]
    for model in (build("albert"), build("convnext")):  # One block runs twice, and the other gives images.
        assert replayable_blocks(model, one_pass(model)) == []


@pytest.mark.parametrize(
    ("family", "point"),
    [
        ("gpt2", ("", 1)),
        ("opt", ("", 1)),
        ("bert", ("output.LayerNorm", 0)),
        ("gemma3", ("post_feedforward_layernorm", 0)),
    ],
)
def test_the_drift_is_taken_where_the_last_layer_adds_to_it(family, point, text, tokenizer, monkeypatch):
    found, sum_after = [], learn.BlockPair._sum_after
    monkeypatch.setattr(learn.BlockPair, "_sum_after", lambda *given: found.append(sum_after(*given)) or found[-1])
    structsurgeon.convert(build(family), keep=0.5, data=[text], tokenizer=tokenizer, effort="best")
    assert found == [point] * 2


@pytest.mark.parametrize(
    ("family", "size"),
    [
        ("gpt2", {"keep": 0.3}),
        ("gpt2", {"bits": 4}),
        ("gpt2", {"core": "low-bit", "bits": 4}),
        ("llama", {"keep": 0.3}),
        ("bert", {"keep": 0.3}),
    ],
)
def test_reconstruction_brings_a_model_closer_at_the_same_size(family, size, text, tokenizer, set_best):
    """A masked model is measured on few of its tokens, so one seed's noise is as large as the gain."""
    gain = 0
    for seed in range(3 if family == "bert" else 1):
        reports, options = [], {"data": [text], "tokenizer": tokenizer, "effort": "best", "seed": seed, **size}
        for learns in (False, True):
            set_best(reconstructs=learns, sample_share=0)
            reports.append(structsurgeon.convert(build(family, initializer_range=0.1), **options))
        plain, learned = reports
        gain += plain["quality"]["divergence"] - learned["quality"]["divergence"]
        assert learned["values"]["after"] == pytest.approx(plain["values"]["after"], 0.01)
    assert gain > 0


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_converts_at_best_and_reloads(family, request, tokenizer, tmp_path, set_best):
    set_best(tokens=3072, sample_share=0)
    original, model = build(family), build(family)
    data, processor = request.getfixturevalue(FIXTURES[reads(model)]), processor_for(model, tokenizer)
    quality = structsurgeon.convert(model, bits=7, data=data, tokenizer=processor, effort="best")["quality"]
    assert (1 - quality["after"] if quality["metric"] == "similarity" else quality["divergence"]) < 0.1
    rounded = rounded_to_nearest(original, model, 7)
    assert error_ratio(original, model, rounded, inputs_from(data, original, tokenizer)) < 0.5
    model.save_pretrained(tmp_path)
    assert torch.equal(outputs(type(model).from_pretrained(tmp_path)), outputs(model))


def test_training_that_does_harm_is_undone():
    layer, x = nn.Linear(4, 1, bias=False).requires_grad_(False), torch.randn(6, 50, 4)
    start = layer.weight.clone()
    for signs, is_kept in (([1, 1, 1, 1, 1, -1], False), ([1] * 6, True)):

        def loss(at, signs=signs):
            return (layer(x[at]) - x[at] @ (start + signs[at]).T).square().mean()

        assert descent.descend({layer: torch.bfloat16}, loss, 6) == is_kept
        assert torch.equal(layer.weight, layer.weight.bfloat16().float() if is_kept else start)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_norms_train_only_in_converted_blocks_and_the_original_is_untouched(dtype, text, tokenizer, set_best):
    model = build("gpt2", initializer_range=0.1, num_hidden_layers=3).to(dtype)
    before, held = copy.deepcopy(model.state_dict()), model.state_dict()
    structsurgeon.convert(model, keep=0.3, exclude="*.h.1.*", data=[text], tokenizer=tokenizer, effort="best")
    after = model.state_dict()
    assert all(torch.equal(held[name], before[name]) for name in before)
    changed = {
        name.split(".")[2]
        for name in before
        if "ln_" in name and ".h." in name and not torch.equal(after[name], before[name])
    }
    assert changed <= {"0", "2"} and (changed or dtype == torch.bfloat16)
    assert {value.dtype for value in model.parameters()} == {dtype}


@pytest.mark.parametrize(("family", "norm"), [("gpt2", "transformer.ln_f"), ("llama", "model.norm")])
def test_the_final_norm_brings_the_predictions_closer(family, norm, text, tokenizer, set_best, monkeypatch):
    set_best(tokens=12288, sample_share=0)
    original = build(family, initializer_range=0.1)
    trained, untrained = copy.deepcopy(original), copy.deepcopy(original)
    convert = functools.partial(structsurgeon.convert, keep=0.2, data=[text], tokenizer=tokenizer, effort="best")
    closer = convert(trained)["quality"]["divergence"]
    monkeypatch.setattr(final_norms, "_RATE", 0)
    assert closer < convert(untrained)["quality"]["divergence"]
    others = untrained.state_dict()
    changed = [name for name, value in trained.state_dict().items() if not torch.equal(value, others[name])]
    assert {name.rpartition(".")[0] for name in changed} == {norm}


@pytest.mark.parametrize("size", ["--keep=0.3", "--core=trellis", "--core=low-bit"])
def test_a_killed_run_goes_on_after_its_last_block(run, source, text_file, monkeypatch, set_best, size):
    command = ("convert", source, "--data", text_file, size, "--effort", "best", "--json")
    run(*command, "--out", "unbroken")
    learn_block, blocks = learn._reconstruct_block, []

    def dying(learner, *more):
        blocks.append(learner.name[-1])
        if len(blocks) == 2:
            raise KeyboardInterrupt
        return learn_block(learner, *more)

    monkeypatch.setattr(learn, "_reconstruct_block", dying)
    run(*command, "--out", "broken", status=130)
    run(*command, "--out", "broken")
    assert blocks == ["0", "1", "1"] and same_weights(*(Source(each).model() for each in ("broken", "unbroken")))


@pytest.mark.shipped_efforts
@pytest.mark.parametrize(
    ("options", "share"),
    [
        (["--bits", 4], 1 / 8),
        (["--keep", 0.5, "--effort", "best"], 1 / 2),
        (["--keep", 0.5, "--sample-share", 0.5], 1 / 2),
        (["--keep", 0.5], 0),
        (["--bits", 4, "--effort", "fast"], 0),
        (["--bits", 4, "--sample-share", 0], 0),
    ],
)
def test_the_share_of_samples_in_calibration(run, source, text_file, options, share):
    command = ("convert", source, "--data", text_file, "--calibration-tokens", 1536, "--depth", 2, "--cache", "cache")
    report = run(*command, *options, "--out", "out", "--json")
    drawn = [load_file(file)["samples"] for file in Path("cache").glob("samples-*")]
    assert sum(each.numel() for each in drawn if each.ndim == 2) == share * 1536
    assert report["calibration"]["tokens"] == 1536 and ("samples" in report["calibration"]["data"]) == bool(share)
    assert "samples" not in report["quality"]["data"]
    again = run("inspect", source, "--patch", "out", "--json")
    assert again["recipe"].get("sample_share") == report["recipe"].get("sample_share")


def test_a_share_of_samples_out_of_range_is_refused(run, source):
    assert "--sample-share is a fraction" in run("convert", source, "--sample-share", 1, status=2)
