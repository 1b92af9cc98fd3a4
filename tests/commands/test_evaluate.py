import json
import math
from pathlib import Path

import pytest
import torch

from structsurgeon.data.tasks import CausalTask, Metric, Task
from structsurgeon.measure.intervals import estimate
from structsurgeon.measure.quality import quality_of, quality_warnings
from structsurgeon.measure.scores import Scores, kl_divergence
from structsurgeon.models.source import Source
from structsurgeon.report.schema import RUINED

from ..tiny import build


@torch.no_grad()
def test_perplexity_is_that_of_transformers_own_loss(run, each_checkpoint, source, text, text_file, tokenizer):
    result = run("evaluate", each_checkpoint, "--data", text_file, "--against", source, "--max-tokens", 2048, "--json")
    windows = tokenizer(text, return_tensors="pt").input_ids[0].split(64)
    ids = torch.stack([windows[int((at + 0.5) * len(windows) / 32)] for at in range(32)])
    assert (result["metric"], result["predictions"]) == ("perplexity", 32 * 63)
    for side, folder in ((result, each_checkpoint), (result["against"], source)):
        assert side["value"] == pytest.approx(math.exp(Source(str(folder)).model()(ids, labels=ids).loss), 1e-5)
    low, high = result["against"]["interval"]
    assert low < result["against"]["difference"] < high and result["against"]["divergence"] > 0
    assert "95% interval" in run("evaluate", each_checkpoint, "--data", text_file, "--against", source)


@torch.no_grad()
def test_accuracy_is_that_of_one_example_at_a_time(run, labelled_file, text_file, tokenizer, source):
    model = build("bert-classifier", initializer_range=0.5)
    model.save_pretrained("model")
    tokenizer.save_pretrained("model")
    rows = [line.split("\t") for line in labelled_file.read_text().splitlines()[1:]]
    pairs = [(int(model(**tokenizer(text, return_tensors="pt")).logits.argmax()), int(label)) for label, text in rows]
    right, classes = [given == true for given, true in pairs], {each for pair in pairs for each in pair}
    f1 = sum(2 * pairs.count((each, each)) / sum(pair.count(each) for pair in pairs) for each in classes) / len(classes)
    result = run("evaluate", "model", "--data", labelled_file, "--against", "model", "--json")
    assert result["value"] == pytest.approx(float(sum(right)) / len(rows))
    assert result["metrics"]["f1"] == result["against"]["metrics"]["f1"] == pytest.approx(f1)
    assert result["against"]["interval"] == [0, 0] and result["against"]["agreement"] == 1
    assert "no labels" in run("evaluate", "model", "--data", text_file, status=2)
    assert "differ in task" in run("evaluate", "model", "--data", text_file, "--against", source, status=2)


@torch.no_grad()
def test_a_long_example_is_read_as_far_as_the_model_reads(run, tokenizer, text):
    """The texts differ only after 1,024 tokens."""
    model = build("gpt2-classifier", num_hidden_layers=1, max_position_embeddings=2048, initializer_range=0.5)
    model.save_pretrained("model")
    tokenizer.save_pretrained("model")
    texts = [f"{text[:2500]} {line}" for line in text.splitlines()[:12]]
    inputs = [tokenizer(each, return_tensors="pt").input_ids for each in texts]
    labels = [int(model(ids).logits.argmax()) for ids in inputs]
    assert {*labels} == {0, 1} and all(1100 < ids.shape[1] < 2048 for ids in inputs)
    rows = [{"text": each, "label": label} for each, label in zip(texts, labels, strict=True)]
    Path("rows.json").write_text(json.dumps(rows))
    assert run("evaluate", "model", "--data", "rows.json", "--json")["value"] == 1


@torch.no_grad()
def test_running_text_keeps_its_windows_in_a_model_that_reads_more(run, tokenizer, text_file):
    build("gpt2", num_hidden_layers=1, max_position_embeddings=2048).save_pretrained("model")
    tokenizer.save_pretrained("model")
    assert run("evaluate", "model", "--data", text_file, "--max-tokens", 2048, "--json")["predictions"] == 2 * 1023


def test_the_bootstrap_is_paired_and_as_wide_as_the_normal_interval():
    shared, gap = torch.randn(900), 0.01 + 0.03 * torch.randn(900)
    scores = {"loss": shared + gap, "reference_loss": shared, "group": torch.arange(900)}
    low, high = quality_of(Scores(scores), CausalTask, "")["difference_interval"]
    spread = float((shared.mean() + 0.01).exp() * (gap + 0.01 * shared).std())  # To first order in the two means.
    assert high - low == pytest.approx(2 * 1.96 * spread / 30, 0.08)
    repeated = Scores({name: each.repeat(4) for name, each in scores.items()})
    assert quality_of(repeated, CausalTask, "")["difference_interval"] == pytest.approx([low, high])


def test_an_interval_from_four_samples_covers_the_truth():
    samples = 0.5 + 0.05 * torch.randn(300, 4)
    intervals = [estimate(Metric.mean("chrf", each, None))["interval"] for each in samples]
    assert sum(low <= 0.5 <= high for low, high in intervals) / 300 > 0.91  # The plain bootstrap covers 0.8.


def test_fifty_agreements_do_not_prove_that_all_agree():
    found = estimate(Metric.mean("agreement", [1.0] * 50, 1))
    assert found["interval"] == pytest.approx([0.9289, 1], abs=1e-4)  # From a table of exact binomial intervals.
    assert found["difference_interval"] == pytest.approx([-0.0711, 0], abs=1e-4)


def test_one_lucky_answer_does_not_prove_that_nothing_was_lost():
    before = [1.0] * 70 + [0.0] * 30
    low, high = estimate(Metric.mean("accuracy", [*before[:-1], 1.0], before))["difference_interval"]
    assert low < -0.02 and 0.03 < high < 0.06


@pytest.mark.parametrize(("always_the_commonest", "warnings"), [(True, [RUINED]), (False, [])])
def test_a_classifier_that_ignores_its_input_is_ruined_however_rare_the_other_class(always_the_commonest, warnings):
    labels = (torch.arange(400) % 10 == 0).long()
    own = torch.zeros_like(labels) if always_the_commonest else labels.index_fill(0, torch.tensor([0, 10]), 0)
    scores = Scores(group=torch.arange(400), label=labels, prediction=own, reference_prediction=labels)
    scores["agreement"] = own == labels
    quality = quality_of(scores, Task, "")
    assert quality["after"] >= 0.9 and quality_warnings(quality) == warnings


@pytest.mark.parametrize("size", [1e-5, 1e-3, 1e-2, 1, 30])
def test_the_kl_divergence_is_positive_and_that_of_float64(size):
    logits = torch.randn(200, 120)
    logits[:, 0] = -math.inf
    changed = logits + size * torch.randn_like(logits)
    exact = [each[:, 1:].double().log_softmax(-1) for each in (changed, logits)]
    wanted = torch.nn.functional.kl_div(*exact, log_target=True, reduction="none").sum(-1)
    torch.testing.assert_close(
        kl_divergence(changed.log_softmax(-1), logits.log_softmax(-1)), wanted.float(), atol=0, rtol=0.05
    )
    assert not kl_divergence(logits.log_softmax(-1), logits.log_softmax(-1)).any()
