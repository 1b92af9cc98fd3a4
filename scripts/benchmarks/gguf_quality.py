"""The perplexity and the KL divergence of GGUF files, as llama.cpp runs them. It uses nothing of structsurgeon.

    python scripts/benchmarks/gguf_quality.py ./llama_logits ORIGINAL FILE... --text wiki.test.raw 12 --text c4.txt 6

The program comes from llama_logits.cpp. A text gives so many evenly spaced windows of 1,024 tokens.
"""

import argparse
import math
import subprocess
from contextlib import ExitStack
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

WINDOW = 1024


def windows(tokenizer, file, count):
    ids = tokenizer(Path(file).read_text(encoding="utf-8"), return_tensors="pt", verbose=False).input_ids[0]
    every = ids[: len(ids) // WINDOW * WINDOW].view(-1, WINDOW)
    return every[torch.linspace(0, len(every) - 1, int(count)).long()]


def logits_of(process, ids, like):
    process.stdin.write(ids.int().numpy().tobytes())
    process.stdin.flush()
    logits = torch.empty_like(like)
    if process.stdout.readinto(logits.numpy()) != logits.nbytes:
        raise SystemExit(f"llama.cpp could not run {process.args[1]}.")
    return logits


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("program")
    parser.add_argument("original")
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--text", nargs=2, action="append", required=True, metavar=("FILE", "WINDOWS"))
    options = parser.parse_args()
    model = AutoModelForCausalLM.from_pretrained(options.original, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(options.original)
    with ExitStack() as stack:
        commands = ([options.program, file, str(WINDOW), str(torch.get_num_threads())] for file in options.files)
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        processes = [stack.enter_context(subprocess.Popen(command, **pipes)) for command in commands]
        for text, count in options.text:
            sums = torch.zeros(len(processes), 2)
            for ids in windows(tokenizer, text, count):
                logits = model(ids[None]).logits[0]
                old = logits[:-1].log_softmax(-1)
                for at, process in enumerate(processes):
                    lost = old - logits_of(process, ids, logits)[:-1].log_softmax(-1)
                    sums[at] += torch.stack([lost.gather(1, ids[1:, None]).mean(), (old.exp() * lost).sum(1).mean()])
            for file, (loss, divergence) in zip(options.files, (sums / int(count)).tolist(), strict=True):
                figures = f"perplexity x{math.exp(loss):.4f}, KL divergence {divergence:.4f}"
                print(f"{file} ({file.stat().st_size:,} bytes) on {Path(text).name}: {figures}", flush=True)


if __name__ == "__main__":
    main()
