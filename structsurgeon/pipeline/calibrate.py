"""Run a model on calibration batches, and record the statistics of the layers to be replaced."""

import functools
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ..checkpoint.folder import require_space, writing
from ..data.tasks import Batch, Outputs, Task
from ..errors import UserError
from ..kernels.linalg import fast_matmul, panels_size
from ..models.lookups import watching
from ..models.placement import evaluating, fused_activations, recomputing
from ..models.slots import EmbeddingSlot, Slot
from ..models.walk import hidden_states
from ..progress import progress
from ..solvers.statistics import Statistics
from ..surgery.lowering import observable
from ..surgery.plan import Plan
from .job import Job

_BEFORE_RECONSTRUCTION = 49152  # tokens. Reconstruction goes through the rest too, in cheaper passes.


def calibrate(job: Job, plan: Plan) -> Statistics:
    """Each process observes its own blocks."""
    (task, fitting, _), statistics, blocks = job.data, job.statistics(plan.recipe), job.own_blocks(plan)
    if task is not None and fitting is not None:
        slots = [target.slot for target in plan.targets if target.block in blocks]
        batches = fitting.first(_BEFORE_RECONSTRUCTION) if job.reconstructed else fitting.batches
        torch.manual_seed(plan.recipe.seed)
        with evaluating(job.model, job.placement), fast_matmul(exact=False):
            observe(job.model, slots, task, batches, statistics, [each for each in blocks if each in job.reconstructed])
        statistics.expect(target.slot.name for target in plan.targets)
        statistics.expect(target.block for target in plan.targets if target.block in job.reconstructed)
    job.cache.processes.wait_for_everyone()
    return statistics


def observe(
    model: PreTrainedModel,
    slots: Sequence[Slot],
    task: Task,
    batches: list[Batch],
    statistics: Statistics,
    blocks: Sequence[str] = (),
) -> None:
    """Add the slots that `statistics` lacks, and likewise the gradients at the outputs of `blocks`."""
    absent = [slot for slot in slots if not statistics.holds(slot.name, embedding=isinstance(slot, EmbeddingSlot))]
    blocks = [block for block in blocks if not statistics.holds(block)]
    if absent or blocks:
        with writing(statistics.folder):
            statistics.folder.mkdir(parents=True, exist_ok=True)
            embeddings = {slot.name for slot in absent if isinstance(slot, EmbeddingSlot)}
            shapes = (slot.weight.shape[1:] * 2 if slot.name in embeddings else slot.weight.shape for slot in absent)
            needed = sum(4 * panels_size(width) for shape in shapes for width in shape)
            with statistics.collecting([*(slot.name for slot in absent), *blocks], embeddings):
                require_space(statistics.folder, needed, "calibration (--cache moves it)")
                collect = functools.partial(_collect, model, task, batches, statistics)
                if missed := collect(absent, blocks, statistics.weighted):
                    collect(missed, (), False)


def _collect(
    model: PreTrainedModel,
    task: Task,
    batches: list[Batch],
    statistics: Statistics,
    slots: Sequence[Slot],
    blocks: Sequence[str],
    weighted: bool,
) -> list[Slot]:
    """Returns those that ran and got no gradient to weigh their inputs by, as a branch that the output ignores does.

    The backward pass runs each block again, so that only one block's activations are in memory at a time.
    """
    awaited, received = set[str](), set[str]()
    sliding = {slot.name for slot in slots if slot.slides}
    anchor = torch.zeros((), requires_grad=True)  # The weights are frozen, so the backward pass runs to this.

    def receive(name: str, x: Tensor, gradient: Tensor) -> None:
        received.add(name)
        statistics.add_weighted(name, x, gradient)

    def anchored(output: Tensor) -> Tensor:
        return output if output.requires_grad else output + anchor

    def on_head(name: str, module: nn.Module, args: tuple, kwargs: dict[str, Tensor], output: Tensor) -> Tensor:
        output = anchored(output)
        if first_pass:
            statistics.add_inputs(name, (*args, *kwargs.values())[0])
            if output.requires_grad:
                output.register_hook(functools.partial(statistics.add_head_gradients, name))
        return output

    def on_rows(name: str, height: int, indices: Tensor, rows: Tensor) -> Tensor:
        rows = anchored(rows)
        if first_pass and rows.requires_grad:
            rows.register_hook(functools.partial(statistics.add_lookups, name, height, indices.clone()))
        return rows

    def on_output(name: str, module: nn.Module, args: tuple, kwargs: dict[str, Tensor], output: Tensor) -> Tensor:
        output, x = anchored(output), (*args, *kwargs.values())[0]
        if first_pass:
            statistics.add_firsts(name, x.detach().flatten(1, -2).mean(1, keepdim=True) if name in sliding else x)
        if weighted and output.requires_grad:  # On copies, since a model may change either in place.
            awaited.add(name)
            return _Paired.apply(output, x.detach().clone(), functools.partial(receive, name))
        if first_pass:
            statistics.add_inputs(name, x)
            if output.requires_grad:  # It still does not where the model itself switches gradients off.
                output.register_hook(functools.partial(statistics.add_gradients, name))
        return output

    def on_block(name: str, module: nn.Module, args: tuple, output: Any) -> None:
        if (hidden := hidden_states(output)) is not None and hidden.requires_grad:
            hidden.register_hook(functools.partial(statistics.add_weighted, name, None))

    with (
        observable(model, slots),
        ExitStack() as hooks,
        fused_activations(model),
        recomputing(model),
        torch.enable_grad(),
        progress("Calibrating", sum(batch.tokens for batch in batches)) as bar,
    ):
        for slot in slots:
            hook, modules = on_output, [model.get_submodule(slot.matmul_module)]
            if isinstance(slot, EmbeddingSlot):
                hook, modules = on_head, slot.heads
                for lookup in slot.lookups:
                    hooks.enter_context(watching(lookup, functools.partial(on_rows, slot.name, len(slot.weight))))
            for module in modules:
                hooks.enter_context(module.register_forward_hook(functools.partial(hook, slot.name), with_kwargs=True))
        for block in blocks:
            hooks.enter_context(model.get_submodule(block).register_forward_hook(functools.partial(on_block, block)))
        for batch in batches:
            first_pass = True
            outputs = task.run(model, batch)
            first_pass = False
            if not outputs.rows.detach().sum().isfinite():
                raise UserError("The original model's outputs are not finite on the calibration data.")
            if outputs.rows.requires_grad:
                outputs.rows.backward(_probe(outputs))
            del outputs
            bar.update(batch.tokens)
    return [slot for slot in slots if slot.name in awaited - received]


class _Paired(torch.autograd.Function):
    """Hands on a layer's input together with the gradient at its output. A recomputed block brings that input back."""

    @staticmethod
    def forward(ctx: Any, output: Tensor, x: Tensor, receive: Callable[[Tensor, Tensor], None]) -> Tensor:
        ctx.save_for_backward(x)
        ctx.receive = receive
        return output.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        ctx.receive(*ctx.saved_tensors, gradient)
        return gradient, None, None


def _probe(outputs: Outputs) -> Tensor:
    """A random gradient at the outputs whose covariance is the curvature of the KL divergence from the original.

    For logits that is `diag(p) - p p^T`, as for a label drawn from p. Random signs on every class give the same
    mean with less noise, since a confident prediction no longer counts only on its rare misses.
    """
    rows = outputs.rows.detach()
    probe = torch.empty_like(rows)
    step = max(1, 2**20 // rows.shape[1])
    for start in range(0, len(rows), step):
        chunk = rows[start : start + step].float()
        draws = chunk.new_empty(chunk.numel() // 8 + 1, dtype=torch.int64).random_(-(2**63), None)
        signs = draws.view(torch.int8)[: chunk.numel()].view(chunk.shape).float()  # Eight from each draw.
        if outputs.are_logits:
            p = chunk.softmax(-1)
            signs = p.sqrt().copysign_(signs)
            probe[start : start + step] = signs.addcmul_(p, signs.sum(-1, keepdim=True), value=-1)
        else:
            probe[start : start + step] = torch.ones_like(chunk).copysign_(signs)
    return probe
