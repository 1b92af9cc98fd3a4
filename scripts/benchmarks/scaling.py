"""Convert random models of GPT-2's width with ten times the blocks, and ten times the data. Usage: scaling.py TEXT

Memory is the peak of what the process holds beyond mapped files, which are the weights. It needs Linux.
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
from transformers import AutoTokenizer, GPT2Config, GPT2LMHeadModel

from structsurgeon.report.screen import table


def cost(blocks, data, folder):
    GPT2LMHeadModel(GPT2Config(n_layer=blocks)).save_pretrained(folder / "model")
    AutoTokenizer.from_pretrained("gpt2").save_pretrained(folder / "model")
    (folder / "data.txt").write_bytes(Path(sys.argv[1]).read_bytes() * data)
    options = ["--data", folder / "data.txt", "--calibration-tokens", 2048 * data, "--effort", "fast", "--json"]
    options += ["--keep", 0.5]
    command = [sys.executable, "-m", "structsurgeon", "convert", folder / "model", "--out", folder / "out", *options]
    with (folder / "report").open("w") as report:
        process, peak = psutil.Popen([*map(str, command)], stdout=report, stderr=subprocess.DEVNULL), 0
        while process.poll() is None:
            memory = process.memory_info()
            peak = max(peak, memory.rss - memory.shared)
            time.sleep(0.02)
    return json.loads((folder / "report").read_text())["seconds"], peak


rows, base = [("Blocks", "data", "seconds", "", "memory, MB", "")], None
for blocks, data in ((1, 1), (10, 1), (1, 10)):
    with tempfile.TemporaryDirectory() as scratch:
        seconds, peak = cost(blocks, data, Path(scratch))
    base = base or (seconds, peak)
    figures = f"{seconds:.0f}", f"x{seconds / base[0]:.2f}", f"{peak / 1e6:.0f}", f"x{peak / base[1]:.2f}"
    rows.append((str(blocks), f"x{data}", *figures))
print(table(rows))
