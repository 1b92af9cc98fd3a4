"""How a layer reaches the CPU kernel: eagerly, by its prepared call, and in a compiled graph."""

import copy
import gc
import itertools
import pickle
import weakref
from unittest.mock import patch

import pytest
import torch
import transformers
from torch._subclasses import FakeTensorMode
from torch.nn.modules.module import register_module_forward_hook
from torch.nn.utils.parametrize import register_parametrization
from torch.testing import assert_close

from structsurgeon import StructuredLinear
from structsurgeon.kernels import cpu
from structsurgeon.kernels.packing import pack_mask
from structsurgeon.nn.cores.quantized import Quantized
from structsurgeon.nn.cores.sparse import Sparse
from structsurgeon.recipes.effort import EFFORTS
from structsurgeon.registry import CORES, MIXERS
from structsurgeon.solvers.budget import Budget
from structsurgeon.solvers.problem import Problem

from ..random_matrices import random_form
from ..tiny import build, shake


def sparse(rows, columns):
    mask = torch.rand(rows, columns) < 0.5
    core = Sparse(columns, rows, int(mask.sum()))
    core.mask = pack_mask(mask)
    return core


def low_bit(rows, columns):
    form, _ = random_form(rows, columns)
    core = Quantized.holding(form)
    return core


def trellis(rows, columns):
    problem = Problem(torch.randn(rows, columns) / columns**0.5, torch.eye(rows), torch.eye(columns))
    return CORES["trellis"].fit(problem, Budget(rows * columns * 3 // 4, "bytes"), EFFORTS["fast"])


def layer_of(core, mixer=MIXERS["bidiag"], rows=24, columns=40):
    mixers = mixer.factors(columns, 2), None if core is trellis else mixer.factors(rows, 2)
    return shake(StructuredLinear(core(rows, columns), *mixers, torch.zeros(rows)))


@pytest.fixture(autouse=True)
def inference_in_float():
    with torch.no_grad(), cpu.activations("float"):
        yield


def counted(monkeypatch, name):
    calls, function = [], getattr(cpu.Call, name)
    monkeypatch.setattr(cpu.Call, name, lambda *given, **more: (calls.append(1), function(*given, **more))[1])
    return calls


with_each_core = pytest.mark.parametrize("core", [sparse, low_bit, trellis])


@with_each_core
@pytest.mark.parametrize("mixer", [m for m in MIXERS.values() if m.factors(8).kernel_form()], ids=lambda m: m.kind)
def test_a_mixer_with_a_kernel_form_is_one_call_in_eager_and_compiled_code(mixer, core, monkeypatch):
    layer, calls = layer_of(core, mixer), counted(monkeypatch, "run")
    torch.compiler.reset()
    for module in (layer, torch.compile(layer, backend="aot_eager", fullgraph=True, dynamic=True)):
        for tokens in (3, 20):
            x = torch.randn(tokens, 40)
            expected = x @ shake(layer).to_dense().T + layer.bias  # The weights change between the calls.
            calls.clear()
            assert_close(module(x), expected, atol=1e-4, rtol=1e-4)
            assert len(calls) == 1


@pytest.mark.parametrize(
    ("core", "dtype"),
    [(sparse, torch.float32), (sparse, torch.bfloat16), *itertools.product((low_bit, trellis), cpu.TYPES)],
)
def test_a_repeated_call_checks_no_weight_again(core, dtype, monkeypatch):
    layer, x = layer_of(core).to(dtype), torch.randn(40, 2).T.to(dtype)
    first, checks = layer(x), counted(monkeypatch, "__init__")
    assert torch.equal(layer(x), first) and first.dtype == dtype and not checks
    assert layer(x[0]).shape == (24,) and layer(x[:0]).shape == (0, 24)
    with pytest.raises(ValueError, match="takes 40 channels"):
        layer(x[:, 1:])


def new_data(layer):
    values = next(layer.core.parameters())
    values.data = torch.randn_like(values)


CHANGES = {
    "new data": new_data,
    "new parameter": lambda layer: setattr(layer, "bias", torch.nn.Parameter(torch.randn(24))),
    "new buffer": lambda layer: setattr(layer.in_mixer, "order", layer.in_mixer.order.flip(0)),
    "new mixer": lambda layer: setattr(layer, "in_mixer", shake(MIXERS["capacitance"].factors(40, 2))),
    "no mixer": lambda layer: setattr(layer, "out_mixer", None),
    "rounded": lambda layer: layer.bfloat16().float(),
    "parametrized": lambda layer: register_parametrization(layer.in_mixer, "coefficients", torch.nn.Tanh()),
    "adapted": lambda layer: layer.add_low_rank(torch.randn(24, 1), torch.randn(1, 40)),
}


@with_each_core
@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_repeated_call_sees_every_change_to_a_layer_and_to_its_copies(change, core):
    layer, x = layer_of(core), torch.randn(40, 2).T
    assert torch.equal(layer(x), layer(x)) and layer._call
    for changed in (shake(copy.deepcopy(layer)), shake(pickle.loads(pickle.dumps(layer))), layer):
        change(changed)
        for _ in range(2):
            assert_close(changed(x), x @ changed.to_dense().T + changed.bias, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("name", "core"),
    [
        *itertools.product(["in_mixer", "core", "out_mixer"], [sparse, low_bit]),
        ("in_mixer", trellis),
        ("core", trellis),
    ],
)
@pytest.mark.parametrize("way", ["after", "before", "global", "wrapped"])
def test_hooks_on_a_part_see_and_change_its_calls(way, name, core):
    layer, x = layer_of(core), torch.randn(2, 40)
    y, part = layer(x), layer.get_submodule(name)
    hooks = {
        "after": lambda: part.register_forward_hook(lambda module, inputs, output: 2 * output),
        "before": lambda: part.register_forward_pre_hook(lambda module, inputs: 2 * inputs[0]),
        "global": lambda: register_module_forward_hook(lambda module, _, output: output * (1 + (module is part))),
        "wrapped": lambda: patch.object(part, "forward", lambda x, forward=part.forward: 2 * forward(x)),
    }
    with hooks[way]():
        assert_close(layer(x) - layer.bias, 2 * (y - layer.bias), atol=1e-4, rtol=1e-4)
    assert torch.equal(layer(x), y)


@pytest.mark.parametrize("compiled", [False, True])
def test_an_address_that_comes_back_with_another_dtype_is_not_taken_for_the_old_tensor(compiled):
    layer, x, memory = layer_of(low_bit), torch.zeros(1, 40), bytearray(96)
    torch.compiler.reset()
    run = torch.compile(layer, backend="eager") if compiled else layer
    for dtype in (torch.float32, torch.bfloat16):
        layer.bias.data = torch.frombuffer(memory, dtype=dtype, count=24).normal_()
        assert torch.equal(run(x)[0], layer.bias.float())


def test_a_prepared_call_keeps_no_weight_alive_and_gives_way_to_gradients_and_transforms():
    layer, x = layer_of(sparse), torch.randn(2, 40)
    y = layer(x)
    assert_close(torch.vmap(layer)(x), y)
    with torch.enable_grad():
        assert layer(x).requires_grad
    with FakeTensorMode(allow_non_fake_inputs=True) as fake:
        assert layer(fake.from_tensor(x)).shape == y.shape
    storage = weakref.ref(layer.core.values.untyped_storage())
    layer.to("meta")
    gc.collect()
    assert storage() is None


def test_generate_with_a_static_cache_compiles_as_one_graph():
    model, graphs = build("llama", num_hidden_layers=1).eval(), []
    linears = [(name, module) for name, module in model.named_modules() if isinstance(module, torch.nn.Linear)]
    for at, (name, linear) in enumerate(linears):
        model.set_submodule(name, layer_of((sparse, low_bit, trellis)[at % 3], MIXERS["bidiag"], *linear.weight.shape))
    compiling = transformers.CompileConfig(
        fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph, mode=None
    )
    compiling._compile_all_devices = True
    prompt, options = torch.tensor([[5, 6, 7]]), {"min_new_tokens": 6, "max_new_tokens": 6, "do_sample": False}
    torch.compiler.reset()
    found = model.generate(prompt, cache_implementation="static", compile_config=compiling, **options)
    assert torch.equal(found, model.generate(prompt, **options))
    (graph,) = graphs
    assert sum("structured_linear" in str(node.target) for node in graph.graph.nodes) == len(linears)
