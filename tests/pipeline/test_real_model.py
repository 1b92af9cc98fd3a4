"""Downloads distilgpt2."""

import argparse
import inspect

import torch
import transformers

import structsurgeon
from structsurgeon.recipes.effort import EFFORTS, Effort


def test_a_few_layers_of_distilgpt2(tmp_path, monkeypatch):
    monkeypatch.setitem(EFFORTS, "default", Effort(tokens=3072, depth=6, iterations=12))
    name, text = "distilbert/distilgpt2", inspect.getsource(argparse)
    model = transformers.AutoModelForCausalLM.from_pretrained(name)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    sentence = tokenizer("The committee met on Tuesday to discuss the new budget for the city.", return_tensors="pt")

    @torch.no_grad()
    def loss(model):
        return float(model(**sentence, labels=sentence.input_ids).loss)

    before = loss(model)
    report = structsurgeon.convert(model, targets="h.[345].attn.c_proj", data=[text])
    assert report["values"]["before"] - report["values"]["after"] == 3 * 768 * 768 // 2
    assert report["quality"]["after"] < 1.1 * report["quality"]["before"]
    assert report["mixer_contribution"]["error_ratio"] < 0.95

    model.save_pretrained(tmp_path)
    generator = transformers.pipeline("text-generation", str(tmp_path), tokenizer=tokenizer, device="cpu")
    assert loss(generator.model) == loss(model) < before + 0.15
    assert len(generator("Once upon a time", max_new_tokens=8, do_sample=False)[0]["generated_text"].split()) > 6
