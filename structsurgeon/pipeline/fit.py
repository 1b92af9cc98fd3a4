"""Fit a structured layer to each target of a plan, one block at a time."""

import logging
from collections.abc import Mapping
from statistics import fmean
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..checkpoint.folder import digest
from ..errors import UserError
from ..kernels.linalg import fast_matmul
from ..models.slots import EmbeddingSlot
from ..nn.cores.base import Problem
from ..nn.embedding import EmbeddingMatrix
from ..nn.fitting import centred, corrected_bias, fit_matrix
from ..nn.linear import StructuredLinear
from ..progress import progress
from ..registry import CORES, MIXERS
from ..report.schema import Contribution
from ..solvers.budget import Budget
from ..solvers.drift import Correction
from ..solvers.statistics import Statistics
from ..surgery.plan import Plan, Target
from .final_norms import AFTER_BLOCKS
from .job import Job
from .reconstruct import learn, learned_norms, learned_parts
from .stored import Stored, joined, restored

logger = logging.getLogger(__name__)

_MOST_ABLATED = 8


class Fitted(NamedTuple):
    layers: dict[str, StructuredLinear]  # on the devices and in the dtypes of the weights that they replace
    errors: dict[str, float]  # The weighted squared error, as a fraction of the weight's own.
    contribution: Contribution | None
    norms: dict[str, nn.Module]  # that learning changed

    def replacements(self, plan: Plan) -> dict[str, nn.Module]:
        return plan.replacements(self.layers) | self.norms


def fit(job: Job, plan: Plan, statistics: Statistics, budgets: Mapping[str, Budget], *, ablate: bool = True) -> Fitted:
    """Each finished block is a file, which a later run finds.

    With `ablate` the middle block and the tables are fitted again without the mixer, to show what that is worth.
    """
    cache, run = job.cache, digest(job.key, statistics.weighted, plan.recipe, ablate)
    learned = learned_parts(job) if plan.recipe.resolved_effort.learns else []
    blocks = [target.block for target in plan.targets] + [AFTER_BLOCKS] * (AFTER_BLOCKS in learned)
    files = {block: cache.fitted / f"{run}-{digest(block)}.safetensors" for block in blocks}
    # Each learned block needs the one before it, so the main process takes all.
    own = [*files] * cache.is_main_process if learned else job.own_blocks(plan)
    own = [block for block in own if files[block] not in cache.files_read]
    left = [block for block in own if not files[block].exists()]
    if len(left) < len(own):
        logger.warning("Resuming, with %d of %d blocks fitted.", len(own) - len(left), len(own))
    mixed = [target for target in plan.targets if ablate and target.recipe.mixer in MIXERS]
    middle = mixed and mixed[len(mixed) // 2].block
    ablated = [target for target in mixed if target.block == middle][:_MOST_ABLATED]
    ablated += [target for target in mixed if isinstance(target.slot, EmbeddingSlot) and target.block != middle]
    names = [target.slot.name for target in ablated]
    work = {t.slot.name: work_of(t) * (1 + (t.slot.name in names)) for t in plan.targets if t.block in left}

    def fit_target(target: Target, correction: Correction | None = None) -> Stored:
        name = target.slot.name
        state, notes = _fit_target(job, target, statistics, budgets[name], ablate=name in names, correction=correction)
        bar.update(work[name])
        return {f"{name}.{key}": tensor.clone() for key, tensor in state.items()}, {name: notes}

    with progress("Fitting" if left else None, sum(work.values())) as bar, fast_matmul(exact=False):
        for block in (block for block in left if block not in learned):
            cache.write(files[block], *joined(fit_target(target) for target in plan.targets if target.block == block))
        if learning := [block for block in learned if block in left]:
            learn(job, plan, statistics, files, learning, fit_target)
    cache.processes.wait_for_everyone()

    _, notes = stored = joined(map(cache.read, files.values()))
    layers = {target.slot.name: restored(target.slot, stored) for target in plan.targets}
    contribution = None
    if ablated:  # A core that trades can spend what the mixers leave.
        equal = all(target.skeleton.core.trading_group(target.block, False) is not None for target in ablated)
        contribution = Contribution(
            layers=names, error_ratio=fmean(notes[name]["ratio"] for name in names), equal_values=equal
        )
    return Fitted(
        layers, {name: notes[name]["error"] for name in layers}, contribution, learned_norms(job.model, learned, stored)
    )


@torch.no_grad()
def _fit_target(
    job: Job, target: Target, statistics: Statistics, budget: Budget, *, ablate: bool, correction: Correction | None
) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The layer's tensors, and its description and errors."""
    slot, recipe = target.slot, target.recipe
    torch.manual_seed(int(digest(recipe.seed, slot.name), 16))  # The same in any process, and after any resume.
    problem, mean = problem_of(job, target, statistics, correction)
    choices = CORES[recipe.core], budget, recipe.resolved_effort
    layer = fit_matrix(problem, MIXERS.get(recipe.mixer), *choices)
    residual, whole = problem.weight - layer.to_dense(), float(problem.energy(problem.weight)) or 1.0
    if isinstance(slot, EmbeddingSlot) and mean is not None:
        layer = EmbeddingMatrix(layer.core, layer.in_mixer, mean, slot.zero_row)
    elif slot.bias is not None:
        bias = slot.bias if correction is None else slot.bias.to(residual) + correction.bias.to(residual)
        layer.bias = corrected_bias(bias, residual, mean)
    state = layer.to("cpu", budget.dtype).state_dict()
    if not all(tensor.isfinite().all() for tensor in state.values()):
        raise UserError(f"The fitted values of {slot.name} overflow {budget.dtype}. Pass --dtype float32.")
    notes: dict[str, Any] = {"layer": layer.describe(), "error": float(problem.energy(residual)) / whole}
    del residual
    if ablate:
        bare = problem.error(fit_matrix(problem, None, *choices).to_dense()) / whole if any(layer.depths) else 0
        notes["ratio"] = notes["error"] / bare if bare > 1e-12 else 1.0
    return state, notes


def problem_of(
    job: Job, target: Target, statistics: Statistics, correction: Correction | None = None
) -> tuple[Problem, Tensor | None]:
    """And the mean: of a projection's inputs, or of a table's rows, which is then taken out of its weight."""
    slot = target.slot
    weight = job.placement.to_device(slot.weight).float().contiguous()
    weight = weight.cpu() if weight.is_mps else weight  # Fitting needs float64 and `eigh`, which Apple's GPUs lack.
    moments = statistics.moments(slot.name, weight.shape)
    if correction is not None:  # The original's covariance keeps half its say, since it is weighted by the gradients.
        inputs = correction.inputs.to(weight)
        inputs = inputs if moments.inputs is None else (inputs + moments.inputs.to(weight)) / 2
        weight, moments = (
            weight + correction.weight.to(weight),
            moments._replace(mean=correction.mean.cpu(), inputs=inputs),
        )
    low_bit, table = target.budget.unit == "bytes", isinstance(slot, EmbeddingSlot)
    problem = moments.problem(weight, has_bias=slot.bias is not None, low_bit=low_bit, table=table, slides=slot.slides)
    if not all(matrix.sum().isfinite() for matrix in problem):
        raise UserError(f"The weights or the activations of {slot.name} are not finite.")
    return centred(problem, target.budget.dtype) if table else (problem, moments.mean)


def work_of(target: Target) -> int:
    rows, columns = target.slot.weight.shape
    return rows * columns * (columns if isinstance(target.slot, EmbeddingSlot) else rows + columns)
