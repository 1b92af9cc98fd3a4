"""Fit a structured layer to each target of a plan, one block at a time."""

import logging
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import torch
from torch import nn

from ..cores import CORES
from ..cores.base import Mixing, Problem, Sharing
from ..errors import UserError
from ..fitting.budget import Curve, Trial, share, through_trials
from ..fitting.projection import project
from ..fitting.statistics import Moments, Statistics
from ..layer import StructuredLinear
from ..mixers import MIXERS
from ..progress import progress
from ..structure import count_values
from ..surgery.plan import Target
from ..surgery.walk import Projection
from .placement import Placement
from .workshop import Workshop, digest

logger = logging.getLogger(__name__)

_MOST_ABLATED = 8


class Fit(NamedTuple):
    layers: dict[str, StructuredLinear]  # on the CPU, in the dtypes of the weights that they replace
    errors: dict[str, float]  # The weighted squared error, as a fraction of the weight's own.
    contribution: dict[str, Any] | None


class Fitter(NamedTuple):
    statistics: Statistics
    workshop: Workshop
    placement: Placement
    dtypes: dict[str, torch.dtype]
    trials: Mapping[str, Trial]  # The layers that have one trade values across blocks.

    def fit(
        self, targets: Sequence[Target], run: str, calibrate: Callable[[list[Projection]], None], *, ablate: bool
    ) -> Fit:
        """The processes take blocks in turn. Each finished block is a file, which a later try of `run` finds.

        With `ablate` the middle block is fitted a second time without the mixer, to show what that is worth.
        """
        team, blocks = self.workshop.team, defaultdict[Path, list[Target]](list)
        for target in targets:
            blocks[self.workshop.fitted / f"{run}-{digest(_block(target))}.safetensors"].append(target)
        own = list(blocks)[team.rank :: team.size]
        left = [file for file in own if not file.exists()]
        if len(left) < len(own):
            logger.warning("Resuming, with %d of %d blocks fitted.", len(own) - len(left), len(own))
        calibrate([target.projection for file in own for target in blocks[file]])
        team.meet()
        mixed = [target for target in targets if ablate and target.recipe.mixer in MIXERS]
        ablated = [target for target in mixed if _block(target) == _block(mixed[len(mixed) // 2])][:_MOST_ABLATED]
        names = [target.projection.name for target in ablated]
        budgets = self._budgets(targets, Sharing.MODEL) if left else {}
        work = [target for file in left for target in blocks[file]]
        with progress("Fitting", sum(_work(t) * (1 + (t.projection.name in names)) for t in work)) as bar:
            for file in left:
                self._fit_block(file, blocks[file], budgets | self._budgets(blocks[file], Sharing.BLOCK), names, bar)
        team.meet()

        layers, errors, ratios = {}, {}, []
        for file in blocks:
            tensors, notes = self.workshop.read(file)
            for name, note in notes.items():
                with torch.device("meta"):
                    layers[name] = layer = StructuredLinear.rebuild(note["layer"])
                layer.load_state_dict({key: tensors[f"{name}.{key}"] for key in layer.state_dict()}, assign=True)
                errors[name] = note["error"]
                ratios += [note["ratio"]] if name in names else []
        cores = [CORES[target.recipe.core] for target in ablated]
        equal_values = all(core.fixed_keep is None and core.mixing is not Mixing.ALL for core in cores)
        contribution = {"layers": names, "error_ratio": fmean(ratios), "equal_values": equal_values} if ratios else None
        return Fit({target.projection.name: layers[target.projection.name] for target in targets}, errors, contribution)

    @torch.no_grad()
    def _fit_block(
        self, file: Path, targets: list[Target], budgets: dict[str, int], ablated: list[str], bar: Any
    ) -> None:
        tensors, notes = dict[str, torch.Tensor](), dict[str, Any]()
        for target in targets:
            (name, *_), recipe, bias = target.projection, target.recipe, target.projection.bias
            torch.manual_seed(int(digest(recipe.seed, name), 16))  # The same in any process, and after any resume.
            problem, moments = self._problem(target)
            choices = CORES[recipe.core], budgets.get(name, target.budget), recipe.spending
            layer = project(problem, MIXERS.get(recipe.mixer), *choices)
            residual = problem.weight - layer.to_dense()
            whole = float(problem.energy(problem.weight)) or 1.0
            error = float(problem.energy(residual)) / whole
            layer.transposed = target.projection.transposed
            if bias is not None:
                shift = 0 if moments.mean is None else residual @ moments.mean.to(residual)
                layer.bias = nn.Parameter(bias.to(residual) + shift)
            state = layer.to("cpu", self.dtypes[name]).state_dict()
            if not all(tensor.isfinite().all() for tensor in state.values()):
                raise UserError(f"The fitted values of {name} overflow {self.dtypes[name]}. Pass --dtype float32.")
            tensors |= {f"{name}.{key}": tensor.clone() for key, tensor in state.items()}
            notes[name] = {"layer": layer.describe(), "error": error}
            bar.update(_work(target))
            if name in ablated:
                bare = problem.error(project(problem, None, *choices).to_dense()) / whole
                notes[name]["ratio"] = error / bare if bare > 1e-12 else 1.0
                bar.update(_work(target))
        self.workshop.write(file, tensors, notes)

    def _problem(self, target: Target) -> tuple[Problem, Moments]:
        projection = target.projection
        weight = self.placement.bring(projection.weight).float().contiguous()
        moments = self.statistics.moments(projection.name, weight.shape)
        problem = moments.problem(weight, has_bias=projection.bias is not None)
        if not all(matrix.sum().isfinite() for matrix in problem):
            raise UserError(f"The weights or the activations of {projection.name} are not finite.")
        return problem, Moments(moments.mean)

    @torch.no_grad()
    def _budgets(self, targets: Sequence[Target], sharing: Sharing) -> dict[str, int]:
        """Layers under one rule trade values. Those that the data did not reach have no common unit of error."""
        groups = defaultdict(list)
        for target in targets:
            own, name = CORES[target.recipe.core].sharing, target.projection.name
            own = Sharing.MODEL if own is Sharing.BLOCK and name in self.trials else own
            if own is sharing and self.statistics.rows_seen(name, "gradients"):
                groups[target.rule].append(target)
        budgets, traders = dict[str, int](), [group for group in groups.values() if len(group) > 1]
        total = sum(_work(target) for group in traders for target in group)
        with progress("Sharing" if total and sharing is Sharing.MODEL else None, total) as bar:
            for group in traders:
                curves = []
                for target in group:
                    curves.append(self._curve(target))
                    bar.update(_work(target))
                trials = [self.trials.get(target.projection.name) for target in group]
                shares = share(through_trials(curves, trials), sum(target.budget for target in group))
                budgets |= zip((target.projection.name for target in group), shares, strict=True)
        return budgets

    def _curve(self, target: Target) -> Curve:
        """Rising budgets, and the layer's estimated error at each."""
        mixers = count_values(target.outline) - count_values(target.outline.core)
        values, errors = CORES[target.recipe.core].error_curve(self._problem(target)[0], target.budget - mixers)
        return values + mixers, errors


def _block(target: Target) -> str:
    return target.projection.block or target.projection.name


def _work(target: Target) -> int:
    rows, columns = target.projection.weight.shape
    return rows * columns * (rows + columns)
