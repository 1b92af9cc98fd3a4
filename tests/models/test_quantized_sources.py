"""Codes are never taken for weights, whatever the config says."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import structsurgeon

from ..tiny import build

LAYER = "model.layers.1.mlp.up_proj"
FORMS = {
    "fp8": lambda weight: {"weight": weight.to(torch.float8_e4m3fn), "weight_scale": torch.ones(())},
    "fp8 alone": lambda weight: {"weight": weight.to(torch.float8_e5m2)},
    "int8": lambda weight: {"weight": weight.char()},
    "packed": lambda weight: {"weight": weight[:, :4].int().view(torch.uint32), "scales": torch.ones(48, 1)},
    "gptq": lambda weight: {"qweight": weight[:6].int()},
    "codes cast to floats": lambda weight: {"weight": weight.round(), "weight_scale_inv": torch.ones(1, 1)},
}


def rewrite(folder, change):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    change(tensors)
    save_file({name: each.contiguous() for name, each in tensors.items()}, folder / "model.safetensors")
    return tensors


def quantized(folder, form):
    def change(tensors):
        parts = FORMS[form](tensors.pop(f"{LAYER}.weight") * 1000)
        tensors |= {f"{LAYER}.{name}": tensor for name, tensor in parts.items()}

    build("llama").save_pretrained(folder)
    return rewrite(folder, change)


@pytest.mark.parametrize("form", FORMS)
def test_every_command_refuses_before_it_reads_weights(run, form, tokenizer, text_file, tmp_path, monkeypatch):
    quantized(tmp_path / "codes", form)
    tokenizer.save_pretrained("codes")
    monkeypatch.setattr(transformers.LlamaForCausalLM, "from_pretrained", None)
    for command in (["inspect"], ["convert"], ["evaluate", "--data", text_file]):
        error = run(*command, "codes", status=2)
        assert "is quantized" in error and LAYER in error


def test_pickled_sharded_loaded_and_published_sources_are_refused(run, hub, tmp_path):
    tensors = quantized(folder := tmp_path / "codes", "int8")
    with pytest.raises(structsurgeon.UserError, match="is quantized"):
        structsurgeon.convert(transformers.AutoModelForCausalLM.from_pretrained(folder))
    files = {file.name: file.read_bytes() for file in folder.iterdir()}
    hub.repos["tests/codes"] = {"private": False, "sha": "1" * 40, "files": files}
    assert "is quantized" in run("convert", "tests/codes", status=2)
    (folder / "model.safetensors").unlink()
    torch.save(tensors, folder / "pytorch_model-1.bin")
    index = {"weight_map": dict.fromkeys(tensors, "pytorch_model-1.bin")}
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps(index))
    assert "is quantized" in run("convert", folder, status=2)


def test_a_weight_file_that_the_config_names_is_the_one_that_is_read(run, tmp_path):
    quantized(folder := tmp_path / "codes", "fp8")
    (folder / "model.safetensors").rename(folder / "fp8.safetensors")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"transformers_weights": "fp8.safetensors"}))
    assert f"is quantized ({LAYER}" in run("convert", folder, status=2)


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.int8])
def test_a_model_that_was_quantized_in_memory_is_refused(dtype):
    layer = (model := build("llama")).get_submodule(LAYER)
    layer.weight = torch.nn.Parameter((layer.weight * 1000).to(dtype), requires_grad=False)
    with pytest.raises(structsurgeon.UserError, match=f"is quantized .{LAYER}"):
        structsurgeon.convert(model)


@pytest.mark.parametrize("part", ["text_config", "vision_config"])
def test_a_method_in_a_sub_config_is_named(run, part, tmp_path):
    build("llava").save_pretrained("both")
    config = json.loads((file := tmp_path / "both/config.json").read_text())
    config[part]["quantization_config"] = {"quant_method": "fp8"}
    file.write_text(json.dumps(config))
    assert "is quantized (fp8)" in run("convert", "both", status=2)


def test_masks_counters_and_a_models_own_scales_are_no_codes(run, tmp_path):
    build("gpt2").save_pretrained("masks")
    more = {"transformer.h.0.attn.bias": torch.ones(1, 1, 4, 4).byte(), "steps": torch.tensor(5)}
    rewrite(tmp_path / "masks", lambda tensors: tensors.update(more, logit_scale=torch.ones(())))
    transformers.ResNetModel(transformers.ResNetConfig(hidden_sizes=[32], depths=[1])).save_pretrained("counters")
    assert all(run("inspect", folder, "--json")["layers"] for folder in ("masks", "counters"))
