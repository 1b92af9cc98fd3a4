"""What leads a user, or another tool, to a checkpoint: the help, the card, and the loader stub."""

import json
import shlex
import shutil
import sys
from pathlib import Path

import pytest
import torch
import transformers
from huggingface_hub import ModelCard

from structsurgeon.cli.arguments import build_parser
from structsurgeon.cli.handlers import COMMANDS
from structsurgeon.registry import STUB
from structsurgeon.report.usage import usage_of

from ..tiny import build, outputs, processor_for

pytestmark = pytest.mark.usefixtures("fresh_accelerate")


@pytest.mark.parametrize("command", COMMANDS)
def test_each_help_ends_with_examples_that_parse(command, capsys):
    with pytest.raises(SystemExit):
        build_parser().parse_args([command, "--help"])
    examples = capsys.readouterr().out.partition("\nexamples:\n")[2].splitlines()[1::2]
    assert {build_parser().parse_args(shlex.split(line)[1:]).command for line in examples} == {command}


@pytest.mark.parametrize("family", ["electra", "llama", "t5", "bert", "distilbert", "vit"])
def test_the_next_command_and_the_cards_example_run(run, capsys, family, tokenizer, image_folder):
    (model := build(family, max_position_embeddings=128)).save_pretrained("tiny")
    processor_for(model, tokenizer).save_pretrained("tiny")
    shutil.copy(image_folder / "LABEL_0/0.png", "photo.jpg")
    options = "--effort=fast", "--calibration-tokens=256", *[f"--data={image_folder}"] * (family == "vit")
    command = shlex.split(run("convert", "tiny", *options).splitlines()[-1])
    assert len(run(*command[1:], "--max-new-tokens", 2, "--json")["turns"]) == 1
    exec(Path("tiny-bidiag/README.md").read_text().split("```python")[1].split("```")[0], found := {})
    assert type(found["model"]) is type(model) and capsys.readouterr().out


@pytest.mark.parametrize(
    ("model_class", "files", "library", "call"),
    [
        ("BertModel", {"modules.json": []}, None, "SentenceTransformer('a')"),
        ("BertForSequenceClassification", {}, "sentence-transformers", "CrossEncoder('a')"),
        ("BertForSequenceClassification", {}, None, "BertForSequenceClassification.from_pretrained('a')"),
        (
            "BertForMaskedLM",
            {"modules.json": [], "config_sentence_transformers.json": {"model_type": "SparseEncoder"}},
            None,
            "SparseEncoder('a')",
        ),
    ],
)
def test_a_model_is_loaded_by_its_own_library(tmp_path, model_class, files, library, call):
    for name, content in {"config.json": {"architectures": [model_class]}, **files}.items():
        (tmp_path / name).write_text(json.dumps(content))
    assert usage_of({"source_card": {"library_name": library}}, tmp_path, "a").call == call


def test_the_stub_comes_on_request_and_imports_the_package(run, checkpoint, text_file, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    folder = shutil.copytree(checkpoint, tmp_path / "served")
    assert not [*folder.rglob("*.py")]
    run("add-loader", folder)
    assert json.loads((folder / "report.json").read_text())["files"] == sorted(file.name for file in folder.iterdir())
    assert "trust_remote_code" in ModelCard.load(folder / "README.md").text
    with monkeypatch.context() as patch, pytest.raises(ImportError, match="needs the package structsurgeon"):
        patch.setitem(sys.modules, "structsurgeon", None)
        transformers.AutoConfig.from_pretrained(folder, trust_remote_code=True)
    load = transformers.AutoModelForCausalLM.from_pretrained
    for trusted in (True, None):
        model = load(folder, trust_remote_code=trusted)
        assert type(model.config) is transformers.GPT2Config and torch.equal(outputs(model), outputs(load(checkpoint)))
    assert STUB in run("finetune", folder, "--data", text_file, "--max-steps", 1, "--out", "tuned", "--json")["files"]
    model.save_pretrained("saved")
    run("export", "tuned", "--out", "dense")
    for name, kept in {"tuned": True, "saved": False, "dense": False}.items():
        assert Path(name, STUB).exists() == ("auto_map" in Path(name, "config.json").read_text()) == kept
