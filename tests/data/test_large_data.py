"""Whatever is too large to use whole is sampled from all over, however it is sorted."""

import gzip
import itertools
import json
import math
from collections import Counter

import pytest

from structsurgeon import UserError
from structsurgeon.data.calibration import prepare, sampled_split
from structsurgeon.data.corpus import Example
from structsurgeon.data.reading import read_corpus
from structsurgeon.data.tasks import task_for

from ..tiny import build
from .test_reading import parquet

LINES = [f"line {at:05}" for at in range(20_000)]


def written(form, folder):
    file, rows = folder / f"a.{form}", [{"text": line} for line in LINES]
    match form:
        case "list":
            return LINES
        case "folder":
            for at in range(400):
                (folder / f"{at:03}.txt").write_text("\n".join(LINES[50 * at : 50 * at + 50]))
            return folder
        case "parquet":
            file.write_bytes(parquet(rows))
        case "jsonl.gz":
            file.write_bytes(gzip.compress("\n".join(map(json.dumps, rows)).encode()))
        case _:
            file.write_text("text\n" * (form == "csv") + "\n".join(LINES))
    return file


@pytest.mark.parametrize("form", ["txt", "csv", "jsonl.gz", "parquet", "folder", "list"])
def test_each_quarter_gives_its_share_of_whole_lines(form, tmp_path, caplog):
    data = written(form, tmp_path)
    corpus = read_corpus(data, limit=2000)
    found = [example.text for example in corpus.examples()]
    assert {*found} <= {*LINES} and 180 <= len({*found}) == len(found) <= 210
    quarters = Counter(int(line[5:]) // 5000 for line in found)
    assert all(0.17 < quarters[at] / len(found) < 0.33 for at in range(4))
    assert corpus.name.startswith("a sample of") and "start" not in corpus.name and "sampled" in caplog.text
    assert read_corpus(data, limit=2000) == corpus


@pytest.mark.parametrize("period", [2, 3, 10, 100])
def test_the_sample_falls_in_step_with_no_period_of_the_data(period):
    numbers = [int(row.text[5:]) for row in read_corpus(LINES, limit=2000).rows]
    assert 0.4 < sum(at % period < period / 2 - 0.5 for at in numbers) / 200 / (period // 2 / period) / 2 < 0.6


def test_a_query_keeps_all_its_passages():
    rows = read_corpus([(line, passage) for line in LINES[:1000] for passage in "abcde"], limit=1100).rows
    assert Counter(row.text for row in rows).most_common()[-1][1] == 5


def test_data_that_just_fills_the_limit_is_whole():
    assert read_corpus(LINES[:200], limit=2000)[:2] == ("the given texts", [*map(Example, LINES[:200])])


def test_an_endless_iterator_is_left_and_its_name_says_so():
    corpus = read_corpus((f"line {at:05}" for at in itertools.count()), limit=2000)
    assert len(corpus.rows) == 200 and corpus.name == "a sample of the start of the given texts"


def test_a_bad_row_past_the_limit_is_named(tmp_path):
    (tmp_path / "a.csv").write_text("text,label\n" + "ten chars.,1\n" * 1000 + "no label,\n")
    with pytest.raises(UserError, match=r"1002 of a\.csv has nothing"):
        read_corpus(tmp_path / "a.csv", limit=100)


@pytest.mark.parametrize("family", ["gpt2", "bert"])
@pytest.mark.parametrize("repeats", [300, 150_000])
def test_running_text_is_measured_in_whole_windows_from_all_over(family, repeats, tokenizer):
    task = task_for(build(family), tokenizer)
    examples = task.examples(read_corpus(["abc " * repeats + "tsr " * repeats]))
    windows = [row for batch in sampled_split(task, "", examples, 512).batches for row in batch.inputs["input_ids"]]
    late = sum("a" not in tokenizer.decode(row, skip_special_tokens=True) for row in windows)
    assert [len(row) for row in windows] == [64] * 8 and 3 <= late <= 5


def test_a_limit_above_the_length_of_the_text_leaves_out_none_of_it(tokenizer, text):
    task = task_for(build("gpt2"), tokenizer)
    examples = task.examples(read_corpus([text]))
    for tokens in (len(text), math.inf):
        batches = sampled_split(task, "", examples, tokens).batches
        assert [at for batch in batches for at in batch.inputs["input_ids"].flatten()] == tokenizer(text).input_ids


@pytest.mark.parametrize("apart", [False, True])
def test_translations_that_are_sorted_by_language_are_measured_on_each(apart, tokenizer, text):
    rows = [{"text": line, "target": "abc" if at < 200 else "tsr"} for at, line in enumerate(text.splitlines())]
    corpora = (None, read_corpus(rows)) if apart else (read_corpus(rows), None)
    held_out = prepare(build("t5"), tokenizer, *corpora, 2048).held_out
    assert {example.label for batch in held_out.batches for example in batch.examples} == {"abc", "tsr"}
