"""What each layer costs the whole model, and `--effort best`, which shares values by it."""

import copy
import math

import pytest
import torch

import structsurgeon
from structsurgeon.data.corpus import Example
from structsurgeon.data.tasks import task_for
from structsurgeon.measure.sensitivity import costs_alone
from structsurgeon.solvers.allocation import Curve, Trial, rescaled_to_trials

from ..tiny import build, processor_for


@torch.no_grad()
def test_a_cost_is_the_divergence_of_a_model_with_that_layer_alone_changed(tokenizer, text):
    model, name = build("gpt2", initializer_range=0.1).eval(), "transformer.h.1.mlp.c_fc"
    changed, task = copy.deepcopy(model), task_for(model, tokenizer)
    changed.get_submodule(name).weight.mul_(0.5)
    batches = task.batches([Example(text)], 150, size=64)
    parts = [{name: each.get_submodule(name)} for each in (changed, copy.deepcopy(model))]
    ids = torch.cat([batch.inputs["input_ids"] for batch in batches])
    p, q = (torch.distributions.Categorical(logits=each(ids).logits) for each in (model, changed))
    expected = float(torch.distributions.kl_divergence(p, q).mean())
    assert costs_alone(model, parts, task, batches).tolist() == pytest.approx([expected, 0], rel=1e-3, abs=1e-7)


def lopsided():
    """Its first block adds almost nothing to the residual stream."""
    model = build("gpt2", initializer_range=0.1)
    for name, parameter in model.named_parameters():
        if "h.0." in name and "c_proj" in name:
            parameter.data *= 0.01
    return model


@pytest.mark.parametrize("headless", [False, True])
def test_best_effort_moves_values_to_the_block_that_matters(tokenizer, text, headless):
    reports = [
        structsurgeon.convert(
            model.transformer if headless else model,
            keep=0.5,
            data=[*text.splitlines()],
            tokenizer=tokenizer,
            effort=effort,
        )
        for effort, model in zip(("default", "best"), map(copy.deepcopy, [lopsided()] * 2), strict=True)
    ]
    even, best = ([sum(x["values"] for x in each["layers"][at : at + 4]) for at in (0, 4)] for each in reports)
    assert even[0] == pytest.approx(even[1], 0.01) and best[1] > 2 * best[0] and sum(best) <= 1.001 * sum(even)
    lost = [1 - each["quality"]["after"] if headless else each["quality"]["divergence"] for each in reports]
    assert lost[1] < lost[0] / 2


@pytest.mark.parametrize("family", ["t5", "bert", "vit", "switch", "albert"])
def test_best_effort_reaches_the_layers_of_other_families(family, request, tokenizer):
    model = build(family)
    data = request.getfixturevalue("image_folder" if family == "vit" else "text_file")
    report = structsurgeon.convert(model, keep=0.5, data=data, tokenizer=processor_for(model, tokenizer), effort="best")
    assert report["targeted_values"]["after"] * 2 <= report["targeted_values"]["before"]
    assert family == "switch" or not any("never reached" in warning for warning in report["warnings"])
    assert report["quality"]["divergence"] < 0.1


@pytest.mark.parametrize("mixer", ["none", "bidiag"])
@pytest.mark.parametrize("keep", [0.7, 1.0])
def test_a_layer_that_is_kept_whole_neither_overflows_nor_starves(tokenizer, text, keep, mixer):
    model = build("gpt2", initializer_range=0.1)
    for block in model.transformer.h:
        block.attn.c_proj.weight.data *= 10
    default, best = (
        structsurgeon.convert(copy.deepcopy(model), mixer, keep=keep, data=[text], tokenizer=tokenizer, effort=effort)
        for effort in ("default", "best")
    )
    assert best["quality"]["divergence"] < 2 * default["quality"]["divergence"] + 1e-6


def test_a_trial_that_tells_nothing_gets_the_median_scale():
    curve = Curve(torch.tensor([10, 20, 30]), torch.tensor([8.0, 2.0, 0.0]))
    trials = [Trial(20, 2.0), Trial(10, 24.0), Trial(19, 100.0), Trial(30, 1.0), Trial(20, 0.0), Trial(20, math.nan)]
    assert [float(each.errors[1]) for each in rescaled_to_trials([curve] * 6, trials)] == [2, 6, 100, 6, 6, 6]


@pytest.mark.parametrize("core", ["sparse", "lu", "2:4"])
def test_a_layer_with_no_gradient_keeps_its_inputs(tokenizer, text, core):
    options = {"targets": ["pooler.dense", "query"], "data": text.splitlines(), "tokenizer": tokenizer}
    report = structsurgeon.convert(build("bert-encoder"), core=core, effort="best", **options)
    assert len(report["layers"]) == 3 and not any("never reached" in warning for warning in report["warnings"])
