"""What transformers' own options do, and what a checkpoint keeps of its source."""

import copy
import json
from pathlib import Path

import pytest
import torch
import transformers
from huggingface_hub import constants

from structsurgeon.models.source import Source

from ..tiny import build, outputs

TEMPLATE = (
    "{% for m in messages %}{{ m.role }} {{ m.content }}<eos>{% endfor %}{{ 'assistant' * add_generation_prompt }}"
)
OWN_CODE = """
import transformers

class OwnConfig(transformers.GPT2Config):
    model_type = "own"

class OwnModel(transformers.GPT2LMHeadModel):
    config_class = OwnConfig
"""


def published(folder, sha):
    return {
        "private": False,
        "sha": sha * 40,
        "files": {file.name: file.read_bytes() for file in Path(folder).iterdir()},
    }


def test_revisions_gates_and_offline_mode(run, hub, source, tokenizer, text_file, monkeypatch):
    build("gpt2", num_hidden_layers=1).save_pretrained("old")
    tokenizer.save_pretrained("old")
    hub.repos["tests/tiny"] = {**published(source, "1"), "branches": {"v1": published("old", "2")}, "gated": True}
    with monkeypatch.context() as patch:
        patch.delenv("HF_TOKEN")
        assert "gated" in run("inspect", "tests/tiny", status=2)
    command = ("convert", "tests/tiny", "--revision", "v1", "--data", text_file, "--json", "--out")
    assert len(run(*command, "online")["layers"]) == 4 + 2
    assert Source("online").original(None).config().n_layer == 1

    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    hub.repos.clear()
    offline = run(*command, "offline")
    assert len(offline["layers"]) == 4 + 2 and "only those in the cache" in offline["warnings"][-1]
    assert "HF_HUB_OFFLINE" in run("inspect", "tests/other", status=2)


def test_a_models_own_code_runs_only_when_trusted(run, source, tokenizer, text_file, monkeypatch, tmp_path):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    build("gpt2").save_pretrained("own")
    tokenizer.save_pretrained("own")
    Path("own/code_of_its_own.py").write_text(f"open('ran', 'w').close()\n{OWN_CODE}")
    classes = {"AutoConfig": "code_of_its_own.OwnConfig", "AutoModelForCausalLM": "code_of_its_own.OwnModel"}
    config = json.loads(Path("own/config.json").read_text())
    Path("own/config.json").write_text(
        json.dumps(config | {"model_type": "own", "architectures": ["OwnModel"], "auto_map": classes})
    )
    assert "--trust-remote-code" in run("convert", "own", status=2) and not Path("ran").exists()
    report = run("convert", "own", "--keep", 0.5, "--data", text_file, "--trust-remote-code", "--json")
    loaded = transformers.AutoModelForCausalLM.from_pretrained("own-bidiag", trust_remote_code=True)
    assert type(loaded).__name__ == "OwnModel" and loaded.num_parameters() == report["values"]["after"]
    assert (
        "AutoModelForCausalLM.from_pretrained('own-bidiag', trust_remote_code=True)"
        in Path("own-bidiag/README.md").read_text()
    )


@pytest.mark.parametrize(("flags", "dtype"), [([], torch.float16), (["--dtype", "bfloat16"], torch.bfloat16)])
def test_head_dtype_generation_config_and_chat_template_are_kept(run, tokenizer, flags, dtype):
    model, tokenizer = build("llama").half(), copy.deepcopy(tokenizer)
    model.generation_config.update(do_sample=True, temperature=0.3)
    tokenizer.chat_template = TEMPLATE
    model.save_pretrained("chat")
    tokenizer.save_pretrained("chat")
    assert run("convert", "chat", *flags, "--json")["samples"]["prompt"] == "Why is the sky blue?"
    loaded = Source("chat-bidiag").model()
    assert type(loaded) is type(model) and {parameter.dtype for parameter in loaded.parameters()} == {dtype}
    assert loaded.generation_config.temperature == 0.3 and Source("chat-bidiag").processor().chat_template == TEMPLATE
    assert outputs(loaded).isfinite().all()


def test_a_speech_model_may_lack_the_mask_of_its_training(tmp_path):
    model = build("wav2vec2")
    model.save_pretrained(tmp_path, state_dict={k: v for k, v in model.state_dict().items() if "masked_spec" not in k})
    assert torch.equal(outputs(Source(str(tmp_path)).model()), outputs(model))
