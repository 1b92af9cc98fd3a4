"""Examples into batches."""

import copy
import math

import numpy as np
import pytest
import tokenizers
import torch
import transformers
from PIL import Image

from structsurgeon import UserError
from structsurgeon.data.calibration import prepare
from structsurgeon.data.corpus import Corpus, Example
from structsurgeon.data.reading import read_corpus
from structsurgeon.data.tasks import IGNORED, task_for
from structsurgeon.data.tasks.media import open_image, open_sound

from ..models.test_sources import TEMPLATE
from ..tiny import build, processor_for


def corpus_of(texts, labels=None, **more):
    return Corpus("texts", [Example(*row) for row in zip(texts, labels or [None] * len(texts), strict=True)], **more)


def test_conversations_take_the_models_chat_format(tokenizer):
    corpus = read_corpus([[{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]])
    with pytest.raises(UserError, match="no chat template"):
        task_for(build("llama"), tokenizer).examples(corpus)
    chatty = copy.deepcopy(tokenizer)
    chatty.chat_template = TEMPLATE
    assert task_for(build("llama"), chatty).examples(corpus) == [Example("user a<eos>assistant b<eos>")]
    _, fitting, _ = prepare(build("llama"), chatty, None, None, 4096)
    opened = [chatty.decode(ids).startswith("user") for batch in fitting.batches for ids in batch.inputs["input_ids"]]
    assert 0.4 < np.mean(opened) < 0.6


def test_deep_and_transparent_images_keep_their_look(tmp_path):
    Image.fromarray(np.full((2, 2), 128 << 8, np.uint16)).save(tmp_path / "deep.png")
    Image.new("RGBA", (2, 2), (0, 0, 0, 0)).save(tmp_path / "clear.png")
    assert [open_image(str(tmp_path / f"{name}.png")).getpixel((0, 0))[0] for name in ("deep", "clear")] == [128, 255]


def test_a_sound_is_mono_at_the_models_rate(audio_folder):
    found, expected = open_sound(str(audio_folder / "0.wav"), 16000), np.sin(2 * np.pi * 200 * np.arange(1600) / 16000)
    assert np.abs(found - expected)[100:-100].max() < 1e-3


@pytest.mark.parametrize(("family", "folder"), [("whisper", "audio_folder"), ("llava", "image_folder")])
@torch.no_grad()
def test_a_describing_model_predicts_the_given_text_or_its_own(family, folder, request, tokenizer):
    model, corpus = build(family), read_corpus(request.getfixturevalue(folder))
    task, example = task_for(model, processor_for(model, tokenizer), corpus), corpus.rows[0]
    own, given = (task.run(model, batch) for batch in task.batches([example, example._replace(text="ab cd")], 999))
    assert torch.equal(own.rows.argmax(-1), own.labels) and IGNORED not in own.labels
    assert tokenizer.decode(given.labels).strip() == "ab cd<eos>"


def test_labels_may_be_numbers_or_names(tokenizer):
    task = task_for(build("bert-classifier", id2label={0: "BAD", 1: "GOOD"}), tokenizer)
    [batch] = task.batches(task.examples(corpus_of(["a"] * 3, ["good", "BAD", "Good"])), 100)
    assert batch.labels.tolist() == [1, 0, 1]
    [batch] = task.batches(task.examples(corpus_of(["a"] * 2, ["0", "1"], classes=("goodness", "bad"))), 100)
    assert batch.labels.tolist() == [1, 0]
    stars = task_for(build("bert-classifier", id2label={0: "1", 1: "2", 2: "3"}), tokenizer)
    for labels in (["0", "1.0", "2"], ["1", "2", "3"]):
        assert [example.label for example in stars.examples(corpus_of(["a"] * 3, labels))] == ["0", "1", "2"]
    with pytest.raises(UserError, match="Did you mean good"):
        task.examples(corpus_of(["a"], ["goood"]))


@pytest.mark.parametrize("document", ["a", "two words", "字" * 5000, "some words here\n" * 3000])
def test_passages_lose_nothing(document):
    assert "".join(passage.text for passage in corpus_of([document]).passages()) == document


@pytest.mark.parametrize("same_file_twice", [False, True])
def test_held_out_text_is_not_fitted_on(tokenizer, same_file_twice):
    corpus = corpus_of(["a " * 2000 + "b " * 80])
    _, fitting, held_out = prepare(build("gpt2"), tokenizer, corpus, corpus if same_file_twice else None, 10**6)
    for split, holds_the_end in ((fitting, False), (held_out, True)):
        decoded = tokenizer.decode(torch.cat([batch.inputs["input_ids"].flatten() for batch in split.batches]))
        assert ("b" in decoded) == holds_the_end


def test_evaluation_files_inside_the_data_are_not_fitted_on(tokenizer):
    data, other = corpus_of(["a " * 500, "b " * 500]), corpus_of(["b " * 500])
    _, fitting, _ = prepare(build("gpt2"), tokenizer, data, other, 10**6)
    assert not any("b" in tokenizer.decode(batch.inputs["input_ids"].flatten()) for batch in fitting.batches)


def test_every_window_starts_with_bos_where_the_tokenizer_adds_one(text, tokenizer):
    core = tokenizers.Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
    core.post_processor = tokenizers.processors.TemplateProcessing(single="<eos> $A", special_tokens=[("<eos>", 0)])
    _, fitting, _ = prepare(build("llama"), type(tokenizer)(tokenizer_object=core), corpus_of([text]), None, 500)
    ids = torch.cat([batch.inputs["input_ids"] for batch in fitting.batches])
    assert ids.shape == (8, 64) and (ids[:, 0] == 0).all() and (ids[:, 1:] != 0).all()


def test_an_encoder_decoder_copies_short_passages_and_loses_no_token(tokenizer, text_file, monkeypatch):
    monkeypatch.setattr("structsurgeon.data.tasks.translating._LONGEST_COPY", 20)
    task = task_for(build("t5"), tokenizer)
    examples = task.examples(read_corpus(text_file))[:5]
    batches = task.batches(examples, math.inf)
    assert max(batch.labels.shape[1] for batch in batches) == 20
    whole = tokenizer("".join(example.text for example in examples)).input_ids
    assert sum(batch.tokens for batch in batches) >= len(whole) - 1


def test_a_task_takes_an_examples_texts_by_name():
    words = {word: at for at, word in enumerate(["[UNK]", "[CLS]", "[SEP]", "[PAD]", "[MASK]", "why", "so"])}
    task = task_for(build("bert-classifier"), transformers.BertTokenizer(vocab=words))
    (batch,) = task.batches([Example("why", other_texts=(("text_pair", "so so"),))], 100)
    assert batch.inputs["input_ids"].tolist() == [[1, 5, 2, 6, 6, 2]]
    assert batch.inputs["token_type_ids"].tolist() == [[0, 0, 0, 1, 1, 1]]
