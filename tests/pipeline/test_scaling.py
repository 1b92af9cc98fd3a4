"""Streaming, resuming and several processes each give the weights of a plain run."""

import json
import socket
import subprocess
import sys
import weakref
from pathlib import Path

import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import structsurgeon
from structsurgeon.data.tasks import task_for
from structsurgeon.models.placement import Placement, evaluating
from structsurgeon.models.walk import find_projections
from structsurgeon.pipeline import calibrate, fitter
from structsurgeon.pipeline.cache import Cache
from structsurgeon.solvers.statistics import Statistics

from ..observing import observe
from ..tiny import build


def weights(folder):
    return Path(folder, "model.safetensors").read_bytes()


@pytest.mark.parametrize(
    "options", [[], ["--keep=0.5"], ["--insert=before-mlp"], ["--keep=0.5", "--effort=best"], ["--effort=best"]]
)
def test_streaming_gives_the_same_checkpoint(run, tokenizer, text_file, options):
    build("llama").bfloat16().save_pretrained("half")
    tokenizer.save_pretrained("half")
    command = ("convert", "half", "--data", text_file, "--json", *options)
    whole, streamed = run(*command, "--out", "whole"), run(*command, "--out", "streamed", "--stream")
    assert weights("whole") == weights("streamed") and whole["quality"] == streamed["quality"]
    assert streamed["speed"] is None


def test_streaming_reaches_blocks_in_nested_lists():
    sizes = {"block_sizes": [1, 1], "d_model": 32, "n_head": 4, "d_head": 8, "d_inner": 48, "vocab_size": 9}
    model = transformers.FunnelModel(transformers.FunnelConfig(**sizes)).bfloat16()
    with evaluating(model, Placement(stream=True)):
        assert model(torch.arange(8)[None])[0].dtype == torch.float32


def peak_bytes_of_calibration(blocks, batches, tokenizer, folder):
    """The most that the tensors made during calibration hold at one time."""
    live, peak = {}, [0]

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            for storage in (leaf.untyped_storage() for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)):
                if id(storage) not in live and storage.data_ptr() not in stored:
                    live[id(storage)] = storage.nbytes()
                    weakref.finalize(storage, live.pop, id(storage))
            peak[0] = max(peak[0], sum(live.values()))
            return result

    model = build("llama", num_hidden_layers=blocks, intermediate_size=512).bfloat16()
    task, stored = task_for(model, tokenizer), {parameter.data_ptr() for parameter in model.parameters()}
    data = [task.batch(torch.randint(100, (1, 32))) for _ in range(batches)]
    with Watch(), evaluating(model, Placement(stream=True)):
        observe(model, find_projections(model), task, data, Statistics(folder / f"{blocks}-{batches}"))
    return peak[0]


def test_calibration_memory_grows_with_neither_depth_nor_data(tokenizer, tmp_path):
    small, deep, long = (peak_bytes_of_calibration(*size, tokenizer, tmp_path) for size in ((2, 1), (20, 1), (2, 10)))
    assert deep < 1.1 * small and long < 1.1 * small


@pytest.mark.parametrize("core", ["sparse", "lu", "diagonal", "trellis", "low-bit"])
def test_a_killed_conversion_resumes_after_its_last_block(run, source, monkeypatch, core):
    command = ("convert", source, "--core", core, "--json")
    unbroken = run(*command, "--out", "unbroken")
    fit_target, fitted = fitter.Fitter.fit, []

    def dying(job, target, *more, **options):
        fitted.append(target.block)
        if len(fitted) == 5:
            raise KeyboardInterrupt
        return fit_target(job, target, *more, **options)

    def die(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Statistics, "add_gradients", die)
        run(*command, "--out", "broken", status=130)
    monkeypatch.setattr(fitter.Fitter, "fit", dying)
    run(*command, "--out", "broken", status=130)
    assert not Path("broken/config.json").exists()
    monkeypatch.delattr(calibrate, "survey")
    monkeypatch.delattr("structsurgeon.data.sampling.generate")
    resumed = run(*command, "--out", "broken")
    assert fitted[:9] == ["transformer.h.0"] * 4 + ["transformer.h.1"] * 5
    assert weights("broken") == weights("unbroken") and resumed["layers"] == unbroken["layers"]
    assert sorted(path.name for path in Path("broken").iterdir()) == resumed["files"]


def test_work_for_other_options_is_not_resumed(run, source, text_file, monkeypatch):
    command = ("convert", source, "--data", text_file, "--out", "out", "--json")
    with monkeypatch.context() as patch:
        patch.setattr(Cache, "read", lambda *_: (_ for _ in ()).throw(KeyboardInterrupt))
        run(*command, status=130)
    assert run(*command, "--keep", 0.25)["targeted_values"] == {"before": 24576, "after": 6144}


def test_a_full_disk_is_named_and_leaves_the_model(text, tokenizer, monkeypatch):
    monkeypatch.setattr(Statistics, "_scratch", lambda *_: Path("/dev/full"))
    with pytest.raises(structsurgeon.UserError, match="No space left"):
        structsurgeon.convert(build("gpt2"), data=[text], tokenizer=tokenizer)


def test_several_processes_give_the_weights_of_one(run, source):
    """With four, the last block's steps forwards and backwards run at once, and in the last round some have none."""
    arguments = ["convert", source, "--effort", "fast", "--calibration-tokens", 3072, "--json"]
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    config = Path(__file__).parents[2] / "scripts/accelerate/ddp-cpu.yaml"
    launch = [sys.executable, "-m", "accelerate.commands.launch", "--config_file", config, "--main_process_port", port]
    command = [
        *launch,
        "--num_processes",
        4,
        "--num_cpu_threads_per_process",
        1,
        "-m",
        "structsurgeon",
        *arguments,
        "--out",
        "two",
    ]
    result = subprocess.run([*map(str, command)], stdout=subprocess.PIPE, check=True, timeout=300)
    threads = torch.get_num_threads()
    try:
        torch.set_num_threads(1)
        one = run(*arguments, "--out", "one")
    finally:
        torch.set_num_threads(threads)
    assert json.loads(result.stdout)["layers"] == one["layers"] and weights("two") == weights("one")
