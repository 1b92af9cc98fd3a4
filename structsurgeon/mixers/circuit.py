"""Solve `C z = x` for `C = diag(grounding) + Laplacian(conductances)` on a sparse graph, without building C."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

_LEAST_BLOCK = 32
_MOST_ITERATIONS = 200

Solver = Callable[[Tensor], Tensor]
"""(nodes, columns) right-hand sides -> their solutions."""


class Graph(NamedTuple):
    first: Tensor  # (edges,) the two ends of each edge
    second: Tensor
    place: Tensor  # (nodes,) each node's position in an order that keeps every edge short
    bandwidth: int  # the longest edge in that order


@functools.lru_cache(maxsize=64)
def build_graph(shape: str, nodes: int, next_nearest: bool, device: torch.device) -> Graph:
    """A ring, or a nearly square grid filled row by row, whose next-nearest edges are the diagonals."""
    if shape == "ring":
        pairs = {(i, (i + step) % nodes) for i in range(nodes) for step in (1, 2)[: 1 + next_nearest]}
        place = [min(2 * i, 2 * (nodes - i) - 1) for i in range(nodes)]  # Folded in two, a ring is banded.
    else:
        side = math.isqrt(nodes - 1) + 1
        moves = ((0, 1), (1, 0), (1, 1), (1, -1))[: 2 + 2 * next_nearest]
        pairs = {(i, i + down * side + on) for i in range(nodes) for down, on in moves if 0 <= i % side + on < side}
        place = list(range(nodes))
    edges = sorted({(min(pair), max(pair)) for pair in pairs if pair[0] != pair[1] and max(pair) < nodes})
    with torch.inference_mode(False):  # The cached tensors must serve training too.
        first, second = torch.tensor(edges, dtype=torch.long, device=device).view(-1, 2).unbind(1)
        bandwidth = max((abs(place[a] - place[b]) for a, b in edges), default=1)
        return Graph(first, second, torch.tensor(place, device=device), bandwidth)


def solve(graph: Graph, method: str, grounding: Tensor, conductances: Tensor, x: Tensor) -> Tensor:
    """`C^-1` on the last axis of `x`. The gradient is one more solve, never the unrolled iterations."""
    with torch.autocast(x.device.type, enabled=False):
        solver = SOLVERS[method](graph, grounding.detach(), conductances.detach())
        z = _Solve.apply(graph, solver, grounding, conductances, x.reshape(-1, x.shape[-1]).T)
    return z.T.contiguous().view(x.shape)


class _Solve(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, graph: Graph, solver: Solver, grounding: Tensor, conductances: Tensor, x: Tensor) -> Tensor:
        z = solver(x)
        ctx.graph, ctx.solver = graph, solver
        ctx.save_for_backward(z)
        return z

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (z,), (first, second, *_) = ctx.saved_tensors, ctx.graph
        with torch.autocast(z.device.type, enabled=False):
            adjoint = ctx.solver(gradient)  # C is symmetric.
        across = (adjoint[first] - adjoint[second]) * (z[first] - z[second])
        return None, None, -(adjoint * z).sum(1), -across.sum(1), adjoint


def _diagonal(graph: Graph, grounding: Tensor, conductances: Tensor) -> Tensor:
    return grounding.index_add(0, graph.first, conductances).index_add_(0, graph.second, conductances)


def _cholesky(graph: Graph, grounding: Tensor, conductances: Tensor) -> Solver:
    """Cut into blocks as wide as its band, C is block tridiagonal, and its Cholesky factor is block bidiagonal."""
    nodes, place = len(grounding), graph.place
    size = max(graph.bandwidth, _LEAST_BLOCK)
    count = -(-nodes // size)
    ends = torch.stack([place[graph.first], place[graph.second]])
    row, column = ends.amax(0), ends.amin(0)
    # Each row of the lower triangle holds the columns of the block before its own, then those of its own.
    band = torch.eye(size).to(grounding).repeat(count, 1)
    band = torch.cat([torch.zeros_like(band), band], 1)
    band[place, place % size + size] = _diagonal(graph, grounding, conductances)
    band[row, column - (row // size - 1) * size] = -conductances
    factors: list[tuple[Tensor, Tensor]] = []
    for block in band.split(size):
        link, own = block.split(size, 1)
        if factors:
            link = torch.linalg.solve_triangular(factors[-1][1].T, link, upper=True, left=False)
        factors.append((link, torch.linalg.cholesky(own + own.tril(-1).T - link @ link.T)))

    def solver(x: Tensor) -> Tensor:
        z = x.new_zeros(count * size, x.shape[1]).index_copy_(0, place, x)
        blocks = z.view(count, size, -1)
        for k, (link, root) in enumerate(factors):
            pending = blocks[k] - link @ blocks[k - 1] if k else blocks[k]
            blocks[k] = torch.linalg.solve_triangular(root, pending, upper=False)
        for k in reversed(range(count)):
            pending = blocks[k] - factors[k + 1][0].T @ blocks[k + 1] if k + 1 < count else blocks[k]
            blocks[k] = torch.linalg.solve_triangular(factors[k][1].T, pending, upper=True)
        return z[place]

    return solver


def _conjugate_gradients(graph: Graph, grounding: Tensor, conductances: Tensor) -> Solver:
    """Preconditioned by the diagonal, and run until the residual is down to rounding."""
    diagonal = _diagonal(graph, grounding, conductances)[:, None]
    precision = torch.finfo(grounding.dtype)

    def matvec(z: Tensor) -> Tensor:
        flow = conductances[:, None] * (z[graph.first] - z[graph.second])
        return (grounding[:, None] * z).index_add_(0, graph.first, flow).index_add_(0, graph.second, -flow)

    def solver(x: Tensor) -> Tensor:
        scale = x.abs().amax(0).clamp_min(precision.tiny)
        residual = x / scale
        z, direction = torch.zeros_like(residual), residual / diagonal
        energy = (residual * direction).sum(0)
        enough = precision.eps**2 * energy
        for _ in range(_MOST_ITERATIONS):
            if not (energy > enough).any():
                return z * scale
            pushed = matvec(direction)
            step = energy / (direction * pushed).sum(0).clamp_min(precision.tiny)
            z, residual = z + step * direction, residual - step * pushed
            previous, energy = energy, (residual.square() / diagonal).sum(0)
            direction = residual / diagonal + energy / previous.clamp_min(precision.tiny) * direction
        raise ArithmeticError('Conjugate gradients did not converge on this graph. Use solver="cholesky".')

    return solver


SOLVERS = {"cholesky": _cholesky, "cg": _conjugate_gradients}
