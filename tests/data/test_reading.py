"""Files as people save them."""

import bz2
import codecs
import gzip
import io
import json
import lzma
import shutil

import datasets
import pyarrow
import pyarrow.parquet
import pytest

from structsurgeon import UserError
from structsurgeon.data.corpus import Example
from structsurgeon.data.readers import tables
from structsurgeon.data.readers.columns import Columns
from structsurgeon.data.reading import read_corpus, read_inputs
from structsurgeon.recipes.recipe import Inputs

ROWS = [Example('"Good" film; fine, too', "1"), Example("NA", "0"), Example("007", "1")]
RECORDS = [{"Text": row.text, "label": int(row.label)} for row in ROWS]
CSV = 'text,label\n"""Good"" film; fine, too",1\nNA,0\n007,1\n'


def parquet(records, **options):
    file = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), file, **options)
    return file.getvalue()


@pytest.fixture
def read(tmp_path):
    def read(name, content, **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return read_corpus(tmp_path / name, **options)

    return read


def test_text_as_windows_saves_it_or_compressed(read, text, text_file, tmp_path):
    windows = read("windows.txt", codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode())
    assert windows.rows == read_corpus(text_file).rows == read_corpus(tmp_path).rows == [Example(text)]
    assert read("a.txt.gz", gzip.compress(text.encode())).rows == [Example(text)]


TABLES = {
    "plain.csv": CSV,
    "a copy (2) [final].CSV": "\ufeff" + CSV.replace("\n", "\r\n"),
    "semicolons.csv": 'sep=;\nID;Sentence;LABEL;\n1;"""Good"" film; fine, too";1;\n;;;\n2;NA;0;\n3;007;1;\n',
    "title.csv": f"Reviews of 2024,\n\n{CSV}\n\n",
    "raw.tsv": 'LABEL\tText\r\n1\t"Good" film; fine, too\r\n\r\n0\tNA\r\n1\t007',
    "semicolons.tsv": 'label;text\n1;"""Good"" film; fine, too"\n0;NA\n1;007\n',
    "commas.tsv": 'label,text\n1,"""Good"" film; fine, too"\n0,NA\n1,007\n',
    "list.jsonl": json.dumps(RECORDS, indent=2),
    "spreadsheet.tsv": 'label\tmy words\n1\t"""Good"" film; fine, too"\n0\tNA\n1\t007\n',
    "a.csv.gz": gzip.compress(CSV.encode()),
    "a.csv.xz": lzma.compress(CSV.encode()),
    "a [1].json": "\ufeff" + json.dumps(RECORDS, indent=2),
    "a.jsonl": "\ufeff" + "\r\n\r\n".join(map(json.dumps, RECORDS)),
    "a.jsonl.bz2": bz2.compress("\n".join(map(json.dumps, RECORDS)).encode()),
    "wrapped.json": json.dumps({"version": 1, "data": RECORDS}),
    "pipes.csv": CSV.replace(",1", "|1").replace(",0", "|0").replace(",label", "|label"),
    "wordy title.csv": f"Reviews, all of 2024\n{CSV}",
    "a [1].parquet": parquet(RECORDS),
}


@pytest.mark.parametrize("name", TABLES)
def test_tables(read, name):
    assert read(name, TABLES[name]).examples() == ROWS


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", "café".encode("cp1252"), "not UTF-8"),
        ("a.csv", "text\nx".encode("utf-16"), "not UTF-8"),
        ("a.txt", b"a\0b\0", "not UTF-8"),
        ("a.txt", " \n\n", "no text"),
        ("a.csv", "", "no text"),
        ("a.XLSX", "PK", "cannot be read"),
        ("a.zip", "PK", "Cannot unpack"),
        ("a.txt.gz", gzip.compress(b"words " * 99)[:-9], "Cannot read"),
        ("a.csv", "Ask,Tell\nwhy,because", r"\['Ask', 'Tell'\].*--text-column"),
        ("a.csv", "it was a fine film,1\nit was dull,0", "--text-column"),
        ("a.csv", "good movie,1\nbad movie,0", "Add a header"),
        ("a.csv", "tweet,source\nhello,web", "--text-column"),
        ("a.csv", "id,kind,words\n1,news,x\n2,review,y\n3,news,z", r"\['id', 'kind', 'words'\]"),
        ("a.jsonl", '{"messages": [{"role": "user", "says": "x"}]}', "no message has any"),
        ("a.csv", "body,review,label\nx,y,1", "Choose one with --text-column"),
        ("a.csv", "text,label\nx,1\ny,\n", "Line 3 .* column label"),
        ("a.csv", "text,label\nx,y,1\nz,w,0\n", "Line 2 .* 3 cells"),
        ("a.csv", 'text,label\nx,1\n"y,0\nz,1\n', "Line 3 .* stray quote"),
        ("a.jsonl", '{"text": "x"}\n{"text', "Line 2 .* not JSON"),
        ("a.jsonl", '{"messages": [{"content": "x"}]}', "Line 1 .* role"),
        ("a.parquet", "PAR1", "as a table"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_read_names_the_cause(read, name, content, message):
    with pytest.raises(UserError, match=message):
        read(name, content)


def test_quotes_in_two_tsv_rows_do_not_join_them(read):
    assert [row.text for row in read("a.tsv", 'text\n"one\ntwo\nthree"\n').rows] == ['"one', "two", 'three"']


@pytest.mark.parametrize(
    ("name", "content", "rows"),
    [
        ("a.jsonl", '{"text": 42}\n{"text": "2020-01-01"}', [("42", None), ("2020-01-01", None)]),
        ("a.csv", "text,source,image\nhi,web,https://example.org/a.png", [("hi", None)]),
        ("a.csv", "instruction,input,output\nadd,1 2,3\ngreet,,hi", [("add\n1 2", "3"), ("greet", "hi")]),
        ("a.tsv", "words\none, two\nthree, four", [("one, two", None), ("three, four", None)]),
        ("a.tsv", "text\n" + "a\n" * 5000 + '"Great" film', [("a", None)] * 5000 + [('"Great" film', None)]),
    ],
    ids=["types", "other columns", "instructions", "commas in cells", "a late quote"],
)
def test_cells_stay_what_they_are(read, name, content, rows):
    corpus = read(name, content)
    assert [row[:2] for row in corpus.rows] == rows and corpus.media is None


def test_rows_with_no_text_are_counted(read, caplog):
    assert len(read("a.csv", "id,text\n1,a\n2,\n").rows) == 1 and "1 rows of a.csv have nothing" in caplog.text


def test_a_word_in_a_name_makes_no_split(tmp_path):
    for name in ("how to train a dog", "blood-test", "train", "other"):
        (tmp_path / f"{name}.txt").write_text(name)
    assert len(read_corpus(tmp_path).rows) == 4


def test_columns_can_be_named(read):
    assert read("a.csv", "Title\nQ;A\nwhy;because", columns=Columns("q", "a")).rows == [Example("why", "because")]


def test_conversations(read):
    turns = (("user", "hi"), ("assistant", "hello"))
    plain = {"messages": [{"role": role, "content": content} for role, content in turns]}
    shared = {"conversations": [{"from": "human", "value": "hi"}, {"from": "gpt", "value": "hello"}]}
    found = [read("a.jsonl", json.dumps(plain)), read("b.json", json.dumps([shared])), read_corpus([plain["messages"]])]
    assert [corpus.rows for corpus in found] == [[Example(messages=turns)]] * 3


@pytest.mark.parametrize("form", ["zip", "gztar"])
def test_an_archive_is_its_folder(image_folder, tmp_path, form):
    corpus = read_corpus(shutil.make_archive(tmp_path / "images", form, image_folder))
    assert corpus.media == "image" and [row.label for row in corpus.rows] == ["LABEL_0"] * 30 + ["LABEL_1"] * 30


def test_a_folder_keeps_its_splits_apart(tmp_path):
    for split in ("train", "test"):
        (tmp_path / f"{split}-0.jsonl").write_text(json.dumps({"text": split}))
    assert [corpus.rows for corpus in read_inputs(Inputs(str(tmp_path), eval_split="test"), 99)] == [
        [Example("train")],
        [Example("test")],
    ]
    with pytest.raises(UserError, match="split 'dev'"):
        read_corpus(tmp_path, split="dev")


def test_sounds_take_transcripts_from_metadata_or_lie_in_a_table(audio_folder, read, tmp_path):
    folder = shutil.copytree(audio_folder, tmp_path / "sounds")
    (folder / "0.txt").write_text("beside it")
    assert read_corpus(folder).rows[0].text == "beside it"
    (folder / "metadata.csv").write_text("file_name,transcription\n0.wav,a tone\n")
    assert read_corpus(folder)[1:3] == ([Example("a tone", None, str(folder / "0.wav"))], "audio")
    sound = (folder / "0.wav").read_bytes()
    assert read("a.parquet", parquet([{"audio": {"bytes": sound, "path": "x"}}]))[1:3] == (
        [Example(media=sound)],
        "audio",
    )


@pytest.fixture
def data_hub(hub, monkeypatch, tmp_path):
    monkeypatch.setattr(datasets.config, "HF_ENDPOINT", hub.url)
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    monkeypatch.setattr(datasets.config, "USE_PARQUET_EXPORT", False)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "datasets")
    return hub


@pytest.mark.parametrize("files", [2, 9])
@pytest.mark.parametrize("form", ["parquet", "jsonl"])
def test_a_hub_data_set_is_sampled_from_all_over(data_hub, monkeypatch, form, files):
    monkeypatch.setattr(tables, "PARTS", 8)
    parts = [
        [{"text": f"{at:09}"} for at in range(start, start + 900 // files)] for start in range(0, 900, 900 // files)
    ]
    contents = [
        parquet(rows, row_group_size=50) if form == "parquet" else "\n".join(map(json.dumps, rows)).encode()
        for rows in parts
    ]
    named = {f"train-{at}.{form}": content for at, content in enumerate(contents)}
    data_hub.repos[f"datasets/tests/{form}{files}"] = {"private": False, "sha": "3" * 40, "files": named}
    numbers = [int(row.text) for row in read_corpus(f"tests/{form}{files}", limit=360).rows]
    assert len({*numbers}) == 40 and {at // 225 for at in numbers} == {0, 1, 2, 3}


def test_a_hub_data_set_is_streamed_by_config_and_split(data_hub, monkeypatch):
    hub = data_hub
    huge = parquet([{"text": f"{at:0999}"} for at in range(100_000)], row_group_size=500, compression="none")
    files = {"huge.parquet": huge, "train.parquet": parquet(RECORDS[:1]), "test.parquet": parquet(RECORDS)}
    splits = [{"split": split, "path": f"{split}.parquet"} for split in ("train", "test")]
    configs = [{"config_name": "huge", "data_files": "huge.parquet"}, {"config_name": "small", "data_files": splits}]
    files["README.md"] = f"---\nconfigs: {json.dumps(configs)}\n---\n".encode()
    hub.repos["datasets/tests/words"] = {"private": False, "sha": "3" * 40, "files": files}
    data, held_out = read_inputs(Inputs("tests/words", data_config="small", eval_split="test"), 99)
    assert (data.rows, held_out.rows, held_out.name) == (ROWS[:1], ROWS, "tests/words (small, test)")
    monkeypatch.setattr(tables, "PARTS", 2)  # Each part costs a few megabytes of reading ahead.
    assert len(read_corpus("tests/words", config="huge", limit=9990).rows) == 10 and hub.sent < 0.75 * len(huge)
    for options, message in [({}, "--data-config"), ({"config": "small", "split": "dev"}, "only train, test")]:
        with pytest.raises(UserError, match=message):
            read_corpus("tests/words", **options)
    with pytest.raises(UserError, match="no file tests/absent"):
        read_corpus("tests/absent")
