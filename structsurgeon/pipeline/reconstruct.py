"""Block reconstruction, as in BRECQ (Li et al., 2021): fit each block in turn to the original's outputs, on the
inputs that the converted model gives it."""

import copy
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ..models.walk import find_blocks
from ..surgery.plan import Target
from .block_pair import BlockPair
from .final_norms import AFTER_BLOCKS, train_final_norms
from .fitter import Fitter
from .job import Job
from .stored import Stored, restored


def reconstructed_parts(job: Job) -> list[str]:
    """The blocks in order and, if those are all that the model has, the norms after them."""
    is_whole = 0 < len(job.reconstructed) == len(find_blocks(job.model))
    return [*job.reconstructed] + [AFTER_BLOCKS] * is_whole


@torch.no_grad()
def reconstruct(fitter: Fitter, files: Mapping[str, Path], left: Sequence[str]) -> None:
    """The model goes on through a block as its file holds it, so a resumed run gives the same."""
    if not left:
        return
    job, plan, outside = fitter.job, fitter.plan, dict[str, nn.Module]()
    for target in (target for target in plan.targets if target.slot.block is None):
        outside |= target.slot.replacements(restored(target.slot, job.cache.read(files[target.block])))
    pair = BlockPair(job, fitter.statistics, outside)
    for block in job.reconstructed[: reconstructed_parts(job).index(left[-1]) + 1]:
        targets = plan.within(block)
        pair.enter(block)
        if block in left:
            job.cache.write(files[block], *_reconstruct_block(pair, targets, fitter))
        if block != left[-1]:
            tensors, notes = stored = job.cache.read(files[block]) if targets else ({}, {})
            for target in targets:
                pair.put(target, restored(target.slot, stored))
            pair.leave({name: tensors[name] for name in notes.get(block, ())})
    if AFTER_BLOCKS in left:
        job.cache.write(files[AFTER_BLOCKS], *train_final_norms(pair))


def _reconstruct_block(pair: BlockPair, targets: Sequence[Target], fitter: Fitter) -> Stored:
    """The last projection is fitted last, to take back what all before it lost. Then all are trained together."""
    last, layers, notes = pair.last_of(targets), {}, dict[str, Any]()
    for target in sorted(targets, key=lambda target: target is last):
        stored = fitter.fit(target, pair.correction(target) if target is last else None)
        layers[target.slot.name] = pair.put(target, restored(target.slot, stored))
        notes |= stored[1]
    dtypes = {target.slot.name: target.budget.dtype for target in targets}
    tensors = pair.train({layer: dtypes[name] for name, layer in layers.items()})
    notes[pair.name] = [*tensors]
    for name, layer in layers.items():
        tensors |= {f"{name}.{key}": value for key, value in layer.to("cpu", dtypes[name]).state_dict().items()}
    return tensors, notes


def trained_norms(model: nn.Module, blocks: Sequence[str], stored: Stored) -> dict[str, nn.Module]:
    """Copies of the norms that training changed, with their new values."""
    tensors, notes = stored
    changed = {name: name.rpartition(".") for block in blocks for name in notes.get(block, ())}
    norms = {owner: copy.deepcopy(model.get_submodule(owner)) for owner in {each[0] for each in changed.values()}}
    for name, (owner, _, key) in changed.items():
        norms[owner].get_parameter(key).data.copy_(tensors[name])
    return norms
