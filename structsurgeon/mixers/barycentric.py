"""The barycentric matrix and its bidiagonal factors, in exact fractions.

Floating point will not do: in float64 the multipliers are 0.6% off at order 18, and negative at order 20.
"""

from collections.abc import Sequence
from fractions import Fraction
from math import comb

Table = list[list[Fraction]]


def barycentric_matrix(order: int) -> list[list[int]]:
    """The totally non-negative (order + 1) x (order + 1) matrix whose columns each sum to `order!`."""
    size = range(order + 1)

    def entry(i: int, j: int) -> int:
        return sum((-1) ** (i - k) * comb(order + 1, i - k) * k**j * (k + 1) ** (order - j) for k in range(i + 1))

    return [[entry(i, j) for j in size] for i in size]


def neville_table(matrix: Sequence[Sequence[int | Fraction]]) -> Table:
    """Neville elimination: the pivots on the diagonal, row multipliers below it and column multipliers above it."""
    below, upper = _eliminate([[Fraction(entry) for entry in row] for row in matrix])
    above, diagonal = _eliminate([list(column) for column in zip(*upper, strict=True)])
    size = range(len(matrix))
    return [[below[i][j] if i > j else above[j][i] if i < j else diagonal[i][i] for j in size] for i in size]


def _eliminate(rows: Table) -> tuple[Table, Table]:
    """Zero each column from the bottom up, each row by the one above it. Returns the multipliers and what is left."""
    size = len(rows)
    multipliers = [[Fraction(0)] * size for _ in rows]
    for j in range(size - 1):
        for i in range(size - 1, j, -1):
            if rows[i][j] == 0:
                continue
            if rows[i - 1][j] == 0:
                raise ValueError("Neville elimination of this matrix needs a row exchange.")
            multiplier = multipliers[i][j] = rows[i][j] / rows[i - 1][j]
            rows[i] = [entry - multiplier * above for entry, above in zip(rows[i], rows[i - 1], strict=True)]
    return multipliers, rows
