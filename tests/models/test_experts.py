"""Fused experts. Their own class, with its own loop over them, is the oracle."""

import copy
import json
import math
import pickle
from pathlib import Path

import pytest
import torch
import transformers as tf
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

import structsurgeon
from structsurgeon.checkpoint.loader import unmark_converted
from structsurgeon.models.experts import LoweredExperts
from structsurgeon.models.walk import find_slots
from structsurgeon.recipes.recipe import Recipe, Rule
from structsurgeon.surgery.densify import densify
from structsurgeon.surgery.lowering import observable
from structsurgeon.surgery.plan import make_plan

from ..pipeline.test_families import continuation
from ..tiny import FAMILIES, GROUPED, build, dense_equivalent, outputs, run, same_weights, shake

pytestmark = pytest.mark.usefixtures("float_activations")
EXPERTS = "model.layers.0.mlp.experts"


def one_block(family, **changes):
    """Beside the families: transposed experts with biases and a gate of their own, and ones beside a shared MLP."""
    others = {
        "gpt-oss": (tf.GptOssForCausalLM, {"num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 8}),
        "qwen2-moe": (
            tf.Qwen2MoeForCausalLM,
            {"num_experts": 4, "moe_intermediate_size": 16, "shared_expert_intermediate_size": 16},
        ),
    }
    if family in FAMILIES:
        return build(family, num_hidden_layers=1, initializer_range=0.1, **changes)
    model_class, settings = others[family]
    return shake(model_class(model_class.config_class(**GROUPED | settings | {"num_hidden_layers": 1})), 0.1).eval()


def load(folder):
    model, loading = tf.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(loading.values())
    return model


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("mixtral", {"bits": 4}),
        ("mixtral", {"core": "low-bit"}),
        ("qwen3-moe", {"bits": 4}),
        ("mixtral", {"keep": 0.5, "targets": "experts", "exclude": "experts.2.*"}),
        ("qwen3-moe", {"bits": 4, "targets": "gate_up_proj"}),
        ("gpt-oss", {"keep": 0.5, "targets": "experts.down_proj", "mixer": "none"}),
    ],
)
def test_they_equal_their_dense_equivalent_reload_generate_and_export(family, options, text, tokenizer, tmp_path):
    original = one_block(family)
    model = copy.deepcopy(original)
    report = structsurgeon.convert(model, data=[text], tokenizer=tokenizer, **options)
    assert report["recipe"]["core"] in {layer["core"] for layer in report["layers"] if EXPERTS in layer["name"]}
    converted, skipped = (
        sum(math.prod(layer["shape"]) for layer in report["layers"]),
        sum(entry["values"] for entry in report["skipped"]),
    )
    matrices = sum(each.numel() for name, each in original.named_parameters() if each.ndim > 1 and "bias" not in name)
    assert converted + skipped == matrices
    assert "targets" in options or skipped < 0.1 * matrices
    assert not any("never reached" in warning for warning in report["warnings"])
    dense = dense_equivalent(original, model)
    dense.set_experts_implementation("eager")
    assert_close(outputs(model), outputs(dense), atol=1e-4, rtol=1e-4)
    assert not torch.allclose(outputs(model), outputs(original), atol=1e-3)

    model.save_pretrained(tmp_path)
    assert (tmp_path / "model.safetensors").stat().st_size == pytest.approx(report["bytes"]["after"], 0.02)
    loaded = load(tmp_path)
    assert torch.equal(outputs(loaded), outputs(model))
    assert torch.equal(continuation(loaded), continuation(dense))
    assert same_weights(tf.AutoModel.from_pretrained(tmp_path), model.model)
    assert same_weights(pickle.loads(pickle.dumps(loaded.get_submodule(EXPERTS))), model.get_submodule(EXPERTS))

    config = json.loads((tmp_path / "config.json").read_text())
    assert config.pop("quantization_config")["format_version"] == 4
    del config["transformers_weights"]
    (tmp_path / "config.json").write_text(json.dumps(config))  # As a tool sees it that skips both keys.
    with pytest.raises(RuntimeError, match="mismatched"):
        load(tmp_path)

    unmark_converted(loaded)
    densify(loaded)
    loaded.save_pretrained(tmp_path / "dense")
    assert same_weights(load(tmp_path / "dense"), dense)


def observed(model):
    """The inputs and output gradients of each product of the experts, as calibration sees them, and the gradients
    of the embeddings."""
    slots, seen = [slot for slot in find_slots(model, embeddings=False) if slot.lowered], {}
    with observable(model, slots):
        for slot in slots:
            model.get_submodule(slot.matmul_module).register_forward_hook(
                lambda _, args, y, name=slot.name: seen.update({name.removeprefix(f"{EXPERTS}."): (args[0], y)})
            )
        logits = run(model)
    wanted = [model.get_input_embeddings().weight, *(y for _, y in seen.values())]
    upstream, *gradients = torch.autograd.grad(logits.square().sum(), wanted)
    return logits, upstream, {name: (x, g) for (name, (x, _)), g in zip(seen.items(), gradients, strict=True)}


def test_each_expert_is_observed_on_its_own_tokens_and_an_idle_one_on_its_layers():
    model, calls = one_block("mixtral"), []
    block = model.model.layers[0].mlp
    block.gate.register_forward_hook(lambda _, __, result: (*result[:2], torch.where(result[2] == 3, 0, result[2])))
    with block.experts.register_forward_pre_hook(lambda _, args: calls.append(args)):
        expected = run(model)
    logits, upstream, seen = observed(model)
    assert_close(logits, expected)
    assert_close(upstream, torch.autograd.grad(expected.square().sum(), model.get_input_embeddings().weight)[0])

    hidden, routes, _ = calls[0]
    assert torch.equal(seen["1.gate_up"][0], hidden[(routes == 1).any(1)])
    borrowed = seen["3.gate_up"][0]
    assert len(borrowed.unique(dim=0)) == 6 and (borrowed[:, None] == hidden).all(2).any(1).all()
    gate, up = (borrowed @ block.experts.gate_up_proj[3].T).chunk(2, 1)
    assert_close(seen["3.down"][0], torch.nn.functional.silu(gate) * up)
    assert all(gradient.any(1).all() for _, gradient in seen.values())


def chosen(family, **options):
    plan = make_plan(one_block(family), Recipe.of(**({} if "bits" in options else {"keep": 0.5}), **options))
    return {target.slot.name.removeprefix("model.layers.0.") for target in plan.targets}, plan


def test_keep_takes_them_only_where_they_are_named():
    experts = {f"mlp.experts.{at}.{name}" for at in range(4) for name in ("gate_up", "down")}
    for targets in [(), ("*",), ("mlp",), ("down_proj",), ("*expert*",)]:  # Each of these matches a Linear.
        names, plan = chosen("qwen2-moe", targets=targets)
        assert not names & experts
        assert (
            f"{EXPERTS}.down_proj",
            4 * 32 * 16,
            "fused experts, which --bits, --size or --targets experts converts",
        ) in plan.skipped
    for pattern in ("experts", "mlp.experts", "*.experts.*"):
        assert chosen("qwen2-moe", targets=(pattern,))[0] == experts
    assert chosen("qwen3-moe", targets=("mlp",))[0] == experts <= chosen("qwen2-moe", bits=5, targets=("mlp",))[0]
    assert not chosen("qwen2-moe", bits=5, exclude=("experts",))[0] & experts
    with pytest.raises(structsurgeon.UserError, match="has no effect"):
        chosen("mixtral", rules=(Rule(("experts",), keep=0.3),))


def test_the_commands(run, tokenizer, text_file):
    one_block("qwen3-moe").bfloat16().save_pretrained("source")
    tokenizer.save_pretrained("source")
    foretold = run("inspect", "source", "--bits=4", "--json")
    report = run(
        "convert", "source", "--bits=4", "--data", text_file, "--stream", "--effort=best", "--out=small", "--json"
    )
    assert report["bytes"]["after"] == pytest.approx(foretold["bytes"]["after"], 0.02)
    compared = run("evaluate", "small", "--against=source", "--data", text_file, "--max-tokens=512", "--json")
    assert 0 < compared["against"]["divergence"] < 0.1
    before = load_file("small/model.safetensors")
    for method, tensor in (("full", "core.column_scales"), ("lora", "low_rank.up")):
        options = ("--method", method, "--max-steps=2", "--task-weight=1", "--learning-rate=0.01")
        run("finetune", "small", "--data", text_file, "--out", method, *options)
        key = f"{EXPERTS}.1.down.{tensor}"
        assert (load_file(f"{method}/model.safetensors")[key] - before.get(key, 0)).any()
    run("export", "lora", "--out=dense")
    assert Path("dense/model.safetensors").stat().st_size == pytest.approx(report["bytes"]["before"], 0.01)
    assert (outputs(load("dense")) - outputs(load("lora"))).norm() < 0.1 * outputs(load("lora")).norm()

    del before[f"{EXPERTS}.1.down.core.scales"]
    save_file(before, "small/model.safetensors", {"format": "pt"})
    with pytest.raises(structsurgeon.UserError, match="damaged"):
        load("small")


@pytest.mark.parametrize("options", [{"bits": 4}, {"keep": 0.5}])
def test_an_idle_expert_gets_a_gradient_of_zero(options):
    """DistributedDataParallel stops where a parameter gets none."""
    model = one_block("mixtral")
    structsurgeon.convert(model, targets="experts", effort="fast", **options)
    experts = model.get_submodule(EXPERTS)
    experts(torch.randn(2, 32), torch.tensor([[0, 1], [3, 1]]), torch.rand(2, 2)).sum().backward()
    sizes = [sum(each.grad.abs().sum() for each in experts.get_submodule(at).parameters()) for at in "0123"]
    assert [size > 0 for size in sizes] == [True, True, False, True]


def test_they_compile_to_one_graph():
    model = one_block("mixtral")
    structsurgeon.convert(model, bits=4, targets="experts")
    experts = model.get_submodule(EXPERTS)
    inputs = torch.randn(3, 32), torch.tensor([[0, 1], [3, 1], [1, 0]]), torch.rand(3, 2)
    with torch.no_grad():
        assert isinstance(experts, LoweredExperts)
        assert_close(torch.compile(experts, fullgraph=True, backend="eager")(*inputs), experts(*inputs))
