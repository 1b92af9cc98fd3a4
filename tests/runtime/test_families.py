"""The fused step gives what transformers' own blocks give."""

import ctypes
import platform
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

import structsurgeon
from structsurgeon.kernels import cpu
from structsurgeon.kernels.cpu import library
from structsurgeon.runtime.forward import why_not_fused

from ..kernels.test_emulation import HELPERS, SOURCES
from ..kernels.test_emulation import build as build_kernels
from ..tiny import build
from .models import DECODERS, ENCODERS, converted, padded

CLOSE = {"atol": 2e-4, "rtol": 1e-4}


def in_steps(model, ids, mask, lengths):
    """All the logits, from calls that each take so many more tokens, and the cache."""
    positions, cache, logits, end = (mask.cumsum(1) - 1).clamp_min(0), None, [], 0
    for length in lengths:
        new = slice(end, end := end + length)
        output = model(ids[:, new], attention_mask=mask[:, :end], position_ids=positions[:, new], cache=cache)
        cache = output.cache
        logits.append(output.logits)
    return torch.cat(logits, 1), cache


def distance(found, expected):
    return float((found.float() - expected).norm() / expected.norm())


@pytest.mark.parametrize("core", ["trellis", "low-bit"])
@pytest.mark.parametrize("family", DECODERS)
def test_logits_and_cache_with_left_padding_and_past_the_window(family, core, plain, steps, float_activations):
    model, lengths = converted(family, core), [3, 1, 70, 1, 2, 27, 9, 1, 50, 1]
    ids, mask = padded(165, 161, 90)
    found, cache = in_steps(model, ids, mask, lengths)
    assert steps[1:] == lengths
    with plain():
        expected, expected_cache = in_steps(model, ids, mask, lengths)
    assert_close(found, expected, **CLOSE)
    assert cache.get_seq_length() == 165
    for own, other in zip(cache.layers, expected_cache.layers, strict=True):
        assert_close((own.keys, own.values), (other.keys, other.values), **CLOSE)


@pytest.mark.parametrize("name", library.INSTRUCTION_SETS)
def test_each_instruction_set(name, plain, monkeypatch, tmp_path, float_activations):
    if not library.load().supports(level := library.INSTRUCTION_SETS.index(name)):
        if name != "avx512-vnni" or platform.machine() != "x86_64" or not Path("/usr/include/simde").is_dir():
            pytest.skip(f"This processor lacks {name}.")
        more = SOURCES / "transformer.c", f"-I{HELPERS}", "-shared", "-fPIC"
        emulated = ctypes.CDLL(build_kernels("gcc", name, tmp_path / "emulated.so", *more))
        monkeypatch.setattr(library, "load", lambda: emulated)
    monkeypatch.setattr(library, "level", lambda: level)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    for model in map(converted, ("gpt2", "qwen2")):
        given = *padded(140, 75), [67, 1, 20, 40, 11, 1]
        found = in_steps(model, *given)[0]
        with plain():
            assert_close(found, in_steps(model, *given)[0], **CLOSE)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("core", ["trellis", "low-bit"])
@pytest.mark.parametrize("family", DECODERS)
def test_with_8_bit_activations_it_is_as_close_to_float_as_the_plain_path(family, core, dtype, plain, steps):
    model, given = converted(family, core, dtype), (*padded(24, 15), [20, 1, 1, 2])
    found, cache = in_steps(model, *given)
    assert steps[1:] == given[2] and found.dtype == cache.layers[0].keys.dtype == dtype
    with plain():
        usual = in_steps(model, *given)[0]
        with cpu.activations("float"):
            exact = in_steps(model.float(), *given)[0]
    assert distance(found, exact) < 1.3 * distance(usual, exact) < 0.2


@pytest.mark.parametrize("family", ["gpt2", "gemma3"])
def test_a_long_batch_with_no_cache_and_from_embeddings(family, plain, steps, monkeypatch, float_activations):
    monkeypatch.setattr("structsurgeon.kernels.cpu.transformer._LONG_WORK", 2**20)
    model, (ids, _) = converted(family), padded(250, 250, 250)
    inputs = {"inputs_embeds": model.get_input_embeddings()(ids), "use_cache": False}
    inputs |= {"token_type_ids": ids % 2} if family == "gpt2" else {}
    kept, found = inputs["inputs_embeds"].clone(), model(**inputs)
    assert steps[1:] == [250] and found.cache is None and torch.equal(kept, inputs["inputs_embeds"])
    with plain():
        assert_close(found.logits, model(**inputs).logits, **CLOSE)


@pytest.mark.parametrize(("threads", "sequences"), [(2, 4), (3, 25)])
def test_threads_that_take_whole_sequences_each_read_their_own_mask_and_positions(
    threads, sequences, plain, steps, monkeypatch, float_activations
):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    model, (ids, mask) = converted("gemma3"), padded(*range(110, 110 - 4 * sequences, -4))
    inputs = {"attention_mask": mask, "position_ids": mask.cumsum(1) * torch.arange(sequences)[:, None] % 97}
    found = model(ids, **inputs, use_cache=False).logits
    assert steps[1:] == [110]
    with plain():
        assert_close(found, model(ids, **inputs, use_cache=False).logits, **CLOSE)


@pytest.mark.parametrize("length", [1, 7, 101])
@pytest.mark.parametrize("family", ENCODERS)
def test_an_encoder(family, length, plain, steps, float_activations):
    model, (ids, mask) = converted(family), padded(length, length // 2 + 1, 1)
    inputs = {"input_ids": ids, "attention_mask": mask.flip(1), "token_type_ids": ids % 2, "return_dict": False}
    found = model(**inputs)
    assert steps[1:] == [length]
    with plain():
        assert_close(found, model(**inputs), **CLOSE)


@pytest.mark.parametrize("options", [{}, {"num_beams": 3}, {"do_sample": True}, {"prompt_lookup_num_tokens": 3}])
@pytest.mark.parametrize("family", ["gpt2", "llama", "gemma3"])
def test_generate(family, options, plain, steps, float_activations):
    model, (ids, mask) = converted(family), padded(9, 4)
    rows = 1 if "prompt_lookup_num_tokens" in options else 2

    def generate():
        torch.manual_seed(1)
        settings = {"max_new_tokens": 12, "min_new_tokens": 12, "pad_token_id": 1, **options}
        return model.generate(ids[:rows].repeat(1, 2), attention_mask=mask[:rows].repeat(1, 2), **settings)

    found = generate()
    assert rows == 1 or steps[1:] == [18] + [1] * 11
    with plain():
        assert torch.equal(found, generate())


@pytest.mark.parametrize("family", DECODERS)
def test_several_threads_at_once(family, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    model, prompts = converted(family), [padded(20, 11) for _ in range(8)]
    work = torch.no_grad()(lambda prompt: in_steps(model, *prompt, [10] + [1] * 10)[0])
    with ThreadPoolExecutor(4) as threads:
        together = [*threads.map(work, prompts)]
    assert why_not_fused(model) is None and all(map(torch.equal, together, map(work, prompts)))


@pytest.mark.parametrize("size", [{"bits": 4}, {"keep": 0.5}])
def test_a_conversion_and_its_checkpoint_are_fused(size, text, tokenizer, tmp_path, plain, float_activations):
    model, (ids, _) = build("llama", num_attention_heads=2, initializer_range=0.1), padded(12)
    assert "not a converted model" in why_not_fused(model)
    with torch.enable_grad():
        structsurgeon.convert(model, data=[text], tokenizer=tokenizer, effort="fast", **size)
    model.save_pretrained(tmp_path)
    with plain():
        expected = model(ids).logits
    for each in (model, AutoModelForCausalLM.from_pretrained(tmp_path)):
        assert why_not_fused(each) is None
        assert_close(each(ids).logits, expected, **CLOSE)
