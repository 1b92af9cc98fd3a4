import math

import pytest
import torch

from structsurgeon.checkpoint.source import Source
from structsurgeon.jobs import metrics
from structsurgeon.jobs.evaluate import paired_bootstrap

from .tiny import build


@torch.no_grad()
def test_perplexity_is_that_of_transformers_own_loss(run, checkpoint, source, text, text_file, tokenizer):
    result = run("evaluate", checkpoint, "--data", text_file, "--against", source, "--max-tokens", 2048, "--json")
    ids = tokenizer(text, return_tensors="pt").input_ids[0, :2048].view(-1, 64)
    assert (result["metric"], result["predictions"]) == ("perplexity", 32 * 63)
    for figures, folder in ((result, checkpoint), (result["against"], source)):
        assert figures["value"] == pytest.approx(math.exp(Source(str(folder)).model()(ids, labels=ids).loss), 1e-5)
    low, high = result["against"]["interval"]
    assert low < result["against"]["difference"] < high and result["against"]["divergence"] > 0
    assert "95% interval" in run("evaluate", checkpoint, "--data", text_file, "--against", source)


@torch.no_grad()
def test_accuracy_is_that_of_one_example_at_a_time(run, labelled_file, text_file, tokenizer, source):
    model = build("bert-classifier", initializer_range=0.5)
    model.save_pretrained("model")
    tokenizer.save_pretrained("model")
    rows = [line.split("\t") for line in labelled_file.read_text().splitlines()[1:]]
    right = [model(**tokenizer(text, return_tensors="pt")).logits.argmax() == int(label) for label, text in rows]
    result = run("evaluate", "model", "--data", labelled_file, "--against", "model", "--json")
    assert result["value"] == pytest.approx(float(sum(right)) / len(rows))
    assert result["against"]["interval"] == [0, 0] and result["against"]["agreement"] == 1
    assert "no labels" in run("evaluate", "model", "--data", text_file, status=2)
    assert "differ in task" in run("evaluate", "model", "--data", text_file, "--against", source, status=2)


def test_f1_is_the_mean_over_classes():
    figures = metrics.compute(metrics.Classification, predictions=[0, 0, 0, 1, 2], references=[0, 0, 1, 1, 1])
    assert figures == pytest.approx({"accuracy": 3 / 5, "f1": (4 / 5 + 2 / 4 + 0) / 3})


def test_the_bootstrap_is_paired_and_as_wide_as_the_normal_interval():
    shared, gap = 100 * torch.randn(900), 1 + 3 * torch.randn(900)
    low, high = paired_bootstrap(shared + gap, shared, torch.arange(900))
    assert high - low == pytest.approx(2 * 1.96 * float(gap.std()) / 30, 0.08)
    copies = paired_bootstrap((shared + gap).repeat(4), shared.repeat(4), torch.arange(900).repeat(4))
    assert copies == pytest.approx([low, high])
