"""Shard a student for FSDP."""

from collections import Counter

from accelerate import Accelerator
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from ..models.walk import find_blocks


def shard(student: nn.Module, accelerator: Accelerator) -> None:
    """Each block, and then all the rest as one group.

    Accelerate would give the embeddings and the head groups of their own, which fails where one module holds them,
    as in BERT and ViT, or where more than two share an embedding, as in T5 and BART.
    """
    plugin = accelerator.state.fsdp_plugin
    options = {
        "mp_policy": plugin.mixed_precision_policy or MixedPrecisionPolicy(),
        "offload_policy": plugin.cpu_offload,
    }
    uses = Counter(parameter for _, parameter in student.named_parameters(remove_duplicate=False))
    for parameter in uses:
        if not parameter.numel():  # FSDP cannot reduce the gradient of a core that has no outliers.
            parameter.requires_grad_(False)
    for block in find_blocks(student):
        if all(uses[parameter] == 1 for parameter in block.parameters()):
            fully_shard(block, reshard_after_forward=plugin.reshard_after_forward, **options)
    fully_shard(student, **options)
