"""The experiments' scripts, for two steps on made-up data."""

import gzip
import importlib
import math
import random
import sys
import tarfile
from pathlib import Path

import pytest
import torch
from PIL import Image

from ..tiny import shake


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "scripts/experiments")
    return importlib.import_module


@pytest.fixture
def rows(script, monkeypatch, capsys):
    """Run a script, and give its tables' rows by their first cell."""

    def run(name, *data):
        options = ["--small", "--steps=2", "--batch=2", "--seeds=1"]
        monkeypatch.setattr(sys, "argv", [name, *map(str, data), *options])
        script(name).main()
        lines = [line[2:-2].split(" | ") for line in capsys.readouterr().out.splitlines() if line.startswith("| ")]
        assert not {"nan", "inf"} & {cell for line in lines for cell in line}
        return {line[0]: dict(zip(lines[0], line, strict=False)) for line in lines}

    return run


@pytest.fixture
def play(tmp_path, text):
    (tmp_path / "play.txt").write_text(text[:1500], encoding="utf-8")
    return tmp_path / "play.txt"


def test_every_model_of_text_is_causal(script):
    bidiag, sprugnoli = script("bidiag"), script("sprugnoli")
    ids = torch.randint(9, (1, 128)).repeat(2, 1)
    ids[1, 70:] = 9
    for module, names in ((bidiag, bidiag.ALONG_SEQUENCE), (sprugnoli, sprugnoli.MIXERS)):
        for name in names:
            model = module.build(name, 10)[0]
            shake(model, 0.05)
            change = model(ids).diff(dim=0)[0].abs()
            assert change[:70].max() < 1e-3 < change[70:].max(), name


def test_bidiag(rows, play):
    table = rows("bidiag", play)
    sizes = [int(table[name]["parameters"].replace(",", "")) for name in ("bidiag", "dense, matched", "dense")]
    assert math.isclose(sizes[0], sizes[1], rel_tol=0.01) and sizes[0] < 0.9 * sizes[2]


def test_sprugnoli(rows, play, script, monkeypatch):
    monkeypatch.setattr(script("sprugnoli"), "LENGTHS", (128,))
    table = rows("sprugnoli", play)
    ours = table["sprugnoli, sequence"]
    assert ours["parameters"] == table["coupling, matched"]["parameters"] == table["triangular, matched"]["parameters"]
    assert float(ours["reconstruction error"]) < 1e-5
    assert float(ours["activations, MB"]) < float(table["triangular"]["activations, MB"])


def test_vardim(rows, tmp_path):
    with tarfile.open(tmp_path / "images.tar.gz", "w:gz") as tar:
        for at in range(8):
            Image.frombytes("RGB", (32, 32), random.Random(at).randbytes(3072)).save(tmp_path / "image.png")
            tar.add(tmp_path / "image.png", f"train/{at % 2}/{at}.png")
    table = rows("vardim", *[tmp_path / "images.tar.gz"] * 2)
    assert float(table["vardim"]["most sign changes"]) <= 1 < float(table["dense"]["most sign changes"])


def test_the_capacitive_last_state_is_the_modules_own(script):
    recurrence, x = script("capacitance").Capacitive(), torch.randn(2, 30, 32)
    torch.testing.assert_close(recurrence.last_state(x), recurrence(x)[:, -1])


def test_no_coupling_leaves_each_input_on_its_own_nodes(script):
    drives = script("capacitance").Uncoupled().drive(torch.eye(32))
    assert drives.count_nonzero(1).max() <= 8


def test_capacitance(rows, script, tmp_path, monkeypatch):
    problem = script("capacitance").adding_problem
    x, y = problem(30, 10)
    assert torch.allclose(x[..., 0][x[..., 1] == 1].view(30, 2).sum(1), y[:, 0])
    monkeypatch.setattr(script("capacitance"), "adding_problem", lambda *_: (x, y))
    (tmp_path / "images").write_bytes(gzip.compress(random.Random(0).randbytes(16 + 30 * 784)))
    (tmp_path / "labels").write_bytes(gzip.compress(bytes(8) + bytes(range(10)) * 3))
    assert len(rows("capacitance", tmp_path / "images", tmp_path / "labels")) == 2 + 6
