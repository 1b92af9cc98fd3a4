"""Data that is easily misread, and data that is damaged or has no bounds."""

import bz2
import copy
import gzip
import importlib.util
import io
import json
import lzma
import os
import random
import shutil
import tarfile
import threading
import zipfile

import datasets
import numpy as np
import pyarrow
import pytest
import soundfile
import torch

from structsurgeon import UserError
from structsurgeon.data.corpus import Example
from structsurgeon.data.readers import files, json_rows
from structsurgeon.data.reading import read_corpus
from structsurgeon.data.tasks import task_for
from structsurgeon.data.tasks.media import open_image, open_sound

from ..tiny import build, processor_for
from .test_reading import parquet, read  # noqa: F401
from .test_reading_tasks import jsonl

# ruff: noqa: F811


def texts(corpus):
    return [example.text for example in corpus.examples()]


def write(folder, contents):
    for name, content in contents.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(content)
    return folder


@pytest.fixture
def chats(tokenizer):
    def chats(corpus, template):
        chatty = copy.copy(tokenizer)
        chatty.chat_template = template
        return [example.text for example in task_for(build("gpt2"), chatty).examples(corpus)]

    return chats


def calling(arguments):
    call = {"type": "function", "function": {"name": "find", "arguments": arguments}}
    return [{"role": "user", "content": "go"}, {"role": "assistant", "content": None, "tool_calls": [call]}]


def template(call):
    return (
        "{% for t in tools or [] %}{{ t.name }}:{% endfor %}{% for m in messages %}{{ m.content }}"
        "{% if 'tool_calls' in m %}{% for c in m.tool_calls %}{{ " + call + " }}{% endfor %}{% endif %}|{% endfor %}"
    )


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
def test_tools_and_their_calls_reach_the_template(read, chats, name, caplog):
    rows = [{"messages": calling({key: 1}), "tools": '[{"name": "find"}]', "system": "Be"} for key in "ab"]
    corpus = read(name, jsonl(rows) if name == "a.jsonl" else parquet(rows))
    assert chats(corpus, template("c.function.arguments | tojson")) == ['find:Be|go|{"a": 1}|', 'find:Be|go|{"b": 1}|']
    assert not caplog.text


@pytest.mark.parametrize("call", ["c.function.arguments | tojson", "'' + c.function.arguments"])
def test_arguments_as_text_suit_either_kind_of_template(chats, call):
    assert chats(read_corpus([calling('{"a": 1}')]), template(call)) == ['go|{"a": 1}|']


def test_what_a_template_leaves_out_is_named(chats, caplog):
    corpus = read_corpus([[*calling({}), {"role": "bot", "content": "x"}]])
    assert chats(corpus, "{% for m in messages if m.role != 'bot' %}{{ m.content }}{% endfor %}") == ["go"]
    assert "the bot's `content`, the assistant's `tool_calls`." in caplog.text


def test_a_vision_models_template_lies_in_its_processor_and_takes_parts(tokenizer):
    model = build("llava")
    processor = processor_for(model, copy.deepcopy(tokenizer))
    processor.chat_template = (
        "{% for m in messages %}{% for part in m.content %}{{ part.text }}{% endfor %}|{% endfor %}"
    )
    corpus = read_corpus([[{"role": "user", "content": "a"}, {"role": "assistant", "content": [{"text": "b"}]}]])
    assert task_for(model, processor, corpus).examples(corpus) == [Example("a|b|")]
    assert processor.tokenizer.chat_template is None


def test_a_folder_reads_as_its_files_do(read, tmp_path):
    assert texts(read_corpus(write(tmp_path / "a", {"1.txt": "a\nb\n", "2.txt": "c"}))) == ["a", "b", "c"]
    assert texts(read_corpus(write(tmp_path / "b", {"notes": "a\nb", "README.md": "c"}))) == ["a", "b"]
    assert read_corpus(write(tmp_path / "c", {"1.csv": "", "2.csv": "prompt,response\na,b"})).labels_are_answers
    assert texts(read("one row.jsonl", '{"text": "a\\nb"}')) == ["a\nb"]
    with pytest.raises(UserError, match=r"1.csv and 2.csv .* differ"):
        read_corpus(write(tmp_path / "c", {"1.csv": "text,label\na,1"}))


def test_splits_are_not_mixed_in_silence(tmp_path, caplog):
    assert len(read_corpus(write(tmp_path, {"train.txt": "a", "test.txt": "b", "more.txt": "c"})).rows) == 3
    assert "['test', 'train'], and all are read" in caplog.text


def test_each_file_is_read_once_whatever_links_lead_to_it(tmp_path):
    folder = write(tmp_path, {"data/v1/a.txt": "a", "outside/b.txt": "b", "sibling.txt": "c"}) / "data"
    for name, target in {"new": "v1", "self": ".", "v1/up": "../..", "c.txt": "v1/a.txt", "out": "../outside"}.items():
        (folder / name).symlink_to(target)
    (folder / "hard.txt").hardlink_to(folder / "v1/a.txt")
    assert sorted(texts(read_corpus(folder))) == ["a", "b"]
    (folder / "train").symlink_to("v1")
    assert texts(read_corpus(folder, split="train")) == ["a"]


def test_saved_data_sets_give_their_rows_and_classes(tmp_path):
    features = datasets.Features(text=datasets.Value("string"), label=datasets.ClassLabel(names=["no", "yes"]))
    parts = {name: {"text": [name, "b"], "label": [1, 0]} for name in ("train", "extra")}
    saved = datasets.DatasetDict({name: datasets.Dataset.from_dict(part, features) for name, part in parts.items()})
    saved.save_to_disk(str(tmp_path / "saved"), num_shards={"train": 2, "extra": 1})
    datasets.load_from_disk(tmp_path / "saved").map(dict)  # This leaves caches in the folder.
    for data in (
        tmp_path / "saved",
        tmp_path / "saved/train",
        shutil.make_archive(tmp_path / "a", "zip", tmp_path / "saved"),
    ):
        corpus = read_corpus(data)
        assert (corpus.rows, corpus.classes) == ([Example("train", "1"), Example("b", "0")], ("no", "yes"))
    assert texts(read_corpus(tmp_path / "saved", split="extra")) == ["extra", "b"]


def test_a_zip_files_names_are_kept(read):
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        for name in ("train\\a..txt", "train/b../c.txt", "test\\d.txt"):
            archive.writestr(name, name[-5])
    assert texts(read("a.zip", content.getvalue())) == [".", "c"]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "label\ttext\n1\ta, b\n0\tc\n"),
        ("a.txt", 'text,label\n"a, b",1\nc,0'),
        ("rows", '{"text": "a, b", "label": 1}\n{"text": "c", "label": 0}'),
        ("a.json", '{\n"text": "a, b",\n"label": 1}\n\ufeff{"text": "c", "label": 0}'),
        ("a.jsonl", '{"id": 1, "text": NaN}\n{"text": "a, b", "label": 1}\n{"text": "c", "label": 0}'),
        ("a.csv", 'text,label\n"a, b",1\n\ufefftext,label\nc,0'),
        ("a.csv.zst", pyarrow.compress(b'text,label\n"a, b",1\nc,0', "zstd", asbytes=True)),
    ],
    ids=["tabs", "commas", "no suffix", "joined JSON", "NaN", "joined CSV", "zstd"],
)
def test_tables_in_disguise(read, name, content):
    assert read(name, content).examples() == [Example("a, b", "1"), Example("c", "0")]


PACKERS = {
    "GZ": gzip.compress,
    "bz2": bz2.compress,
    "xz": lzma.compress,
    "zst": lambda content: pyarrow.compress(content, "zstd", asbytes=True),
}


@pytest.mark.parametrize("ending", PACKERS)
def test_compressed_files_may_be_joined_but_not_damaged(read, ending):
    first, second = (PACKERS[ending](part) for part in (b"text\na\n", b"b\n"))
    assert texts(read(f"a [1].csv.{ending}", first + second)) == ["a", "b"]
    for damaged in (first[:-4], b"text\nnot compressed at all\n"):
        with pytest.raises(UserError, match=f"Cannot read .*a.csv.{ending}"):
            read(f"a.csv.{ending}", damaged)


def test_prose_is_no_table_and_a_pipe_loses_nothing(read, tmp_path):
    prose = "Text, as we know it here\nhas commas, at times\n"
    assert read("a.txt", prose).rows == [Example(prose.strip())]
    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(target=pipe.write_text, args=[prose], daemon=True).start()
    assert read_corpus(pipe).rows == [Example(prose.strip())]


def test_a_stray_semicolon_makes_no_header(read):
    assert texts(read("a.csv", "Kommentar\nja\nnein; doch\ngut\n")) == ["ja", "nein; doch", "gut"]


def test_a_class_folders_accents_are_composed(tmp_path):
    corpus = read_corpus(write(tmp_path, {"cafe\u0301/a.png": "", "tea/b.png": ""}))
    assert [row.label for row in corpus.rows] == ["caf\xe9", "tea"]


def test_nan_in_a_list_is_no_text():
    assert texts(read_corpus([np.nan, "a", None, np.float32("nan"), "b"])) == ["a", "b"]


@pytest.mark.parametrize(
    ("name", "content", "said"),
    [
        ("a.csv", "id,text,polarity\n1,a,0", "and not ['polarity']. Labels are named with --label-column"),
        ("a.jsonl", '{"text": "a"}\n' * 200 + '{"text": "b", "label": 1}', "and not ['label']"),
        ("a.txt", "a fine film\t1\n" * 5, "add a header"),
    ],
    ids=["unusual name", "late column", "no header"],
)
def test_labels_that_are_not_read_are_named(read, caplog, name, content, said):
    assert read(name, content).rows[0].label is None and said in caplog.text


def test_json_is_read_alike_however_it_is_laid_out(read):
    rng = random.Random(0)
    rows = [{"text": "a" + "".join(rng.choices('a"\\],😀', k=rng.randrange(99))), "label": 10**at} for at in range(40)]
    expected = [Example(row["text"], str(row["label"])) for row in rows]
    for content in (json.dumps(rows), json.dumps(rows, indent=9), json.dumps({"data": rows}), jsonl(rows)):
        assert read("a.json", content).rows == expected
    spread = jsonl(rows[:9]) + "\n" + "\n".join(json.dumps(row, indent=1) for row in rows[9:])
    assert read("a.jsonl", spread).rows == expected


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", '{"text": "a"}\n{"text": "\\ud83d"}', r"Line 2 of a.jsonl .* surrogate '\\ud83d'"),
        ("a.jsonl", jsonl([{"messages": calling({"a": "\udc00"})}]), "Line 1 .* surrogate"),
        ("a.jsonl", '{"text": "a", "label": "\\ud83d"}', "surrogate"),
        ("a.json", "[" * 99_999, "a.json .* nested too deeply"),
        ("a.jsonl", '{"text": ' + "9" * 9999 + "}", "Line 1 of a.jsonl"),
        ("a.json", '[{"text": "a"},\n{"text": "b"}', "Expecting .* on line 2"),
        ("a.json", '[{"text": "a"}\n{"text": "b"}]', "Expecting ',' .* on line 2"),
        ("a.jsonl", '{"text": "a"\n{"text": "b"}', "Line 1 .* on line 2"),
        ("a.jsonl", '{"text": "a"}\n{"text": "b", "label": 1}', "Line 1 .* column label"),
        ("a.jsonl", '{"tokens": ["a", NaN], "ner_tags": [0, 0]}', "Line 1 .* words"),
        ("a.jsonl", '{"translation": {"de": "ja", "en": "yes"}}', r"\['de', 'en'\].* --text-column"),
        ("a.jsonl", '{"messages": [{"role": "user", "content": [{"type": "image"}]}]}', "not text"),
        ("a.csv", "messages\n\"[{'role': 'user', 'con\"", "Line 2 .* not valid JSON"),
        ("a.csv", "text\nx".encode("utf-16-le"), "not UTF-8"),
        ("a.txt", "version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("a.csv", "Reviews\ntext\nfine", "may be 'Reviews' or 'text'"),
        ("a.arrow", "ARROW1", "as a table"),
        ("a.txt.zst", pyarrow.compress(b"words " * 99, "zstd", asbytes=True)[:-4], "Cannot read"),
    ],
    ids=lambda value: ascii(value)[:20],
)
def test_broken_data_names_its_cause(read, name, content, message):
    with pytest.raises(UserError, match=message):
        read(name, content)


@pytest.mark.parametrize(
    ("form", "name"), [("zip", "a.zip"), ("gztar", "a.tgz"), ("xztar", "a.tar.xz"), ("tar", "a.tar")]
)
def test_a_damaged_archive_is_refused_or_read_whole(read, tmp_path, text, form, name):
    folder = write(tmp_path / "texts", {f"{at}.txt": text[at * 600 :][:600] for at in range(3)})
    with open(shutil.make_archive(tmp_path / "whole", form, folder), "rb") as file:
        content, expected, refused = file.read(), read_corpus(folder).rows, 0
    places = range(512, len(content), 512 if form == "tar" else 97)
    damaged = [content[:at] for at in places]
    if form != "tar":  # which has no checksum of its contents
        damaged += [content[:at] + b"\xff" * 4 + content[at + 4 :] for at in places]
    for each in damaged:
        try:
            assert read(name, each).rows == expected
        except UserError as error:
            refused += name in str(error)
    assert refused > len(damaged) / 3


def test_an_archive_that_expands_without_bound_is_refused(read, monkeypatch):
    member = tarfile.TarInfo("a.txt")
    member.size = 2**30
    with pytest.raises(UserError, match="the limit of 256,000,000"):
        read("a.tar.gz", gzip.compress(member.tobuf()))
    monkeypatch.setattr(files, "_ALWAYS_UNPACKED", 10**5)
    with zipfile.ZipFile(content := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a.txt", "a" * 10**6)
    with pytest.raises(UserError, match="Unpack it yourself"):
        read("a.zip", content.getvalue())


@pytest.mark.parametrize(("name", "start"), [("a.csv", "text\n"), ("a.jsonl", '\n{"text": "'), ("a.conll", "a O\n")])
def test_a_row_has_a_limit_and_a_file_has_none(read, monkeypatch, name, start):
    monkeypatch.setattr(files, "LONGEST_ROW", 1000)
    with pytest.raises(UserError, match=f"ine 2 of {name} is too long"):
        read(name, start + "a" * 10**5)
    assert len(read("a.json", json.dumps(["a" * 900] * 200)).rows) == 200


def test_a_json_file_that_is_read_whole_has_a_limit(read, monkeypatch):
    monkeypatch.setattr(json_rows, "_LONGEST", 1000)
    with pytest.raises(UserError, match=r"Save it as \.jsonl"):
        read("a.json", json.dumps(["a" * 90] * 20))
    rows = jsonl([{"text": "a" * 90}] * 20).rstrip("\n")
    assert len(read("a.jsonl", rows).rows) == 20
    assert len(read("joined.jsonl", f"{rows}\n\ufeff{rows}").rows) == 40
    with pytest.raises(UserError, match="Line 21 must be one whole JSON value"):
        read("broken.jsonl", f"{rows}\n{{\n{rows}")


def test_a_tokenizer_gets_only_the_start_of_a_very_long_text(read):
    assert texts(read("a.txt", "a" * 10**6 + "\nb")) == ["a" * 10**5, "b"]


def test_damaged_images_and_sounds_are_named(tmp_path, image_folder):
    png = next(image_folder.glob("*/*")).read_bytes()
    for content in (b"", png[:60], png[:8] + b"\0\0\0\1" + png[12:]):
        with pytest.raises(UserError, match="Cannot read the image"):
            open_image(content)
    for samples in ([], [np.nan]):
        soundfile.write(tmp_path / "a.wav", np.array(samples), 8000, "FLOAT")
        with pytest.raises(UserError, match=r"a.wav: it is empty, or"):
            open_sound(str(tmp_path / "a.wav"), 8000)


@pytest.mark.parametrize(("family", "folder"), [("whisper", "audio_folder"), ("convnext", "image_folder")])
@torch.no_grad()
def test_a_half_precision_model_gets_inputs_in_its_dtype(family, folder, request, tokenizer):
    model, corpus = build(family), read_corpus(request.getfixturevalue(folder))
    half = copy.deepcopy(model).half()
    task = task_for(half, processor_for(model, tokenizer), corpus)
    [batch] = task.batches(task.examples(corpus), 1)
    torch.testing.assert_close(task.run(half, batch).rows.float(), task.run(model, batch).rows, atol=0.02, rtol=0.02)


@pytest.fixture
def data_hub(hub, monkeypatch, tmp_path):
    monkeypatch.setattr(datasets.config, "HF_ENDPOINT", hub.url)
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    monkeypatch.setattr(datasets.config, "USE_PARQUET_EXPORT", False)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "datasets")
    return hub


def test_a_hub_data_sets_loose_images_are_fetched_when_used(data_hub, image_folder):
    images = sorted(image_folder.glob("*/*"))[:2]
    contents = {f"{at}.png": image.read_bytes() for at, image in enumerate(images)}
    data_hub.repos["datasets/tests/images"] = {"private": False, "sha": "4" * 40, "files": contents}
    corpus = read_corpus("tests/images")
    assert corpus.media == "image" and data_hub.sent == 0
    assert open_image(corpus.rows[1].media) == open_image(str(images[1]))


@pytest.mark.parametrize("form", ["loose", "described", "zip"])
def test_a_hub_data_sets_sounds_need_no_torchcodec(data_hub, audio_folder, form):
    contents = {f"{at}.wav": (audio_folder / f"{2 * at}.wav").read_bytes() for at in range(2)}
    if form == "described":
        contents["metadata.csv"] = b"file_name,transcription\n0.wav,low\n1.wav,high\n"
    elif form == "zip":
        with zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
            for name, content in contents.items():
                archive.writestr(name, content)
        contents = {"sounds.zip": packed.getvalue()}
    data_hub.repos[f"datasets/tests/{form}"] = {"private": False, "sha": "4" * 40, "files": contents}
    corpus = read_corpus(f"tests/{form}")
    assert corpus.media == "audio" and texts(corpus) == (["low", "high"] if form == "described" else ["", ""])
    assert np.array_equal(open_sound(corpus.rows[1].media, 8000), open_sound(str(audio_folder / "2.wav"), 8000))


@pytest.mark.parametrize(
    ("family", "name", "settings", "package"),
    [
        ("bert", "tokenizer", {"tokenizer_class": "BertJapaneseTokenizer", "word_tokenizer_type": "mecab"}, "fugashi"),
        ("vit", "preprocessor", {"image_processor_type": "DINOv3ViTImageProcessor"}, "torchvision"),
        ("vit", "preprocessor", {"image_processor_type": "LayoutLMv3ImageProcessor"}, "pytesseract"),
    ],
)
def test_a_processors_missing_package_is_named(run, tmp_path, text_file, image_folder, family, name, settings, package):
    if importlib.util.find_spec(package):
        pytest.skip(f"{package} is installed")
    build(family).save_pretrained("model")
    write(tmp_path / "model", {f"{name}_config.json": json.dumps(settings), "vocab.txt": "[UNK]\na"})
    data = text_file if family == "bert" else image_folder
    said = run("evaluate", "model", "--data", data, "--against", "model", status=2).lower()
    assert package in said and "install" in said
