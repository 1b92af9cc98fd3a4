"""The capacitance mixer: the inverse of a network of capacitors."""

from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.functional import softplus

from ..errors import UserError, require_choice
from ..kernels.packing import Form, Kind, pack_order, unpack_order
from ..kernels.reference import solve_pivots, widened
from . import circuit, diagnostics, sweeps
from .base import Mixer, PathFactors, SequenceMixer, inverse_softplus, require_positive
from .convolution import causal_convolution

_LEAST_GROUNDING = 1e-2
_STRONGEST_EDGE = 0.48  # Below 1/2, two edges leave a node of a path a positive capacitance of its own.
_POWER_ITERATIONS = 3


class CapacitanceFactors(PathFactors):
    """C_K^-1 ... C_1^-1, each C the capacitance matrix of a path through all channels, fitted to a weight.

    Edge i has the conductance `|edges[i]|`, and a node's own capacitance is 1 less those of its two edges.
    The edges' signs fold into one sign per channel. On a path the solve is exact, and costs O(width).
    """

    kind = "capacitance-factors"

    def __init__(self, width: int, depth: int = 1) -> None:
        super().__init__(width, depth)
        self.edges = nn.Parameter(torch.zeros(depth, width - 1))

    def kernel_form(self) -> Form:
        return Form(self.order, self.edges.clamp(-_STRONGEST_EDGE, _STRONGEST_EDGE), Kind.SOLVE)

    def gains(self) -> Tensor:
        return 1 / solve_pivots(self.kernel_form().coefficients).gather(1, unpack_order(self.order).argsort()).prod(0)

    def diagnose(self) -> dict[str, float]:
        return _diagnose(self.to_dense())

    @classmethod
    def peel(cls, columns: Tensor, small: Tensor) -> tuple[Self, Tensor]:
        """The remainder is `C @ columns`. Reweighted Newton steps lower the sweeps' loss, less `log det C`."""
        order = sweeps.correlated_order(columns)
        ordered, softness = columns[order], sweeps.SOFTNESS * small[order].square()
        edges, reduced = columns.new_zeros(len(order) - 1), ordered
        dot = torch.linalg.vecdot
        for _ in range(sweeps.ROUNDS):
            weights = torch.addcmul(softness, reduced, reduced).reciprocal_()
            # Shrinking a column by its pivot gains nothing, and log det C is about -sum(edges^2).
            shrinkage = dot(weights * reduced, reduced)
            stiffness = shrinkage[:-1] + shrinkage[1:]
            ahead, behind = weights[:-1] * ordered[1:], weights[1:] * ordered[:-1]
            slope = dot(ahead, reduced[:-1]) + dot(behind, reduced[1:]) - stiffness * edges
            curvature = dot(ahead, ordered[1:]) + dot(behind, ordered[:-1]) + stiffness
            edges = (edges + slope / curvature.clamp_min(1e-12)).clamp(-_STRONGEST_EDGE, _STRONGEST_EDGE)
            reduced = ordered.clone()
            reduced[:-1].addcmul_(edges[:, None], ordered[1:], value=-1)
            reduced[1:].addcmul_(edges[:, None], ordered[:-1], value=-1)
        return cls.holding(len(order), order=pack_order(order[None]), edges=edges[None]), reduced[order.argsort()]


class CapacitanceRecurrence(SequenceMixer):
    """h[t] = (1 - alpha) h[t-1] + alpha phi(K x[t]), with K = C^-1 B / (||C^-1 B|| + eps) and alpha = sigmoid(a).

    (..., length, in_features) -> (..., length, width). Each state has its own alpha, spread from 1/2 to 1/256.

    Args:
        in_features: the input's channels.
        width: states, which are the nodes of C's graph.
        fan_out: the nodes that each input feeds, chosen at random. These are the entries of the sparse B.
        activation: phi, "tanh" or "identity".
        **graph: the options of `Capacitance`.
    """

    kind = "capacitance-recurrence"
    nodes: Tensor

    def __init__(
        self, in_features: int, width: int, *, fan_out: int = 4, activation: str = "tanh", **graph: Any
    ) -> None:
        super().__init__(width)
        require_positive(in_features=in_features, fan_out=fan_out)
        require_choice("activation", activation, ("tanh", "identity"))
        self.in_features, self.fan_out, self.activation = in_features, fan_out, activation
        self.coupling = Capacitance(width, **graph)
        spread = (torch.arange(in_features * fan_out) + 0.5) * width / (in_features * fan_out)
        nodes = spread.to(torch.int32)[torch.randperm(in_features * fan_out)]
        self.register_buffer("nodes", nodes.view(in_features, fan_out))
        self.feeds = nn.Parameter(torch.randn(in_features, fan_out))
        self.rates = nn.Parameter(torch.logspace(-1, -8, width, base=2).logit())

    def settings(self) -> dict[str, Any]:
        own = {"in_features": self.in_features, "fan_out": self.fan_out, "activation": self.activation}
        return {**own, **self.coupling.settings()}

    def drive(self, x: Tensor) -> Tensor:
        """K x, the stateless layer: (..., in_features) -> (..., width)."""
        return (self._couple(widened(x)) / (self.norm() + 1e-6)).to(x.dtype)

    def norm(self) -> Tensor:
        """||C^-1 B||, from below, by power iteration. The start is fixed, so that every call gives the same."""
        feeds = widened(self.feeds)
        v = feeds.sum(1) + 1e-6  # B^T 1: the constant vector is the mode that C^-1 damps least.
        for _ in range(_POWER_ITERATIONS):
            v = nn.functional.normalize((self.coupling(self._couple(v))[self.nodes] * feeds).sum(1), dim=0, eps=1e-30)
        return self._couple(v).norm()

    def _couple(self, x: Tensor) -> Tensor:
        fed = (x[..., None] * self.feeds).flatten(-2)
        return self.coupling(x.new_zeros(*x.shape[:-1], self.width).index_add(-1, self.nodes.flatten().long(), fed))

    def remember(self, x: Tensor, positions: Tensor) -> Tensor:
        return self.drive(x).tanh() if self.activation == "tanh" else self.drive(x)

    def respond(self, history: Tensor, last: int) -> Tensor:
        rates = widened(self.rates)[:, None]
        lags = torch.arange(history.shape[-2], device=history.device)
        taps = rates.sigmoid() * (nn.functional.logsigmoid(-rates) * lags).exp()
        return causal_convolution(taps, widened(history).mT, last).mT.to(history.dtype).contiguous()

    def penalty(self) -> Tensor:
        return self.coupling.penalty()

    def check(self) -> None:
        if self.nodes.min() < 0 or self.nodes.max() >= self.width:
            raise UserError("an input feeds a node that does not exist")

    def diagnose(self) -> dict[str, float]:
        metrics = _diagnose(self.drive(torch.eye(self.in_features).to(self.feeds)).T)
        return {**metrics, "condition number": diagnostics.condition_number(self.coupling)}

    @classmethod
    def for_insertion(cls, width: int) -> Self:
        return cls(width, width)


class Capacitance(Mixer):
    """C^-1, for C = diag(C_i) + Laplacian(C_ij) with C_i = softplus(c_i) + 0.01 and C_ij = softplus(e_ij).

    Every entry of the matrix is positive, and it takes the vector of the C_i to the vector of ones.

    Args:
        width: channels, which are the graph's nodes.
        graph: "ring", or "grid", which is nearly square and filled row by row.
        next_nearest: add the ring's second neighbours, or the grid's diagonals.
        solver: "cholesky" (banded) or "cg" (conjugate gradients).
        groups: the C_i start in this many runs of equal values, spread from 1/2 to 2. One group starts at 1.
        disorder: the deviation of the log-normal noise on each C_i's start.
        conductance: where the C_ij start, and where `penalty` holds them.
        regularization: the weight of `penalty`.
    """

    kind = "capacitance"
    factors = CapacitanceFactors
    along_sequence = CapacitanceRecurrence

    def __init__(
        self,
        width: int,
        *,
        graph: str = "ring",
        next_nearest: bool = True,
        solver: str = "cholesky",
        groups: int = 3,
        disorder: float = 0.1,
        conductance: float = 0.5,
        regularization: float = 1e-4,
    ) -> None:
        super().__init__(width)
        require_choice("graph", graph, ("ring", "grid"))
        require_choice("solver", solver, circuit.SOLVERS)
        require_positive(groups=groups)
        if not conductance > 0:
            raise UserError(f"conductance must be above 0, not {conductance!r}.")
        self.graph, self.next_nearest, self.solver = graph, next_nearest, solver
        self.conductance, self.regularization = conductance, regularization
        levels = torch.logspace(-1, 1, groups, base=2) if groups > 1 else torch.ones(1)
        start = levels[torch.arange(width) * groups // width] * (disorder * torch.randn(width)).exp()
        self.node_logits = nn.Parameter(inverse_softplus(start - _LEAST_GROUNDING))
        edges = len(circuit.build_graph(graph, width, next_nearest, torch.device("cpu")).first)
        self.edge_logits = nn.Parameter(inverse_softplus(torch.full((edges,), float(conductance))))

    def settings(self) -> dict[str, Any]:
        names = ("width", "graph", "next_nearest", "solver", "conductance", "regularization")
        return {name: getattr(self, name) for name in names}

    def capacitances(self) -> tuple[Tensor, Tensor]:
        """The (width,) C_i and the (edges,) C_ij."""
        return softplus(widened(self.node_logits)) + _LEAST_GROUNDING, softplus(widened(self.edge_logits))

    def mix(self, x: Tensor) -> Tensor:
        graph = circuit.build_graph(self.graph, self.width, self.next_nearest, x.device)
        wide = widened(x)
        grounding, conductances = (values.to(wide.dtype) for values in self.capacitances())
        return circuit.solve(graph, self.solver, grounding, conductances, wide).to(x.dtype)

    def after(self, matrix: Tensor) -> Tensor:
        return self(matrix)  # C is symmetric.

    def penalty(self) -> Tensor:
        """Keeps the graph from falling apart or turning stiff: `regularization * sum(log(C_ij / conductance)^2)`."""
        return self.regularization * (self.capacitances()[1].clamp_min(1e-30) / self.conductance).log().square().sum()

    def diagnose(self) -> dict[str, float]:
        return _diagnose(self.to_dense())

    @classmethod
    def near_identity(cls, width: int, depth: int) -> Self:
        return cls(width, groups=1, disorder=0.0, conductance=0.02)


def _diagnose(matrix: Tensor) -> dict[str, float]:
    return {
        "effective rank": diagnostics.effective_rank(matrix),
        "correlation of nodes": diagnostics.node_correlation(matrix),
        "condition number": diagnostics.condition_number(matrix),
    }
