"""Routers, and the tensors that a half-precision model keeps in float32, come through a conversion unchanged."""

from pathlib import Path

import pytest
import torch
import transformers as tf
from safetensors.torch import load_file, save_file
from torch import nn

from structsurgeon.models.placement import Placement
from structsurgeon.recipes.recipe import Recipe
from structsurgeon.surgery.plan import make_plan

from ..tiny import GROUPED, build, outputs

SIZES = GROUPED | {"num_hidden_layers": 1, "head_dim": 8, "pad_token_id": 1}
ROUTERS = {
    "PhimoeForCausalLM": ({"num_local_experts": 8}, "mlp.router"),
    "Llama4ForCausalLM": ({"num_local_experts": 8, "intermediate_size_mlp": 48}, "feed_forward.router"),
    "HunYuanMoEV1ForCausalLM": ({"num_experts": 8}, "mlp.gate.wg"),
    "AfmoeForCausalLM": ({"num_experts": 8, "num_dense_layers": 0, "moe_intermediate_size": 16}, "mlp.router.gate"),
    "JetMoeForCausalLM": ({"num_local_experts": 8, "kv_channels": 8}, "router.layer"),
}


def targets(model, **options):
    return {target.slot.name for target in make_plan(model, Recipe(**options)).targets}


def linears(model):
    return {name for name, module in model.named_modules() if isinstance(module, nn.Linear) and ".layers." in name}


@pytest.mark.parametrize("name", ROUTERS)
def test_a_router_and_no_other_layer_stays_unless_it_is_named(name):
    (settings, router), model_class = ROUTERS[name], getattr(tf, name)
    sizes = {key: size for key, size in SIZES.items() if "kv_channels" not in settings or "head" not in key}
    model = model_class(model_class.config_class(**sizes, **settings))
    routers = {each for each in linears(model) if each.endswith(router)}
    for options in ({}, {"targets": ("*.layers.*",)}, {"core": "sparse", "mixer": "none"}):
        assert routers and linears(model) - targets(model, **options) == routers
    if all(type(model.get_submodule(each)) is nn.Linear for each in routers):  # A subclass cannot be replaced.
        assert targets(model, targets=(router,), core="sparse", mixer="none") == routers


@pytest.mark.parametrize("name", ["gate", "chooser"])
def test_a_plain_layer_beside_the_experts_is_their_router_and_a_shared_expert_is_not(name):
    model, block = build("llama", num_hidden_layers=1), nn.Module()
    block.experts = nn.ModuleList(nn.Sequential(nn.Linear(32, 16), nn.ReLU(), nn.Linear(16, 32)) for _ in range(16))
    block.shared_expert = nn.Sequential(nn.Linear(32, 16), nn.ReLU(), nn.Linear(16, 32))
    block.add_module(name, nn.Linear(32, 16))
    model.model.layers[0].mlp = block
    assert linears(model) - targets(model) == {f"model.layers.0.mlp.{name}"}


@pytest.mark.parametrize(
    ("family", "dtype", "endings"),
    [("mamba", torch.bfloat16, ("A_log", ".D")), ("mixtral", torch.float16, ("norm.weight", "moe.gate.weight"))],
)
def test_float32_tensors_are_saved_and_exported_with_all_their_digits(run, family, dtype, endings):
    build(family, num_hidden_layers=1).to(dtype).save_pretrained("source")
    tensors = {name: tensor.clone() for name, tensor in load_file("source/model.safetensors").items()}
    exact = {name: tensor + torch.rand(tensor.shape) / 9 for name, tensor in tensors.items() if name.endswith(endings)}
    assert all(any(name.endswith(ending) for name in exact) for ending in endings)
    save_file(tensors | exact, "source/model.safetensors", {"format": "pt"})
    size = Path("source/model.safetensors").stat().st_size * 6 // 10
    run("convert", "source", "--mixer", "none", "--size", size, "--out", "a")
    assert Path("a/model.safetensors").stat().st_size <= size
    run("export", "a", "--out", "b")
    original = tf.AutoModelForCausalLM.from_pretrained("source")
    for folder in "ab":
        saved, model = load_file(f"{folder}/model.safetensors"), tf.AutoModelForCausalLM.from_pretrained(folder)
        assert all(any(torch.equal(each, tensor) for each in saved.values()) for tensor in exact.values())
        assert model.dtype == dtype and (outputs(model) - outputs(original)).norm() < 0.1 * outputs(original).norm()
    assert {name: each.dtype for name, each in saved.items()} == {n: t.dtype for n, t in (tensors | exact).items()}


def test_apples_gpu_is_not_asked_for_its_free_memory():
    """Its allocator has no `getMemoryInfo`."""
    assert not Placement(torch.device("mps")).suited_to(build("gpt2")).stream
