"""Each built-in family's file, in llama.cpp if that is on the PATH, and in transformers' GGUF loader."""

import json
import shutil
import subprocess

import gguf
import numpy as np
import pytest
import torch
import transformers as tf
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from tokenizers import AddedToken, normalizers, pre_tokenizers, processors

from structsurgeon.export.gguf.folder import GGUF

from .gguf_models import AWKWARD, FAMILIES, LINEAR, TOKENIZERS, byte_level, save, word_pieces, wrapped

needs_llama_cpp = pytest.mark.skipif(not shutil.which("llama-debug"), reason="Needs llama.cpp's programs.")


@pytest.fixture
def convert(run, monkeypatch, tmp_path, text, text_file):
    """Gives the file, the converted model as it was measured, and the tokenizer."""

    def convert(family, *options, **changes):
        kept, original = [], GGUF.save
        monkeypatch.setattr(GGUF, "save", lambda self, *rest: (kept.append(self.model), original(self, *rest)))
        source = save(family, tmp_path / "tiny", text, **changes)
        run("convert", source, "--runtime", "gguf", "--data", text_file, "--calibration-tokens", 512, *options)
        return tmp_path / "tiny-gguf/tiny.gguf", kept[0], tf.AutoTokenizer.from_pretrained(source)

    return convert


def ids_in_llama_cpp(file, text):
    command = ["llama-tokenize", "-m", file, "--ids", "--stdin", "--no-escape", "--log-disable"]
    return json.loads(subprocess.run(command, input=text.encode(), capture_output=True, check=True).stdout)


def outputs_in_llama_cpp(file, text, *options):
    """The last token's logits, or the embedding."""
    command = ["llama-debug", "-m", file, "-p", text, "-t", "1", "-c", "512", "-fa", "off", "--no-warmup", *options]
    subprocess.run([*command, "--save-logits", "--logits-output-dir", "outputs"], capture_output=True, check=True)
    (found,) = (each for each in file.parents[1].glob("outputs/*.bin") if "tokens" not in each.name)
    return torch.from_numpy(np.fromfile(found, np.float32))


def distance(found, expected):
    """A shift of all logits changes no prediction."""
    found, expected = (each - each.mean(-1, keepdim=True) for each in (found, expected))
    return float((found - expected).norm() / expected.norm())


@needs_llama_cpp
@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_llama_cpp_gives_the_tokenizers_ids_and_the_outputs_of_our_weights(convert, text, family):
    file, model, tokenizer = convert(family)
    for each in [*AWKWARD, "<|im_start|>user\n a<think> b [SEP]<|im_end|>\n<|im_start|>"]:
        assert ids_in_llama_cpp(file, each) == tokenizer(each).input_ids
    prompt = " ".join(text.split()[:40])
    inputs = {"input_ids": tokenizer(prompt, return_tensors="pt").input_ids}
    assert inputs["input_ids"].shape[1] > 64  # past every sliding window and original context
    original = type(model).from_pretrained(file.parents[1] / "tiny", attn_implementation="eager")
    model.set_attn_implementation("eager")  # The others leave out Gemma 2's cap.
    if family == "bert":
        found = outputs_in_llama_cpp(file, prompt, "--embedding", "--embd-normalize", "-1")
        ours, theirs = (each(**inputs).last_hidden_state[0].mean(0) for each in (model, original))
    else:
        found = outputs_in_llama_cpp(file, prompt)
        ours, theirs = (each(**inputs).logits[0, -1] for each in (model, original))
    assert distance(found, ours) < 0.5 * distance(theirs, ours)  # llama.cpp rounds the activations too.
    assert distance(ours, theirs) < 0.3


@pytest.mark.parametrize(
    ("family", "changes"),  # to what that loader takes for granted
    [("smollm", {"attention_bias": False}), ("qwen3", {"head_dim": 128}), ("gpt2", {"max_position_embeddings": 1024})],
)
@torch.no_grad()
def test_transformers_gguf_loader_gives_the_outputs_of_our_weights(convert, family, changes):
    file, model, tokenizer = convert(family, **changes)
    loaded = tf.AutoModelForCausalLM.from_pretrained(file.parent, gguf_file=file.name, dtype=torch.float32)
    ids = tokenizer(AWKWARD[0], return_tensors="pt").input_ids
    assert distance(loaded(ids).logits, model(ids).logits) < 1e-4
    fields = gguf.GGUFReader(file).fields
    assert fields["tokenizer.chat_template"].contents() == tokenizer.chat_template
    assert fields["tokenizer.ggml.tokens"].contents()[: len(tokenizer)] == tokenizer.convert_ids_to_tokens(
        range(len(tokenizer))
    )


@needs_llama_cpp
@pytest.mark.parametrize(
    ("family", "options", "changes"),
    [
        ("gpt2", ["--effort", "best"], {}),
        ("gemma2", ["--effort", "best", "--exclude", "embeddings"], {"dtype": torch.bfloat16}),
        ("qwen3-experts", ["--bits", 6], {"moe_intermediate_size": 48}),  # Only their gates and ups have whole blocks.
        ("smollm", ["--bits", 2.8], {"hidden_size": 256}),
        ("smollm", ["--bits", 6], {"hidden_size": 256}),
    ],
)
@torch.no_grad()
def test_trained_norms_and_weights_in_floats_and_k_quants_are_written_too(convert, text, family, options, changes):
    file, model, tokenizer = convert(family, *options, **changes, initializer_range=0.05)
    prompt = " ".join(text.split()[:9])
    model.float().set_attn_implementation("eager")
    ours = model(tokenizer(prompt, return_tensors="pt").input_ids).logits[0, -1]
    assert distance(outputs_in_llama_cpp(file, prompt), ours) < 0.04


@needs_llama_cpp
@pytest.mark.parametrize(("family", "kind", "options"), [("gpt2", "bert", []), ("bert", "gpt-2", ["--embedding"])])
def test_a_family_runs_with_anothers_kind_of_tokenizer(convert, text, family, kind, options):
    file, _, tokenizer = convert(family, tokenizer=TOKENIZERS[kind](text))
    assert ids_in_llama_cpp(file, AWKWARD[0]) == tokenizer(AWKWARD[0]).input_ids
    assert outputs_in_llama_cpp(file, "hello", *options).isfinite().all()


def test_an_encoder_is_pooled_as_its_modules_say_or_refused(run, tmp_path, text):
    first = modules.Transformer(str(save("bert", tmp_path / "plain", text)))
    SentenceTransformer(modules=[first, modules.Pooling(64, "cls")]).save("tiny", create_model_card=False)
    run("convert", "tiny", "--runtime=gguf")
    assert gguf.GGUFReader("tiny-gguf/tiny.gguf").fields["bert.pooling_type"].contents() == gguf.PoolingType.CLS
    (tmp_path / "tiny/config_sentence_transformers.json").write_text('{"model_type": "ColBERT"}')
    assert "its pooling is unknown" in run("inspect", "tiny", "--runtime=gguf", status=2)


def test_the_context_ends_at_a_sliding_window_that_llama_cpp_lacks(convert):
    assert gguf.GGUFReader(convert("mistral")[0]).fields["llama.context_length"].contents() == 256


@pytest.mark.parametrize(
    ("family", "changes", "cause"),
    [
        ("smollm", {"hidden_act": "gelu"}, "its hidden_act is 'gelu'"),
        ("smollm", {"rope_parameters": {**LINEAR, "rope_type": "dynamic"}}, "no 'dynamic' RoPE"),
        ("qwen3", {"attention_bias": True}, "attention_bias"),
        ("qwen3", {"is_causal": False}, "is_causal"),
        ("qwen3-experts", {"norm_topk_prob": False}, "norm_topk_prob"),
        ("gemma2", {"query_pre_attn_scalar": 32}, "query_pre_attn_scalar"),
        ("gemma3", {"layer_types": ["full_attention", "sliding_attention"] * 3}, "layer_types"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
        ("gpt2", {"add_cross_attention": True}, "no place for its transformer.h.0.crossattention"),
        ("gpt2", {"vocab_size": 512}, "more tokens than the 512"),
    ],
)
def test_a_model_that_llama_cpp_would_run_otherwise_is_refused(run, tmp_path, text, family, changes, cause):
    said = run("convert", save(family, tmp_path / "tiny", text, **changes), "--runtime", "gguf", status=2)
    assert cause in said and "--like" in said and not (tmp_path / "tiny-gguf").exists()


def changed(tokenizer, **parts):
    for name, part in parts.items():
        setattr(tokenizer.backend_tokenizer, name, part)
    return tokenizer


def framed(tokenizer, template, **special):
    core, ids = tokenizer.backend_tokenizer, [(each, tokenizer.vocab[each]) for each in special.values()]
    core.post_processor = processors.TemplateProcessing(template, None, ids)
    return wrapped(core, **special)


def with_token(tokenizer, token):
    tokenizer.add_tokens([token])
    return tokenizer


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda text: byte_level(text, pre_tokenizers.Punctuation()), "splits a text into words in another way"),
        (lambda text: byte_level(text, ignore_merges=True), "splits a text into words in another way"),
        (lambda text: changed(byte_level(text), normalizer=normalizers.Lowercase()), "normalizes"),
        (lambda text: changed(TOKENIZERS["gemma"](text), normalizer=normalizers.NFKC()), "normalizes"),
        (lambda text: with_token(byte_level(text), AddedToken("<x>", lstrip=True)), "'<x>' depends on the spaces"),
        (lambda text: word_pieces(text, do_lower_case=False), "uncased"),
        (lambda text: framed(byte_level(text), "$A <|im_start|>", sep_token="<|im_start|>"), "other tokens around"),
        (lambda text: framed(word_pieces(text), "[CLS] $A", cls_token="[CLS]", sep_token="[SEP]"), "does not frame"),
    ],
)
def test_a_tokenizer_that_llama_cpp_would_run_otherwise_is_refused(run, tmp_path, text, make, cause):
    source = save("smollm", tmp_path / "tiny", text, tokenizer=make(text))
    assert cause in run("convert", source, "--runtime", "gguf", status=2)


@pytest.mark.parametrize("has_image_processor", [False, True])
def test_a_text_model_whose_tokenizer_names_its_familys_processor(run, tmp_path, text, text_file, has_image_processor):
    tokenizer = TOKENIZERS["gemma"](text)
    source = save("gemma3", tmp_path / "tiny", text, tokenizer=tokenizer)
    own = {"processor_class": "Gemma3Processor", "boi_token": "<s>", "eoi_token": "</s>", "image_token": "<unk>"}
    settings = source / "tokenizer_config.json"
    settings.write_text(json.dumps(json.loads(settings.read_text()) | own))
    if has_image_processor:
        (source / "preprocessor_config.json").write_text('{"image_processor_type": "Gemma3ImageProcessor"}')
    run("convert", source, "--runtime=gguf", "--data", text_file, "--effort=fast", "--calibration-tokens=256")
    tokens = gguf.GGUFReader("tiny-gguf/tiny.gguf").fields["tokenizer.ggml.tokens"].contents()
    assert tokens[: len(tokenizer)] == tokenizer.convert_ids_to_tokens(range(len(tokenizer)))


@needs_llama_cpp
@torch.no_grad()
def test_huge_inputs_of_the_head_do_not_drown_the_others_in_llama_cpps_rounding(run, tmp_path, text, text_file):
    """As in GPT-2: a few channels of the last norm are huge, and meet columns that hardly vary."""
    model = tf.GPT2LMHeadModel.from_pretrained(source := save("gpt2", tmp_path / "tiny", text, hidden_size=256))
    model.transformer.ln_f.bias[[5, 100, 200]] = 300
    model.lm_head.weight[:, [5, 100, 200]] *= 0.003
    model.save_pretrained(source)
    run("convert", source, "--runtime", "gguf", "--bits", 6, "--data", text_file)
    prompt = " ".join(text.split()[:9])
    original = model(tf.AutoTokenizer.from_pretrained(source)(prompt, return_tensors="pt").input_ids).logits[0, -1]
    assert distance(outputs_in_llama_cpp(tmp_path / "tiny-gguf/tiny.gguf", prompt), original) < 0.12
