"""The packed forms that checkpoints store and kernels read.

Masks and orders are held as bytes, because torch.distributed cannot broadcast 16-bit integers.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..errors import UserError

GROUP, BITS = 64, (2, 3, 4, 5, 6, 8)  # Of grouped integers: the columns that share a scale, and the bit widths.


class Kind:
    """What each factor of a `Form` is. The first two are in the factor's own order of the channels."""

    PRODUCT = 0  # I + superdiagonal(c)
    SOLVE = 1  # the inverse of I - superdiagonal(c) - subdiagonal(c)
    LOWER_SERIES = 2  # Sprugnoli's T J
    UPPER_SERIES = 3  # its transpose


class Form(NamedTuple):
    """A mixer as the kernels take it: a product of factors, of which factor 0 acts first."""

    order: Tensor | None  # (depth, width, 2 or 4) bytes from `pack_order`, or None for a series
    coefficients: Tensor  # (depth, width - 1), or a series' (depth, 4): two of theta and two of h
    kind: int = Kind.PRODUCT


class CoreForm(NamedTuple):
    """A core as the kernels take it. Its `kind` picks the kernel, which knows what the `tensors` and `flags` are."""

    kind: str
    rows: int
    columns: int
    tensors: list[Tensor]
    flags: int = 0

    @property
    def floats(self) -> list[Tensor]:
        return [tensor for tensor in self.tensors if tensor.is_floating_point()]

    def empty_rows(self, rows: Tensor) -> Tensor:
        return self.floats[0].new_empty(*rows.shape, self.columns)


def sparse_form(values: Tensor, mask: Tensor, columns: int) -> CoreForm:
    return CoreForm("sparse", mask.shape[0], columns, [values, mask])


def decode_scales(scales: Tensor) -> Tensor:
    """`(1 + (s & 7) / 8) * 2**((s >> 3) - 24)` in float32: a byte s is a float's exponent and three leading digits."""
    return (8 + (scales & 7)).float() * (2 ** (scales // 8).long()).float() * 2.0**-27


def pack_order(order: Tensor) -> Tensor:
    """(..., width) indices as (..., width, 2) little-endian bytes, or 4 bytes each above 32,768 channels."""
    index_type = torch.int16 if order.shape[-1] <= 2**15 else torch.int32
    return order.to(index_type).contiguous().view(torch.uint8).unflatten(-1, (order.shape[-1], -1))


def unpack_order(packed: Tensor) -> Tensor:
    if torch.compiler.is_exporting() or torch.jit.is_tracing():  # Neither ONNX nor TorchScript reinterprets bytes.
        return (packed.long() * 256 ** torch.arange(packed.shape[-1], device=packed.device)).sum(-1)
    return packed.view(torch.int16 if packed.shape[-1] == 2 else torch.int32)[..., 0].long()


def require_permutation(packed: Tensor) -> None:
    order = unpack_order(packed)
    if not (order.sort().values == torch.arange(order.shape[-1], device=order.device)).all():
        raise UserError(f"an order does not list each of its {order.shape[-1]} channels once")


def pack_mask(mask: Tensor) -> Tensor:
    """(rows, columns) booleans as (rows, ceil(columns / 8)) bytes, with the first column in the lowest bit."""
    bits = nn.functional.pad(mask, (0, -mask.shape[1] % 8)).unflatten(1, (-1, 8))
    return (bits * _bit_values(mask.device)).sum(-1, dtype=torch.uint8)


def unpack_mask(packed: Tensor, columns: int) -> Tensor:
    return (packed[..., None] & _bit_values(packed.device)).bool().flatten(1)[:, :columns]


def _bit_values(device: torch.device) -> Tensor:
    return (2 ** torch.arange(8, device=device)).to(torch.uint8)  # The ONNX exporter takes shifted bytes for signed.
