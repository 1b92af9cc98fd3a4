"""Kill runs on a tiny model at random moments, repeat each command, and compare with the weights of an unbroken run.

    python scripts/kill_trial.py --conversions 50 --finetunings 20

Each run is a fork of this process, and ends itself by a signal that it cannot clean up after. Half die on a timer.
The others die at one of the last changes to the output folder, which a timer would seldom hit.
"""

import argparse
import contextlib
import os
import random
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from structsurgeon.cli.main import main

OUT = Path("out")
CONVERT = "convert original --data text.txt --effort fast --calibration-tokens 512 --out out"
FINETUNE = "finetune start --data text.txt --max-steps 6 --batch-tokens 64 --task-weight 0.5 --device cpu --out out"
CONVERSIONS = [
    CONVERT,
    f"{CONVERT} --core low-bit --bits 6",
    f"{CONVERT} --cache out/cache",
    f"{CONVERT} --keep 0.3 --overwrite",
]
FINETUNINGS = [FINETUNE, f"{FINETUNE} --method lora", f"{FINETUNE} --method mixers --overwrite"]


def make_inputs(rng: random.Random) -> None:
    """A model with a side file in a folder, some text, and a checkpoint to train or to overwrite."""
    words = {f"w{at}": at for at in range(100)}
    core = Tokenizer(models.WordLevel(words, "w0"))
    core.pre_tokenizer = pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="w0").save_pretrained("original")
    sizes = {"vocab_size": 100, "n_positions": 16, "n_embd": 32, "n_layer": 2, "n_head": 4}
    config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0, initializer_range=0.1)
    transformers.GPT2LMHeadModel(config).save_pretrained("original")
    Path("original/notes").mkdir()
    Path("original/notes/LICENSE").write_text("Pass this on.")
    Path("text.txt").write_text(" ".join(rng.choices([*words], range(100), k=3000)))
    assert main(CONVERT.split()) == 0
    OUT.rename("start")


def reset(command: str) -> None:
    shutil.rmtree(OUT, ignore_errors=True)
    if "--overwrite" in command:
        shutil.copytree("start", OUT)


def result() -> tuple[bytes, list[Path]]:
    return (OUT / "model.safetensors").read_bytes(), sorted(
        path for path in OUT.rglob("*") if "cache" not in path.parts
    )


def forked(command: str, prepare: Callable[[], object] = lambda: None) -> int:
    """The exit status, which is minus the signal's number after a kill."""
    if child := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    status = 1
    try:
        prepare()
        status = main(command.split())
    finally:
        os._exit(status)


def on_last_changes(act: Callable[[int, bool], object]) -> None:
    """`act(count, is_last)` before each rename into the checkpoint, and each removal from it."""
    count = 0

    def hook(event: str, arguments: tuple) -> None:
        nonlocal count
        if event in ("os.rename", "os.remove"):
            path = Path(arguments[event == "os.rename"])
            if path.parts[0] == OUT.name and not path.parts[1].startswith((".", "cache")):
                count += 1
                act(count, event == "os.rename" and path == OUT / "config.json")

    sys.addaudithook(hook)


def die_at_change(number: int) -> None:
    on_last_changes(lambda count, _: count == number and signal.raise_signal(signal.SIGKILL))


def die_after(seconds: float) -> None:
    """Of processor time, so that a busy machine does not shift the moment. The signal's default is to terminate."""
    on_last_changes(lambda _, is_last: is_last and signal.setitimer(signal.ITIMER_PROF, 0))
    signal.setitimer(signal.ITIMER_PROF, seconds)


def trial(command: str, runs: int, rng: random.Random) -> Counter[str]:
    reset(command)
    assert main(command.split()) == 0  # Here, so that no fork has anything left to import.
    unbroken, outcomes = result(), Counter[str]()
    reset(command)
    forked(
        command,
        lambda: on_last_changes(lambda count, _: Path("extent").write_text(f"{count} {time.process_time()}")),
    )
    changes, seconds = map(float, Path("extent").read_text().split())
    while outcomes.total() < runs:
        reset(command)
        by_timer, draw = outcomes.total() % 2 == 0, 1 - rng.random()
        die, moment = (die_after, draw * seconds) if by_timer else (die_at_change, -(-draw * changes // 1))
        if (status := forked(command, lambda: die(moment))) == 0:  # noqa: B023
            continue  # It outran its timer.
        resumed = status < 0 and forked(command) == 0 and result() == unbroken
        outcomes[f"{'resumed' if resumed else 'FAILED'} after {'a timer' if by_timer else 'a last change'}"] += 1
    return outcomes


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--conversions", type=int, default=50)
    parser.add_argument("--finetunings", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    torch.set_num_threads(1)  # A pool of threads does not survive a fork.
    torch.manual_seed(arguments.seed)
    rng, failed = random.Random(arguments.seed), False
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        with contextlib.redirect_stdout(sys.stderr):
            make_inputs(rng)
        for commands, total in ((CONVERSIONS, arguments.conversions), (FINETUNINGS, arguments.finetunings)):
            for at, command in enumerate(commands[:total]):
                with contextlib.redirect_stdout(sys.stderr):
                    outcomes = trial(command, len(range(at, total, len(commands))), rng)
                print(f"{command}\n    {dict(outcomes)}", flush=True)
                failed |= any("FAILED" in outcome for outcome in outcomes)
    sys.exit(failed)
