"""`convert --runtime vllm`, loaded by stock transformers. vLLM itself runs in no test."""

import json
from pathlib import Path

import pytest
import torch
import transformers as tf
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file

from structsurgeon.export.vllm import VLLM

from .gguf_models import save

OUT = Path("tiny-vllm")


def schemes():
    """Each one's bits and group size, with its targets."""
    groups = json.loads((OUT / "config.json").read_text())["quantization_config"]["config_groups"].values()
    return {(each["weights"]["num_bits"], each["weights"]["group_size"]): each["targets"] for each in groups}


@pytest.mark.parametrize(
    ("family", "options", "dtype"),
    [
        ("smollm", [], torch.float32),
        ("qwen2", ["--bits", 5.5, "--exclude", "o_proj"], torch.bfloat16),
        ("phi3", ["--bits", 8, "--effort", "best"], torch.float16),
        ("bert", ["--bits", 6], torch.float32),
    ],
)
@torch.no_grad()
def test_transformers_gives_the_outputs_that_were_measured(
    run, monkeypatch, tmp_path, text, text_file, family, options, dtype
):
    ids, measured, original = torch.randint(600, (2, 20)), [], VLLM.save

    def watched(self, *rest):
        tensors = {name: each.data for name, each in self.model.named_parameters()}
        measured.append(torch.func.functional_call(self.model, {k: v.float() for k, v in tensors.items()}, ids)[0])
        original(self, *rest)

    monkeypatch.setattr(VLLM, "save", watched)
    source = save(family, tmp_path / "tiny", text, dtype=dtype)
    screen = run("convert", source, "--runtime", "vllm", "--data", text_file, *options)
    assert screen.endswith("vllm serve tiny-vllm\n") and "structsurgeon" not in (OUT / "config.json").read_text()
    loader = tf.AutoModel if family == "bert" else tf.AutoModelForCausalLM
    loaded, loading = loader.from_pretrained(OUT, dtype=torch.float32, output_loading_info=True)
    assert not any(loading.values())
    dense = loader.from_pretrained(source, dtype=torch.float32)(ids)[0]
    assert (loaded(ids)[0] - measured[0]).norm() < 0.02 * (dense - measured[0]).norm() < 0.02 * 0.3 * dense.norm()
    scales = [each for name, each in load_file(OUT / "model.safetensors").items() if name.endswith("_scale")]
    assert scales and all((each > 0).all() and each.itemsize == 2 for each in scales)


def test_bits_count_the_codes_and_fused_layers_share_a_scheme(run, tmp_path, text, text_file):
    source = save("llama-3", tmp_path / "tiny", text, hidden_size=128)
    command = "convert", source, "--runtime", "vllm", "--data", text_file, "--overwrite", "--cache=cache"
    for bits in (4, 8):
        run(*command, "--bits", bits)
        assert schemes() == {(bits, 128): ["Linear"]}
    run(*command, "--bits", 5.5)
    assert {bits for bits, _ in schemes()} == {4, 8}
    for names in schemes().values():
        for one, other in (("q_proj", "k_proj"), ("q_proj", "v_proj"), ("gate_proj", "up_proj")):
            assert [x.replace(one, other) for x in names if one in x] == [x for x in names if other in x]
    size = run(*command, "--size", "900kB", "--json")["bytes"]["after"]
    assert 870_000 < size == (OUT / "model.safetensors").stat().st_size <= 900_000


def test_it_is_evaluated_and_pushed(run, hub, tmp_path, text, text_file):
    source = save("smollm", tmp_path / "tiny", text, dtype=torch.bfloat16)
    Path("other.txt").write_text(text[::-1][:240], encoding="utf-8")  # One window, for both commands.
    data = "--data", text_file, "--eval-data=other.txt"
    report = run("convert", source, "--runtime=vllm", *data, "--push-to-hub=tests/tiny", "--json")
    found = run("evaluate", OUT, "--data=other.txt", "--against", source, "--json")["against"]["divergence"]
    assert found == pytest.approx(report["quality"]["divergence"], rel=0.2)
    assert "vllm serve tests/tiny" in Path(hf_hub_download("tests/tiny", "README.md")).read_text()


def test_other_commands_do_not_advise_converting_it_again(run, tmp_path, text, text_file):
    source = save("smollm", tmp_path / "tiny", text)
    run("convert", source, "--runtime=vllm", "--data", text_file)
    assert f"convert {source} --runtime gguf" in run("export", OUT, "--format=gguf", "--out=x", status=2)
    for command in (
        ["add-loader"],
        ["export", "--format=dense", "--out=x"],
        ["finetune", "--data", text_file, "--out=x"],
    ):
        assert "is quantized as compressed-tensors" in run(*command, OUT, status=2)


@pytest.mark.parametrize(
    ("family", "options", "cause"),
    [
        ("smollm", ["--bits", 3], "the least for these layers is 4.0"),
        ("smollm", ["--exclude", "k_proj"], "are one tensor"),
        ("qwen3-experts", [], "mixture of experts"),
        ("gpt2", [], "only Linear layers"),
    ],
)
def test_what_vllm_could_not_run_is_refused(run, tmp_path, text, family, options, cause):
    assert cause in run("convert", save(family, tmp_path / "tiny", text), "--runtime=vllm", *options, status=2)
