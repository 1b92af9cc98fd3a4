"""Fit the targets of a plan, one block at a time. Each finished block is a file, which a later run finds."""

import logging
from collections.abc import Mapping
from typing import NamedTuple

from torch import nn

from ..checkpoint.folder import digest
from ..kernels.linalg import fast_matmul
from ..nn.linear import StructuredLinear
from ..progress import progress
from ..report.schema import Contribution
from ..solvers.budget import Budget
from ..solvers.statistics import Statistics
from ..surgery.plan import Plan
from .final_norms import AFTER_BLOCKS
from .fitter import Fitter
from .job import Job
from .reconstruct import reconstruct, reconstructed_parts, trained_norms
from .stored import joined, restored

logger = logging.getLogger(__name__)


class Fitted(NamedTuple):
    layers: dict[str, StructuredLinear]  # on the devices and in the dtypes of the weights that they replace
    errors: dict[str, float]  # The weighted squared error, as a fraction of the weight's own.
    contribution: Contribution | None
    norms: dict[str, nn.Module]  # that block reconstruction changed

    def replacements(self, plan: Plan) -> dict[str, nn.Module]:
        return plan.replacements(self.layers) | self.norms


def fit(job: Job, plan: Plan, statistics: Statistics, budgets: Mapping[str, Budget], *, ablate: bool = True) -> Fitted:
    """With `ablate` some layers are fitted again without the mixer, to show what that is worth."""
    cache, run = job.cache, digest(statistics.folder.name, plan.key, ablate)
    in_turn = reconstructed_parts(job) if plan.recipe.resolved_effort.reconstructs else []
    blocks = [target.block for target in plan.targets] + [AFTER_BLOCKS] * (AFTER_BLOCKS in in_turn)
    files = {block: cache.fitted / f"{run}-{digest(block)}.safetensors" for block in blocks}
    # Each reconstructed block needs the one before it, so the main process takes all.
    own = [*files] * cache.is_main_process if in_turn else job.own_blocks(plan)
    own = [block for block in own if files[block] not in cache.files_read]
    left = [block for block in own if not files[block].exists()]
    if len(left) < len(own):
        logger.warning("Resuming, with %d of %d blocks fitted.", len(own) - len(left), len(own))

    with progress("Fitting" if left else None, 0) as bar, fast_matmul(exact=False):
        fitter = Fitter(job, plan, statistics, budgets, bar, ablate)
        bar.total = sum(fitter.work(target) for block in left for target in plan.within(block))
        for block in (block for block in left if block not in in_turn):
            cache.write(files[block], *joined(map(fitter.fit, plan.within(block))))
        reconstruct(fitter, files, [block for block in in_turn if block in left])
    cache.processes.wait_for_everyone()

    _, notes = stored = joined(map(cache.read, files.values()))
    layers = {target.slot.name: restored(target.slot, stored) for target in plan.targets}
    errors = {name: notes[name]["error"] for name in layers}
    return Fitted(layers, errors, fitter.contribution(notes), trained_norms(job.model, in_turn, stored))
