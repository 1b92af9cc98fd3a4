"""What every mixer and every core owes, in every combination."""

import functools
import json

import pytest
import torch
from safetensors.torch import load, save
from torch.nn.functional import softplus
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from structsurgeon import StructuredLinear
from structsurgeon.nn.fitting import fit_matrix
from structsurgeon.recipes.effort import Effort
from structsurgeon.registry import CORES, FORMATS, MIXERS
from structsurgeon.solvers.budget import Budget
from structsurgeon.solvers.hessians import Moments

from ..mixers.test_capacitance import capacitance_matrix
from ..tiny import shake

pytestmark = pytest.mark.usefixtures("float_activations")

TOLERANCES = {torch.float64: 1e-10, torch.float32: 1e-5, torch.bfloat16: 4e-2, torch.float16: 5e-3}
SHAPES = [(24, 24), (42, 18), (18, 42)]


def relative(found, expected):
    return float((found.double() - expected.double()).norm() / expected.double().norm())


def correlated(rows, width):
    return torch.randn(rows, width) @ (torch.eye(width) + 0.7 * torch.eye(width)[torch.randperm(width)])


def half(core, shape):
    """Half of the parameters, or of their bytes at 16 bits."""
    return Budget(shape[0] * shape[1], "bytes") if core in FORMATS else Budget(shape[0] * shape[1] // 2)


def baseline(core, weight, bits):
    """What the plainest method of the core's kind gives, with a little less than `half` for the mixers' sake."""
    if core in FORMATS:  # Round to nearest. At these sizes the scales take much of the budget.
        top = 2 ** min(4, int(bits) - 1) - 0.5
        scales = weight.abs().amax(1, keepdim=True) / top
        return ((weight / scales).floor() + 0.5).clamp(-top, top) * scales
    if core == "lu":
        left, values, right = torch.linalg.svd(weight, full_matrices=False)
        rank = max(r for r in range(min(weight.shape)) if r * (sum(weight.shape) - r) <= 0.4 * weight.numel())
        return left[:, :rank] * values[:rank] @ right[:rank]
    if core == "diagonal":
        return weight * torch.eye(*weight.shape)
    return weight * (weight.abs() > weight.abs().quantile(0.6))


@functools.cache
def fitted(mixer, core, shape):
    torch.manual_seed(0)
    moments = Moments(None, correlated(200, shape[1]).T.cov(), correlated(200, shape[0]).T.cov())
    problem = moments.problem(correlated(*shape), has_bias=True)
    layer = fit_matrix(problem, MIXERS.get(mixer), CORES[core], half(core, shape), Effort(0, 3, 6))
    return problem, layer


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("core", CORES)
@pytest.mark.parametrize("mixer", [*MIXERS, "none"])
class TestEveryLayer:
    def test_beats_the_plainest_method_within_its_budget(self, mixer, core, shape):
        if (core, shape) == ("trellis", (18, 42)):  # It would pay for two whole tiles of 16 rows.
            shape = 16, 42
        problem, layer = fitted(mixer, core, shape)
        budget = half(core, shape)
        with torch.no_grad():
            assert problem.error(layer.to_dense()) < problem.error(baseline(core, problem.weight, layer.bits))
        assert budget.cost(layer) <= budget.amount or core == "2:4"
        assert (layer.in_mixer is None) == (layer.out_mixer is None) == (mixer == "none") or core in FORMATS
        skeleton = CORES[core].skeleton(shape, MIXERS.get(mixer), budget, Effort(0, 3, 6))
        assert type(skeleton.core) is type(layer.core)

    @pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
    def test_forward_gradients_and_reload(self, mixer, core, shape, dtype):
        start = fitted(mixer, core, shape)[1]
        description = json.loads(json.dumps({**start.describe(), "bias": True}))
        layer = StructuredLinear.rebuild(description)
        layer.load_state_dict({**start.state_dict(), "bias": torch.randn(shape[0])})
        shake(layer, 0.05).to(dtype)

        exact, again = StructuredLinear.rebuild(description).double(), StructuredLinear.rebuild(description).to(dtype)
        for copy in (exact, again):
            copy.load_state_dict(load(save(layer.state_dict())))
        x, weights = torch.randn(2, 5, shape[1]).to(dtype).requires_grad_(), torch.randn(2, 5, shape[0]).to(dtype)
        wide = x.detach().double().requires_grad_()
        expected, y = wide @ exact.to_dense().T + exact.bias, layer(x)
        with torch.no_grad():
            assert y.dtype == layer(x).dtype == layer.to_dense().dtype == dtype
            assert relative(y, expected) < TOLERANCES[dtype]
            assert relative(layer(x), expected) < TOLERANCES[dtype]
            assert torch.equal(again(x), layer(x))

        found = torch.autograd.grad(y, [x, *layer.parameters()], weights)
        wanted = torch.autograd.grad(expected, [wide, *exact.parameters()], weights.double())
        assert all(gradient.any() for gradient in wanted if gradient.numel())
        flat = [torch.cat([gradient.flatten() for gradient in gradients]) for gradients in (found, wanted)]
        assert relative(*flat) < 2 * TOLERANCES[dtype]


def spec_matrix(mixer):
    """From the formula in the class's docstring, with no use of its product."""
    one, shift = torch.eye(mixer.width).double(), torch.ones(mixer.width - 1).double().diag(-1)
    if mixer.kind == "bidiag":
        uppers = [one + softplus(b).diag(1) for b in mixer.upper]
        lowers = [one + softplus(a).diag(-1) for a in mixer.lower.flip(0)]
        return functools.reduce(torch.matmul, [*uppers, *lowers, mixer.log_scale.exp().diag()])
    if mixer.kind == "vardim":
        return functools.reduce(torch.matmul, [(a + 1e-4) * one + shift for a in softplus(mixer.theta)])
    if mixer.kind == "capacitance":
        return capacitance_matrix(mixer).inverse()
    theta, h = (  # Power series in x are polynomials in the shift.
        sum(c * shift.matrix_power(2 * k + 1) for k, c in enumerate(terms / terms.abs().sum().clamp_min(1)))
        for terms in (mixer.theta[0], mixer.h[0])
    )
    turn = (1j * theta).matrix_exp()
    return turn.imag + turn.real @ h.matrix_exp() * (-1) ** torch.arange(mixer.width)


@pytest.mark.parametrize("mixer", MIXERS.values(), ids=MIXERS)
class TestEveryMixer:
    def test_gradients_equal_finite_differences(self, mixer):
        module = shake(mixer(7)).double()
        names, values = zip(*module.named_parameters(), strict=True)

        def call(x, *values):
            return torch.func.functional_call(module, dict(zip(names, values, strict=True)), x)

        assert torch.autograd.gradcheck(call, (torch.randn(2, 7).double().requires_grad_(), *values))

    @pytest.mark.parametrize("width", [1, 2, 3, 33])
    def test_is_its_matrix_at_any_width(self, mixer, width):
        module = shake(mixer(width)).double()
        for x in (torch.randn(width).double(), torch.randn(2, 3, width).double(), torch.randn(0, width).double()):
            assert_close(module(x), x @ spec_matrix(module).T)
        with pytest.raises(ValueError, match="channels"):
            module(torch.randn(width + 1))

    def test_peeling_is_exact(self, mixer):
        weight = correlated(50, 20).double().cumsum(1)
        first, reduced = mixer.factors.peel(weight.T.contiguous(), torch.full((20, 1), 0.5).double())
        second, reduced = mixer.factors.peel(reduced, torch.full((20, 1), 0.5).double())
        joined = mixer.factors.join([first, second])
        assert relative(reduced.T, weight) > 0.05
        assert_close(reduced.T @ joined.to_dense(), weight)
        assert_close(joined.after(reduced.T), weight)
        assert_close(joined.remainder(weight), reduced.T)
        assert_close(joined.transposed().to_dense(), joined.to_dense().T)
        assert_close(joined.to_dense().det(), (torch.ones(20).double() * joined.gains()).prod())

    def test_factors_start_as_the_identity(self, mixer):
        assert_close(mixer.factors(9, 2).to_dense(), torch.eye(9))

    def test_builds_no_square_matrix(self, mixer):
        width, sizes = 2048, []

        class Watch(TorchDispatchMode):
            def __torch_dispatch__(self, func, types, args=(), kwargs=None):
                result = func(*args, **(kwargs or {}))
                sizes.extend(leaf.numel() for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor))
                return result

        modules = [mixer(width), mixer.factors(width, 2)]
        if mixer.along_sequence:
            modules.append(mixer.along_sequence.for_insertion(width))
        with Watch():
            for module in modules:
                module(torch.randn(3, width)).sum().backward()
        assert max(sizes) < width**2 / 8

    def test_diagnoses_itself(self, mixer):
        for module in (mixer(12), mixer.factors(12), *filter(None, [mixer.along_sequence])):
            figures = (module.for_insertion(12) if isinstance(module, type) else module).diagnose()
            assert figures and torch.tensor([*figures.values()]).isfinite().all()


@pytest.mark.parametrize("core", CORES)
@torch.no_grad()
def test_an_exported_layer_is_plain_torch(core):
    layer, x = fitted("bidiag", core, (24, 24))[1], torch.randn(3, 24)
    program = torch.export.export(layer, (x,))
    assert not any("structsurgeon" in str(node.target) for node in program.graph.nodes)
    assert_close(program.module()(x), x @ layer.to_dense().T)
