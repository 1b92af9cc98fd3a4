"""Files that look like another kind of data than they are."""

import json
import zipfile

import pytest

from structsurgeon import UserError
from structsurgeon.data.corpus import Example
from structsurgeon.data.reading import read_corpus

from .test_reading_faults import texts, write

MARKDOWN = "# Notes\n\n| Question | Answer |\n|---|---|\n" + "| Why? | So. |\n" * 20 + "\nProse follows."


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("notes.md", MARKDOWN),
        ("notes.txt", MARKDOWN),
        ("tight.md", "Question|Answer\n---|---\nWhy?|So."),
        ("poem.txt", "Answer, my love\nThe night is long, the day\nIs short, you see"),
        ("letter.txt", "Summary, 2024\n\nWe sold much, and bought little.\n\nThen, it rained."),
        ("manual.txt", '{"text": "example"}\nis how the server answers.'),
    ],
)
def test_prose_is_no_table(tmp_path, name, content):
    assert read_corpus(write(tmp_path, {name: content}) / name).rows == [Example(content)]


@pytest.mark.parametrize(
    "more", [{"paragraphs": []}, {"qas": [{"question": "Why?"}]}, {"translation": {"text": "Worte", "lang": "de"}}]
)
def test_a_text_is_not_replaced_by_what_is_nested_beside_it(tmp_path, more):
    assert texts(read_corpus(write(tmp_path, {"a.jsonl": json.dumps({"text": "words", **more})}))) == ["words"]


def test_a_few_remarks_are_not_the_text(tmp_path):
    assert texts(read_corpus(write(tmp_path, {"a.csv": "tweet,note\none,\ntwo,odd\nsix,\n"}))) == ["one", "two", "six"]


def test_the_search_that_found_a_post_is_not_half_of_a_pair(tmp_path, caplog):
    write(tmp_path, {"a.csv": "text,sentiment,query\ngood,1,NO_QUERY\n", "b.csv": "text,label,query\ngood,1,why\n"})
    assert read_corpus(tmp_path / "a.csv").rows == [Example("good", "1")]
    assert read_corpus(tmp_path / "b.csv").rows[0].other_texts and "--text-column text" in caplog.text


def test_a_git_lfs_pointer_is_no_table_of_one_column(tmp_path):
    with pytest.raises(UserError, match="git lfs pull"):
        read_corpus(write(tmp_path, {"a.csv": "version https://git-lfs.github.com/spec/v1\noid sha256:ab\nsize 12\n"}))


def test_a_readme_and_a_lock_file_are_no_data(tmp_path):
    assert texts(read_corpus(write(tmp_path, {"a.txt": "words", "ReadMe.txt": "about", "~$a.txt": "\0"}))) == ["words"]


def test_the_names_in_a_zip_from_macos_keep_their_accents(tmp_path):
    with zipfile.ZipFile(archive := tmp_path / "a.zip", "w") as packed:
        for name in ("cafXX/1.png", "thé/1.png"):
            packed.writestr(name, "")
    archive.write_bytes(archive.read_bytes().replace(b"cafXX", "café".encode()))
    assert [row.label for row in read_corpus(archive).rows] == ["café", "thé"]
