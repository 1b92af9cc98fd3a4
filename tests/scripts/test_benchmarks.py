"""The benchmark against peers, on tiny work. No figure is checked against a clock."""

import importlib
import sys
from pathlib import Path

import pytest
import torch

from structsurgeon.formats.grouped import Grouped

from ..tiny import build, outputs


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "scripts/benchmarks")
    return importlib.import_module


@pytest.fixture
def llama_bench(tmp_path):
    """It claims a millisecond for each token of a prompt, and two for each new one."""
    program = tmp_path / "llama-bench"
    program.write_text("""#!/bin/sh\nprintf '[{"avg_ns": %d}]' $((($4 + 2 * $6) * 1000000))\n""")
    program.chmod(0o755)
    return program


def test_random_weights_are_valid_and_take_four_bits(script):
    form = script("random_weights").random_low_bit(2000, 512)
    Grouped.check(form)
    assert 8 * sum(tensor.nbytes for tensor in form.tensors().values()) / (2000 * 512) == pytest.approx(4, abs=0.1)


def test_one_token_passes_every_product_once(script):
    dense, ours = build("gpt2"), script("random_weights").quantize_at_random(build("gpt2"))
    shapes = [[(x.shape, layer(x).shape) for layer, x in script("peers").products_of(model)] for model in (dense, ours)]
    assert shapes[0] == shapes[1] and len(shapes[0]) == 2 * 4 + 1
    assert ours.lm_head.table is ours.transformer.wte.table and outputs(ours).isfinite().all()


def test_speeds_and_shares_of_the_limit_follow_from_the_times(script, capsys):
    script("peers").show("Work", {"structsurgeon": 0.002, "peer": 0.008}, {"structsurgeon": 30}, limit=20_000)
    ours, peer = (line.split() for line in capsys.readouterr().out.splitlines()[-2:])
    assert (ours, peer) == (["structsurgeon", "2", "4.00", "75%"], ["peer", "8", "1.00"])


@pytest.mark.skipif(sys.platform != "linux", reason="the limits need OpenMP")
def test_every_table_is_printed_with_the_peers_own_times(script, monkeypatch, capsys, source, llama_bench):
    peers = script("peers")
    sizes = {"PROMPT_TOKENS": 20, "NEW_TOKENS": 3, "LAYER_WIDTH": 128, "COPIED_BYTES": 200_000, "PAUSE": 0}
    for module, values in ((peers, sizes), (script("limits"), {"_BYTES": 2**20, "_STEPS": 100})):
        for name, value in values.items():
            monkeypatch.setattr(module, name, value)
    options = [
        source,
        "--random",
        "--llama",
        llama_bench,
        "model.gguf",
        "--context=30",
        "--rounds",
        1,
        "--threads",
        torch.get_num_threads(),
    ]
    monkeypatch.setattr(sys, "argv", ["peers", *map(str, options)])
    peers.main()
    tables = capsys.readouterr().out.split("\n\n")[1:]
    assert len(tables) == 6 and all("\nstructsurgeon " in each and "\ndense torch " in each for each in tables)
    assert [each.splitlines()[-1].split()[:2] for each in tables[:3]] == [["llama.cpp", ms] for ms in ("20", "2", "2")]
    assert all("The limit" in each for each in tables[3:])
