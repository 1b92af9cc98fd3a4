"""`structsurgeon run` says what transformers itself computes, for each task."""

import sys

import pytest
import torch
import transformers as tf
from sentence_transformers import SentenceTransformer

from ..tiny import build, processor_for

TEMPLATE = "{% for m in messages %}{{ m.role }} {{ m.content }} {% endfor %}{% if add_generation_prompt %}go{% endif %}"


def saved(family, tokenizer, **changes):
    model = build(family, **changes)
    model.save_pretrained(family)
    processor_for(model, tokenizer).save_pretrained(family)
    return model


def greedy(model, tokenizer, text, count):
    ids = tokenizer(text, return_tensors="pt").input_ids
    return tokenizer.decode(model.generate(ids, max_new_tokens=count)[0, ids.shape[1] :], skip_special_tokens=True)


def lines_of(result):
    pairs = (line.split(None, 1) for line in result["turns"][0]["answers"][0].splitlines())
    return [(float(score), name) for score, name in pairs]


def test_a_completion_beside_the_originals(run, default_checkpoint, source, tokenizer):
    models = map(tf.AutoModelForCausalLM.from_pretrained, (default_checkpoint, source))
    ours, theirs = (greedy(model, tokenizer, "ab cd", 6) for model in models)
    screen = run("run", default_checkpoint, "ab cd", "--max-new-tokens", 6, "--against")
    assert ours and screen == f"\n[{default_checkpoint}]\n{ours}\n\n[{source}]\n{theirs}\n"
    assert run("run", source).startswith("> Once upon a time\n")


def test_a_chat_uses_the_template_and_keeps_its_turns(run, tokenizer, monkeypatch):
    monkeypatch.setattr(tokenizer, "chat_template", TEMPLATE)
    model, typed = saved("llama", tokenizer, initializer_range=0.3), iter(["ab", " ", "cd"])

    def ask():
        if (line := next(typed, None)) is None:
            raise EOFError
        return line

    monkeypatch.setattr("builtins.input", ask)
    monkeypatch.setattr(sys.stdin, "isatty", lambda: True, raising=False)
    first, second = (turn["answers"][0] for turn in run("run", "llama", "--max-new-tokens=4", "--json")["turns"])
    assert first == greedy(model, tokenizer, "user ab go", 4)
    assert second == greedy(model, tokenizer, f"user ab assistant {first} user cd go", 4)


@torch.no_grad()
def test_labels_a_masked_word_and_a_ranking(run, tokenizer):
    def logits(model, *texts):
        return model(**tokenizer(*texts, return_tensors="pt")).logits[0]

    model = saved("bert-classifier", tokenizer, initializer_range=0.3)
    for texts in (["ab"], ["ab", "cd"]):
        score, label = logits(model, *texts).softmax(0).max(0)
        found = lines_of(run("run", "bert-classifier", *texts, "--json"))[0]
        assert found == (pytest.approx(float(score), abs=1e-3), f"LABEL_{label}")
    best = logits(saved("bert", tokenizer, initializer_range=0.3), "ab<mask>")[-1].softmax(0).max()
    assert lines_of(run("run", "bert", "ab[MASK]", "--json"))[0][0] == pytest.approx(float(best), abs=1e-3)
    model = saved("bert-classifier", tokenizer, initializer_range=0.3, num_labels=1)
    expected = sorted(((round(float(logits(model, "ab", each)), 3), each) for each in ("cd", "ef gh")), reverse=True)
    assert lines_of(run("run", "bert-classifier", "ab", "cd", "ef gh", "--json")) == expected


def test_the_nearest_text_comes_first(run, tokenizer, monkeypatch):
    saved("bert-encoder", tokenizer)
    assert "knows no task for BertModel" in run("run", "bert-encoder", status=2)
    encoder = SentenceTransformer("bert-encoder")
    encoder.tokenizer.pad_token = "<eos>"
    encoder.save("embedding", create_model_card=False)
    assert lines_of(run("run", "embedding", "ab cd", "ef", "ab cd", "--json"))[0] == (1, "ab cd")
    assert "a query, and then" in run("run", "embedding", "ab", status=2)


def test_the_other_tasks(run, tokenizer, image_folder, audio_folder):
    for family in ("distilbert", "electra", "t5", "vit", "wav2vec2", "gpt2"):
        saved(family, tokenizer)
    assert lines_of(run("run", "distilbert", "ab cd", "--json"))[0][1].startswith("LABEL_")
    assert (span := run("run", "electra", "ab", "mno cd efg").strip()) and span in "mno cd efg"
    assert run("run", "t5", "--max-new-tokens=2", "--json")["task"] == "text2text-generation"
    scores = [score for score, _ in lines_of(run("run", "vit", image_folder / "LABEL_0/0.png", "--json"))]
    assert len(scores) == 2 and sum(scores) == pytest.approx(1, abs=2e-3)
    assert "give it one file" in run("run", "vit", status=2)
    assert "Cannot read the sound" in run("run", "wav2vec2", image_folder / "LABEL_0/0.png", status=2)
    assert "takes at most 64" in run("run", "gpt2", "ab " * 99, status=2)
    assert "does not name an original" in run("run", "gpt2", "--against", status=2)
    assert "is not for text-generation" in run("run", "gpt2", "--against", "t5", status=2)
