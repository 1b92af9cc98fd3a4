"""The last step of reconstruction: train the norms that follow the blocks, against the original's predictions.

What a block cannot predict of its output, it leaves out. So the converted model is too unsure, which a scale undoes.
"""

import copy
import math

import torch
from torch import Tensor

from ..measure.scores import comparable, distance
from ..models.walk import enclosing_block, own_norms
from ..solvers.descent import descend
from ..surgery.swap import swapped
from .block_pair import BlockPair
from .measure import ready_to_run
from .stored import Stored

AFTER_BLOCKS = ""  # It stands last among the names of the reconstructed blocks.
_RATE = 8e-3
_MOST_OUTPUTS = 2**24  # of a batch's outputs are compared


def train_final_norms(pair: BlockPair) -> Stored:
    """The pair has left the last block. Norms before the blocks get no gradient, and stay as they are."""
    model = pair.job.model
    names = [name for name in own_norms(model) if not enclosing_block(model, name)]
    dtypes = {name: next(model.get_submodule(name).parameters()).dtype for name in names}
    with ready_to_run(pair.job, pair.outside):
        norms = {name: copy.deepcopy(model.get_submodule(name)) for name in names}

        def loss(at: int) -> Tensor:
            with torch.no_grad():
                wanted, are_logits, _ = pair.original.result(at)
                stride = math.ceil(wanted.numel() / _MOST_OUTPUTS)
                wanted = comparable(wanted[::stride], are_logits)
            with swapped(model, {**pair.outside, **norms}):
                found = comparable(pair.converted.result(at).rows[::stride], are_logits)
            return distance(found, wanted, are_logits).mean()

        descend({norms[name]: dtypes[name] for name in names}, loss, len(pair.original.passes), _RATE)
        tensors = {
            f"{name}.{key}": value.detach().to("cpu", dtypes[name], copy=True)
            for name, norm in norms.items()
            for key, value in norm.named_parameters()
            if not torch.equal(value, model.get_parameter(f"{name}.{key}"))
        }
    return tensors, {AFTER_BLOCKS: [*tensors]}
