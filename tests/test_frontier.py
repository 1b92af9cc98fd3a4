"""The script that draws quality against size. SparseGPT needs an environment of its own, and is left out."""

import importlib
import math
import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
import torch

from structsurgeon.checkpoint.size import size_of

from .tiny import build

TARGETED = 2 * (32 * 96 + 32 * 32 + 2 * 32 * 128)


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "scripts/frontier")
    return importlib.import_module


def weight_of(model):
    return model.transformer.h[1].mlp.c_fc.weight.detach().numpy()


def test_magnitude_keeps_the_largest_entries(script):
    original, whole = weight_of(build("gpt2")), size_of(build("gpt2"))
    model, size = script("rivals").by_magnitude(build("gpt2"), 0.25)
    assert np.array_equal(weight_of(model), np.where(abs(original) > np.quantile(abs(original), 0.75), original, 0))
    assert size == (whole.values - 0.75 * TARGETED, whole.bytes - 3 * TARGETED + TARGETED / 8)


def test_svd_drops_the_smallest_singular_values(script):
    original = weight_of(build("gpt2"))
    model, size = script("rivals").by_svd(build("gpt2"), 0.5)
    dropped = np.linalg.svd(original, compute_uv=False)[12:]  # 12 * (32 + 128) <= 32 * 128 / 2
    assert np.linalg.norm(weight_of(model) - original) == pytest.approx(np.linalg.norm(dropped), rel=1e-4)
    assert size_of(model).values - size.values == pytest.approx(TARGETED / 2, rel=0.05)


def test_rounding_is_within_half_a_step_of_each_output(script):
    original = weight_of(build("gpt2"))
    model, _ = script("rivals").by_rounding(build("gpt2"))
    errors = abs(weight_of(model) - original) / abs(original).max(0)
    assert 0.45 / 127 < errors.max() < 0.501 / 127


def test_points_are_measured_once_and_drawn(script, monkeypatch, tmp_path, source, checkpoint, text_file, tokenizer):
    frontier, table = script("frontier"), tmp_path / "points.csv"
    monkeypatch.setattr(frontier, "WINDOW", 32)
    common = [source, *(f"--{name}={text_file}" for name in ("train", "wiki", "web")), "--table", table, "--keep", 0.5]
    for more in (["--methods", "svd"], ["--methods", "svd", "int8", "none", "--also", "a <b>", checkpoint]):
        monkeypatch.setattr(sys, "argv", ["frontier", *map(str, common + more)])
        frontier.main()
    rows = frontier.read(table)
    assert [(row["method"], row["keep"]) for row in rows] == [
        ("original", ""),
        ("svd", "0.5"),
        ("a <b>", "0.3"),
        ("int8", ""),
        ("none", "0.5"),
    ]
    assert int(rows[0]["values"]) - int(rows[4]["values"]) == TARGETED / 2
    assert int(rows[2]["bytes"]) == pytest.approx((checkpoint / "model.safetensors").stat().st_size, abs=2000)
    windows = frontier.spaced_windows(tokenizer, text_file, 32, 12)
    logits = build("gpt2", initializer_range=0.1)(windows).logits.detach()
    loss = torch.nn.functional.cross_entropy(logits[:, :-1].mT, windows[:, 1:])
    assert float(rows[0]["wiki"]) == pytest.approx(math.exp(loss), abs=0.01)
    assert {"a <b>", "truncated SVD, no data"} <= {*ElementTree.parse(table.with_suffix(".svg")).getroot().itertext()}
    monkeypatch.setattr(frontier, "WINDOW", 16)
    with pytest.raises(SystemExit, match="other texts"):
        frontier.main()
    assert frontier.read(table) == rows
