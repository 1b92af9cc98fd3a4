"""Each target's problem, from its weight and its statistics."""

import dataclasses
from collections import defaultdict
from typing import NamedTuple

from torch import Tensor

from ..errors import UserError
from ..formats.base import Siblings, Traits
from ..models.slots import EmbeddingSlot
from ..nn.fitting import centred
from ..solvers.activations import head_scales
from ..solvers.drift import Correction
from ..solvers.problem import Problem
from ..solvers.statistics import Statistics
from ..surgery.plan import Plan, Target
from .job import Job


class Posed(NamedTuple):
    problem: Problem
    mean: Tensor | None  # of a projection's inputs, or of an embedding's rows, which was taken out of its weight
    scales: Tensor | None = None  # by which an output head's columns were multiplied


@dataclasses.dataclass
class Problems:
    job: Job
    plan: Plan
    statistics: Statistics
    _siblings: dict[str, Siblings | None] = dataclasses.field(default_factory=dict)  # of the latest block

    def of(self, target: Target, correction: Correction | None = None) -> Posed:
        slot, is_embedding = target.slot, isinstance(target.slot, EmbeddingSlot)
        weight = self.job.placement.to_device(slot.weight).float().contiguous()
        weight = weight.cpu() if weight.is_mps else weight  # Fitting needs float64 and `eigh`, which Apple's GPUs lack.
        moments, has_bias = self.statistics.moments(slot.name, weight.shape), slot.bias is not None
        if correction is not None:  # The original's covariance keeps half its say: it is weighted by the gradients.
            inputs = correction.inputs.to(weight)
            inputs = inputs if moments.inputs is None else (inputs + moments.inputs.to(weight)) / 2
            weight = weight + correction.weight.to(weight)
            moments = moments._replace(mean=correction.mean.cpu(), inputs=inputs)
        if is_embedding:
            problem = moments.embedding_problem(weight)
        elif target.recipe.quantizes:
            problem = moments.quantization_problem(weight, has_bias=has_bias, slides=slot.slides)
            siblings = None if correction else self._siblings_of(target)
            problem = problem._replace(
                traits=Traits(siblings=siblings, only_prefills=not self.job.model.can_generate())
            )
        else:
            problem = moments.problem(weight, has_bias=has_bias)
        if not all(matrix.sum().isfinite() for matrix in (problem.weight, problem.fisher, problem.hessian)):
            raise UserError(f"The weights or the activations of {slot.name} are not finite.")
        if not is_embedding:
            return Posed(problem, moments.mean)
        problem, mean = centred(problem, target.budget.dtype, target.mean_row and target.mean_row())
        if not target.scales_head or moments.inputs is None or moments.mean is None:
            return Posed(problem, mean)
        scales = head_scales(problem.weight, (moments.inputs.diagonal() + moments.mean.square()).to(weight))
        hessian = problem.hessian / scales / scales[:, None]
        return Posed(problem._replace(weight=problem.weight.mul_(scales), hessian=hessian), mean, scales)

    def _siblings_of(self, target: Target) -> Siblings | None:
        if target.slot.name not in self._siblings:
            groups, self._siblings = defaultdict(list), {}
            for slot, *_ in self.plan.within(target.block):
                groups[self.statistics.reads(slot.name), slot.bias is None].append(slot)
            for slots in groups.values():
                siblings = Siblings([slot.weight for slot in slots], {}) if len(slots) > 1 else None
                self._siblings |= {slot.name: siblings for slot in slots}
        return self._siblings[target.slot.name]


def work_of(target: Target) -> int:
    """Each weight is rounded once, and takes part in the factoring of H."""
    rows, columns = target.slot.weight.shape
    return rows * columns * (columns + 8192) if target.recipe.quantizes else rows * columns * (rows + columns)
