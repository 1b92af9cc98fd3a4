import copy

import pytest
import torch
from torch.testing import assert_close

import structsurgeon
from structsurgeon import UserError
from structsurgeon.registry import MIXERS
from structsurgeon.surgery.insertion import Insertion

from ..tiny import build, outputs, run, shake

ALONG = ["sprugnoli", "capacitance"]
KINDS = [("before-mlp", mixer) for mixer in MIXERS] + [("sequence", mixer) for mixer in ALONG]


def as_if_trained(model):
    for module in model.modules():
        if isinstance(module, Insertion):
            shake(module, 0.5)
    return model


def with_sequence_mixers(family, mixer, attention="sdpa"):
    scale = {} if family == "t5" else {"initializer_range": 0.2}
    model = build(family, attn_implementation=attention, **scale)
    structsurgeon.convert(model, mixer, insert="sequence")
    model.generation_config.update(eos_token_id=None, pad_token_id=1)
    return as_if_trained(model)


@pytest.mark.parametrize(("insert", "mixer"), KINDS)
@pytest.mark.parametrize("family", ["gpt2", "llama", "opt", "phi3", "bert", "t5", "vit"])
def test_is_a_no_op_until_trained_and_reloads(family, insert, mixer, tmp_path):
    model = build(family)
    original, names = outputs(model), set(model.state_dict())
    report = structsurgeon.convert(model, mixer, insert=insert)
    assert len(report["layers"]) == (2 if family == "t5" else 1) * (4 if insert == "sequence" else 2)
    assert report["values"]["after"] == model.num_parameters()
    assert torch.equal(outputs(model), original) and names < set(model.state_dict())

    run(model).sin().sum().backward()
    assert all(parameter.grad.any() for name, parameter in model.named_parameters() if name.endswith("inserted.gate"))
    trained = outputs(as_if_trained(model))
    assert not torch.equal(trained, original)

    model.save_pretrained(tmp_path)
    loaded, loading = type(model).from_pretrained(tmp_path, output_loading_info=True)
    assert not any(loading.values())
    assert torch.equal(outputs(loaded), trained)
    duplicate = copy.deepcopy(loaded)
    as_if_trained(loaded)
    assert torch.equal(outputs(duplicate), trained)


def test_before_mlp_feeds_the_gate_and_the_up_projection_alike():
    model = build("llama")
    plain, x = copy.deepcopy(model.model.layers[0].mlp), torch.randn(3, 32)
    structsurgeon.convert(model, "vardim", insert="before-mlp")
    mlp = as_if_trained(model).model.layers[0].mlp
    assert_close(mlp(x), plain(x + mlp.inserted.gate * (x @ mlp.inserted.mixer.to_dense().T)))


def test_a_decoders_sequence_mixer_follows_its_self_attention():
    report = structsurgeon.convert(build("t5"), "sprugnoli", insert="sequence", targets="decoder.block.0.*")
    expected = ["decoder.block.0.layer.0.SelfAttention.o", "decoder.block.0.layer.2.DenseReluDense.wo"]
    assert [layer["name"] for layer in report["layers"]] == expected


def test_targets_choose_where_sequence_mixers_go(text, tokenizer):
    model = build("llama")
    report = structsurgeon.convert(model, "sprugnoli", insert="sequence", targets="attention", tokenizer=tokenizer)
    assert [layer["name"] for layer in report["layers"]] == [f"model.layers.{at}.self_attn.o_proj" for at in (0, 1)]
    assert report["quality"]["after"] == report["quality"]["before"] and report["calibration"] is None


@pytest.mark.parametrize("mixer", ALONG)
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("family", ["gpt2", "llama", "mistral", "opt", "neox", "phi3", "mpt"])
@torch.no_grad()
def test_cached_generation_with_left_padding_equals_the_full_forward_pass(family, attention, mixer):
    model = with_sequence_mixers(family, mixer, "eager" if family == "mpt" else attention)
    ids, pads = torch.randint(3, 100, (3, 7)), [0, 1, 4]
    mask = (torch.arange(7) >= torch.tensor(pads)[:, None]).long()
    result = model.generate(
        ids, attention_mask=mask, max_new_tokens=6, output_logits=True, return_dict_in_generate=True
    )
    for row, pad in enumerate(pads):
        alone = model(result.sequences[row, None, pad:], use_cache=False).logits
        assert_close(torch.stack(result.logits, 1)[row], alone[0, -7:-1], atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize("mixer", ALONG)
@pytest.mark.parametrize("family", ["gpt2", "llama", "t5"])
def test_beam_search_is_the_same_with_and_without_the_cache(family, mixer):
    model = with_sequence_mixers(family, mixer)
    ids, mask = torch.randint(3, 100, (2, 6)), torch.tensor([[1] * 6, [0] * 3 + [1] * 3])
    options = {"num_beams": 3, "max_new_tokens": 7, "output_scores": True, "return_dict_in_generate": True}
    cached, plain = (model.generate(ids, attention_mask=mask, use_cache=use, **options) for use in (True, False))
    assert torch.equal(cached.sequences, plain.sequences)
    assert_close(cached.sequences_scores, plain.sequences_scores)


@pytest.mark.parametrize("mixer", ALONG)
@torch.no_grad()
def test_is_causal(mixer):
    model, ids = with_sequence_mixers("gpt2", mixer), torch.randint(3, 100, (1, 20))
    assert_close(model(ids).logits[:, :9], model(ids[:, :9]).logits, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("mixer", ALONG)
def test_gradient_checkpointing_gives_the_same_gradients(mixer):
    model, gradients = with_sequence_mixers("llama", mixer).train(), []
    ids, mask = torch.randint(3, 100, (2, 6)), torch.tensor([[1] * 6, [0] * 3 + [1] * 3])
    for _ in range(2):
        loss = model(ids, attention_mask=mask, labels=ids, use_cache=False).loss
        gradients.append(torch.autograd.grad(loss, list(model.parameters())))
        model.gradient_checkpointing_enable()
    assert_close(*gradients)


def test_refusals():
    for family, options, message in [
        ("gpt2", {"mixer": "bidiag", "insert": "sequence"}, "capacitance, sprugnoli"),
        ("gpt2", {"mixer": "none", "insert": "before-mlp"}, "must be one of"),
        ("gpt2", {"insert": "before-mlp", "keep": 0.3}, "replaces nothing"),
        ("mamba", {"mixer": "sprugnoli", "insert": "sequence"}, "no place"),
    ]:
        with pytest.raises(UserError, match=message):
            structsurgeon.convert(build(family), **options)
    with pytest.raises(UserError, match="default cache"):
        model = with_sequence_mixers("llama", "sprugnoli")
        model.generate(torch.ones(1, 3).long(), max_new_tokens=2, cache_implementation="static")
