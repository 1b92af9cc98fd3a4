"""Pairs, questions and tagged sentences, as their users keep them."""

import json

import datasets
import pytest

from structsurgeon import UserError
from structsurgeon.data.corpus import Example
from structsurgeon.data.readers.columns import Columns
from structsurgeon.data.reading import read_corpus
from structsurgeon.data.tasks import task_for

from ..tiny import build
from .test_reading import parquet, read  # noqa: F401

# ruff: noqa: F811


def pair(first, second, label=None, **more):
    return Example(first, label, other_texts=(("text_pair", second),), **more)


def jsonl(rows):
    return "\n".join(map(json.dumps, rows))


@pytest.mark.parametrize(
    "header",
    ["Sentence1,Sentence2,score", "premise,hypothesis,label", "query,passage,relevance", "query,document,label"],
)
def test_pairs_are_found_by_name_in_any_order(read, header):
    first, second, label = header.split(",")
    assert read("a.csv", f"id,{second},{label},{first}\n7,b,0.5,a\n").rows == [pair("a", "b", "0.5")]


def test_pairs_are_named_by_two_columns_and_one_column_is_no_pair(read):
    table = "left,question,context\na,b,c\n"
    assert read("a.csv", table, columns=Columns("CONTEXT", None, "left")).rows == [pair("c", "a")]
    assert read("a.csv", table, columns=Columns("question")).rows == [Example("b")]
    assert read("a.csv", "text,question,context\na,b,c\n").rows == [Example("a")]


def test_pairs_in_python():
    assert read_corpus([("a", "b"), ["c", "d"]]).rows == [pair("a", "b"), pair("c", "d")]
    rows = [{"premise": "a", "hypothesis": "b", "label": 1}]
    for data in ([("a", "b", 1)], rows, datasets.Dataset.from_list(rows)):
        assert read_corpus(data).rows == [pair("a", "b", "1")]
    for data, message in [([("a", "b"), "c"], "only some have a second"), ([("a", 1)], "Item 1"), (rows[0], "dict")]:
        with pytest.raises(UserError, match=message):
            read_corpus(data)


@pytest.mark.parametrize(
    ("table", "expected"),
    [
        ("question,answer\nq,a", "q\na"),
        ("question,context,answer\nq,c,a\nr,,b", "q\na\nr\nb"),
        ("query,document\nq,d", "d"),
        ("premise,hypothesis,label\np,h,1", "p\nh"),
    ],
)
def test_what_a_language_model_reads_of_pairs(read, tokenizer, table, expected):
    examples = task_for(build("gpt2"), tokenizer).examples(read("a.csv", table))
    assert "".join(example.text for example in examples) == expected


CONTEXT = "  one two one"
ROWS = [
    {"question": "Which?", "context": CONTEXT, "answers": {"text": ["one", "two"], "answer_start": [10, 6]}},
    {"question": "Why?", "context": CONTEXT, "answers": {"text": [], "answer_start": []}},
]
QUESTIONS = [
    {"question": "Which?", "answers": [{"text": "one", "answer_start": 9}, {"text": " two", "answer_start": 5}]},
    {"question": "Why?", "answers": [], "is_impossible": True},
]
SQUAD = {
    "a.jsonl": jsonl(ROWS),
    "a.parquet": parquet(ROWS),
    "a.tsv": "question\tcontext\tanswers\n" + "\n".join("\t".join(map(str, row.values())) for row in ROWS),
    "a.json": json.dumps({"data": [{"title": "T", "paragraphs": [{"context": CONTEXT, "qas": QUESTIONS}]}]}),
}


@pytest.mark.parametrize("name", SQUAD)
def test_questions(read, name):
    expected = [pair("Which?", CONTEXT, answers=((10, "one"), (6, "two"))), pair("Why?", CONTEXT, answers=())]
    assert read(name, SQUAD[name]).examples() == expected


SENTENCES = [
    Example("# Rome fell", words=("#", "Rome", "fell"), tags=("O", "B-LOC", "O")),
    Example('" 1', words=('"', "1"), tags=("O", "O")),
]
TAGGED = {
    "train.txt": '-DOCSTART- -X- O O\n\n# # B-NP O\nRome NNP I-NP B-LOC\nfell VBD B-VP O\n\n\n" " O O\n1 CD B-NP O',
    "a.tsv": 'token\ttag\r\n#\tO\r\nRome\tB-LOC\r\nfell\tO\r\n\t\r\n"\tO\r\n1\tO\r\n',
    "a.iob2": '# id = 1\n1\t#\tO\t-\n2\tRome\tB-LOC\t-\n3\tfell\tO\t-\n\n# id = 2\n1\t"\tO\t-\n2\t1\tO\t-\n',
    "a.jsonl": jsonl({"tokens": s.words, "pos_tags": [0] * len(s.words), "ner_tags": s.tags} for s in SENTENCES),
    "lists.tsv": "words\tlabels\n" + "\n".join(f"{list(s.words)}\t{list(s.tags)}" for s in SENTENCES),
}


@pytest.mark.parametrize("name", TAGGED)
def test_tagged_sentences(read, name):
    assert read(name, TAGGED[name]).examples() == SENTENCES


def test_other_tags_can_be_chosen(read):
    assert read("a.txt", TAGGED["train.txt"], columns=Columns(label="2")).rows[0].tags == ("#", "NNP", "VBD")
    assert read("a.jsonl", TAGGED["a.jsonl"], columns=Columns(label="pos_tags")).rows[0].tags == ("0", "0", "0")
    lines = [("1-2", "du", "_"), ("1", "de", "ADP"), ("2", "le", "DET")]
    universal = (
        "1\tOui\t_\tINTJ" + "\t_" * 6 + "\n\n" + "".join("{}\t{}\t_\t{}".format(*x) + "\t_" * 6 + "\n" for x in lines)
    )
    assert read("a.conllu", universal).rows[1] == Example("de le", words=("de", "le"), tags=("ADP", "DET"))


def test_numbered_tags_come_with_their_names(tmp_path):
    features = {"tokens": datasets.List(datasets.Value("string"))}
    features["ner_tags"] = datasets.List(datasets.ClassLabel(names=["O", "B-LOC"]))
    rows = datasets.Dataset.from_list([{"tokens": ["in", "Rome"], "ner_tags": [0, 1]}], datasets.Features(features))
    rows.to_parquet(tmp_path / "a.parquet")
    corpus = read_corpus(tmp_path / "a.parquet")
    assert (corpus.rows[0].tags, corpus.classes) == (("0", "1"), ("O", "B-LOC"))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "premise,hypothesis\na,b\nc,", "Line 3 .* column hypothesis"),
        ("a.jsonl", jsonl([ROWS[0] | {"context": "three"}]), "Line 1 .* 'one', which is not in its context"),
        ("a.jsonl", jsonl([ROWS[0], ROWS[0] | {"answers": None}]), "Line 2 .* `answer_start`"),
        ("a.jsonl", '{"tokens": ["a", "b"], "ner_tags": [0]}', "2 words and 1 tags"),
        ("a.csv", "tokens,ner_tags\n['a' 'b'],['O' 'O']", "tokens"),
        ("a.txt", "in O\nRome B-LOC\n\n" * 9 + "fell\n", "Line 28 .* 1 fields"),
    ],
    ids=["half a pair", "foreign answer", "no answers", "too few tags", "arrays", "no tag"],
)
def test_broken_rows_are_named(read, name, content, message):
    with pytest.raises(UserError, match=message):
        read(name, content)
