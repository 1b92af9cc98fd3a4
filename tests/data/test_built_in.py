"""With no data, a model is still calibrated and measured, or data is asked for."""

import copy

import pytest
import torch
import transformers as tf

import structsurgeon
from structsurgeon import UserError
from structsurgeon.data.built_in import conversations
from structsurgeon.data.calibration import prepare
from structsurgeon.data.chat import Template
from structsurgeon.data.corpus import Corpus, Example
from structsurgeon.data.tasks.base import IGNORED
from structsurgeon.report.schema import RUINED
from structsurgeon.report.verdict import verdict

from ..tiny import TEXT, build, processor_for, shake
from .test_tasks import model_for

FAST = {"effort": "fast", "calibration_tokens": 1024}
TEMPLATE = (
    "{% for turn in messages %}{{ turn.role }} {{ turn.content }}<eos>{% endfor %}"
    "{% if add_generation_prompt %}assistant {% endif %}"
)


@pytest.mark.parametrize(
    "family", ["bert", "bert-encoder", "bert-classifier", "t5", "regression", "answering", "tagging"]
)
def test_every_text_task_is_calibrated_and_measured_on_the_built_in_text(family, tokenizer):
    model = build(family) if family.startswith(("bert", "t5")) else model_for(family)
    tokenizer = type(tokenizer)(tokenizer_object=tokenizer.backend_tokenizer, pad_token="<eos>", mask_token="<mask>")
    report = structsurgeon.convert(model, bits=8, tokenizer=tokenizer, **FAST)
    assert report["calibration"]["data"] == "the built-in text" and report["calibration"]["tokens"] >= 1024
    assert report["quality"]["data"] == "a fifth of the built-in text" and report["quality"]["samples"] > 1


def test_no_text_is_both_fitted_and_measured_on(tokenizer):
    _, fitting, held_out = prepare(build("bert-encoder"), tokenizer, None, None, 10**6)
    fitted, measured = (
        {tuple(row) for batch in split.batches for row in batch.inputs["input_ids"].tolist() if len({*row}) > 12}
        for split in (fitting, held_out)
    )
    assert len(measured) > 20 and not fitted & measured


@pytest.mark.parametrize(("family", "data"), [("bert-encoder", "random tokens"), ("vit", "the built-in images")])
def test_a_model_with_no_processor_gains_from_made_up_inputs_and_gets_no_verdict(family, data):
    original = shake(build(family), 0.1)
    calibrated, alone = copy.deepcopy(original), copy.deepcopy(original)
    report = structsurgeon.convert(calibrated, keep=0.5, effort="fast")
    assert report["calibration"]["data"] == data and verdict(report).startswith("not known")
    assert structsurgeon.convert(alone, keep=0.5, effort="fast", calibration_tokens=0)["calibration"] is None
    task, _, held_out = prepare(original, None, None, None, 1024)
    with torch.no_grad():
        wanted, *found = (task.run(each, held_out.batches[0])[0] for each in (original, calibrated, alone))
    errors = [(each - wanted).norm() for each in found]
    assert errors[0] < errors[1]
    with pytest.raises(UserError, match="Pass --data"):
        structsurgeon.convert(original, max_accuracy_drop=1)


@pytest.mark.parametrize(("family", "wanted"), [("whisper", "short recordings"), ("vit", "images")])
def test_a_model_that_hears_or_sees_asks_for_data_and_is_left_as_it_was(family, wanted, tokenizer):
    model = build(family)
    options = {"tokenizer": processor_for(model, tokenizer), "effort": "fast"}
    with pytest.raises(UserError, match=f"about 150 {wanted}.*--calibration-tokens 0"):
        structsurgeon.convert(model, **options)
    assert "weights alone" in structsurgeon.convert(model, calibration_tokens=0, **options)["warnings"][0]


def test_a_model_whose_output_varies_in_length_names_the_way_out(tokenizer):
    sizes = {"hidden_size": 32, "ffn_dim": 48, "flow_size": 32, "upsample_initial_channel": 16, "vocab_size": 120}
    few = {"num_hidden_layers": 1, "prior_encoder_num_flows": 1, "upsample_rates": [2], "upsample_kernel_sizes": [4]}
    model, options = tf.VitsModel(tf.VitsConfig(**sizes, **few)), {"tokenizer": tokenizer, "keep": 0.5}
    with pytest.raises(UserError, match=r"(?s)cannot be compared.*--calibration-tokens 0"):
        structsurgeon.convert(model, calibration_tokens=128, **options)
    assert structsurgeon.convert(model, calibration_tokens=0, **options)["quality"]["metric"] is None


def test_a_model_that_changes_its_attention_on_a_short_input_is_calibrated():
    sparse = {"block_size": 4, "num_random_blocks": 1, "max_position_embeddings": 128, "sep_token_id": 0}
    report = structsurgeon.convert(tf.BigBirdModel(tf.BigBirdConfig(**TEXT | sparse)).eval(), bits=6, effort="fast")
    assert report["quality"]["after"] > 0.99


def test_a_short_answer_is_not_found_inside_the_name_of_its_role(tokenizer):
    tokenizer = copy.deepcopy(tokenizer)
    tokenizer.chat_template = TEMPLATE
    turns = ("user", "a or b"), ("assistant", "a"), ("user", "t"), ("assistant", "t")
    (example,) = Template(tokenizer).examples(Corpus("chat", [Example(messages=turns)]), with_answers=True)
    assert example.text == "user a or b<eos>assistant a<eos>user t<eos>assistant t<eos>"
    assert example.answers == ((26, "a"), (53, "t"))


def test_a_chat_model_is_scored_on_each_answer_and_its_end_and_on_nothing_else(tokenizer, text):
    tokenizer = copy.deepcopy(tokenizer)
    tokenizer.chat_template, lines = TEMPLATE, [" ".join(line.split()[:2]) for line in text.splitlines()[:4]]
    chat = Corpus("chat", [Example(messages=tuple(zip(["user", "assistant"] * 2, lines, strict=True)))])
    model = build("llama", max_position_embeddings=256)
    (batch,) = prepare(model, tokenizer, None, chat, 0, fitting=False).held_out.batches
    scored = tokenizer.decode(batch.labels[batch.labels != IGNORED])
    assert scored.split() == f"{lines[1]}<eos> {lines[3]}<eos>".split()
    assert prepare(model, tokenizer, None, None, 0, fitting=False).held_out.name == conversations().name


@pytest.mark.parametrize(
    ("metric", "before", "after", "divergence", "expected"),
    [
        ("perplexity", 10, 10.5, 0.01, "close"),
        ("perplexity", 10, 10.6, 0.01, "somewhat"),
        ("perplexity", 10, 9, 0.1, "somewhat"),
        ("perplexity", 10, 11.6, 0.01, "clearly"),
        ("accuracy", 0.9, 0.89, 0, "close"),
        ("accuracy", 0.9, 0.88, 0, "somewhat"),
        ("accuracy", 0.9, 0.84, 0, "clearly"),
        ("word_error_rate", 0.1, 0.12, 0, "somewhat"),
        ("entity_agreement", 1, 0.95, 0, "close"),
        ("entity_agreement", 1, 0.84, 0, "clearly"),
        ("neighbour_overlap", 1, 0.9, 0, "close"),
        ("neighbour_overlap", 1, 0.76, 0, "somewhat"),
        ("agreement", 1, float("nan"), 0, "clearly"),
        (None, None, None, None, "not known"),
    ],
)
def test_the_verdict_follows_the_manuals_thresholds(metric, before, after, divergence, expected):
    quality = {"metric": metric, "data": "a.txt", "before": before, "after": after, "divergence": divergence}
    quality["lower_is_better"] = metric in ("perplexity", "word_error_rate")
    assert verdict({"quality": quality}).startswith(expected)
    assert verdict({"quality": quality, "warnings": [RUINED]}).startswith("too damaged")
