"""The compiled trellis kernels, against a slow decoder that is written from the format's description alone."""

import functools
import math

import pytest
import torch
from torch.testing import assert_close

from structsurgeon.formats.trellis import Trellis
from structsurgeon.kernels import cpu
from structsurgeon.kernels.cpu import call, library
from structsurgeon.kernels.packing import CoreForm
from structsurgeon.nn.cores.quantized import Quantized
from structsurgeon.nn.embedding import EmbeddingMatrix
from structsurgeon.registry import MIXERS

from ..tiny import matrix_of, shake
from .test_kernels import instruction_set, random_paths  # noqa: F401

on_every_instruction_set = pytest.mark.usefixtures("instruction_set")
RATES = (2, 3, 4, 5, 6, 7, 8, 9, 10, 12, 16)
TOKENS = (0, 1, 2, 3, 4, 5, 7, 12, 13, 50)
DTYPES = [torch.float32, torch.bfloat16, torch.float16]


def channel_hash(i):
    h = (i + 1) * 0x9E3779B1 % 2**32
    h = (h ^ h >> 16) * 0x85EBCA6B % 2**32
    h = (h ^ h >> 13) * 0xC2B2AE35 % 2**32
    return h ^ h >> 16


def slow_butterfly(x):
    x, n = x.double(), x.shape[-1]
    hashes, half = torch.tensor([channel_hash(i) for i in range(n)]), n // 2
    for stage in range(math.ceil(math.log2(n))):
        x = x * (1 - 2 * (hashes >> 31 - stage & 1))
        a, b = x[..., :half], x[..., half : 2 * half]
        x = torch.cat([x[..., 2 * half :], torch.stack([a + b, a - b], -1).flatten(-2) / 2**0.5], -1)
    return x


@functools.cache
def butterfly_matrix(n):
    return slow_butterfly(torch.eye(n)).T


def slow_levels(planes, q):
    """(16, coded) levels less their centre, from a tile's (q, coded) bytes."""
    stream = (planes.T.reshape(-1, 1).long() >> torch.arange(7, -1, -1) & 1).flatten()
    stream = torch.cat([torch.zeros(12).long(), stream])
    ends = 12 + 8 * q * torch.arange(planes.shape[1]) + (torch.arange(1, 17) * q // 2)[:, None]
    windows = sum(stream[ends - 1 - bit] << bit for bit in range(12))
    offsets = (0, 2, 6) if q == 4 else (0, 3, 6) if q < 7 else (0, 4, 8)
    levels = sum(table[windows >> offset & 15] for table, offset in zip(call.TABLES[q].long(), offsets, strict=True))
    return levels.double() - (63.5 if q <= 10 else 127.5)


def slow_codes(form):
    """The float64 matrix that multiplies the butterfly's output."""
    codes, rates, scales, tail, _ = form.tensors
    coded, order = form.columns - tail.shape[1], sorted(range(form.rows), key=lambda row: -int(rates[row]))
    matrix = torch.zeros(form.rows, form.columns, dtype=torch.float64)
    for first in range(0, form.rows, 16):
        q, rows = int(rates[order[first]]), order[first : first + 16]
        planes, codes = codes[: q * coded].view(q, coded), codes[q * coded :]
        matrix[rows, :coded] = slow_levels(planes, q)[: len(rows)]
    if tail.numel():
        matrix[:, coded:] = tail.view(torch.float16)[..., 0]
    return matrix * ((1 + scales % 8 / 8).double() * 2.0 ** (scales.double() // 8 - 24))[:, None]


def slow_dense(form):
    return slow_codes(form) @ butterfly_matrix(form.columns) * form.tensors[4].double()


def random_trellis(rows, columns, tail=0, rates=RATES, refined=False, dtype=torch.float32):
    """The tiles take the rates in turn, and the rows are shuffled. Entries are about 1 / sqrt(columns)."""
    tiles = torch.tensor(rates).repeat(rows)[: -(-rows // 16)].sort(descending=True).values
    codes = torch.randint(256, (int(tiles.sum()) * (columns - tail),)).byte()
    row_rates = tiles.repeat_interleave(16)[:rows][torch.randperm(rows)].byte()
    tails = (20 * torch.randn(rows, 8, 1)).half().view(torch.uint8)[:, :tail].contiguous()
    column_scales = ((torch.rand(columns) + 0.5) / columns**0.5).to(dtype)
    tensors = [codes, row_rates, torch.randint(144, 160, (rows,)).byte(), tails, column_scales]
    return CoreForm("trellis", rows, columns, tensors, int(refined))


@on_every_instruction_set
@pytest.mark.parametrize("mixer", [None, "bidiag", "vardim", "capacitance", "sprugnoli"])
@torch.no_grad()
def test_a_lookup_of_a_few_rows_gives_those_of_the_dense_matrix_and_sees_changes(mixer):
    form, ids = random_trellis(40, 67, 2), torch.tensor([[39, 0], [7, 7]])
    mixer = mixer and shake(MIXERS[mixer].factors(67, 3), 0.3)
    table = EmbeddingMatrix(Quantized.holding(Trellis(*form.tensors)), mixer, torch.randn(67))
    for _ in range(2):
        dense = slow_dense(table.core.kernel_form()) @ (mixer.to_dense() if mixer else torch.eye(67)).double()
        assert_close(table.lookup(ids).double(), (dense + table.mean_row)[ids], atol=1e-4, rtol=1e-4)
        table.core.column_scales.data = table.core.column_scales * 2
    with pytest.raises(IndexError):
        table.lookup(torch.tensor([40]))


def with_tensor(form, index, tensor):
    return form._replace(tensors=[*form.tensors[:index], tensor, *form.tensors[index + 1 :]])


def inputs_for(z, form):
    """The x that the column scales and the butterfly turn into z."""
    return (z.double() @ butterfly_matrix(form.columns) / form.tensors[4]).float()


def relative_errors(found, expected):
    return (found.double() - expected).norm(dim=-1) / expected.norm(dim=-1)


@on_every_instruction_set
@pytest.mark.parametrize("refined", [0, 1, 8])
@pytest.mark.parametrize(
    ("rows", "columns", "tail", "rates"),
    [
        *((21, 131, 2, (rate,)) for rate in RATES),
        (1, 1, 0, (2,)),
        (16, 9, 8, (3,)),
        (200, 64, 0, RATES),
        (1100, 50, 1, (9, 4, 6)),
        (40, 1111, 8, (7, 12, 2)),
    ],
    ids=str,
)
def test_matmuls_equal_the_dense_matrix(rows, columns, tail, rates, refined):
    """The mixed inputs are made to lie clear of ties, so the codes that they must take are known."""
    form, coded = random_trellis(rows, columns, tail, rates, refined), columns - tail
    matrix, shape = slow_codes(form), (max(TOKENS), columns)
    coarse, rest = (35 * torch.randn(shape)).round().clamp(-126, 126), torch.rand(shape) * 0.9 - 0.45
    coarse[::5] = torch.randint(-126, 127, shape)[::5]  # too loud for sums in 16 bits
    coarse[:, coded // 2], rest[:, coded // 2] = 127, 0
    coarse[:, coded:] *= 5
    rest, scales = (rest * 254).round() / 254, (torch.rand(len(coarse), 1).double() + 0.5) / 35 / columns**0.5
    exact = scales * (coarse + rest)
    quantized = torch.cat([scales * coarse[:, :coded], exact[:, coded:]], 1)
    of_int8 = torch.where(form.tensors[1] >= (refined or 17), exact @ matrix.T, quantized @ matrix.T)
    x = inputs_for(exact, form)
    for tokens in TOKENS:
        for kind, expected in (("int8", of_int8), ("float", exact @ matrix.T)):
            with cpu.activations(kind):
                y = cpu.structured_linear(x[:tokens], core=form)
            assert_close(y.double(), expected[:tokens], atol=3e-5, rtol=1e-5)


@on_every_instruction_set
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("rows", "columns", "tail"), [(1, 1, 0), (180, 131, 3), (2100, 64, 0), (3, 9, 8)])
def test_rows_equal_the_dense_matrix(rows, columns, tail, dtype):
    form = random_trellis(rows, columns, tail, dtype=dtype)
    codes, dense = slow_codes(form), slow_dense(form)
    for picks in (torch.arange(rows), torch.randint(rows, (40,)), torch.arange(0)):
        assert_close(cpu.decode_rows(form, picks), dense[picks].to(dtype))
        assert torch.equal(cpu.decode_codes(form, picks), codes[picks].float())


@on_every_instruction_set
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("width", [1, 2, 3, 7, 16, 17, 33, 100, 576])
def test_the_butterfly_and_its_transpose(width, dtype):
    x, matrix = torch.randn(2, width, 35).to(dtype).mT, butterfly_matrix(width)
    assert_close(cpu.butterfly(x), (x.double() @ matrix.T).to(dtype))
    assert_close(cpu.butterfly(x, transposed=True), (x.double() @ matrix).to(dtype))


@on_every_instruction_set
@pytest.mark.parametrize(("rate", "columns"), [(2, 256), (8, 256), (12, 256), (16, 256), (10, 2**16), (16, 2**16)])
def test_the_largest_levels_and_activations_overflow_no_sum(rate, columns, monkeypatch):
    """One tile's bits are all zero and the other's all one. The tables give those the least and the most level."""
    tables = call.TABLES.clone()
    tables[:16] = (torch.arange(16) * torch.tensor([43, 42, 42])[:, None] // 15).byte()
    tables[12] = torch.arange(16) * 85 // 15
    monkeypatch.setattr(call, "TABLES", tables)
    form = random_trellis(32, columns, rates=(rate,))
    form = with_tensor(form, 0, torch.tensor([0, 255]).byte().repeat_interleave(rate * columns))
    form = with_tensor(form, 4, torch.ones(columns))
    z = torch.tensor([1.0, -1.0]).repeat(7)[:, None].expand(-1, columns)
    x, expected = cpu.butterfly(z, transposed=True), z.double() @ slow_codes(form).T
    for tokens in (1, 2, 14):
        assert_close(cpu.structured_linear(x[:tokens], core=form).double(), expected[:tokens], rtol=1e-5, atol=0)


@on_every_instruction_set
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("mixed", [False, True])
def test_a_whole_layer_in_each_dtype(mixed, dtype):
    form, bias = random_trellis(150, 200, 2, dtype=dtype), torch.randn(150).to(dtype)
    paths = random_paths(200, False)
    mixer = paths._replace(coefficients=paths.coefficients.to(dtype)) if mixed else None
    dense = slow_dense(form) @ matrix_of(mixer, 200) if mixed else slow_dense(form)
    for tokens in (1, 5, 38):
        x = torch.randn(1, tokens, 200).to(dtype)
        for kind, refined, error in (("int8", 0, 0.015), ("int8", 1, 1e-4), ("float", 0, 1e-6)):
            with cpu.activations(kind):
                y = cpu.structured_linear(x, mixer, form._replace(flags=refined), None, bias)
            assert y.dtype == dtype
            assert relative_errors(y, x.double() @ dense.T + bias).max() < error + torch.finfo(dtype).eps / 2


@pytest.mark.parametrize("kind", library.ACTIVATIONS)
def test_more_tokens_than_one_batch_holds(kind):
    form, x = random_trellis(40, 8192, 1, refined=True), torch.randn(301, 8192)
    with cpu.activations(kind):
        y = cpu.structured_linear(x, core=form)
    assert relative_errors(y, slow_butterfly(x * form.tensors[4]) @ slow_codes(form).T).max() < 1e-4


@on_every_instruction_set
@pytest.mark.parametrize("kind", library.ACTIVATIONS)
@pytest.mark.parametrize("refined", [False, True])
@pytest.mark.parametrize("tokens", [5, 20])
def test_what_is_not_finite_stays_so_and_spoils_no_other_token(tokens, refined, kind):
    form, x = random_trellis(60, 201, 2, (3, 8, 16), refined), torch.randn(tokens, 201)
    with cpu.activations(kind):
        clean = cpu.structured_linear(x, core=form)
        x[0, 3], x[1, 200], x[2, 64], x[3] = torch.nan, torch.inf, -torch.inf, 0
        y = cpu.structured_linear(x, core=form)
    assert not y[:3].isfinite().any() and not y[3].any() and torch.equal(y[4:], clean[4:])


@pytest.mark.parametrize("tokens", [1, 300])
def test_any_number_of_threads_gives_the_same_result(tokens):
    form, x, before, results = random_trellis(700, 500, 3), torch.randn(tokens, 500), torch.get_num_threads(), []
    try:
        for threads in (1, 5):
            torch.set_num_threads(threads)
            y = cpu.structured_linear(x, core=form)
            results.append((y, cpu.decode_rows(form, torch.arange(700)), cpu.butterfly(x)))
    finally:
        torch.set_num_threads(before)
    assert all(map(torch.equal, *results))


@on_every_instruction_set
def test_damaged_rates_and_codes_are_refused():
    form = random_trellis(40, 50, 1, (4, 6, 8))
    codes, rates = form.tensors[:2]
    swapped = rates.index_fill(0, (rates == 8).nonzero()[0], 4)
    unknown = [torch.where(rates == 4, rate, rates) for rate in (0, 1, 11, 17, 132, 255)]
    damaged = [with_tensor(form, 1, each) for each in (swapped, *unknown)]
    for each in (*damaged, with_tensor(form, 0, codes[:-1]), with_tensor(form, 0, codes.repeat(2))):
        for tokens in (1, 20):
            with pytest.raises(ValueError, match="rates are unknown"):
                cpu.structured_linear(torch.randn(tokens, 50), core=each)
        for decode in (cpu.decode_rows, cpu.decode_codes):
            with pytest.raises(ValueError, match="rates are unknown"):
                decode(each, torch.arange(1))


def test_wrong_shapes_rows_and_mixers_are_refused():
    form, x = random_trellis(20, 10, 1), torch.randn(10)
    for row in (-1, 20):
        with pytest.raises(IndexError):
            cpu.decode_rows(form, torch.tensor([0, row]))
    for tail in (9, 10):
        with pytest.raises(ValueError, match="tail columns"):
            cpu.structured_linear(x, core=with_tensor(form, 3, torch.zeros(20, tail, 2).byte()))
    for index in range(1, 5):
        with pytest.raises(ValueError, match="needs a"):
            cpu.structured_linear(x, core=with_tensor(form, index, form.tensors[index][1:]))
    with pytest.raises(ValueError, match="no output mixer"):
        cpu.structured_linear(x, core=form, out_mixer=random_paths(20, False))


def test_a_call_can_be_bound_and_sees_changed_weights():
    form, x = random_trellis(40, 50), torch.randn(50)
    prepared = cpu.Call(50, core=form)
    assert prepared.bind(form.tensors)
    form.tensors[0].random_(256)
    assert relative_errors(prepared.linear(x), slow_dense(form) @ x.double()) < 0.02
