"""`export --format onnx`. Tracing is slow, so each model is traced once, and has one block."""

import json
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
import transformers
from torch import nn
from torch.testing import assert_close

import structsurgeon
from structsurgeon.cli.main import main
from structsurgeon.cli.screens import bench_table
from structsurgeon.data.sampling import generate
from structsurgeon.export.onnx.folder import _notes
from structsurgeon.export.onnx.runtime import Exported
from structsurgeon.models.convolutions import LoweredConvolution
from structsurgeon.nn.cores.quantized import Quantized
from structsurgeon.registry import MIXERS
from structsurgeon.report.card import model_card

from ..tiny import build, example, outputs, processor_for, shake

GUIDE = (Path(__file__).parents[2] / "docs/onnx.md").read_text(encoding="utf-8")


def snippet(heading):
    return re.search(rf"# {heading}\n.*?```python\n(.*?)```", GUIDE, re.DOTALL)[1]


def without_torch(program, folder):
    barred = "import sys; sys.modules.update(torch=None, transformers=None, structsurgeon=None)\n"
    return subprocess.check_output([sys.executable, "-c", barred + program], cwd=folder)


def exported(folder, name, model, processor, *options):
    """The folder `name`-onnx, with activations left in float so that it can be compared exactly."""
    model.save_pretrained(folder / name)
    processor.save_pretrained(folder / name)
    out = folder / f"{name}-onnx"
    assert main(["export", str(folder / name), "--format=onnx", f"--out={out}", *options]) == 0
    graph = onnx.load(out / "onnx/model.onnx")
    for node in graph.graph.node:
        for attribute in node.attribute:
            if attribute.name == "accuracy_level":
                attribute.i = 0
    onnx.save(graph, out / "onnx/model.onnx")
    return out


def modules_of(model, kind):
    return [module for module in model.modules() if isinstance(module, kind)]


def report_in(folder):
    return json.loads((folder / "report.json").read_text())["onnx"]


@pytest.fixture(scope="module")
def decoder(tmp_path_factory, tokenizer, text_file):
    model = build("gpt2", hidden_size=72, num_hidden_layers=1, initializer_range=0.1)
    options = {"effort": "fast", "data": text_file, "tokenizer": tokenizer}
    structsurgeon.convert(model, bits=5, runtime="onnx", **options)
    return model, exported(tmp_path_factory.mktemp("onnx"), "gpt2", model, tokenizer)


@pytest.mark.usefixtures("float_activations")
@pytest.mark.parametrize(("batch", "earlier", "length"), [(1, 0, 1), (1, 9, 1), (4, 5, 6)])
@torch.no_grad()
def test_a_decoder_gives_the_checkpoints_logits_at_any_size_and_from_its_cache(decoder, batch, earlier, length):
    model, session = decoder[0], Exported(decoder[1] / "onnx/model.onnx")
    ids = torch.randint(model.config.vocab_size, (batch, earlier + length))
    mask = (torch.arange(earlier + length) >= torch.arange(batch)[:, None]).long()
    expected = model(ids, attention_mask=mask, position_ids=(mask.cumsum(1) - 1).clamp_min(0)).logits
    cache = session.step(ids[:, :earlier], mask[:, :earlier], {}) if earlier else {}
    assert_close(session.step(ids[:, earlier:], mask, cache)["logits"], expected[:, earlier:], atol=1e-4, rtol=1e-4)


def test_the_file_holds_each_code_once_and_nothing_of_ours(decoder):
    model, folder = decoder
    graph = onnx.load(folder / "onnx/model.onnx").graph
    assert {node.domain for node in graph.node} == {"", "com.microsoft"}
    operators = {node.op_type for node in graph.node}
    assert {"MatMulNBits", "Attention"} <= operators and not {"GatherBlockQuantized", "Softmax"} & operators
    codes = [each for each in graph.initializer if each.data_type == onnx.TensorProto.UINT8 and len(each.dims) == 3]
    cores = modules_of(model, Quantized)
    padded = sum(int(core.widths.sum()) * core.scales.shape[1] * 8 for core in cores)
    assert sum(len(each.raw_data) for each in codes) == padded
    assert str(Path(structsurgeon.__file__).parent).encode() not in (folder / "onnx/model.onnx").read_bytes()
    assert "quantization_config" not in transformers.AutoConfig.from_pretrained(folder).to_dict()
    report = report_in(folder)
    assert report["inputs"][:4] == ["input_ids", "attention_mask", "position_ids", "past_key_values.0.key"]
    assert report["outputs"] == ["logits", "present.0.key", "present.0.value"]
    assert 1e-5 < report["differences"]["logits"] < 0.03 and not report["notes"]


def test_the_card_names_the_runtime_and_calls_no_score_the_files_own(decoder, checkpoint):
    measured = json.loads((checkpoint / "report.json").read_text())
    card = model_card(measured | {"onnx": report_in(decoder[1])}, decoder[1], "small")
    assert re.search(r"needs ONNX Runtime [\d.]+ or later", card)[0] in GUIDE
    assert re.findall(r"^\| (Perplexity\D*?) \|", card, re.MULTILINE) == ["Perplexity of the checkpoint"]
    assert card.index("not the ONNX file's") < card.index("KL divergence")


@pytest.mark.usefixtures("float_activations")
def test_the_guide_generates_the_checkpoints_text(decoder, tokenizer):
    model, folder = decoder
    prompt = tokenizer("Once upon a time", return_tensors="pt").input_ids
    expected = model.generate(prompt, max_new_tokens=20, eos_token_id=None)[0].tolist()
    assert without_torch(snippet("Generating by hand") + "print(ids)", folder.parent).splitlines()[-1].decode() == str(
        expected
    )
    assert generate(Exported(folder / "onnx/model.onnx"), prompt, 20)[0].tolist() == expected


@pytest.mark.usefixtures("float_activations")
def test_evaluate_finds_the_checkpoints_perplexity(run, decoder, text_file):
    folder = decoder[1]
    result = run(
        "evaluate", folder, "--data", text_file, "--max-tokens=256", "--against", folder.parent / "gpt2", "--json"
    )
    assert result["value"] == pytest.approx(result["against"]["value"], 1e-5) and result["against"]["divergence"] < 1e-6


def test_int8_products_are_stored_as_they_run_and_keep_the_logits_near(run, decoder):
    checkpoint, products = decoder[1].parent / "gpt2", ("--products", "int8", "--out", "int8")
    assert "is for --format onnx" in run("export", checkpoint, *products, status=2)
    report = run("export", checkpoint, "--format=onnx", *products, "--json")["onnx"]
    assert report["products"] == "int8" and report["differences"]["logits"] < 0.06
    graph = onnx.load("int8/onnx/model.onnx").graph
    stored = {each.name: each for each in graph.initializer}
    weights = [stored[node.input[1]] for node in graph.node if node.op_type == "MatMulIntegerToFloat"]
    layers = modules_of(decoder[0].transformer.h, Quantized)
    assert [len(each.raw_data) for each in weights] == [layer.coded_parameters for layer in layers]
    assert "MatMulNBits" in {node.op_type for node in graph.node}  # for the tied embedding


@pytest.mark.usefixtures("float_activations")
@torch.no_grad()
def test_a_trellis_decoder_takes_a_byte_a_weight_and_gives_the_checkpoints_logits(tmp_path, tokenizer):
    model = build("gpt2", hidden_size=64, num_hidden_layers=1, initializer_range=0.1)
    structsurgeon.convert(model, effort="fast")
    for layer in (model.transformer.wte.table, model.transformer.h[0].mlp.c_fc):
        layer.in_mixer = shake(MIXERS["bidiag"].factors(64, 2), 0.1)
    folder, cores = exported(tmp_path, "gpt2", model, tokenizer), modules_of(model, Quantized)
    assert {core.kind for core in cores} == {"trellis"} and model.lm_head.table is model.transformer.wte.table
    ids = torch.randint(model.config.vocab_size, (3, 11))
    found = Exported(folder / "onnx/model.onnx")(input_ids=ids, attention_mask=torch.ones_like(ids))["logits"]
    assert_close(found, model(ids).logits, atol=1e-4, rtol=1e-4)
    stored = onnx.load(folder / "onnx/model.onnx").graph.initializer
    codes = [each for each in stored if each.data_type == onnx.TensorProto.UINT8 and len(each.dims) == 3]
    assert sum(len(each.raw_data) for each in codes) == sum(core.coded_parameters for core in cores)
    floats = [each for each in stored if each.data_type in (onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16)]
    assert max(np.prod(each.dims) for each in floats) < min(core.coded_parameters for core in cores)
    (note,) = report_in(folder)["notes"]
    assert "`convert --runtime onnx` gives a smaller file" in note


@pytest.mark.parametrize("is_trellis", [False, True])
def test_only_grouped_integers_are_said_to_be_smaller_without_int8(is_trellis):
    (note,) = _notes(0, is_trellis, 0, "int8", {})
    assert ("Without it the file can be smaller" in note) != is_trellis


def test_bench_times_the_file(run, decoder, monkeypatch):
    monkeypatch.setattr("structsurgeon.commands.bench.ProcessPoolExecutor", lambda *_, **__: ThreadPoolExecutor(1))
    folder = decoder[1]
    result = run("bench", folder, "--against", folder.parent / "gpt2", "--json")
    assert all(result["speed"][name]["after"] > 0 for name in ("prompt", "token", "batch"))
    assert result["memory"]["weights"]["after"] == (folder / "onnx/model.onnx").stat().st_size
    assert "Decode, per token" in bench_table(result)
    assert "Leave out --compile" in run("bench", folder, "--compile", status=2)


@torch.no_grad()
def test_a_sparse_encoder_with_every_mixer_embeds_as_in_the_guide(tmp_path, tokenizer, capsys):
    model, recipe = build("bert-encoder", num_hidden_layers=1), tmp_path / "recipe.yaml"
    layers = ("query", "key", "value", "intermediate.dense")
    rules = [{"targets": [layer], "mixer": mixer} for layer, mixer in zip(layers, MIXERS, strict=True)]
    recipe.write_text(json.dumps({"rules": [*rules, {"targets": ["attention.output.dense"], "core": "lu"}]}))
    structsurgeon.convert(model, keep=0.5, patch=recipe)
    names = ["input_ids", "token_type_ids", "attention_mask"]
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer.backend_tokenizer, model_input_names=names
    )
    folder = exported(tmp_path, "minilm", shake(model, 0.1), tokenizer)
    assert "5 layers are stored as dense matrices" in capsys.readouterr().out
    assert report_in(folder)["outputs"] == ["last_hidden_state", "pooler_output"]
    without_torch(snippet("Embedding in Python") + "np.savez('found', texts=texts, embeddings=embeddings)", tmp_path)
    found = np.load(tmp_path / "found.npz")
    alone = [model(**tokenizer(str(text), return_tensors="pt"))[0].mean(1) for text in found["texts"]]
    assert_close(
        torch.tensor(found["embeddings"]).float(), nn.functional.normalize(torch.cat(alone)), atol=1e-5, rtol=1e-4
    )


@pytest.mark.usefixtures("float_activations")
def test_an_image_model_keeps_its_convolutions_low_bit_and_says_what_widening_adds(tmp_path):
    model = build("convnext", num_stages=1, hidden_sizes=[64], depths=[1])
    structsurgeon.convert(model, bits=3.5, core="low-bit", effort="fast")
    folder = exported(tmp_path, "images", model, processor_for(model, None))
    assert_close(Exported(folder / "onnx/model.onnx")(**example(model))["logits"], outputs(model), atol=1e-4, rtol=1e-4)
    assert any(isinstance(module, LoweredConvolution) for module in model.modules())
    assert "--runtime onnx" in report_in(folder)["notes"][0] and (folder / "preprocessor_config.json").exists()


@pytest.mark.parametrize(
    ("family", "options", "cause"),
    [
        ("t5", {}, "is an encoder-decoder"),
        ("mamba", {}, "another state"),
        ("wavlm", {}, "reads input_values"),
        ("llava", {}, "writes about images"),
        ("gpt2", {"mixer": "sprugnoli", "insert": "sequence"}, "along the sequence"),
        ("gpt2-classifier", {}, "no padding token"),
    ],
)
def test_what_cannot_be_exported_is_refused_with_its_cause(run, family, options, cause):
    model = build(family)
    structsurgeon.convert(model, **{"mixer": "none", "effort": "fast", **options})
    model.save_pretrained("converted")
    assert cause in run("export", "converted", "--format=onnx", "--out=out", status=2)
    assert not Path("out").exists()


def test_bad_options_and_a_missing_extra_are_named(run, decoder, monkeypatch):
    command = ["export", decoder[1].parent / "gpt2", "--out=out"]
    assert "dense, onnx" in run(*command, "--format=tflite", status=2)
    assert "Leave out --device" in run(*command, "--format=onnx", "--device=cuda", status=2)
    assert "not a converted checkpoint" in run("export", decoder[1], "--format=onnx", "--out=out", status=2)
    for name in [name for name in sys.modules if name.startswith("structsurgeon.export.onnx.")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    assert "pip install '.[onnx]'" in run(*command, "--format=onnx", status=2)


@pytest.mark.usefixtures("float_activations")
@pytest.mark.parametrize("mixer", ["none", "bidiag"])
@torch.no_grad()
def test_a_users_own_export_as_in_the_guide(run, mixer):
    model = build("gpt2", num_hidden_layers=1)
    structsurgeon.convert(model, bits=5, mixer=mixer, targets="wte", effort="fast")
    model.save_pretrained("gpt2-4bit")
    exec(snippet("Your own export"), {})
    ids = torch.randint(model.config.vocab_size, (3, 7))
    assert_close(Exported(Path("own.onnx"))(input_ids=ids)["logits"], model(ids).logits, atol=1e-4, rtol=1e-4)
