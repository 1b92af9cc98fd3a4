from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from structsurgeon.errors import UserError
from structsurgeon.formats.grouped import Grouped
from structsurgeon.kernels.cpu import library
from structsurgeon.kernels.packing import BITS, decode_scales

from ..random_matrices import random_codes, random_form

PLANES = {2: [2], 3: [2, 1], 4: [4], 5: [4, 1], 6: [4, 2], 8: [8]}


def packed_as_documented(row, width):
    row, packed = row + [0] * (-len(row) % 8), []
    for bits in PLANES[width]:
        for group in (row[first : first + 64] for first in range(0, len(row), 64)):
            part = [0] * (len(group) * bits // 8)
            for column, code in enumerate(group):
                part[column % len(part)] |= code % 2**bits << bits * (column // len(part))
            packed += part
        row = [code >> bits for code in row]
    return packed


@pytest.mark.parametrize("columns", [1, 16, 43, 64, 128, 150])
def test_codes_have_the_documented_layout_and_round_trip(columns):
    codes, widths = random_codes(40, columns)
    matrix = Grouped.pack(codes, widths, (None, torch.ones(columns), None, None))
    rows = map(packed_as_documented, codes.tolist(), widths.tolist())
    assert matrix.codes.tolist() == [byte for row in rows for byte in row]
    assert torch.equal(matrix.unpack(torch.arange(40)), codes)


def test_every_scale_has_its_value():
    expected = [(1 + (s & 7) / 8) * 2 ** ((s >> 3) - 24) for s in range(256)]
    assert decode_scales(torch.arange(256).byte()).tolist() == expected


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("widths", "outliers"), [(BITS, 0.05), ((2,), 0)])
def test_the_reference_decodes_the_rows_asked_for(widths, outliers, dtype, monkeypatch):
    monkeypatch.setattr(library, "load", lambda: None)
    form, dense = random_form(30, 150, widths, dtype, outliers)
    Grouped.check(form)
    assert_close(form.decode(form.every_row()), dense.to(dtype))
    for rows in ([], [29], [7, 0, 7, 29, 3, 7]):
        assert_close(Grouped.decode(form, torch.tensor(rows, dtype=torch.long)), dense[rows].to(dtype))


def test_the_reference_is_differentiable():
    form, _ = random_form(5, 9, dtype=torch.float64, outliers=0.3)

    def decode(scales, values):
        return Grouped.decode(replace(form, column_scales=scales, outlier_values=values), torch.tensor([4, 1, 4]))

    assert torch.autograd.gradcheck(decode, (form.column_scales.requires_grad_(), form.outlier_values.requires_grad_()))


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("widths", lambda widths: widths.index_fill(0, torch.tensor(3), 7), "widths are not"),
        ("widths", lambda widths: widths.float(), "widths are not"),
        ("widths", lambda widths: torch.full_like(widths, 8), "codes are not"),
        ("codes", lambda codes: codes[:-1], "codes are not"),
        ("scales", lambda scales: scales[:, :1], "scales are not 2 bytes"),
        ("column_scales", lambda scales: scales / 0, "column scales"),
        ("outlier_values", lambda values: values[1:], "one 32-bit position"),
        ("outlier_values", lambda values: values / 0, "not finite"),
        ("outlier_positions", lambda positions: positions.flip(0), "do not rise"),
        ("outlier_positions", lambda positions: positions - positions[0] - 1, "do not rise"),
        ("outlier_positions", lambda positions: positions - positions[-1] + 20 * 70, "do not rise"),
    ],
)
def test_damage_is_refused(name, damage, message):
    form, _ = random_form(20, 70)
    with pytest.raises(UserError, match=message):
        Grouped.check(replace(form, **{name: damage(getattr(form, name))}))
