import copy
import math

import pytest
import tokenizers
import torch
import transformers
from torch.testing import assert_close

import structsurgeon
from structsurgeon import StructuredLinear, UserError
from structsurgeon.pipeline import calibrate, measure
from structsurgeon.registry import FORMATS

from ..tiny import IMAGE, MIXERS_AND_CORES, TEXT, build, example, outputs, same_weights


@pytest.mark.usefixtures("float_activations")
@pytest.mark.parametrize(("mixer", "core"), MIXERS_AND_CORES)
def test_every_mixer_and_core_converts_reloads_and_learns(mixer, core, text, tokenizer, tmp_path):
    model = build("gpt2", num_hidden_layers=1)
    report = structsurgeon.convert(model, mixer, core=core, data=[text], tokenizer=tokenizer, targets="h.0.*")
    assert core in ("2:4", *FORMATS) or report["targeted_values"]["after"] <= report["targeted_values"]["before"] / 2
    model.save_pretrained(tmp_path)
    loaded = type(model).from_pretrained(tmp_path)
    assert torch.equal(outputs(loaded), outputs(model))

    ids, losses = example(loaded)["input_ids"], []
    structured = [p for name, p in loaded.named_parameters() if "core" in name or "mixer" in name]
    optimizer = torch.optim.Adam(structured, lr=1e-3)
    for _ in range(4):
        losses.append(loaded(ids, labels=ids).loss)
        optimizer.zero_grad()
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0]
    with torch.no_grad():  # The kernel sees what training has changed.
        inference = loaded(ids).logits
    assert_close(inference, loaded(ids).logits)


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_keeping_everything_gives_the_original(family, text, tokenizer):
    model = build(family)
    expected = outputs(model)
    report = structsurgeon.convert(model, "none", keep=1, data=[text], tokenizer=tokenizer)
    assert_close(outputs(model), expected)
    assert report["quality"]["divergence"] < 1e-6


def test_reported_quality_is_what_the_models_score(text, tokenizer):
    original, held_out = build("gpt2", initializer_range=0.3), text[:70]
    model = copy.deepcopy(original)
    report = structsurgeon.convert(model, keep=0.2, data=[text[70:]], eval_data=[held_out], tokenizer=tokenizer)
    ids = tokenizer(held_out, return_tensors="pt").input_ids
    with torch.no_grad():
        before, after = (each(ids, labels=ids) for each in (original, model))
    old, new = (torch.distributions.Categorical(logits=each.logits[:, :-1]) for each in (before, after))
    quality = report["quality"]
    assert quality["before"] == pytest.approx(math.exp(before.loss), 1e-4)
    assert quality["after"] == pytest.approx(math.exp(after.loss), 1e-4)
    assert quality["divergence"] == pytest.approx(float(torch.distributions.kl_divergence(old, new).mean()), 1e-3)


@pytest.mark.parametrize("core", ["sparse", "trellis"])
def test_calibration_beats_weights_alone(core, text, tokenizer):
    original = build("gpt2", initializer_range=0.2)
    ids, errors = tokenizer(text[-200:], return_tensors="pt").input_ids[:, :64], []
    for options in ({"data": [text[:-200]], "tokenizer": tokenizer}, {}):
        model = copy.deepcopy(original)
        structsurgeon.convert(model, core=core, **options)
        errors.append((model(ids).logits - original(ids).logits).norm())
    assert errors[0] < errors[1]


def test_with_no_data_a_generative_model_samples_its_own(tokenizer):
    model = build("gpt2")
    config = copy.deepcopy(model.generation_config)
    report = structsurgeon.convert(model, tokenizer=tokenizer)
    assert report["calibration"] == {"data": "samples from the original model", "tokens": 1024}
    assert report["quality"]["metric"] == "perplexity" and not report["warnings"]
    assert model.generation_config == config


def test_one_line_repeated_warns_and_stays_finite(tokenizer):
    model = build("llama")
    report = structsurgeon.convert(model, data=["the same line"] * 500, tokenizer=tokenizer)
    assert "Too little calibration data" in report["warnings"][0]
    assert outputs(model).isfinite().all()


def test_a_ruined_model_is_called_so(text, tokenizer):
    model = build("gpt2", initializer_range=0.5)
    report = structsurgeon.convert(model, core="diagonal", data=[text], tokenizer=tokenizer)
    assert "too damaged to use without training" in report["warnings"][-1]
    assert "too damaged" in structsurgeon.convert(build("vit"), core="diagonal", calibration_tokens=0)["warnings"][-1]


def test_an_encoder_decoder_classifier_is_measured_and_timed(text, tokenizer):
    core = tokenizers.Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
    core.post_processor = tokenizers.processors.TemplateProcessing(single="$A <eos>", special_tokens=[("<eos>", 0)])
    sizes = {
        f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in [("layers", 1), ("ffn_dim", 32)]
    }
    model = transformers.BartForSequenceClassification(transformers.BartConfig(d_model=32, eos_token_id=0, **sizes))
    report = structsurgeon.convert(model, data=[text], tokenizer=type(tokenizer)(tokenizer_object=core))
    assert report["quality"]["metric"] == "agreement" and report["speed"]["prompt_tokens"] == 512


def test_a_model_that_text_alone_cannot_run_says_so_and_converts_without_it(text, tokenizer):
    model = transformers.CLIPModel(transformers.CLIPConfig(text_config=TEXT, vision_config=IMAGE))
    with pytest.raises(UserError, match="CLIPModel fails on this data"):
        structsurgeon.convert(model, data=[text], tokenizer=tokenizer)
    assert len(structsurgeon.convert(model, keep=0.5, tokenizer=tokenizer)["layers"]) == 24


def test_inference_mode_changes_nothing(text, tokenizer):
    inside, outside = build("gpt2"), build("gpt2")
    structsurgeon.convert(outside, data=[text], tokenizer=tokenizer)
    with torch.inference_mode():
        structsurgeon.convert(inside, data=[text], tokenizer=tokenizer)
    assert same_weights(inside, outside)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("options", [{"keep": 0.5}, {"exclude": "embeddings"}], ids=str)
def test_a_half_precision_model_stays_so(options, dtype, text, tokenizer, tmp_path):
    model = build("llama").to(dtype)
    embeddings = model.model.embed_tokens.weight.clone()
    structsurgeon.convert(model, data=[text], tokenizer=tokenizer, **options)
    model.save_pretrained(tmp_path)
    loaded = type(model).from_pretrained(tmp_path)
    assert {parameter.dtype for parameter in loaded.parameters()} == {dtype}
    assert torch.equal(loaded.model.embed_tokens.weight, embeddings)
    assert_close(outputs(loaded).float(), outputs(loaded.float()), atol=0.02, rtol=0)


def test_seed_and_cache_give_the_same_weights(text, tokenizer, tmp_path, monkeypatch):
    def converted(**options):
        model = build("gpt2")
        structsurgeon.convert(model, **{"data": [text], "tokenizer": tokenizer, **options})
        return model

    first = converted()
    (tmp_path / "fitted").mkdir(), (tmp_path / "fitted/mine").touch()
    assert same_weights(converted(cache=tmp_path), first)
    assert not same_weights(converted(cache=tmp_path, seed=1), first)
    assert not same_weights(converted(cache=tmp_path, data=[text[::-1]]), first)
    with monkeypatch.context() as patch:
        patch.delattr(calibrate, "survey")
        assert same_weights(converted(cache=tmp_path), first)
    assert [file.name for file in tmp_path.glob("fitted/*")] == ["mine"]
    for file in tmp_path.glob("*/*c_fc.inputs"):
        file.unlink()
    assert same_weights(converted(cache=tmp_path), first)


def test_a_failure_leaves_the_model_as_it_was(text, tokenizer, monkeypatch):
    model = build("gpt2").half().train()
    model.transformer.wpe.requires_grad_(False)
    original = copy.deepcopy(model)
    monkeypatch.setattr(measure, "compare_speed", lambda *_, **__: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        structsurgeon.convert(model, data=[text], tokenizer=tokenizer)
    assert same_weights(model, original) and model.training and model.dtype == torch.float16
    assert [p.requires_grad for p in model.parameters()] == [p.requires_grad for p in original.parameters()]


def test_reading_a_weights_dtype_builds_no_matrix(monkeypatch):
    model = build("t5")
    structsurgeon.convert(model)
    monkeypatch.delattr(StructuredLinear, "to_dense")
    assert outputs(model).isfinite().all()


def test_refusals(text):
    model = build("gpt2")
    with pytest.raises(UserError, match="tokenizer"):
        structsurgeon.convert(model, data=[text])
    with pytest.raises(UserError, match="reads audio data, not text"):
        structsurgeon.convert(build("wavlm"), data=[text])
    structsurgeon.convert(model)
    with pytest.raises(UserError, match="already converted"):
        structsurgeon.convert(model)
    quantized = build("gpt2", quantization_config={"quant_method": "gptq"})
    with pytest.raises(UserError, match=r"quantized \(gptq\)"):
        structsurgeon.convert(quantized)
