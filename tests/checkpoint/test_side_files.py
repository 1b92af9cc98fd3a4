"""All that surgery does not change arrives unchanged, or the report names it."""

import copy
import json
import shutil
from pathlib import Path

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import structsurgeon
from structsurgeon.checkpoint import side_files
from structsurgeon.models.source import Source

from ..tiny import build

pytestmark = pytest.mark.usefixtures("fresh_accelerate")

KEPT = {
    "modules.json": json.dumps([{"path": ""}, {"path": "1_Pooling"}, {"path": "2_Dense"}]),
    "1_Pooling/config.json": "{}",
    "2_Dense/model.safetensors": "\x02\0\0\0\0\0\0\0{}",
    "LICENSE": "Pass this on.\r\n",
    "docs/über uns/notice.txt": "nested",
}
SILENT = [
    ".env",
    "pytorch_model.bin",
    "tf_model.h5",
    "onnx/model.onnx",
    "onnx/config.json",
    "2_Dense/pytorch_model.bin",
]
NAMED = ["checkpoint-5/model.safetensors", "colbert_linear.pt", "train.py"]


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.encode())


def test_they_arrive_through_convert_finetune_and_export(run, tokenizer, text_file, tmp_path, monkeypatch):
    source = tmp_path / "source"
    build("bert-encoder").save_pretrained(source)
    tokenizer.save_pretrained(source)
    write(source, KEPT | dict.fromkeys(SILENT + NAMED, "x") | {"README.md": "theirs", "large.txt": "x" * 50_001})
    (source / "link").symlink_to(text_file)
    data = shutil.copy(text_file, source / "private.txt")
    monkeypatch.setattr(side_files, "LARGEST", 50_000)

    report = run(
        "convert",
        source,
        "--data",
        data,
        "--out",
        source / "small",
        "--cache",
        source / "cache",
        "--add-file=docs/",
        "--json",
    )
    assert sorted(report["left_out"]["files"]) == ["checkpoint-5", "colbert_linear.pt", "large.txt", "link", "train.py"]
    assert "colbert_linear.pt" in report["warnings"][-1]
    tuned = run("finetune", source / "small", "--data", data, "--max-steps", 1, "--out", "tuned", "--json")
    dense = run("export", "tuned", "--out", "dense", "--json")
    same = [*KEPT, "tokenizer.json", "tokenizer_config.json"]
    ours = ["README.md", "config.json", "layers.svg", "model.safetensors", "recipe.yaml", "report.json"]
    for out, result in ((source / "small", report), (Path("tuned"), tuned), (Path("dense"), dense)):
        assert result["files"] == sorted([*same, *ours, "original-README.md"])
        assert all((out / name).read_bytes() == (source / name).read_bytes() for name in same)
        assert (out / "original-README.md").read_text() == "theirs" and result["left_out"] == report["left_out"]


def test_they_arrive_from_the_hub_and_go_back_to_it(hub, source, text):
    files = {file.name: file.read_bytes() for file in source.iterdir()} | {n: c.encode() for n, c in KEPT.items()}
    hub.repos["tests/tiny"] = {"private": False, "sha": "1" * 40, "files": files | {"tf_model.h5": b"x"}}
    model = transformers.AutoModelForCausalLM.from_pretrained("tests/tiny")
    structsurgeon.convert(model, data=[text])
    model.generation_config.max_new_tokens = 7
    model.push_to_hub("tests/small")
    pushed = hub.repos["tests/small"]["files"]
    assert all(pushed[name] == files[name] for name in KEPT) and "tf_model.h5" not in pushed
    assert json.loads(pushed["generation_config.json"])["max_new_tokens"] == 7


def test_a_users_tokenizer_keeps_its_own_truncation(tokenizer, text):
    tokenizer = copy.deepcopy(tokenizer)
    tokenizer.backend_tokenizer.no_truncation()
    structsurgeon.convert(build("bert-encoder"), data=text.splitlines(), tokenizer=tokenizer)
    assert tokenizer.backend_tokenizer.truncation is None


def test_tensors_that_the_class_skips_are_named_but_not_its_masks(run, source, tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.GPT2Model, "_keys_to_ignore_on_load_unexpected", [r"\.attn\.bias", "^mtp"])
    file = shutil.copytree(source, tmp_path / "more") / "model.safetensors"
    more = {name: torch.ones(2) for name in ("mtp.layers.0.weight", "mtp.layers.1.weight", "transformer.h.0.attn.bias")}
    save_file({name: tensor.clone() for name, tensor in load_file(file).items()} | more, file, {"format": "pt"})
    assert Source("more").model_and_leftovers()[1] == ["mtp.layers.0.weight", "mtp.layers.1.weight"]
    assert "mtp.layers.*" in run("convert", "more", "--insert", "before-mlp", "--json")["warnings"][-1]


def test_a_tensor_that_was_added_to_a_checkpoint_is_named(run, checkpoint, text_file, tmp_path):
    file = shutil.copytree(checkpoint, tmp_path / "more") / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    save_file(tensors | {"v_head.weight": torch.ones(2)}, file, {"format": "pt"})
    for at, command in enumerate((["export"], ["finetune", "--data", text_file, "--max-steps", 1])):
        assert run(*command, "more", "--out", at, "--json")["left_out"] == {"tensors": ["v_head.weight"]}


def test_an_adapter_is_refused_until_it_is_merged(run, source, checkpoint, text_file, tmp_path):
    adapted = peft.get_peft_model(build("gpt2"), peft.LoraConfig(target_modules=["c_fc"], fan_in_fan_out=True))
    for name, weights in {"alone": None, "beside": source, "beside-converted": checkpoint}.items():
        adapted.save_pretrained(shutil.copytree(weights, tmp_path / name) if weights else name)
    for command in (["convert", "alone"], ["convert", "beside"], ["export", "beside-converted"]):
        assert "merge_and_unload" in run(*command, "--out", "out", status=2)
    assert "adapter" in run("finetune", "beside-converted", "--data", text_file, "--out", "out", status=2)
    with pytest.raises(structsurgeon.UserError, match="adapter"):
        structsurgeon.convert(adapted.get_base_model())
    assert structsurgeon.convert(adapted.merge_and_unload())["layers"]


def test_a_copy_that_the_user_made_by_hand_does_not_block_overwriting(run, checkpoint, tmp_path):
    run("export", checkpoint, "--out", "dense")
    write(shutil.copytree(checkpoint, tmp_path / "more"), {"LICENSE": "theirs"})
    write(tmp_path / "dense", {"LICENSE": "mine"})
    assert "Move it away" in run("export", "more", "--out", "dense", "--overwrite", status=2)
    assert (tmp_path / "dense/LICENSE").read_text() == "mine"
    write(tmp_path / "dense", {"LICENSE": "theirs"})
    assert "LICENSE" in run("export", "more", "--out", "dense", "--overwrite", "--json")["files"]


def test_a_file_that_may_not_be_read_is_named(source, tmp_path, monkeypatch):
    write(shutil.copytree(source, tmp_path / "more"), {"NOTICE": "x"})
    monkeypatch.setattr(side_files.os, "access", lambda file, mode: Path(file).name != "NOTICE")
    assert side_files.find_side_files(Source(str(tmp_path / "more"))).left == ["NOTICE"]


PRIVATE = ["customers.csv", "diary.txt", "license_keys.txt", "notes.md", "1_Pooling/diary.txt", "cases/vocab.txt"]
SHARED = {"LICENSE": "x", "vocab.txt": "x", "modules.json": '[{"path": "1_Pooling"}]', "1_Pooling/config.json": "{}"}


def secrets_in(repo):
    """The files that hold a private file's content or name."""
    words = [b"my secret", *(Path(name).name.encode() for name in PRIVATE[:4])]
    return [name for name, content in repo["files"].items() if any(word in content for word in words)]


def test_a_local_folders_other_files_are_never_published(run, hub, source, text_file, tmp_path):
    private = dict.fromkeys(PRIVATE, "my secret")
    write(shutil.copytree(source, tmp_path / "run"), private | SHARED)
    report = run("convert", "run", "--effort=fast", "--out=out", "--push-to-hub=tests/converted", "--json")
    assert "diary.txt" in report["left_out"]["files"] and not (tmp_path / "out/diary.txt").exists()
    write(tmp_path / "out", private)
    run("push", "out", "tests/pushed")
    run("export", "out", "--out=dense", "--push-to-hub=tests/dense")
    run("finetune", "out", "--data", text_file, "--max-steps=1", "--out=tuned", "--push-to-hub=tests/tuned")
    transformers.AutoModelForCausalLM.from_pretrained("out").push_to_hub("tests/loaded")
    structsurgeon.convert(model := transformers.AutoModelForCausalLM.from_pretrained("run"), effort="fast")
    model.push_to_hub("tests/fresh")
    assert len(hub.repos) == 6
    for repo in hub.repos.values():
        assert not secrets_in(repo) and repo["files"].keys() >= SHARED.keys()
        assert json.loads(repo["files"]["report.json"])["files"] == sorted(repo["files"])


def test_what_an_earlier_release_copied_is_not_published(run, hub, checkpoint, tmp_path, caplog):
    write(folder := shutil.copytree(checkpoint, tmp_path / "old"), dict.fromkeys(PRIVATE, "my secret") | SHARED)
    report = json.loads((folder / "report.json").read_text())
    shared = {*report["files"], *SHARED}
    del report["added_files"]
    (folder / "report.json").write_text(json.dumps(report | {"files": [*shared, *PRIVATE]}))
    run("push", "old", "tests/pushed")
    run("export", "old", "--out=dense", "--push-to-hub=tests/dense")
    assert all(repo["files"].keys() == shared and not secrets_in(repo) for repo in hub.repos.values())
    assert "diary.txt" in caplog.text


def test_the_files_that_the_user_names_go_along(run, hub, checkpoint, tmp_path):
    write(shutil.copytree(checkpoint, tmp_path / "copy"), dict.fromkeys(["a.md", "b.md", "head.pt", "other.txt"], "x"))
    assert "Did you mean head.pt" in run("export", "copy", "--out=dense", "--add-file=heads.pt", status=2)
    run("export", "copy", "--out=dense", "--add-file=?.md", "--add-file=./head.pt", "--push-to-hub=tests/dense")
    run("push", "copy", "tests/pushed", "--add-file=?.md", "--add-file=head.pt")
    transformers.AutoModelForCausalLM.from_pretrained("copy").push_to_hub("tests/loaded", add_files=["?.md", "*.pt"])
    for repo in hub.repos.values():
        assert repo["files"].keys() - {file.name for file in checkpoint.iterdir()} == {"a.md", "b.md", "head.pt"}


def test_only_the_code_that_the_config_names_is_needed(tmp_path):
    config = json.dumps({"model_type": "gpt2", "auto_map": {"AutoModel": "own.Model"}})
    write(tmp_path, {"config.json": config, "own.py": "from .parts import x", "parts.py": "", "train.py": ""})
    found = side_files.find_side_files(Source(str(tmp_path), trust_remote_code=True))
    assert (sorted(found.carried), found.left) == (["own.py", "parts.py"], ["train.py"])


def test_a_short_local_path_is_not_cut_out_of_other_text(run, hub, checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint, tmp_path / "copy")
    more = {"name_or_path": "/data", "chat_template": "<data>{{ messages }}</data> org/data /database"}
    write(folder, {"tokenizer_config.json": json.dumps(more)})
    run("push", "copy", "tests/small")
    assert json.loads(hub.repos["tests/small"]["files"]["tokenizer_config.json"]) == more | {"name_or_path": "./data"}
