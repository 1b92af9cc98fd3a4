"""The real client against the stand-in."""

import shlex
import shutil
import xml.dom.minidom

import torch
import transformers
from huggingface_hub import ModelCard

import structsurgeon
from structsurgeon.models.source import Source

from .tiny import build, outputs


def test_convert_from_the_hub_push_download_and_load(run, hub, source, text_file, tmp_path):
    files = {file.name: file.read_bytes() for file in source.iterdir()}
    files["README.md"] = b"---\nlicense: apache-2.0\n---\n"
    hub.repos["tests/tiny"] = {"private": False, "sha": "1" * 40, "files": files}
    report = run("convert", "tests/tiny", "--data", text_file, "--push-to-hub", "tests/small", "--private", "--json")
    repo = hub.repos["tests/small"]
    assert repo["private"] and sorted(repo["files"]) == report["files"]
    card = ModelCard(repo["files"]["README.md"].decode())
    assert (card.data.base_model, card.data.license) == ("tests/tiny", "apache-2.0")
    assert "from_pretrained('tests/small')" in card.text and "(layers.svg)" in card.text
    assert len(xml.dom.minidom.parseString(repo["files"]["layers.svg"]).getElementsByTagName("rect")) == 1 + 8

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
