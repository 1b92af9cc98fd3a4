"""The statistics of tables and first positions against autograd, and the low-bit problems made of them."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from structsurgeon.data.tasks import task_for
from structsurgeon.formats.matmul import decode_rows
from structsurgeon.formats.trellis import Trellis
from structsurgeon.models.lookups import watching
from structsurgeon.models.placement import Placement, evaluating
from structsurgeon.models.slots import EmbeddingSlot
from structsurgeon.models.walk import find_projections, find_slots
from structsurgeon.solvers.budget import Budget
from structsurgeon.solvers.feedback import error_curve, quantize
from structsurgeon.solvers.hessians import Moments
from structsurgeon.solvers.problem import Problem
from structsurgeon.solvers.statistics import Statistics

from ..observing import observe
from ..tiny import build

LAYER, WORDS, POSITIONS = "transformer.h.0.mlp.c_fc", "transformer.wte", "transformer.wpe"
IDS = torch.tensor([[3, 7, 3, 1, 3, 9]])


def small(**config):
    torch.manual_seed(0)
    return build("gpt2", initializer_range=0.3, vocab_size=12, n_inner=10, **config)


def observed(model, slots, tokenizer, statistics, batches=(IDS,)):
    task = task_for(model, tokenizer)
    torch.manual_seed(0)
    with evaluating(model, Placement()):
        observe(model, slots, task, [task.batch(ids) for ids in batches], statistics)
    return {slot.name: statistics.moments(slot.name, slot.weight.shape) for slot in slots}


def test_a_tables_moments_are_the_curvature_of_the_divergence(tokenizer, tmp_path):
    model = small(tie_word_embeddings=False)
    table = model.transformer.wte.weight.detach()
    jacobian = torch.autograd.functional.jacobian(lambda rows: model(inputs_embeds=rows[IDS]).logits[0], table)
    p = model(IDS).logits[0].softmax(-1).detach()
    curvatures = torch.einsum("ocri,ocd,odrj->rij", jacobian, p.diag_embed() - p[:, :, None] * p[:, None], jacobian)

    slots = [slot for slot in find_slots(model, embeddings=True) if slot.name in (WORDS, "lm_head")]
    moments = observed(model, slots, tokenizer, Statistics(tmp_path), [IDS] * 150)
    words, head = moments[WORDS].embedding, moments["lm_head"].embedding
    for found, expected in [
        (words.lookups, curvatures.sum(0)),
        (words.lookup_energies, torch.einsum("rii->r", curvatures)),
        (head.head_energies, (p * (1 - p)).sum(0)),
    ]:
        assert (found / 150 - expected).norm() < 0.25 * expected.norm()
    assert head.lookups is None and not words.head_energies.any()


@pytest.mark.parametrize("weighted", [False, True])
def test_tables_change_no_layers_moments_and_first_inputs_are_kept(tokenizer, tmp_path, weighted):
    model, batches, seen = small(), [IDS, IDS.flip(1).repeat(200, 1)], []
    layers = [slot for slot in find_projections(model) if slot.name == LAYER]
    tables = [slot for slot in find_slots(model, embeddings=True) if isinstance(slot, EmbeddingSlot)]
    alone, together = (
        observed(model, slots, tokenizer, Statistics(tmp_path / str(len(slots)), weighted=weighted), batches)[LAYER]
        for slots in (layers, layers + tables)
    )
    assert all(map(torch.equal, alone[:4], together[:4]))
    with model.get_submodule(LAYER).register_forward_pre_hook(lambda _, args: seen.append(args[0][:, 0].detach())):
        for ids in batches:
            model(ids)
    assert_close(alone.firsts, torch.cat(seen)[:128])


def test_rows_that_were_never_seen_keep_a_floor(tokenizer, tmp_path):
    model, statistics = small(), Statistics(tmp_path)
    slots = [slot for slot in find_slots(model, embeddings=True) if isinstance(slot, EmbeddingSlot)]
    moments = observed(model, slots, tokenizer, statistics)
    assert moments.keys() == {WORDS, POSITIONS}
    for slot in slots:
        _, shares, metric, _ = moments[slot.name].embedding_problem(slot.weight)
        assert statistics.rows_seen(slot.name) and statistics.rows_seen(slot.name, "gradients")
        assert shares.sum() == pytest.approx(1) and shares.max() > 1.5 * shares.min() > 0.2 / len(shares)
        assert torch.linalg.eigvalsh(metric).min() > 0


def test_a_head_that_was_observed_as_a_layer_is_observed_again_as_a_table(tokenizer, tmp_path):
    model, statistics = small(tie_word_embeddings=False), Statistics(tmp_path)
    for tables in (False, True, False):
        slots = [slot for slot in find_slots(model, embeddings=tables) if slot.name == "lm_head"]
        moments = observed(model, slots, tokenizer, statistics)["lm_head"]
        assert (moments.embedding is not None, moments.gradients is None) == (tables, tables)


@pytest.mark.parametrize("indexing", [False, True])
def test_a_subclass_is_seen_before_it_scales_and_after_it_shifts(indexing):
    class Shifted(nn.Embedding):
        def forward(self, length):
            return 5 * (self.weight[2 : length + 2] if indexing else super().forward(torch.arange(length) + 2))

    lookup, seen = Shifted(9, 4), []
    with watching(lookup, lambda indices, rows: (seen.append(indices.tolist()), rows + 1)[1]):
        assert_close(lookup(3), 5 * (lookup.weight[2:5] + 1))
    lookup(4)
    assert seen == [[2, 3, 4]]


@pytest.mark.parametrize("table", [False, True])
def test_with_no_data_errors_count_against_the_weights_own_size(table):
    weight = torch.randn(30, 8, generator=torch.Generator().manual_seed(0))
    problem = Moments().embedding_problem if table else partial(Moments().quantization_problem, has_bias=False)
    for scale in (1e-3, 50):
        _, outputs, inputs, _ = problem(scale * weight)
        assert_close(
            outputs if table else outputs.diagonal(), (scale * weight).var(correction=0).reciprocal().repeat(30)
        )
        assert torch.equal(inputs, torch.eye(8))
    assert problem(0 * weight).fisher.isfinite().all()


def test_several_threads_sum_the_lookups_as_one_does(tmp_path):
    indices, gradient, before, found = torch.randint(4, (4096,)), torch.randn(4096, 32), torch.get_num_threads(), []
    for threads in (1, 4):
        statistics = Statistics(tmp_path)
        torch.set_num_threads(threads)
        try:
            with statistics.collecting(["words"], ["words"]):
                statistics.add_lookups("words", 4, indices, gradient)
        finally:
            torch.set_num_threads(before)
        found.append(statistics.moments("words", (4, 32)).embedding.lookup_energies)
    assert torch.equal(*found)


@pytest.mark.parametrize("tokens", [64, 256])
def test_from_few_tokens_the_fit_and_its_estimate_hold_on_unseen_ones(tokens):
    weight, roots = torch.randn(128, 128), [torch.eye(128) + 0.03 * torch.randn(128, 128) for _ in range(2)]
    x, gradients = (torch.randn(tokens, 128) @ root for root in roots)
    truth, budget = Problem(weight, tokens * roots[1].T @ roots[1], roots[0].T @ roots[0]), Budget(8192, "bytes")
    seen = Moments(torch.zeros(128), x.T @ x / tokens, gradients.T @ gradients / tokens, None, tokens, None, tokens)

    def error_and_estimate(moments):
        problem = moments.quantization_problem(weight, has_bias=False)
        sizes, errors, _ = error_curve(problem, Trellis, budget)
        return truth.error(decode_rows(quantize(problem, Trellis, budget))), errors[sizes <= budget.amount][-1]

    error, estimate = error_and_estimate(seen)
    trusting, _ = error_and_estimate(seen._replace(tokens=10**9, input_tokens=10**9))
    assert error < 0.85 * trusting and 0.8 < estimate / error < 1.4
