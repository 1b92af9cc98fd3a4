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

from ..tiny import build

TARGETED = 2 * (32 * 96 + 32 * 32 + 2 * 32 * 128)


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "scripts/frontier")
    return importlib.import_module


def weight_of(model):
    return model.transformer.h[1].mlp.c_fc.weight.detach().numpy()


def test_magnitude_keeps_the_largest_entries(script):
    original, whole = weight_of(build("gpt2")), size_of(build("gpt2"))
    model, size = script("rivals").by_magnitude(build("gpt2"), 0.25)
    assert np.array_equal(weight_of(model), np.where(abs(original) > np.quantile(abs(original), 0.75), original, 0))
    assert size == (whole.parameters - 0.75 * TARGETED, whole.bytes - 3 * TARGETED + TARGETED / 8)


def test_svd_drops_the_smallest_singular_values(script):
    original = weight_of(build("gpt2"))
    model, size = script("rivals").by_svd(build("gpt2"), 0.5)
    dropped = np.linalg.svd(original, compute_uv=False)[12:]  # 12 * (32 + 128) <= 32 * 128 / 2
    assert np.linalg.norm(weight_of(model) - original) == pytest.approx(np.linalg.norm(dropped), rel=1e-4)
    assert size_of(model).parameters - size.parameters == pytest.approx(TARGETED / 2, rel=0.05)


def test_rounding_is_within_half_a_step_of_each_output(script):
    original = weight_of(build("gpt2"))
    model, _ = script("rivals").by_rounding(build("gpt2"))
    errors = abs(weight_of(model) - original) / abs(original).max(0)
    assert 0.45 / 127 < errors.max() < 0.501 / 127


def test_hqq_is_counted_with_its_scales_and_all_that_it_leaves(script):
    pytest.importorskip("hqq")
    original, whole = weight_of(build("gpt2")), size_of(build("gpt2"))
    model, size = script("rivals").by_hqq(build("gpt2"), 4)
    assert 0.03 < np.linalg.norm(weight_of(model) - original) / np.linalg.norm(original) < 0.12
    assert len(np.unique(weight_of(model).T.flatten()[:64])) <= 16
    header = size.bytes - 2 * (whole.parameters - TARGETED) - TARGETED * 4.5 / 8
    assert 0 < header < 20_000


def test_points_are_measured_once_and_drawn(script, monkeypatch, tmp_path, source, checkpoint, text_file, tokenizer):
    frontier, table = script("frontier"), tmp_path / "points.csv"
    monkeypatch.setattr(frontier, "WINDOW", 32)
    common = [source, *(f"--{name}={text_file}" for name in ("train", "wiki", "web")), "--table", table, "--keep", 0.5]
    given = ["--given", "a peer", "Q4", 0.02, 1.5, 2]
    for more in (
        ["--methods", "svd", *given],
        ["--methods", "svd", "int8", "none", "trellis", "--bits", 6, "--also", "a <b>", checkpoint, *given],
    ):
        monkeypatch.setattr(sys, "argv", ["frontier", *map(str, common + more)])
        frontier.main()
    rows = frontier.read(table)
    assert [(row["method"], row["setting"]) for row in rows] == [
        ("original", ""),
        ("svd", "0.5"),
        ("a peer", "Q4"),
        ("a <b>", "0.3"),
        ("int8", ""),
        ("none", "0.5"),
        ("trellis", "6"),
    ]
    assert int(rows[0]["values"]) - int(rows[5]["values"]) == TARGETED / 2
    assert int(rows[3]["bytes"]) == (checkpoint / "model.safetensors").stat().st_size
    assert (rows[2]["bytes"], float(rows[2]["web"])) == ("20000", 2 * float(rows[0]["web"]))
    windows = frontier.spaced_windows(tokenizer, text_file, 32, 12)
    logits = build("gpt2", initializer_range=0.1)(windows).logits.detach()
    loss = torch.nn.functional.cross_entropy(logits[:, :-1].mT, windows[:, 1:])
    assert float(rows[0]["wiki"]) == pytest.approx(math.exp(loss), abs=0.01)
    by_bytes, by_values = (
        {*ElementTree.parse(tmp_path / f"points{end}.svg").getroot().itertext()} for end in ("", "-values")
    )
    assert {"a <b>", "truncated SVD, no data"} <= by_bytes & by_values
    assert {"a peer", "8-bit weights, no data"} <= by_bytes - by_values
    monkeypatch.setattr(frontier, "WINDOW", 16)
    with pytest.raises(SystemExit, match="other texts"):
        frontier.main()
    assert frontier.read(table) == rows
