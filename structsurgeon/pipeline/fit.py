"""Fit a structured layer to each target of a plan, one block at a time."""

import logging
from collections.abc import Mapping
from statistics import fmean
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..checkpoint.folder import digest
from ..cores.base import Problem
from ..errors import UserError
from ..fitting.matrix import centred, corrected_bias, fit_matrix
from ..fitting.statistics import Statistics
from ..layer import StructuredLinear
from ..linalg import quick_products
from ..models.slots import Slot, Table
from ..progress import progress
from ..registry import CORES, MIXERS
from ..report.schema import Contribution
from ..size import Budget
from ..surgery.plan import Plan, Target
from ..table import StructuredTable
from .job import Job

logger = logging.getLogger(__name__)

_MOST_ABLATED = 8


class Fitted(NamedTuple):
    layers: dict[str, StructuredLinear]  # on the devices and in the dtypes of the weights that they replace
    errors: dict[str, float]  # The weighted squared error, as a fraction of the weight's own.
    contribution: Contribution | None


def fit(job: Job, plan: Plan, statistics: Statistics, budgets: Mapping[str, Budget], *, ablate: bool = True) -> Fitted:
    """Each finished block is a file, which a later run finds.

    With `ablate` the middle block and the tables are fitted again without the mixer, to show what that is worth.
    """
    cache, run = job.cache, digest(job.key, statistics.weighted, plan.recipe, ablate)
    files = {target.block: cache.fitted / f"{run}-{digest(target.block)}.safetensors" for target in plan.targets}
    own = [block for block in job.own_blocks(plan) if files[block] not in cache.files_read]
    left = [block for block in own if not files[block].exists()]
    if len(left) < len(own):
        logger.warning("Resuming, with %d of %d blocks fitted.", len(own) - len(left), len(own))
    mixed = [target for target in plan.targets if ablate and target.recipe.mixer in MIXERS]
    middle = mixed and mixed[len(mixed) // 2].block
    ablated = [target for target in mixed if target.block == middle][:_MOST_ABLATED]
    ablated += [target for target in mixed if isinstance(target.slot, Table) and target.block != middle]
    names = [target.slot.name for target in ablated]
    work = {t.slot.name: work_of(t) * (1 + (t.slot.name in names)) for t in plan.targets if t.block in left}
    with progress("Fitting" if left else None, sum(work.values())) as bar, quick_products(exact=False):
        for block in left:
            tensors, notes = dict[str, Tensor](), {}
            for target in (target for target in plan.targets if target.block == block):
                name = target.slot.name
                state, notes[name] = _fit_target(job, target, statistics, budgets[name], ablate=name in names)
                tensors |= {f"{name}.{key}": tensor.clone() for key, tensor in state.items()}
                bar.update(work[name])
            cache.write(files[block], tensors, notes)
    cache.processes.wait_for_everyone()

    tensors, notes = {}, {}
    for stored, noted in map(cache.read, files.values()):
        tensors, notes = tensors | stored, notes | noted
    layers = {t.slot.name: _restored(t.slot, tensors, notes[t.slot.name]["layer"]) for t in plan.targets}
    contribution = None
    if ablated:  # A core that trades can spend what the mixers leave.
        equal = all(target.skeleton.core.trading_group(target.block, False) is not None for target in ablated)
        contribution = Contribution(
            layers=names, error_ratio=fmean(notes[name]["ratio"] for name in names), equal_values=equal
        )
    return Fitted(layers, {name: notes[name]["error"] for name in layers}, contribution)


@torch.no_grad()
def _fit_target(
    job: Job, target: Target, statistics: Statistics, budget: Budget, *, ablate: bool
) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The layer's tensors, and its description and errors."""
    slot, recipe = target.slot, target.recipe
    torch.manual_seed(int(digest(recipe.seed, slot.name), 16))  # The same in any process, and after any resume.
    problem, mean = problem_of(job, target, statistics)
    choices = CORES[recipe.core], budget, recipe.resolved_effort
    layer = fit_matrix(problem, MIXERS.get(recipe.mixer), *choices)
    residual, whole = problem.weight - layer.to_dense(), float(problem.energy(problem.weight)) or 1.0
    if isinstance(slot, Table) and mean is not None:
        layer = StructuredTable(layer.core, layer.in_mixer, mean, slot.zero_row)
    elif slot.bias is not None:
        layer.bias = corrected_bias(slot.bias, residual, mean)
    state = layer.to("cpu", budget.dtype).state_dict()
    if not all(tensor.isfinite().all() for tensor in state.values()):
        raise UserError(f"The fitted values of {slot.name} overflow {budget.dtype}. Pass --dtype float32.")
    notes: dict[str, Any] = {"layer": layer.describe(), "error": float(problem.energy(residual)) / whole}
    del residual
    if ablate:
        bare = problem.error(fit_matrix(problem, None, *choices).to_dense()) / whole if any(layer.depths) else 0
        notes["ratio"] = notes["error"] / bare if bare > 1e-12 else 1.0
    return state, notes


def _restored(slot: Slot, tensors: Mapping[str, Tensor], description: dict[str, Any]) -> StructuredLinear:
    with torch.device("meta"):
        layer = slot.layer_class.rebuild(description)
    layer.load_state_dict({key: tensors[f"{slot.name}.{key}"] for key in layer.state_dict()}, assign=True)
    return layer.to(slot.weight.device)


def problem_of(job: Job, target: Target, statistics: Statistics) -> tuple[Problem, Tensor | None]:
    """And the mean: of a projection's inputs, or of a table's rows, which is then taken out of its weight."""
    slot = target.slot
    weight = job.placement.to_device(slot.weight).float().contiguous()
    weight = weight.cpu() if weight.is_mps else weight  # Fitting needs float64 and `eigh`, which Apple's GPUs lack.
    moments = statistics.moments(slot.name, weight.shape)
    low_bit, table = target.budget.unit == "bytes", isinstance(slot, Table)
    problem = moments.problem(weight, has_bias=slot.bias is not None, low_bit=low_bit, table=table, slides=slot.slides)
    if not all(matrix.sum().isfinite() for matrix in problem):
        raise UserError(f"The weights or the activations of {slot.name} are not finite.")
    return centred(problem, target.budget.dtype) if table else (problem, moments.mean)


def work_of(target: Target) -> int:
    rows, columns = target.slot.weight.shape
    return rows * columns * (columns if isinstance(target.slot, Table) else rows + columns)
