"""Fit one target."""

import dataclasses
import functools
from collections.abc import Mapping
from statistics import fmean
from typing import Any

import torch
from tqdm import tqdm

from ..checkpoint.folder import digest
from ..errors import UserError
from ..models.slots import EmbeddingSlot
from ..nn.embedding import EmbeddingMatrix
from ..nn.fitting import corrected_bias, fit_matrix
from ..recipes.recipe import NO_MIXER
from ..registry import CORES, FORMATS, MIXERS
from ..report.schema import Contribution
from ..solvers.budget import Budget
from ..solvers.drift import Correction
from ..solvers.statistics import Statistics
from ..surgery.plan import Plan, Target
from .job import Job
from .problems import Problems, work_of
from .stored import Stored

_MOST_ABLATED = 8


@dataclasses.dataclass
class Fitter:
    job: Job
    plan: Plan
    statistics: Statistics
    budgets: Mapping[str, Budget]
    bar: tqdm
    ablate: bool

    @functools.cached_property
    def problems(self) -> Problems:
        return Problems(self.job, self.plan, self.statistics)

    @functools.cached_property
    def ablated(self) -> dict[str, Target]:
        """The middle block and the embeddings, which are fitted with the mixer and without."""
        mixed = [target for target in self.plan.targets if self.ablate and target.recipe.mixer in MIXERS]
        middle = [target for target in mixed if target.block == mixed[len(mixed) // 2].block][:_MOST_ABLATED]
        embeddings = [target for target in mixed if isinstance(target.slot, EmbeddingSlot)]
        return {target.slot.name: target for target in (*middle, *embeddings) if self._fits_without_mixer(target)}

    def _fits_without_mixer(self, target: Target) -> bool:
        """A format with a mixer of its own can be smaller than any without."""
        budget, bare = self.budgets[target.slot.name], target.recipe.overridden(mixer=NO_MIXER)
        shape = target.slot.weight.shape
        return not bare.quantizes or FORMATS[bare.core].least_bytes(*shape, budget.dtype.itemsize) <= budget.amount

    def work(self, target: Target) -> int:
        return work_of(target) * (1 + (target.slot.name in self.ablated))

    @torch.no_grad()
    def fit(self, target: Target, correction: Correction | None = None) -> Stored:
        slot, recipe, budget = target.slot, target.recipe, self.budgets[target.slot.name]
        torch.manual_seed(int(digest(recipe.seed, slot.name), 16))  # The same in any process, and after any resume.
        problem, mean, scales = self.problems.of(target, correction)
        layer = fit_matrix(
            problem, MIXERS.get(recipe.mixer), type(target.skeleton.core), budget, recipe.resolved_effort
        )
        residual, whole = problem.weight - layer.to_dense(), float(problem.energy(problem.weight)) or 1.0
        if isinstance(slot, EmbeddingSlot) and mean is not None:
            layer = EmbeddingMatrix(layer.core, layer.in_mixer, mean, slot.zero_row, scales)
        elif slot.bias is not None:
            bias = slot.bias if correction is None else slot.bias.to(residual) + correction.bias.to(residual)
            layer.bias = corrected_bias(bias, residual, mean)
        state = layer.to("cpu", budget.dtype).state_dict()
        if not all(tensor.isfinite().all() for tensor in state.values()):
            raise UserError(f"The fitted values of {slot.name} overflow {budget.dtype}. Pass --dtype float32.")
        notes: dict[str, Any] = {"layer": layer.describe(), "error": float(problem.energy(residual)) / whole}
        del residual
        if slot.name in self.ablated:
            core = CORES[recipe.overridden(mixer=NO_MIXER).core]
            differs = any(layer.depths) or core is not type(layer.core)
            bare = problem.error(core.fit(problem, budget, recipe.resolved_effort).to_dense()) / whole if differs else 0
            notes["ratio"] = notes["error"] / bare if bare > 1e-12 else 1.0
        self.bar.update(self.work(target))
        return {f"{slot.name}.{key}": tensor.clone() for key, tensor in state.items()}, {slot.name: notes}

    def contribution(self, notes: Mapping[str, Any]) -> Contribution | None:
        """The sizes are equal where the core trades, and so can spend what the mixers leave."""
        if not self.ablated:
            return None
        equal = all(each.skeleton.core.trading_group(each.block, False) is not None for each in self.ablated.values())
        ratio = fmean(notes[name]["ratio"] for name in self.ablated)
        return Contribution(layers=[*self.ablated], error_ratio=ratio, equal_values=equal)
