"""The statistics against autograd, and what the fit makes of them."""

import copy

import pytest
import torch
from torch.testing import assert_close

import structsurgeon
from structsurgeon.data.calibration import prepare
from structsurgeon.data.reading import read_corpus
from structsurgeon.data.tasks import task_for
from structsurgeon.models.placement import Placement, evaluating
from structsurgeon.models.walk import find_projections
from structsurgeon.solvers.statistics import Statistics

from ..observing import observe
from ..tiny import build

NAME = "transformer.h.0.mlp.c_fc"


def observed(model, ids):
    """The layer's inputs, and the Jacobian of the logits by its outputs as (tokens, classes, tokens, channels)."""
    layer, seen = model.get_submodule(NAME), []

    def logits(shift):
        with layer.register_forward_hook(lambda _, args, output: (seen.append(args[0]), output + shift)[1]):
            return model(ids).logits[0]

    shift = torch.zeros(ids.shape[1], layer.weight.shape[1])
    return torch.autograd.functional.jacobian(logits, shift), seen[0][0].detach()


def test_h_is_the_inputs_covariance_and_g_the_curvature_of_the_divergence(tokenizer, tmp_path):
    model = build("gpt2", initializer_range=0.3, vocab_size=12, n_inner=10)
    ids, task, statistics = torch.randint(12, (1, 6)), task_for(model, tokenizer), Statistics(tmp_path)
    jacobian, x = observed(model, ids)
    p = model(ids).logits[0].softmax(-1).detach()
    curvature = torch.einsum("ocsi,ocd,odsj->ij", jacobian, p.diag_embed() - p[:, :, None] * p[:, None], jacobian) / 6

    slots = [slot for slot in find_projections(model) if slot.name == NAME]
    with evaluating(model, Placement()):
        observe(model, slots, task, [task.batch(ids.repeat(4000, 1))], statistics)
    moments = statistics.moments(NAME, slots[0].weight.shape)
    assert_close(moments.mean, x.mean(0))
    assert_close(moments.inputs, x.T.cov(correction=0), atol=1e-4, rtol=1e-4)
    assert (moments.gradients - curvature).norm() < 0.05 * curvature.norm()


@torch.no_grad()
def test_the_bias_takes_up_the_error_on_the_mean_input(tokenizer, text):
    original = build("gpt2", initializer_range=0.3)
    original.transformer.h[0].ln_2.bias.normal_(0, 3)
    model, seen = copy.deepcopy(original), []
    structsurgeon.convert(
        model, keep=0.2, targets=NAME, data=[text[:900]], eval_data=[text[900:]], tokenizer=tokenizer, sample_share=0
    )

    torch.manual_seed(0)
    task, fitting, _ = prepare(original, tokenizer, read_corpus([text[:900]]), read_corpus([text[900:]]), 1024)
    dense, fitted = original.get_submodule(NAME), model.get_submodule(NAME)
    with dense.register_forward_hook(lambda _, args, output: seen.append(args[0].flatten(0, 1))):
        for batch in fitting.batches:
            task.run(original, batch)
    x = torch.cat(seen)
    assert (fitted.bias - dense.bias).norm() > 1
    assert_close(fitted(x).mean(0), dense(x).mean(0), atol=1e-4, rtol=1e-4)


def divergences_by_effort(core, tokenizer, text):
    divergences = []
    for effort, tokens in {"fast": 6144, "default": 24576, "best": 98304}.items():
        model = build("gpt2", initializer_range=0.1, num_hidden_layers=1)
        data = {"data": [text[400:]] * 20, "eval_data": [text[:400]], "tokenizer": tokenizer}
        report = structsurgeon.convert(model, core=core, effort=effort, **data)
        assert report["calibration"]["tokens"] == tokens
        divergences.append(report["quality"]["divergence"])
    return divergences


@pytest.mark.shipped_efforts
def test_each_shipped_effort_takes_its_tokens_and_does_no_worse_than_the_one_before(tokenizer, text):
    divergences = divergences_by_effort("sparse", tokenizer, text)
    assert divergences == sorted(divergences, reverse=True)


@pytest.mark.shipped_efforts
def test_each_shipped_effort_quantizes_and_best_loses_least(tokenizer, text):
    """In so narrow a model `fast` has all the tokens that it needs, and differs from `default` by chance."""
    fast, default, best = divergences_by_effort("trellis", tokenizer, text)
    assert best < min(fast, default) and max(fast, default) < 0.01
