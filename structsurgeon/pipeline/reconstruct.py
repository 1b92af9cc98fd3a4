"""Learning: fit each block in turn to the original's outputs, on the inputs that the converted model gives it."""

import copy
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ..models.walk import find_blocks
from ..solvers.statistics import Statistics
from ..surgery.plan import Plan, Target
from .block_pair import BlockPair
from .final_norms import AFTER_BLOCKS, train_final_norms
from .job import Job
from .stored import Stored, restored


def learned_parts(job: Job) -> list[str]:
    """The blocks in order and, if those are all that the model has, the norms after them."""
    return [*job.learned, AFTER_BLOCKS] if 0 < len(job.learned) == len(find_blocks(job.model)) else [*job.learned]


@torch.no_grad()
def learn(
    job: Job,
    plan: Plan,
    statistics: Statistics,
    files: Mapping[str, Path],
    left: Sequence[str],
    fit_target: Callable[..., Stored],
) -> None:
    """The model goes on through a block as its file holds it, so a resumed run gives the same."""
    outside: dict[str, nn.Module] = {}
    for target in (target for target in plan.targets if target.slot.block is None):
        outside |= target.slot.replacements(restored(target.slot, job.cache.read(files[target.block])))
    learner = BlockPair(job, statistics, outside)
    for block in job.learned[: learned_parts(job).index(left[-1]) + 1]:
        targets = [target for target in plan.targets if target.block == block]
        learner.enter(block)
        if block in left:
            job.cache.write(files[block], *_learn_block(learner, targets, fit_target))
        if block != left[-1]:
            tensors, notes = stored = job.cache.read(files[block]) if targets else ({}, {})
            for target in targets:
                learner.put(target, restored(target.slot, stored))
            learner.leave({name: tensors[name] for name in notes.get(block, ())})
    if AFTER_BLOCKS in left:
        job.cache.write(files[AFTER_BLOCKS], *train_final_norms(learner))


def _learn_block(learner: BlockPair, targets: Sequence[Target], fit_target: Callable[..., Stored]) -> Stored:
    """The last projection is fitted last, to take back what all before it lost. Then all are trained together."""
    last, layers, notes = learner.last_of(targets), {}, dict[str, Any]()
    for target in sorted(targets, key=lambda target: target is last):
        stored = fit_target(target, learner.correction(target) if target is last else None)
        layers[target.slot.name] = learner.put(target, restored(target.slot, stored))
        notes |= stored[1]
    dtypes = {target.slot.name: target.budget.dtype for target in targets}
    tensors = learner.train({layer: dtypes[name] for name, layer in layers.items()})
    notes[learner.name] = [*tensors]
    for name, layer in layers.items():
        tensors |= {f"{name}.{key}": value for key, value in layer.to("cpu", dtypes[name]).state_dict().items()}
    return tensors, notes


def learned_norms(model: nn.Module, blocks: Sequence[str], stored: Stored) -> dict[str, nn.Module]:
    """Copies of the norms that training changed, with their new values."""
    tensors, notes = stored
    changed = {name: name.rpartition(".") for block in blocks for name in notes.get(block, ())}
    norms = {owner: copy.deepcopy(model.get_submodule(owner)) for owner in {each[0] for each in changed.values()}}
    for name, (owner, _, key) in changed.items():
        norms[owner].get_parameter(key).data.copy_(tensors[name])
    return norms
