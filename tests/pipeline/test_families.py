import copy
import re
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import structsurgeon

from ..baselines import error_ratio, inputs_from, magnitude_pruned
from ..tiny import FAMILIES, build, dense_equivalent, example, outputs, processor_for, reads, run

FIXTURES = {"text": "text_file", "image": "image_folder", "audio": "audio_folder"}


def continuation(model):
    inputs = {name: value for name, value in example(model).items() if name != "decoder_input_ids"}
    return model.generate(**inputs, max_new_tokens=4, do_sample=False)


@pytest.mark.parametrize("family", FAMILIES)
def test_converts_on_its_own_data_equals_its_dense_equivalent_reloads_and_trains(family, request, tokenizer, tmp_path):
    original = build(family)
    model, data = copy.deepcopy(original), request.getfixturevalue(FIXTURES[reads(original)])
    everything = "*" if family == "siglip" else None  # This takes in nn.MultiheadAttention's output projection.
    processor = processor_for(model, tokenizer)
    report = structsurgeon.convert(model, keep=0.5, targets=everything, data=data, tokenizer=processor)
    assert (
        report["values"]["before"] - report["values"]["after"] == original.num_parameters() - model.num_parameters() > 0
    )
    quality = report["quality"]
    assert 0 < (1 - quality["after"] if quality["metric"] == "similarity" else quality["divergence"]) < 0.7
    pruned = magnitude_pruned(original, model, 0.5)
    assert error_ratio(original, model, pruned, inputs_from(data, original, tokenizer)) < 1
    assert report["speed"]["prompt"]["after"] > 0
    if family not in ("siglip", "wavlm", "deberta", "switch"):  # These read weights, or have an idle expert.
        assert not any("never reached" in warning for warning in report["warnings"])
    dense = dense_equivalent(original, model)
    assert_close(outputs(model), outputs(dense), atol=1e-4, rtol=1e-4)

    model.save_pretrained(tmp_path)
    loaded, loading = type(model).from_pretrained(tmp_path, output_loading_info=True)
    assert not any(loading.values())
    assert torch.equal(outputs(loaded), outputs(model))
    if loaded.can_generate():
        assert torch.equal(continuation(loaded), continuation(dense))

    cores = [p for layer in report["layers"] for p in loaded.get_submodule(layer["name"]).core.parameters()]
    wanted = torch.randn_like(outputs(loaded))
    before = (run(loaded) - wanted).square().sum()
    gradients = torch.autograd.grad(before, cores, materialize_grads=True)
    assert all(gradient.any() for gradient in gradients) or family == "switch"  # An expert may get no token.
    for values, gradient in zip(cores, gradients, strict=True):
        values.data -= 1e-4 * gradient.sign()
    assert (outputs(loaded) - wanted).square().sum() < before


def test_the_manual_lists_every_family():
    manual = (Path(__file__).parents[2] / "docs/models.md").read_text()
    assert {model_class.config_class.model_type for model_class, _ in FAMILIES.values()} <= {
        *re.findall("`(.+?)`", manual)
    }


def test_a_narrow_but_sensitive_layer_is_not_starved(text, tokenizer, tmp_path):
    """Under grouped-query attention, every head reads the few values."""
    errors = []
    for rules in ("", "rules: [{targets: q_proj}, {targets: k_proj}, {targets: v_proj}, {targets: o_proj}]"):
        model = build("llama", num_key_value_heads=1, hidden_size=64, initializer_range=0.05)
        recipe = tmp_path / "recipe.yaml"
        recipe.write_text(f"targets: attention\n{rules}")
        report = structsurgeon.convert(model, keep=0.5, data=[text], tokenizer=tokenizer, patch=recipe)
        kept = {layer["name"][-6]: layer["values"] / (layer["shape"][0] * 64) for layer in report["layers"]}
        assert kept["v"] == 0.5 if rules else kept["v"] > 0.7 > 0.5 > kept["q"]
        assert report["targeted_values"]["after"] * 2 == report["targeted_values"]["before"]
        errors.append(report["quality"]["divergence"])
    assert errors[0] < errors[1]


def test_a_model_that_changes_its_own_weights_is_refused(text, tokenizer):
    with pytest.raises(structsurgeon.UserError, match="rescale_every"):
        structsurgeon.convert(build("rwkv", rescale_every=1), keep=0.5)
    model = build("gpt2")
    model.transformer.ln_f.register_forward_pre_hook(lambda module, _: module.weight.mul_(1).shape and None)
    with pytest.raises(structsurgeon.UserError, match="changes its own weights"):
        structsurgeon.convert(model, eval_data=[text], tokenizer=tokenizer, insert="before-mlp")


def test_a_layer_that_two_blocks_share_stays_shared(tmp_path):
    model = build("albert", num_hidden_layers=3)
    report = structsurgeon.convert(model, keep=0.5)
    model.save_pretrained(tmp_path)
    assert (
        len(report["layers"]) == 6 and type(model).from_pretrained(tmp_path).num_parameters() == model.num_parameters()
    )
