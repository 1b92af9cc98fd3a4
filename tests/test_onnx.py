"""`export --format onnx`. Tracing is slow, so each model is traced once, and has one block."""

import json
import re
import subprocess
import sys
from pathlib import Path

import onnx
import pytest
import torch
import transformers
from torch.testing import assert_close

import structsurgeon
from structsurgeon.cli.main import main
from structsurgeon.cores.low_bit import LowBit
from structsurgeon.onnx.runtime import Exported

from .tiny import build

GUIDE = (Path(__file__).parents[1] / "docs/deploying.md").read_text(encoding="utf-8")


def snippet(heading):
    return re.search(rf"### {heading}\n.*?```python\n(.*?)```", GUIDE, re.DOTALL)[1]


def without_torch(program, folder):
    barred = "import sys; sys.modules.update(torch=None, transformers=None, structsurgeon=None)\n"
    return subprocess.run([sys.executable, "-c", barred + program], cwd=folder, capture_output=True, check=True).stdout


def exported(folder, name, model, processor):
    """The folder `name`-onnx, with activations left in float so that it can be compared exactly."""
    model.save_pretrained(folder / name)
    processor.save_pretrained(folder / name)
    out = folder / f"{name}-onnx"
    assert main(["export", str(folder / name), "--format=onnx", f"--out={out}"]) == 0
    graph = onnx.load(out / "model.onnx")
    for node in graph.graph.node:
        for attribute in node.attribute:
            if attribute.name == "accuracy_level":
                attribute.i = 0
    onnx.save(graph, out / "model.onnx")
    return out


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
    model, session = decoder[0], Exported(decoder[1] / "model.onnx")
    ids = torch.randint(model.config.vocab_size, (batch, earlier + length))
    mask = (torch.arange(earlier + length) >= torch.arange(batch)[:, None]).long()
    expected = model(ids, attention_mask=mask, position_ids=(mask.cumsum(1) - 1).clamp_min(0)).logits
    cache = session.step(ids[:, :earlier], mask[:, :earlier], {}) if earlier else {}
    assert_close(session.step(ids[:, earlier:], mask, cache)["logits"], expected[:, earlier:], atol=1e-4, rtol=1e-4)


def test_the_file_holds_each_code_once_and_nothing_of_ours(decoder):
    model, folder = decoder
    graph = onnx.load(folder / "model.onnx").graph
    assert {node.domain for node in graph.node} == {"", "com.microsoft"}
    stored = {tensor.name: len(tensor.raw_data) for tensor in graph.initializer}
    multiplied = {node.input[1] for node in graph.node if node.op_type == "MatMulNBits"}
    looked_up = {node.input[0] for node in graph.node if node.op_type == "GatherBlockQuantized"}
    cores = [module for module in model.modules() if isinstance(module, LowBit)]
    padded = sum(int(core.widths.sum()) * core.scales.shape[1] * 8 for core in cores)
    assert sum(stored[name] for name in multiplied | looked_up) == padded and multiplied & looked_up
    assert str(Path(structsurgeon.__file__).parent).encode() not in (folder / "model.onnx").read_bytes()
    assert "quantization_config" not in transformers.AutoConfig.from_pretrained(folder).to_dict()
    report = report_in(folder)
    assert report["inputs"][:4] == ["input_ids", "attention_mask", "position_ids", "past_key_values.0.key"]
    assert report["outputs"] == ["logits", "present.0.key", "present.0.value"]
    assert 1e-5 < report["differences"]["logits"] < 0.03 and not report["notes"]


@pytest.mark.usefixtures("float_activations")
def test_the_guide_generates_the_checkpoints_text(decoder, tokenizer):
    model, folder = decoder
    prompt = tokenizer("Once upon a time", return_tensors="pt").input_ids
    expected = model.generate(prompt, max_new_tokens=20, eos_token_id=None)[0].tolist()
    assert without_torch(snippet("Generating") + "print(ids)", folder.parent).splitlines()[-1].decode() == str(expected)
