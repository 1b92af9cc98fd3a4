"""Random values in random places, which cost what fitted ones do."""

import torch
from torch import nn

from structsurgeon import StructuredLinear
from structsurgeon.formats.grouped import Grouped
from structsurgeon.kernels.packing import GROUP, pack_order
from structsurgeon.models.walk import find_projections
from structsurgeon.nn.cores.quantized import Quantized
from structsurgeon.nn.embedding import EmbeddingMatrix, embedding_readers
from structsurgeon.registry import MIXERS

WIDTH_SHARES = {2: 0.05, 3: 0.3, 4: 0.5, 5: 0.1, 6: 0.04, 8: 0.01}  # With scales and outliers, 4 bits a weight.
OUTLIER_SHARE = 0.001


def random_low_bit(rows, columns, dtype=torch.float32):
    picks = torch.multinomial(torch.tensor([*WIDTH_SHARES.values()]), rows, replacement=True)
    widths = torch.tensor([*WIDTH_SHARES], dtype=torch.uint8)[picks]
    codes = torch.randint(256, (rows, columns), dtype=torch.uint8) >> 8 - widths[:, None]
    scales = torch.randint(192, 208, (rows, -(-columns // GROUP)), dtype=torch.uint8) - 8 * widths[:, None]
    positions = torch.randint(rows * columns, (int(OUTLIER_SHARE * rows * columns),)).unique().int()
    column_scales, values = (torch.rand(columns) + 0.5) / columns**0.5, torch.randn(len(positions))
    return Grouped.pack(codes, widths, (scales, column_scales.to(dtype), positions, values.to(dtype)))


@torch.no_grad()
def random_mixer(name, width, depth):
    mixer = MIXERS[name].factors(width, depth)
    if hasattr(mixer, "order"):
        mixer.order = pack_order(torch.stack([torch.randperm(width) for _ in range(mixer.depth)]))
    for parameter in mixer.parameters():
        parameter.normal_(0, 0.05)
    return mixer


def random_low_bit_layer(rows, columns, depth, bias=None, dtype=torch.float32):
    form = random_low_bit(rows, columns, dtype)
    core = Quantized.holding(form)
    mixers = [random_mixer("bidiag", width, depth).to(dtype) if depth else None for width in (columns, rows)]
    return StructuredLinear(core, *mixers, bias)


def make_low_bit(model, depth):
    """Gives a dense causal model random low-bit projections and tables, in place."""
    for each in find_projections(model):
        if each.block:
            model.set_submodule(each.name, random_low_bit_layer(*each.weight.shape, depth, each.bias, model.dtype))
    sharing, head = {}, model.get_output_embeddings()
    for name, module in model.named_modules():
        if module is head or isinstance(module, nn.Embedding):
            sharing.setdefault(module.weight, {})[name] = module
    for weight, modules in sharing.items():
        layer = random_low_bit_layer(*weight.shape, depth, dtype=model.dtype)
        table = EmbeddingMatrix(layer.core, layer.in_mixer, weight.detach().mean(0))
        for name, reader in embedding_readers(modules, table).items():
            model.set_submodule(name, reader)
    return model
