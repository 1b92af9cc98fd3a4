"""Downloads distilgpt2."""

import argparse
import copy
import inspect

import pytest
import torch
import transformers

import structsurgeon
from structsurgeon.recipes.effort import EFFORTS, Effort
from structsurgeon.registry import FORMATS

from ..baselines import rounded_to_nearest

NAME = "distilbert/distilgpt2"


def test_a_few_layers_of_distilgpt2(tmp_path, monkeypatch):
    monkeypatch.setitem(EFFORTS, "default", Effort(tokens=3072, depth=6, iterations=12))
    text = inspect.getsource(argparse)
    model = transformers.AutoModelForCausalLM.from_pretrained(NAME)
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    sentence = tokenizer("The committee met on Tuesday to discuss the new budget for the city.", return_tensors="pt")

    @torch.no_grad()
    def loss(model):
        return float(model(**sentence, labels=sentence.input_ids).loss)

    before = loss(model)
    report = structsurgeon.convert(model, keep=0.5, targets="h.[345].attn.c_proj", data=[text])
    assert report["values"]["before"] - report["values"]["after"] == 3 * 768 * 768 // 2
    assert report["quality"]["after"] < 1.1 * report["quality"]["before"]
    assert report["mixer_contribution"]["error_ratio"] < 0.95

    model.save_pretrained(tmp_path)
    generator = transformers.pipeline("text-generation", str(tmp_path), tokenizer=tokenizer, device="cpu")
    assert loss(generator.model) == loss(model) < before + 0.15
    assert len(generator("Once upon a time", max_new_tokens=8, do_sample=False)[0]["generated_text"].split()) > 6


@pytest.mark.parametrize("core", FORMATS)
def test_quantized_layers_of_distilgpt2_lose_far_less_than_rounding_to_nearest(core, monkeypatch):
    monkeypatch.setitem(EFFORTS, "default", Effort(tokens=2048, depth=2, iterations=8))
    original = transformers.AutoModelForCausalLM.from_pretrained(NAME)
    model, layers = copy.deepcopy(original), ["h.4.attn.c_proj", "h.5.attn.c_proj", "h.5.attn.c_attn"]
    data = [inspect.getsource(argparse)]
    report = structsurgeon.convert(model, core=core, bits=3, targets=layers, data=data, sample_share=0)
    assert len(report["layers"]) == 3

    ids = transformers.AutoTokenizer.from_pretrained(NAME)(
        inspect.getsource(copy)[:2000], return_tensors="pt"
    ).input_ids
    rounded = rounded_to_nearest(original, model, 3)
    assert kl_divergence(original, model, ids) < 0.5 * kl_divergence(original, rounded, ids)


@torch.no_grad()
def kl_divergence(original, other, ids):
    expected, found = (model(ids[:, :256]).logits[0].log_softmax(-1) for model in (original, other))
    return float((expected.exp() * (expected - found)).sum(-1).mean())
