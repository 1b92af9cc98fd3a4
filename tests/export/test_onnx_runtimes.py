"""An export in the libraries that users open it with, and one that an earlier release wrote."""

import json
import shutil
from pathlib import Path

import onnx
import onnxruntime_genai as og
import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

import structsurgeon
from structsurgeon.export.onnx.opening import opener
from structsurgeon.export.onnx.runtime import Exported
from structsurgeon.models.source import Source
from structsurgeon.report.card import model_card
from structsurgeon.report.usage import javascript_example

from ..tiny import build
from .test_onnx import exported

STORED = Path(__file__).parents[1] / "stored"
TEMPLATE = "{% for turn in messages %}{{ turn.role }}: {{ turn.content }}\n{% endfor %}"


@pytest.fixture(scope="module")
def chat(tmp_path_factory, tokenizer):
    model = build("llama", hidden_size=64, num_hidden_layers=2, initializer_range=0.1)
    structsurgeon.convert(model, bits=8, runtime="onnx", calibration_tokens=0)
    tokenizer = type(tokenizer)(tokenizer_object=tokenizer.backend_tokenizer, chat_template=TEMPLATE)
    return model, exported(tmp_path_factory.mktemp("onnx"), "chat", model, tokenizer, "--last-logits")


@pytest.mark.usefixtures("float_activations")
@torch.no_grad()
def test_the_last_logits_are_those_of_the_last_real_token_with_padding_on_either_side(chat):
    model, folder = chat
    ids, mask = torch.randint(model.config.vocab_size, (3, 6)), torch.ones(3, 6, dtype=torch.long)
    mask[1, :2] = mask[2, 3:] = 0
    expected = torch.stack([model(row[real.bool()][None]).logits[0, -1:] for row, real in zip(ids, mask, strict=True)])
    found = Exported(folder / "onnx/model.onnx")(input_ids=ids, attention_mask=mask)["logits"]
    assert_close(found, expected, atol=1e-4, rtol=1e-4)
    operators = [node.op_type for node in onnx.load(folder / "onnx/model.onnx").graph.node]
    assert [*map(operators.count, ("Attention", "RotaryEmbedding", "RMSNormalization", "Cos"))] == [2, 4, 5, 1]


def test_last_logits_are_refused_where_they_cannot_serve(run, chat, text_file):
    assert "cannot score a text" in run("evaluate", chat[1], "--data", text_file, status=2)
    assert "is for --format onnx" in run("export", chat[1].parent / "chat", "--last-logits", "--out=out", status=2)
    model = build("bert-encoder")
    structsurgeon.convert(model, calibration_tokens=0)
    model.save_pretrained("encoder")
    assert "generates text" in run("export", "encoder", "--format=onnx", "--last-logits", "--out=out", status=2)


@pytest.mark.usefixtures("float_activations")
def test_genai_writes_the_checkpoints_tokens_after_a_prompt_that_holds_the_padding_token(chat):
    model, opened = chat[0], og.Model(str(chat[1]))
    prompt = [5, json.loads((chat[1] / "genai_config.json").read_text())["model"]["pad_token_id"], 7, 9]
    ids, options = torch.tensor([prompt]), og.GeneratorParams(opened)
    expected = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=12)[0].tolist()
    options.set_search_options(max_length=16)
    generator = og.Generator(opened, options)
    generator.append_tokens(prompt)
    while not generator.is_done():
        generator.generate_next_token()
    assert len(expected) == 16 and generator.get_sequence(0).tolist() == expected


def test_transformers_js_finds_the_dtype_and_the_chat_template_and_the_card_has_an_example(chat):
    config, tokenizer = (json.loads((chat[1] / f"{name}.json").read_text()) for name in ("config", "tokenizer_config"))
    assert config["transformers.js_config"]["dtype"] == "fp32" and tokenizer["chat_template"] == TEMPLATE
    card = (chat[1] / "README.md").read_text()
    assert 'pipeline("text-generation", "./chat-onnx")' in card and '"role": "user"' in card


@pytest.mark.parametrize(
    ("settings", "later", "options"),
    [
        ({"pooling_mode_mean_tokens": True}, ["Normalize"], {"pooling": "mean", "normalize": True}),
        ({"pooling_mode": "cls", "include_prompt": True}, [], {"pooling": "cls", "normalize": False}),
        ({"pooling_mode": "max"}, [], None),
        ({"pooling_mode_mean_tokens": True, "pooling_mode_max_tokens": True}, [], None),
        ({"pooling_mode": "mean"}, ["Dense"], None),
    ],
)
def test_the_cards_example_pools_as_the_model_does_or_not_at_all(tmp_path, settings, later, options):
    (tmp_path / "pool").mkdir()
    modules = [{"path": "pool", "type": kind} for kind in ("Transformer", "Pooling", *later)]
    for name, content in {"config": {}, "modules": modules, "pool/config": settings}.items():
        (tmp_path / f"{name}.json").write_text(json.dumps(content))
    example = javascript_example({"onnx": {"inputs": ["input_ids"], "outputs": ["last_hidden_state"]}}, tmp_path, "a/b")
    assert json.dumps(options) in example if options else "pooling" not in example


def test_a_version_1_folder_opens_and_a_newer_one_is_refused(run):
    folder, expected = (
        shutil.copytree(STORED / "onnx-v1", Path("old")),
        load_file(STORED / "v4/trellis/outputs.safetensors"),
    )
    found = opener(Source("old"), "cpu")()(input_ids=expected["ids"], attention_mask=torch.ones_like(expected["ids"]))
    assert (found["logits"] - expected["logits"]).norm() < 0.01 * expected["logits"].norm()
    report = json.loads((folder / "report.json").read_text())
    assert 'InferenceSession("model.onnx")' in model_card(report, folder, "old")
    (folder / "report.json").write_text(json.dumps(report | {"onnx": report["onnx"] | {"version": 3}}))
    assert "newer structsurgeon" in run("bench", "old", status=2)
