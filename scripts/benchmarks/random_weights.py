"""Random values in random places, which cost what fitted ones do."""

import torch
from torch import nn

from structsurgeon import StructuredLinear
from structsurgeon.formats.grouped import Grouped
from structsurgeon.formats.trellis import Trellis
from structsurgeon.kernels.packing import GROUP, pack_order
from structsurgeon.kernels.trellis_code import TILE
from structsurgeon.models.walk import find_projections
from structsurgeon.nn.cores.quantized import Quantized
from structsurgeon.nn.embedding import EmbeddingMatrix, embedding_readers
from structsurgeon.registry import MIXERS
from structsurgeon.surgery.swap import swap

WIDTH_SHARES = {2: 0.05, 3: 0.3, 4: 0.5, 5: 0.1, 6: 0.04, 8: 0.01}  # With scales and outliers, 4 bits a weight.
OUTLIER_SHARE = 0.001
RATE_SHARES = {6: 0.1, 7: 0.25, 8: 0.35, 9: 0.2, 10: 0.08, 12: 0.02}  # in half bits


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


def random_trellis_layer(rows, columns, bias=None, dtype=torch.float32):
    """Layers of one width have the same column scales, as those that read one input do."""
    picks = torch.multinomial(torch.tensor([*RATE_SHARES.values()]), -(-rows // TILE), replacement=True)
    tiles = torch.tensor([*RATE_SHARES])[picks].sort(descending=True).values
    codes = torch.randint(256, (int(tiles.sum()) * columns,), dtype=torch.uint8)
    rates = tiles.repeat_interleave(TILE)[:rows][torch.randperm(rows)].byte()
    scales, tail = torch.full((rows,), 150, dtype=torch.uint8), torch.zeros(rows, 0, 2, dtype=torch.uint8)
    matrix = Trellis(codes, rates, scales, tail, torch.full((columns,), columns**-0.5, dtype=dtype))
    return StructuredLinear(Quantized.holding(matrix), bias=bias)


def quantize_at_random(model):
    """Gives a dense causal model random 4-bit trellis projections and embeddings, in place."""
    projections = [each for each in find_projections(model) if each.block]
    swap(model, {each.name: random_trellis_layer(*each.weight.shape, each.bias, model.dtype) for each in projections})
    sharing, head = {}, model.get_output_embeddings()
    for name, module in model.named_modules():
        if module is head or isinstance(module, nn.Embedding):
            sharing.setdefault(module.weight, {})[name] = module
    for weight, modules in sharing.items():
        core = random_trellis_layer(*weight.shape, dtype=model.dtype).core
        swap(model, embedding_readers(modules, EmbeddingMatrix(core, None, weight.detach().mean(0))))
    return model
