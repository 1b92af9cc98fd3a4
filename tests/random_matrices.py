"""Random grouped matrices, each with the float64 matrix that the format's formula gives for it."""

import torch

from structsurgeon.formats.grouped import Grouped
from structsurgeon.kernels.packing import BITS, GROUP


def random_codes(rows, columns, widths=BITS):
    widths = torch.tensor(widths, dtype=torch.uint8)[torch.randint(len(widths), (rows,))]
    return (torch.randint(256, (rows, columns)) >> 8 - widths[:, None]).to(torch.uint8), widths


def random_form(rows, columns, widths=BITS, dtype=torch.float32, outliers=0.01):
    """Rows of every width have entries of about 1 / sqrt(columns)."""
    codes, widths = random_codes(rows, columns, widths)
    scales = torch.randint(192, 208, (rows, -(-columns // GROUP))) - 8 * widths[:, None]
    column_scales = ((torch.rand(columns) + 0.5) / columns**0.5).to(dtype)
    positions = (torch.rand(rows * columns) < outliers).nonzero()[:, 0]
    values = (4 * torch.randn(len(positions))).to(dtype)
    step = (1 + scales % 8 / 8).double() * 2.0 ** (scales // 8 - 24)
    dense = step[:, torch.arange(columns) // GROUP] * (codes - (2.0 ** widths[:, None].double() - 1) / 2)
    dense.view(-1)[positions] += values
    form = Grouped.pack(codes, widths, (scales.byte(), column_scales, positions.int(), values))
    return form, dense * column_scales


def rounded_product(x, form):
    """The product in float64, of (tokens, columns) activations that are rounded as docs/method.md says."""
    rows, columns = form.shape
    scaled = x * form.column_scales
    groups = torch.nn.functional.pad(scaled, (0, -columns % GROUP)).unflatten(1, (-1, GROUP))
    sizes = groups.abs().amax(2, keepdim=True)
    steps, eighths = sizes * (1 / 127), sizes.view(torch.int32) >> 20
    coarse = (groups.double() * (1 / steps)).round() * steps
    fine = ((groups - coarse).float().double() * (1 / (steps * (1 / 254)))).round() * (steps * (1 / 254))
    refined = sizes.view(torch.int32) > (eighths.sum(1, keepdim=True) // sizes.shape[1] + 20) << 20
    refined |= sizes.shape[1] <= 3
    outliers = torch.zeros(rows * columns).index_add(0, form.outlier_positions, form.outlier_values).view(rows, -1)
    grid = form.decode_codes(torch.arange(rows)).double()
    return (coarse + refined * fine).flatten(1)[:, :columns] @ grid.T + scaled.double() @ outliers.double().T
