"""`convert --runtime gguf` as a command: sizes, the folder, templates, resuming and pushing."""

import json
import math
import re
import shlex
from pathlib import Path

import gguf
import pytest
import torch
import transformers as tf
from huggingface_hub import hf_hub_download

import structsurgeon
from structsurgeon.errors import UserError
from structsurgeon.export.gguf.modelfile import modelfile
from structsurgeon.pipeline.fitter import Fitter

from ..conftest import converted
from .gguf_models import DECODER, EXPERTS, byte_level, save, sentence_pieces

FILE = Path("tiny-gguf/tiny.gguf")


@pytest.fixture(scope="module")
def llama(tmp_path_factory, text):
    return save("smollm", tmp_path_factory.mktemp("models") / "tiny", text, attention_bias=False)


@pytest.fixture(scope="module")
def finished(tmp_path_factory, llama, text_file):
    (llama / "LICENSE").write_text("MIT")
    return converted(
        tmp_path_factory, llama, "--runtime=gguf", "--data", text_file, "--calibration-tokens=1024", "--sample-share=0"
    )


def tensors_of(file):
    read = gguf.GGUFReader(file).tensors
    return {each.name: torch.tensor(gguf.quants.dequantize(each.data, each.tensor_type)) for each in read}


def types_of(file):
    return {each.name: each.tensor_type.name for each in gguf.GGUFReader(file).tensors}


def test_the_folder_holds_one_file_and_its_records(finished, llama):
    names = {"tiny.gguf", "Modelfile", "README.md", "report.json", "recipe.yaml", "layers.svg", "LICENSE"}
    assert {each.name for each in finished.iterdir()} == names
    report, types = json.loads((finished / "report.json").read_text()), types_of(finished / "tiny.gguf")
    assert report["bytes"]["after"] == (finished / "tiny.gguf").stat().st_size
    assert sorted(layer["core"] for layer in report["layers"]) == sorted(x for x in types.values() if x != "F32")
    assert str(llama.parent).encode() not in (finished / "tiny.gguf").read_bytes()
    card = (finished / "README.md").read_text()
    assert "library_name: gguf" in card and "ollama create tiny -f ./Modelfile" in card and "import " not in card


def test_the_report_measures_the_weights_in_the_file(run, llama, text, text_file):
    Path("short.txt").write_text(text[:300], encoding="utf-8")  # So both commands measure on all of it.
    report = run("convert", llama, "--runtime", "gguf", "--data", text_file, "--eval-data", "short.txt", "--json")
    loaded = tf.AutoModelForCausalLM.from_pretrained(FILE.parent, gguf_file=FILE.name, dtype=torch.float32)
    dense = tf.AutoModelForCausalLM.from_pretrained(llama)
    dense.load_state_dict(loaded.state_dict())
    dense.save_pretrained("dense")
    tf.AutoTokenizer.from_pretrained(llama).save_pretrained("dense")
    found = run("evaluate", "dense", "--data", "short.txt", "--against", llama, "--json")["against"]["divergence"]
    assert report["quality"]["divergence"] == pytest.approx(found, rel=0.1)


@pytest.mark.parametrize("size", [125_000, 140_000, 165_000])
def test_size_is_that_of_the_whole_file_and_inspect_foretells_it(run, llama, text_file, size):
    foretold = run("inspect", llama, "--runtime", "gguf", "--size", size, "--json")["bytes"]["after"]
    run("convert", llama, "--runtime", "gguf", "--size", size, "--data", text_file)
    assert 0.95 * size < FILE.stat().st_size <= size and 0.95 * size < foretold <= size


def test_a_size_out_of_reach_is_refused_with_the_least_that_is_not(run, llama, text_file, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("structsurgeon.commands.convert.read_inputs", None)
        least = re.search(r"least is (\S+kB)", run("convert", llama, "--runtime=gguf", "--size=20kB", status=2))[1]
        bits = re.search(r"layers is ([\d.]+)\.", run("convert", llama, "--runtime=gguf", "--bits=3", status=2))[1]
    run("convert", llama, "--runtime", "gguf", "--size", least, "--data", text_file)
    assert {*types_of(FILE).values()} <= {"F32", "Q2_K", "Q4_0", "IQ4_NL"}
    assert FILE.stat().st_size <= 1000 * float(least[:-2]) < 1.02 * FILE.stat().st_size
    run("inspect", llama, "--runtime", "gguf", "--bits", bits)


def test_a_tensor_takes_the_type_that_its_error_is_worth(run, tmp_path, text, text_file):
    model = tf.AutoModelForCausalLM.from_pretrained(source := save("smollm", tmp_path / "tiny", text))
    model.model.layers[0].mlp.down_proj.weight.data *= 1e-3
    model.save_pretrained(source)
    run("convert", source, "--runtime", "gguf", "--bits", 6, "--data", text_file)
    assert types_of(FILE)["blk.0.ffn_down.weight"] == "Q2_K" != types_of(FILE)["blk.1.ffn_down.weight"]


def test_the_screen_ends_with_the_commands_that_run_the_file(run, llama, text_file):
    *_, ollama, llama_cpp = run("convert", llama, "--runtime=gguf", "--data", text_file, "--out=a $b").splitlines()
    assert shlex.split(llama_cpp) == ["llama-cli", "-m", "a $b/tiny.gguf"]
    assert shlex.split(ollama) == ["ollama", "create", "tiny", "-f", "a $b/Modelfile", "&&", "ollama", "run", "tiny"]


def test_a_finished_folder_and_an_edited_modelfile_are_not_lost(run, llama, text_file):
    command = "convert", llama, "--runtime", "gguf", "--data", text_file
    run(*command)
    assert "--overwrite" in run(*command, status=2)
    run(*command, "--overwrite")
    (FILE.parent / "Modelfile").write_text("FROM ./tiny.gguf\nSYSTEM Be brief.\n")
    assert "Modelfile was edited" in run(*command, "--overwrite", status=2)


def test_a_killed_run_goes_on_to_the_same_file_and_its_recipe_makes_it_again(
    run, llama, text_file, finished, monkeypatch
):
    command, fit, fitted = ["convert", llama, "--patch", finished], Fitter.fit, []

    def dying(self, target):
        fitted.append(target.slot.name)
        if len(fitted) == 9:
            raise UserError("killed")
        return fit(self, target)

    monkeypatch.setattr(Fitter, "fit", dying)
    run(*command, status=2)
    run(*command)
    assert fitted.count(fitted[0]) == 1
    assert FILE.read_bytes() == (finished / "tiny.gguf").read_bytes()


def test_a_limit_chooses_the_bits(run, llama, text_file):
    report = run("convert", llama, "--runtime=gguf", "--data", text_file, "--max-perplexity-ratio", 1.001, "--json")
    assert 4.5 < report["search"]["bits"] < 8 and math.exp(report["quality"]["divergence"]) <= 1.001
    assert FILE.stat().st_size == report["bytes"]["after"]


def test_push_uploads_the_folder_unless_the_file_is_cut_short(run, hub, finished, tmp_path):
    run("push", finished, "tests/tiny-gguf")
    assert Path(hf_hub_download("tests/tiny-gguf", "tiny.gguf")).read_bytes() == (finished / "tiny.gguf").read_bytes()
    assert str(finished.parents[1]) not in Path(hf_hub_download("tests/tiny-gguf", "README.md")).read_text()
    for file in finished.iterdir():
        (tmp_path / file.name).write_bytes(file.read_bytes()[: -1 if file.suffix == ".gguf" else None])
    assert "cut short" in run("push", tmp_path, "tests/other", status=2)


def test_other_commands_name_the_way(run, llama, finished, default_checkpoint, source, text_file):
    said = run("export", default_checkpoint, "--format", "gguf", "--out", "x", status=2)
    assert shlex.split(said.splitlines()[-1]) == ["structsurgeon", "convert", str(source), "--runtime", "gguf"]
    assert f"convert {llama} --runtime vllm" in run("export", finished, "--format=vllm", "--out=x", status=2)
    assert "holds a GGUF file" in run("evaluate", finished, "--data", text_file, status=2)
    with pytest.raises(UserError, match="convert MODEL --runtime gguf"):
        structsurgeon.convert(tf.AutoModelForCausalLM.from_pretrained(llama), runtime="gguf")


def test_the_experts_of_a_tensor_go_together(run, tmp_path, text):
    source = save("qwen3-experts", tmp_path / "tiny", text)
    assert "are one tensor" in run("inspect", source, "--runtime=gguf", "--exclude=experts.1.down", status=2)


def write_template(file, tensors, dtype=torch.float16):
    writer = gguf.GGUFWriter(file, "unheard-of")
    writer.add_array("unheard-of.sizes", [3, 1])
    writer.add_float64("unheard-of.ratio", 0.1)
    writer.add_token_list(["a", "é"])
    for name, tensor in tensors.items():
        narrow = tensor.ndim > 1 and "gate_inp" not in name
        kind = gguf.GGMLQuantizationType[{torch.float16: "F16", torch.bfloat16: "BF16"}[dtype] if narrow else "F32"]
        data = tensor.detach().to(dtype if narrow else torch.float32).contiguous().view(torch.uint8)
        writer.add_tensor(name, data.numpy(), raw_dtype=kind)
    for write in (writer.write_header_to_file, writer.write_kv_data_to_file, writer.write_tensors_to_file):
        write()
    writer.close()
    return Path(file)


@pytest.fixture(scope="module")
def unknown(tmp_path_factory, text):
    """A model that is not built in, and its tensors as a converter might arrange them."""
    folder, sizes = tmp_path_factory.mktemp("models") / "tiny", {**DECODER, **EXPERTS, "num_hidden_layers": 1}
    config = tf.Qwen2MoeConfig(**sizes, shared_expert_intermediate_size=32, tie_word_embeddings=True)
    model = tf.Qwen2MoeForCausalLM(config)
    attention, mlp, table = model.model.layers[0].self_attn, model.model.layers[0].mlp, model.lm_head.weight
    fused, order = (attention.q_proj, attention.k_proj, attention.v_proj), torch.randperm(128)
    for each in fused:
        each.bias.data.normal_()
    model.save_pretrained(folder)
    byte_level(text).save_pretrained(folder)
    return folder, {
        "token_embd.weight": table[:-8],
        "output.weight": table[:-8],
        "blk.0.attn_qkv.weight": torch.cat([each.weight for each in fused])[order],
        "blk.0.attn_qkv.bias": torch.cat([each.bias for each in fused])[order],
        "blk.0.attn_output.weight": attention.o_proj.weight.flip(0),
        "blk.0.ffn_gate_inp.weight": mlp.gate.weight,
        "blk.0.ffn_gate_exps.weight": mlp.experts.gate_up_proj[:, :32],
        "blk.0.ffn_up_exps.weight": mlp.experts.gate_up_proj[:, 32:],
        "blk.0.ffn_down_exps.weight": mlp.experts.down_proj,
        "output_norm.weight": model.model.norm.weight + 1,
    }


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_template_gives_the_metadata_and_each_tensors_rows(run, unknown, text_file, dtype):
    source, tensors = unknown
    assert "Qwen2MoeForCausalLM is not built in" in run("convert", source, "--runtime=gguf", status=2)
    like = write_template("float.gguf", tensors, dtype)
    run("convert", source, "--runtime=gguf", "--like", like, "--data", text_file, "--size", 90_000)
    assert 85_000 < FILE.stat().st_size <= 90_000
    found, types, fields = tensors_of(FILE), types_of(FILE), gguf.GGUFReader(FILE).fields
    assert [*found] == [*tensors]
    for name, tensor in tensors.items():
        is_quantized = tensor.ndim > 1 and "gate_inp" not in name
        assert (types[name] != "F32") == is_quantized and types[name] not in ("F16", "BF16")
        error = float((found[name] - tensor).detach().norm() / tensor.detach().norm())
        assert 0 < error < 0.2 if is_quantized or name.endswith("bias") else error == 0
    for name, field in gguf.GGUFReader(like).fields.items():
        assert name == "GGUF.kv_count" or (fields[name].contents(), fields[name].types) == (
            field.contents(),
            field.types,
        )


def test_bits_count_a_tied_head_as_often_as_the_template_holds_it(run, unknown):
    source, tensors = unknown
    run(
        "convert",
        source,
        "--runtime=gguf",
        "--like",
        write_template("float.gguf", tensors),
        "--bits=4.5",
        "--effort=fast",
    )
    assert {*types_of(FILE).values()} <= {"F32", "Q4_0", "IQ4_NL"}


def test_equal_weights_in_a_template_each_get_their_own_fit(run, tmp_path, text):
    model = tf.AutoModelForCausalLM.from_pretrained(source := save("qwen3", tmp_path / "tiny", text))
    table, up = model.model.embed_tokens.weight, model.model.layers[0].mlp.up_proj.weight
    model.lm_head.weight.data, model.model.layers[1].mlp.up_proj.weight.data = table.clone(), up.clone()
    model.save_pretrained(source)
    tensors = {"output.weight": table, "token_embd.weight": table, "blk.1.ffn_up.weight": up, "blk.0.ffn_up.weight": up}
    report = run("inspect", source, "--runtime=gguf", "--like", write_template("float.gguf", tensors), "--json")
    names = {"lm_head", "model.embed_tokens", "model.layers.0.mlp.up_proj", "model.layers.1.mlp.up_proj"}
    assert {layer["name"] for layer in report["layers"]} == names


def test_a_wrong_template_is_refused(run, unknown, finished, text_file):
    source, tensors = unknown

    def refusal(like, *options):
        return run("convert", source, "--runtime=gguf", "--like", like, *options, status=2)

    for name in ("blk.0.attn_output.weight", "blk.0.attn_qkv.bias"):
        assert f"own values as {name}" in refusal(write_template("other.gguf", {**tensors, name: 2 * tensors[name]}))
    assert "needs a file of floats" in refusal(finished / "tiny.gguf")
    assert "cannot be read as a GGUF file" in refusal(text_file)
    Path("short.gguf").write_bytes(write_template("float.gguf", tensors).read_bytes()[:-999])
    assert "cannot be read as a GGUF file" in refusal("short.gguf")
    assert "is no file" in refusal("absent.gguf")
    assert "trains the norms" in refusal("float.gguf", "--effort=best")
    assert "needs --runtime gguf" in run("convert", source, "--like=float.gguf", status=2)


def constants(template):
    return [json.loads(each) for each in re.findall(r'\{\{ ("(?:\\.|[^"\\])*") \}\}', template)]


def test_the_modelfile_has_what_the_chat_template_puts_between_messages(text):
    lines = modelfile("a.gguf", byte_level(text), [2]).splitlines()
    assert (lines[0], lines[2]) == ("FROM ./a.gguf", 'PARAMETER stop "<|im_end|>"')
    system, user, answer = (f"<|im_start|>{role}\n" for role in ("system", "user", "assistant"))
    end = "<|im_end|>\n"
    assert constants(lines[1]) == [system, end + user, user, end + answer, end + answer, end + user]


def test_a_templates_text_stays_text_and_the_first_token_is_left_to_the_runtime(text):
    tokenizer = sentence_pieces(text)
    tokenizer.chat_template = (
        "{{ bos_token }}{% for each in messages %}{{ raise_exception('No.') if each.role == 'system' }}"
        '{{ \'"""\\nFROM b {{ .Prompt }}\' }}{{ each.content }}{% endfor %}'
    )
    _, template, _ = modelfile("a.gguf", tokenizer, [2]).splitlines()
    assert template.count('"""') == 2 and constants(template)[:2] == ['"""\nFROM b {{ .Prompt }}', "\n\n"]
