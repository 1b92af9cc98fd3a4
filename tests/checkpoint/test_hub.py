"""The real client against the stand-in."""

import hashlib
import json
import re
import shlex
import shutil
import xml.dom.minidom

import pytest
import torch
import transformers
from huggingface_hub import ModelCard
from safetensors.torch import load_file, save_file

import structsurgeon
from structsurgeon.models.source import Source

from ..tiny import build, outputs


def test_convert_from_the_hub_push_download_and_load(run, hub, source, text_file, tmp_path):
    files = {file.name: file.read_bytes() for file in source.iterdir()}
    files["README.md"] = b"---\nlicense: apache-2.0\npipeline_tag: text-generation\nlibrary_name: other\n---\n"
    hub.repos["tests/tiny"] = {"private": False, "sha": "1" * 40, "files": files}
    report = run("convert", "tests/tiny", "--data", text_file, "--push-to-hub", "tests/small", "--private", "--json")
    repo = hub.repos["tests/small"]
    assert repo["private"] and sorted(repo["files"]) == report["files"]
    card = ModelCard(repo["files"]["README.md"].decode())
    assert (card.data.base_model, card.data.license) == ("tests/tiny", "apache-2.0")
    assert (card.data.pipeline_tag, card.data.library_name) == ("text-generation", "other")
    assert card.data.base_model_relation == "quantized"
    assert "from_pretrained('tests/small')" in card.text and "(layers.svg)" in card.text
    assert len(xml.dom.minidom.parseString(repo["files"]["layers.svg"]).getElementsByTagName("rect")) == 1 + 10

    local, remote = map(transformers.AutoModelForCausalLM.from_pretrained, (tmp_path / "tiny-bidiag", "tests/small"))
    assert torch.equal(outputs(remote), outputs(local))
    remote.push_to_hub("tests/copy")
    assert hub.repos["tests/copy"]["files"].keys() == repo["files"].keys()


def test_a_model_converted_in_python_pushes_its_tokenizer_and_report(hub, text, tokenizer):
    model = build("gpt2")
    structsurgeon.convert(model, data=[text], tokenizer=tokenizer)
    model.push_to_hub("fresh", commit_message="First")
    assert hub.repos["tests/fresh"]["files"].keys() >= {"tokenizer.json", "report.json", "README.md", "layers.svg"}
    assert torch.equal(outputs(transformers.AutoModelForCausalLM.from_pretrained("tests/fresh")), outputs(model))


def test_a_model_that_was_changed_is_pushed_without_its_old_scores(hub, checkpoint, text, tokenizer):
    structsurgeon.convert(fresh := build("gpt2"), data=[text], tokenizer=tokenizer, effort="fast")
    for model in (fresh, transformers.AutoModelForCausalLM.from_pretrained(checkpoint)):
        for change in (0, 1):
            model.transformer.ln_f.bias.data += change
            model.push_to_hub("tests/small")
            files = hub.repos["tests/small"]["files"]
            assert ("quality" in json.loads(files["report.json"])) == (b"erplexity" in files["README.md"]) != change


def test_token_and_name_are_checked_before_the_work(run, hub, source, monkeypatch):
    monkeypatch.delattr(Source, "model_and_leftovers")
    assert "cannot name a repository" in run("convert", source, "--push-to-hub", "a/b/c", status=2)
    monkeypatch.setenv("HF_TOKEN", "expired")
    assert "did not accept the token" in run("convert", source, "--push-to-hub", "tests/small", status=2)
    monkeypatch.delenv("HF_TOKEN")
    assert "hf auth login" in run("convert", source, "--push-to-hub", "tests/small", status=2)


def test_a_failed_upload_keeps_the_checkpoint_and_its_retry_works(run, hub, source, text_file, tmp_path):
    hub.refuses_commits = True
    error = run("convert", source, "--data", text_file, "--out", "my model", "--push-to-hub", "tests/small", status=2)
    (tmp_path / "my model" / "private notes").write_text("mine")
    hub.refuses_commits = False
    run(*shlex.split(error.splitlines()[-1])[1:])
    files = hub.repos["tests/small"]["files"]
    assert files["model.safetensors"] == (tmp_path / "my model/model.safetensors").read_bytes()
    assert "private notes" not in files


def test_private_never_uploads_to_a_public_repository(run, hub, checkpoint, tmp_path):
    hub.repos["tests/open"] = {"private": False, "sha": "1" * 40, "files": {}}
    assert "is public" in run("push", checkpoint, "tests/open", "--private", status=2)
    assert not hub.repos["tests/open"]["files"]


def test_an_edited_card_is_uploaded_as_it_is(run, hub, checkpoint, tmp_path):
    shutil.copytree(checkpoint, tmp_path / "copy")
    (tmp_path / "copy/README.md").write_text("My own words.")
    run("push", "copy", "tests/small")
    assert hub.repos["tests/small"]["files"]["README.md"] == b"My own words."


@pytest.mark.parametrize("exists", [False, True])
def test_the_hub_decides_what_a_token_may_write(run, hub, source, monkeypatch, exists):
    monkeypatch.delattr(Source, "model_and_leftovers")
    hub.repos |= {"others/small": {"private": False, "sha": "1" * 40, "files": {}}} if exists else {}
    assert "This token may not" in run("convert", source, "--push-to-hub", "others/small", status=2)


@pytest.mark.parametrize(("refusal", "reason"), [("refuses_commits", "quota reached"), ("refuses_blobs", "too large")])
def test_a_failed_upload_gives_the_servers_reason(run, hub, checkpoint, refusal, reason):
    setattr(hub, refusal, True)
    assert reason in run("push", checkpoint, "tests/small", status=2)


def test_a_push_removes_what_an_earlier_one_left_and_nothing_else(run, hub, checkpoint):
    earlier = {"report.json": json.dumps({"recipe": {}, "files": ["chat_template.jinja"]}).encode()}
    earlier |= dict.fromkeys(["chat_template.jinja", "model.safetensors.index.json", "notes.md"], b"{}")
    hub.repos["tests/small"] = {"private": False, "sha": "1" * 40, "files": earlier}
    run("push", checkpoint, "tests/small")
    assert hub.repos["tests/small"]["files"].keys() == {"notes.md", *(file.name for file in checkpoint.iterdir())}


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("model.safetensors", None, "model.safetensors is missing"),
        ("tokenizer.json", None, "tokenizer.json is missing"),
        ("model.safetensors", lambda content: content[:-9], "cut short"),
        ("tokenizer.json", lambda content: content[:-9], "cut short"),
        ("config.json", lambda content: content.replace(b'"bias": true', b'"bias": false'), "no place for"),
        ("config.json", lambda content: content.replace(b'"quantization_config"', b'"other"'), "shapes"),
        ("config.json", lambda content: re.sub(rb'"n_head": \d+', b'"n_head": 0', content), "by zero"),
        ("config.json", lambda content: b"[]", "no object"),
        ("report.json", lambda content: json.dumps(json.loads(content) | {"source_card": None}).encode(), "damaged"),
    ],
)
def test_damage_is_refused_before_anything_is_sent(run, hub, checkpoint, tmp_path, name, damage, message):
    file = shutil.copytree(checkpoint, tmp_path / "copy") / name
    file.write_bytes(damage(file.read_bytes())) if damage else file.unlink()
    assert message in run("push", "copy", "tests/small", status=2) and not hub.repos


def test_a_dense_export_is_loaded_before_it_is_sent(run, hub, checkpoint, tmp_path):
    run("export", checkpoint, "--out", "dense")
    file, name = tmp_path / "dense/model.safetensors", "transformer.ln_f.weight"
    tensors = {key: tensor.clone() for key, tensor in load_file(file).items()}
    weight = tensors.pop(name)
    for instead in ({}, {name: torch.full_like(weight, torch.inf)}):
        save_file(tensors | instead, file, {"format": "pt"})
        assert name in run("push", "dense", "tests/small", status=2) and not hub.repos
    save_file(tensors | {name: weight}, file, {"format": "pt"})
    run("push", "dense", "tests/small")


def test_a_missing_folder_or_loader_is_named(run, hub, checkpoint, tmp_path):
    assert "no folder copy" in run("push", "copy", "tests/small", status=2)
    stub = run("add-loader", shutil.copytree(checkpoint, tmp_path / "copy"), "--json")["file"]
    (tmp_path / "copy" / stub).unlink()
    assert f"{stub} is missing" in run("push", "copy", "tests/small", status=2) and not hub.repos


def test_a_graph_that_is_cut_short_is_not_sent(run, hub, checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint, tmp_path / "copy")
    report = json.loads((folder / "report.json").read_text())
    report |= {"onnx": {"bytes": {"after": 4}}, "files": [*report["files"], "model.onnx"]}
    (folder / "report.json").write_text(json.dumps(report))
    (folder / "model.onnx").write_text("cut")
    assert "cut short" in run("push", folder, "tests/small", status=2) and not hub.repos


@pytest.mark.usefixtures("fresh_accelerate")
def test_no_local_path_is_uploaded(run, hub, checkpoint, text_file, tmp_path_factory):
    options = ("--method", "lora", "--max-steps", 1, "--out", "tuned", "--push-to-hub", "tests/small")
    run("finetune", checkpoint, "--data", text_file, *options)
    files, local = hub.repos["tests/small"]["files"], str(tmp_path_factory.getbasetemp()).encode()
    assert [name for name, content in files.items() if local in content] == []
    report = json.loads(files["report.json"])
    assert (report["source"], report["recipe"]["data"]) == ("./tiny", f"./{text_file.name}")
    assert all(hashlib.sha256(files[name]).hexdigest() == digest for name, digest in report["digests"].items())
    assert ModelCard(files["README.md"].decode()).data.base_model is None
    assert Source("/a/folder/that/is/gone").card_metadata() == {}
