"""What `inspect` foretells, against what a conversion then takes. No figure is checked against a clock."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
import transformers

from structsurgeon.commands import convert
from structsurgeon.measure.machine import Speeds
from structsurgeon.models.source import Source
from structsurgeon.pipeline import calibrate, forecast
from structsurgeon.progress import foreseen, progress
from structsurgeon.solvers.statistics import Statistics

from ..tiny import build

LLAMA_3_8B = {"intermediate_size": 14336, "num_key_value_heads": 8, "vocab_size": 128256, "dtype": "bfloat16"}


def test_the_statistics_take_the_bytes_that_were_foretold(run, tokenizer, text_file):
    build("llama", hidden_size=128, intermediate_size=256).save_pretrained("model")
    tokenizer.save_pretrained("model")
    costs = run("inspect", "model", "--data", text_file, "--json")["forecast"]
    assert "forecast" not in run("convert", "model", "--data", text_file, "--cache", "cache", "--json")
    sums = [file for side in ("inputs", "gradients", "lookups") for file in Path("cache").glob(f"*/*.{side}")]
    assert sum(file.stat().st_size for file in sums) == pytest.approx(costs["statistics"], rel=0.15)
    assert costs["disk"] > costs["statistics"] and costs["memory"] > costs["working_memory"]


@pytest.mark.shipped_efforts
def test_time_grows_with_depth_and_working_memory_hardly(run, text_file, monkeypatch):
    monkeypatch.setattr(forecast, "speeds", lambda: Speeds(1e-11, 2e-11, 5e-10))
    found = []
    for blocks in (16, 32):
        transformers.LlamaConfig(
            **LLAMA_3_8B, num_hidden_layers=blocks, architectures=["LlamaForCausalLM"]
        ).save_pretrained("model")
        found.append(run("inspect", "model", "--data", text_file, "--json")["forecast"])
    half, whole = found
    assert 1.7 < whole["seconds"] / half["seconds"] < 2.1 and whole["working_memory"] < 1.2 * half["working_memory"]
    assert "hours" in run("inspect", "model", "--data", text_file)
    assert run("inspect", "model", "--keep", 0.5, "--json")["forecast"]["seconds"] is None


@pytest.mark.parametrize(("lack", "options"), [("memory", []), ("GB free", []), ("GB free", ["--cache", "cache"])])
def test_too_little_room_is_refused_before_the_weights_are_read(run, source, monkeypatch, lack, options):
    size = run("inspect", source, "--json")["bytes"]["after"]
    monkeypatch.delattr(Source, "model_and_leftovers")
    if lack == "memory":
        monkeypatch.setattr(convert, "_free_memory", lambda: 10**8)
    else:
        monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=2 * size))
    assert lack in run("convert", source, "--out", "out", *options, status=2) and not Path("out").exists()


def test_a_bar_shows_the_time_left_in_the_whole_run(capsys):
    with foreseen({"First": 500, "Second": 60, "Third": 3600}):
        with progress("Second", 5) as bar, ThreadPoolExecutor(1) as monitor:
            assert "1:01:00 in all" in monitor.submit(str, bar).result()
        assert "1:01:00 in all" in capsys.readouterr().err
        progress("Another", 5).close()
        assert "in all" not in capsys.readouterr().err


@pytest.mark.parametrize("architecture", ["Gemma4ForCausalLM", "LxmertModel"])
def test_a_config_with_no_one_size_for_its_blocks_gets_a_forecast(run, architecture):
    getattr(transformers, architecture).config_class(architectures=[architecture], dtype="bfloat16").save_pretrained(
        "m"
    )
    assert run("inspect", "m", "--targets", "attention", "--json")["forecast"]["disk"] > 0


def test_a_resumed_calibration_needs_no_room_for_what_it_has_written(run, source, monkeypatch):
    def killed(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Statistics, "add_gradients", killed)
        run("convert", source, "--out", "out", status=130)
    written, asked = sum(file.stat().st_size for file in Path("out").rglob("*.inputs")), []
    monkeypatch.setattr(calibrate, "require_space", lambda folder, size, purpose: asked.append(size))
    for out in ("out", "fresh"):
        run("convert", source, "--out", out)
    assert asked[0] <= asked[1] - written < asked[1]
