"""Turn a converted model back into plain layers that compute the same."""

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from ..errors import UserError
from ..mixers.base import Mixer
from ..models.lowered import Lowered
from ..models.walk import find_projections
from ..nn.embedding import EmbeddingMatrix, StructuredEmbedding, StructuredHead
from ..nn.linear import StructuredLinear
from .insertion import CHILD, Insertion
from .swap import swap
from .ties import restore_ties


@torch.no_grad()
def densify(model: nn.Module) -> None:
    modules = list(model.named_modules())
    hosts = {name.removesuffix(f".{CHILD}"): module for name, module in modules if isinstance(module, Insertion)}
    for name, insertion in hosts.items():
        if not isinstance(insertion.mixer, Mixer):
            raise UserError(f"The mixer after {name} mixes along the sequence, so no dense weight can hold it.")
    restore_ties(model)
    embeddings = {module: nn.Parameter(_matrix(module)) for _, module in modules if isinstance(module, EmbeddingMatrix)}
    swap(
        model,
        {
            name: each.dense(embeddings[each.table])
            for name, each in modules
            if isinstance(each, StructuredEmbedding | StructuredHead)
        },
    )
    swap(
        model,
        {name: _dense(each) for name, each in modules if isinstance(each, StructuredLinear) and each not in embeddings},
    )
    swap(model, {name: each.dense() for name, each in modules if isinstance(each, Lowered)})
    for name, insertion in hosts.items():
        _fold(name, model.get_submodule(name), insertion)


def _matrix(layer: StructuredLinear) -> Tensor:
    dtype = layer.weight.dtype
    return layer.float().to_dense().to(dtype)


def _dense(layer: StructuredLinear) -> nn.Module:
    weight = _matrix(layer)
    with torch.device("meta"):
        sizes = layer.in_features, layer.out_features
        dense = Conv1D(*sizes[::-1]) if layer.transposed else nn.Linear(*sizes)
    dense.weight = nn.Parameter((weight.T if layer.transposed else weight).contiguous())
    dense.bias = None if layer.bias is None else nn.Parameter(layer.bias.to(weight.dtype))
    return dense


def _fold(name: str, host: nn.Module, insertion: Insertion) -> None:
    """Multiply the insertion's matrix into each projection that reads its output, and leave the insertion idle."""
    dtypes = [(parameter, parameter.dtype) for parameter in host.parameters()]
    features = insertion.mixer.width
    x = torch.randn(1, 8, features, generator=torch.Generator().manual_seed(0)).to(insertion.gate.device)
    expected, transpose = host.float()(x), insertion(torch.eye(features, device=x.device))
    insertion.gate.zero_()
    projections = find_projections(host)
    for projection in projections[: max(1, len(projections) - 1)]:  # The last of an MLP's is its way out.
        if projection.weight.shape[1] == features:
            projection.weight.copy_(projection.weight @ transpose.T)
    if not (host(x) - expected).norm() <= 1e-3 * expected.norm():
        raise UserError(f"The mixer before {name} feeds more than its first projections, so it cannot be folded in.")
    for parameter, dtype in dtypes:
        parameter.data = parameter.data.to(dtype)
    delattr(host, CHILD)
