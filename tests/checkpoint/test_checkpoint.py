import functools
import json
import shutil
import subprocess
import sys

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

import structsurgeon
from structsurgeon import UserError

from ..tiny import build, example, outputs

LAYER = "transformer.h.0.mlp.c_fc"
pruned_and_quantized = pytest.mark.parametrize("model", ["sparse", "trellis"], indirect=True)


@pytest.fixture
def model(request, tmp_path):
    model = build("gpt2")
    structsurgeon.convert(model, core=getattr(request, "param", "sparse"))
    model.save_pretrained(tmp_path)
    return model


def test_stock_transformers_refuses_replaced_and_inserted_models(model, tmp_path):
    structsurgeon.convert(quantized := build("gpt2"))
    quantized.save_pretrained(tmp_path / "quantized")
    inserted = build("llama")
    structsurgeon.convert(inserted, insert="before-mlp")
    inserted.save_pretrained(tmp_path / "inserted")
    structsurgeon.convert(both := build("clip"), effort="fast")
    both.save_pretrained(tmp_path / "both")
    program = """
import sys, transformers
for folder, loader in zip(sys.argv[1:], [transformers.AutoModel] * 3 + [transformers.CLIPTextModel]):
    try:
        loader.from_pretrained(folder, ignore_mismatched_sizes=True)
    except ValueError as error:
        print("import structsurgeon" in str(error))
"""
    folders = tmp_path, tmp_path / "quantized", tmp_path / "inserted", tmp_path / "both"
    result = subprocess.run([sys.executable, "-c", program, *folders], capture_output=True)
    assert result.stdout.split() == [b"True"] * 4


@pruned_and_quantized
def test_loads_with_another_head_and_saves_again(model, tmp_path):
    base = transformers.AutoModel.from_pretrained(tmp_path)
    assert torch.equal(outputs(base), outputs(model.transformer))
    base.save_pretrained(tmp_path / "base")
    assert torch.equal(outputs(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base")), outputs(model))


@pruned_and_quantized
def test_loads_sharded_and_offloaded(model, tmp_path):
    model.save_pretrained(tmp_path / "shards", max_shard_size="20kB")
    device_map = dict.fromkeys(["lm_head", *(f"transformer.{name}" for name in ("wte", "wpe", "ln_f", "h.0"))], "cpu")
    loaded = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path / "shards", device_map={**device_map, "transformer.h.1": "disk"}, offload_folder=tmp_path / "offload"
    )
    assert_close(outputs(loaded), outputs(model))


@pruned_and_quantized
def test_a_loaded_model_casts_copies_and_runs_under_autocast(model, tmp_path):
    loaded, expected = transformers.AutoModelForCausalLM.from_pretrained(tmp_path), outputs(model)
    with torch.inference_mode():
        assert torch.equal(loaded(**example(loaded)).logits, expected)
    with torch.autocast("cpu"):
        assert_close(outputs(loaded).float(), expected, atol=0.02, rtol=0)
    assert_close(outputs(loaded.half()).float(), expected, atol=0.01, rtol=0)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda tensors: tensors.pop(f"{LAYER}.in_mixer.coefficients"), "in_mixer.coefficients is missing"),
        (lambda tensors: tensors.pop(f"{LAYER}.core.mask"), "core.mask is missing"),
        (lambda tensors: tensors.pop("transformer.ln_f.weight"), "ln_f.weight is missing"),
        (lambda tensors: tensors[f"{LAYER}.core.mask"][0].fill_(255), "mask does not mark"),
        (lambda tensors: tensors[f"{LAYER}.core.values"][0].fill_(torch.nan), "not finite"),
        (lambda tensors: tensors[f"{LAYER}.out_mixer.order"][0, 0].fill_(99), "channels once"),
        (lambda tensors: tensors[f"{LAYER}.bias"][0].fill_(torch.inf), "c_fc.bias are not finite"),
        (lambda tensors: tensors["transformer.wte.weight"][5, 5].fill_(torch.nan), "wte.weight are not finite"),
    ],
)
def test_damage_is_found_at_loading(model, tmp_path, damage, message):
    tensors = {name: tensor.clone() for name, tensor in load_file(tmp_path / "model.safetensors").items()}
    damage(tensors)
    save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    with pytest.raises(UserError, match=message):
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path)


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        (["format_version"], 99, "Upgrade structsurgeon"),
        (["layers", LAYER, "in_mixer", "depth"], 10**9, "depth of 1,000,000,000, and the limit is 64"),
        (["layers", LAYER, "in_mixer", "depth"], -1, "depth of -1"),
        (["layers", LAYER, "in_mixer", "depth"], 40, "wrong shape"),
        (["layers", LAYER, "out_mixer", "width"], 10**12, "do not fit"),
        (["layers", LAYER, "core", "kept"], 10**10, "do not fit"),
        (["layers", LAYER, "core", "kind"], "future", "no core of kind 'future'"),
        (["layers", LAYER, "low_rank"], 10**10, "do not fit"),
        (["layers", LAYER, "in_mixer"], None, "no place for"),
        (["layers", "transformer.h.0.attn.c_attn", "bias"], False, "no place for .*c_attn.bias"),
        (["layers", "transformer.h.0.attn.c_proj", "transposed"], False, "transposed"),
        (["guard"], "transformer.ln_f.absent", "malformed"),
        (["layers", LAYER], {}, "malformed"),
        (["insertions", LAYER], {"kind": "capacitance", "width": 10**6}, "no such width"),
    ],
)
def test_a_config_that_cannot_be_right_is_refused(model, tmp_path, path, value, message):
    assert_config_is_refused(tmp_path, path, value, message)


@pytest.mark.parametrize("model", ["trellis"], indirect=True)
@pytest.mark.parametrize(
    ("setting", "value", "message"),
    [
        ("planes", 10**5, "more codes or columns"),
        ("planes", 17, "wrong shape"),
        ("planes", -1, "the least is 0"),
        ("tail", 9, "more codes or columns"),
        ("tail", 1, "wrong shape"),
        ("tail", -1, "the least is 0"),
        ("checksum", "00000000", "checksum"),
        ("kind", "low-bit", "malformed"),
    ],
)
def test_a_trellis_core_that_cannot_be_right_is_refused(model, tmp_path, setting, value, message):
    assert_config_is_refused(tmp_path, ["layers", LAYER, "core", setting], value, message)


def assert_config_is_refused(tmp_path, path, value, message):
    config = json.loads((tmp_path / "config.json").read_text())
    functools.reduce(dict.get, path[:-1], config["quantization_config"])[path[-1]] = value
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(UserError, match=message):
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path)


@pruned_and_quantized
@torch.no_grad()
def test_padding_changes_no_real_token(model):
    ids = example(model)["input_ids"]
    mask = (torch.arange(12) < torch.tensor([[12], [7]])).long()
    assert_close(model(ids, attention_mask=mask).logits[1, :7], model(ids[1:, :7]).logits[0])


def test_truncated_weights_are_called_so(run, model, tmp_path):
    file = tmp_path / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-100])
    assert "cut short" in run("export", tmp_path, "--out", "dense", status=2)


@pytest.mark.parametrize(
    "content",
    ["{", "[1]", '{"accuracy": 0.9}', '{"source": "a", "recipe": {}, "layers": 3}', "[" * 100_000],
    ids=lambda content: content[:20],
)
def test_another_tools_report_is_named(run, model, tmp_path, content):
    (tmp_path / "report.json").write_text(content)
    assert "report.json is damaged, or another tool's" in run("export", tmp_path, "--out", "dense", status=2)


def test_a_damaged_tokenizer_or_record_is_named(run, checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint, tmp_path / "copy")
    (folder / "tokenizer.json").write_text("{")
    assert "cut short or damaged" in run("export", folder, "--out", "dense", status=2)
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"]["recipe"] = 3
    (folder / "config.json").write_text(json.dumps(config))
    assert "source or recipe" in run("bench", folder, status=2)


def test_an_original_that_is_not_finite_is_refused(text, tokenizer):
    model = build("gpt2")
    model.transformer.ln_f.weight.data[0] = torch.nan
    with pytest.raises(UserError, match=r"ln_f\.weight are not finite"):
        structsurgeon.convert(model, tokenizer=tokenizer)


@pytest.mark.parametrize("family", ["vit", "neox"])
def test_tensors_that_are_saved_under_other_names_load_in_the_dtype_asked_for(family, tmp_path):
    structsurgeon.convert(model := build(family), effort="fast")
    model.save_pretrained(tmp_path)
    loaded = type(model).from_pretrained(tmp_path, dtype=torch.bfloat16)
    assert {parameter.dtype for parameter in loaded.parameters()} == {torch.bfloat16}
