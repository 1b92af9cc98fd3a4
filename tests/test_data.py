import codecs

import pytest
import tokenizers
import torch

from structsurgeon import UserError
from structsurgeon.data.calibration import prepare
from structsurgeon.data.corpus import Corpus, read_corpus
from structsurgeon.data.tasks import task_for

from .tiny import build


def test_a_file_as_windows_saves_it_reads_as_the_clean_one(text, text_file, tmp_path):
    file = tmp_path / "windows.txt"
    file.write_bytes(codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode())
    assert read_corpus(file).documents == read_corpus(text_file).documents == read_corpus(tmp_path).documents == [text]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", "café".encode("cp1252"), "not UTF-8"),
        ("a.txt", b"a\0b\0", "not UTF-8"),
        ("a.txt", b" \n\n", "no text"),
        ("a.XLSX", b"PK", "cannot be read"),
        ("a.csv", b"Question,Answer\nwhy,because", "--text-column"),
        ("a.csv", b"text_a,text_b,label\nx,y,1", "Choose one with --text-column"),
        ("a.csv", b"text,label\nx,1\ny,\n", "Row 2 .* column label"),
        ("a.csv", b"text,label\nx,y,1\nz,w,0\n", "more cells"),
        ("a.jsonl", b'{"text": "x"}\n{"text', "as a table"),
    ],
)
def test_unreadable_files_name_the_cause(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=message):
        read_corpus(tmp_path / name)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a [1].tsv", '\ufeffLABEL\tText\r\n1\t"Good" film\r\n\r\n0\tNA\r\n'),
        ("a.csv", 'id,sentence,label\n7,"""Good"" film",1\n8,NA,0\n'),
        ("a.jsonl", '{"text": "\\"Good\\" film", "label": 1}\n{"text": "NA", "label": 0}\n'),
    ],
)
def test_tables(tmp_path, name, content):
    (tmp_path / name).write_bytes(content.encode())
    assert read_corpus(tmp_path / name).examples() == [('"Good" film', "1"), ("NA", "0")]


def test_labels_may_be_numbers_or_names(tokenizer):
    task = task_for(build("bert-classifier", id2label={0: "BAD", 1: "GOOD"}), tokenizer)
    [batch] = task.batches(task.examples(Corpus("", ["a"] * 3, ["good", "0", "1.0"])), 100)
    assert batch.labels.tolist() == [1, 0, 1]
    with pytest.raises(UserError, match="Did you mean good"):
        task.examples(Corpus("", ["a"], ["goood"]))


@pytest.mark.parametrize("document", ["a", "two words", "字" * 5000, "some words here\n" * 3000])
def test_passages_lose_nothing(document):
    assert "".join(passage.content for passage in Corpus("", [document]).passages()) == document


@pytest.mark.parametrize("same_file_twice", [False, True])
def test_held_out_text_is_not_fitted_on(tokenizer, same_file_twice):
    corpus = Corpus("file", ["a " * 2000 + "b " * 80])
    _, fitting, held_out = prepare(build("gpt2"), tokenizer, corpus, corpus if same_file_twice else None, 10**6)
    for split, holds_the_end in ((fitting, False), (held_out, True)):
        decoded = tokenizer.decode(torch.cat([batch.inputs["input_ids"].flatten() for batch in split.batches]))
        assert ("b" in decoded) == holds_the_end


def test_evaluation_files_inside_the_data_are_not_fitted_on(tokenizer):
    data, other = Corpus("all", ["a " * 500, "b " * 500]), Corpus("one", ["b " * 500])
    _, fitting, _ = prepare(build("gpt2"), tokenizer, data, other, 10**6)
    assert not any("b" in tokenizer.decode(batch.inputs["input_ids"].flatten()) for batch in fitting.batches)


def test_every_window_starts_with_bos_where_the_tokenizer_adds_one(text, tokenizer):
    core = tokenizers.Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
    core.post_processor = tokenizers.processors.TemplateProcessing(single="<eos> $A", special_tokens=[("<eos>", 0)])
    _, fitting, _ = prepare(build("llama"), type(tokenizer)(tokenizer_object=core), Corpus("", [text]), None, 500)
    ids = torch.cat([batch.inputs["input_ids"] for batch in fitting.batches])
    assert ids.shape == (8, 64) and (ids[:, 0] == 0).all() and (ids[:, 1:] != 0).all()
