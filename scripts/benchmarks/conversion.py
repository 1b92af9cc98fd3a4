"""Run `structsurgeon convert`, and put its time, memory and disk beside what `inspect` foretold. It needs Linux.

Usage: conversion.py OUT MODEL [OPTIONS]. The statistics stay in OUT.cache.
"""

import json
import resource
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

COMMAND = [sys.executable, "-m", "structsurgeon"]


def bytes_in(*folders):
    total = 0
    for folder in folders:
        with suppress(FileNotFoundError):
            for file in folder.rglob("*"):
                with suppress(FileNotFoundError):
                    total += file.stat().st_size
    return total


def cost(out, *arguments):
    """`working_memory` leaves out mapped files, which are the weights."""
    cache, start = Path(f"{out}.cache"), time.monotonic()
    found = dict.fromkeys(["memory", "working_memory", "disk", "written"], 0)
    with tempfile.TemporaryFile() as report:
        process = psutil.Popen([*COMMAND, "convert", *arguments, "--out", out, "--cache", cache], stdout=report)
        for look in range(sys.maxsize):
            with suppress(psutil.Error):
                memory, written = process.memory_info(), process.io_counters().write_bytes
                now = {"memory": memory.rss, "working_memory": memory.rss - memory.shared, "written": written}
                now["disk"] = 0 if look % 10 else bytes_in(out, cache)
                found = {name: max(found[name], now[name]) for name in found}
            if process.poll() is not None:
                break
            time.sleep(0.2)
        report.seek(0)
        print(report.read().decode(), file=sys.stderr)
    if process.returncode:
        raise SystemExit(process.returncode)
    return {"seconds": round(time.monotonic() - start), **found, "statistics": bytes_in(cache)}


def foretold(*arguments):
    return json.loads(subprocess.check_output([*COMMAND, "inspect", *arguments, "--json"]))["forecast"]


def compare(out, *arguments):
    expected = foretold(*arguments)
    print(expected["stages"], flush=True)
    found = cost(out, *arguments)
    found["memory"] = max(found["memory"], 1024 * resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
    for name, value in found.items():
        guess = f"foretold {expected[name]:,}, x{expected[name] / value:.2f}" if expected.get(name) else ""
        print(f"{name:<16}{value:>16,}  {guess}", flush=True)
    return found


if __name__ == "__main__":
    compare(Path(sys.argv[1]), *sys.argv[2:])
