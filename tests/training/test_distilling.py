"""Fine-tuning without all the logits, without data, and of quantized models."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

import structsurgeon
from structsurgeon.data.tasks import task_for
from structsurgeon.kernels.packing import pack_mask
from structsurgeon.models.placement import fused_activations
from structsurgeon.nn.cores.sparse import Sparse
from structsurgeon.training import heads, loop, samples
from structsurgeon.training.objective import Objective

from ..tiny import VOCABULARY, build, example, outputs

pytestmark = pytest.mark.usefixtures("fresh_accelerate")

SHORT = ("--max-steps", 6, "--batch-tokens", 128, "--evaluations", 2, "--json")


@pytest.mark.parametrize("weight", [0, 0.3, 1])
@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_chunks_of_logits_give_the_whole_loss_and_its_gradients(family, weight, tokenizer, monkeypatch):
    teacher, student = (build(family, initializer_range=0.2) for _ in range(2))
    structsurgeon.convert(student, bits=5, effort="fast")
    task, trained = task_for(student, tokenizer), [*student.requires_grad_().parameters()]
    batch = task.batch(ids := example(student)["input_ids"])
    own, wanted = student(ids, labels=ids), teacher(ids).logits.detach().softmax(-1)
    divergence = (wanted * (wanted.log() - own.logits.log_softmax(-1))).sum(-1).mean()
    expected = weight * own.loss + (1 - weight) * divergence

    monkeypatch.setattr(heads, "_CHUNK_LOGITS", 5 * VOCABULARY)
    guide, rows = None if weight == 1 else teacher, []
    objective = Objective(task, guide, weight, heads.Heads.find(task, student, guide))
    for model in (student, teacher):
        model.lm_head.register_forward_hook(lambda *given: rows.append(given[2].numel() / VOCABULARY))
    found = objective.loss(student, batch)
    assert max(rows) <= 5
    assert_close(found, expected)
    gradients = (torch.autograd.grad(3 * loss, trained, materialize_grads=True) for loss in (found, expected))
    assert_close(*gradients, atol=1e-4, rtol=1e-3)


def test_a_head_with_a_cap_after_it_is_not_taken_in_chunks(tokenizer):
    plain, capped = build("gemma3"), build("gemma3", final_logit_softcapping=2.0)
    task = task_for(plain, tokenizer)
    assert heads.Heads.find(task, plain, plain) and not heads.Heads.find(task, plain, capped)


def test_the_fused_activation_is_the_models_own():
    model = build("gpt2", initializer_range=0.3)
    with fused_activations(model):
        fused = outputs(model)
    assert_close(fused, outputs(model), atol=1e-4, rtol=1e-4)


def test_a_quantized_model_learns_from_samples_and_keeps_its_codes(run, source):
    run("convert", source, "--bits", 3, "--out", "small")
    report = run("finetune", "small", "--out", "out", *SHORT, "--max-steps", 24, "--learning-rate", 2e-3)
    (training,), (before, after) = (
        report["training"],
        (load_file(f"{each}/model.safetensors") for each in ("small", "out")),
    )
    assert training["data"] == "samples from the original model" and training["tokens"] == 24 * 2 * 128
    assert training["evaluations"][-1]["divergence"] < training["evaluations"][0]["divergence"]
    changed = {name.rpartition(".")[2] for name in before if not torch.equal(before[name], after[name])}
    assert {"column_scales", "weight", "bias"} <= changed and not changed & {"codes", "rates", "scales", "tail"}
    assert Path("out/model.safetensors").stat().st_size == Path("small/model.safetensors").stat().st_size


def test_a_run_on_samples_resumes_without_drawing_the_earlier_ones(run, checkpoint, monkeypatch):
    monkeypatch.setattr(samples, "_PART", 3 * 128)
    monkeypatch.setattr(loop, "_SECONDS_BETWEEN_SAVES", 0)
    step, groups, draw, draws = loop.Loop._step, [], samples.sample_batches, []

    def dying_step(self, group, *arguments):
        groups.append(torch.cat([batch.inputs["input_ids"] for batch in group]))
        if len(groups) == 6 + 5:
            raise KeyboardInterrupt
        return step(self, group, *arguments)

    monkeypatch.setattr(loop.Loop, "_step", dying_step)
    run("finetune", checkpoint, "--out", "unbroken", *SHORT)
    run("finetune", checkpoint, "--out", "broken", *SHORT, status=130)
    monkeypatch.setattr(samples, "sample_batches", lambda *given, **named: draws.append(1) or draw(*given, **named))
    run("finetune", checkpoint, "--out", "broken", *SHORT)
    unbroken = torch.cat(groups[:6])
    assert len(unbroken.unique(dim=0)) == len(unbroken) and len(draws) == 2
    assert torch.equal(torch.cat(groups[-2:]), torch.cat(groups[4:6]))
    assert_close(load_file("broken/model.safetensors"), load_file("unbroken/model.safetensors"), atol=0, rtol=0)


def test_what_needs_data_says_so(run, checkpoint, tokenizer):
    assert "--data" in run("finetune", checkpoint, "--out", "out", "--task-weight", 0.5, status=2)
    build("bert").save_pretrained("bert")
    tokenizer.save_pretrained("bert")
    run("convert", "bert", "--out", "small")
    assert "Pass --data" in run("finetune", "small", "--out", "out", status=2)
    assert not Path("out").exists()


def test_a_sparse_core_keeps_no_dense_weight_for_its_backward_pass():
    weight, x, sizes = torch.randn(24, 40), torch.randn(3, 40, requires_grad=True), []
    mask = weight.abs() > 0.7
    core, dense = Sparse(40, 24, int(mask.sum())), (weight * mask).requires_grad_()
    core.load_state_dict({"values": weight[mask], "mask": pack_mask(mask)})
    with torch.autograd.graph.saved_tensors_hooks(lambda each: sizes.append(each.numel()) or each, lambda each: each):
        y = core(x)
    assert max(sizes) < weight.numel()
    at_x, at_weight = torch.autograd.grad((x @ dense.T).square().sum(), [x, dense])
    assert_close(torch.autograd.grad(y.square().sum(), [x, core.values]), (at_x, at_weight[mask]))
