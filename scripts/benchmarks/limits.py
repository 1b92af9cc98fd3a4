"""The machine's limits: bytes read from memory, and multiply-adds of 8-bit integers, each in a second."""

import ctypes
import os
import platform
import subprocess
import tempfile
import time
from pathlib import Path

import torch

_BYTES, _STEPS = 2**30, 20_000_000


class Limits:
    """Compiled for this processor, or for AVX2 where STRUCTSURGEON_CPU caps the kernels so."""

    def __init__(self):
        native = "-march=native" if platform.machine() == "x86_64" else "-mcpu=native"
        flags = [
            "-O2",
            "-shared",
            "-fPIC",
            "-fopenmp",
            "-mavx2" if os.getenv("STRUCTSURGEON_CPU") == "avx2" else native,
        ]
        with tempfile.TemporaryDirectory() as scratch:
            source, library = Path(__file__).with_suffix(".c"), f"{scratch}/limits.so"
            subprocess.run([os.getenv("CC", "cc"), *flags, source, "-o", library], check=True)
            self.library = ctypes.CDLL(library)
        self.data = torch.empty(_BYTES // 8, dtype=torch.int64).random_()

    def bytes_read(self):
        return max(self._rate("read_bytes", self.data.data_ptr(), _BYTES, streams) for streams in (1, 2, 4, 8))

    def multiply_adds(self):
        return self._rate("multiply_add", _STEPS)

    def _rate(self, name, *arguments):
        function = getattr(self.library, name)
        function.restype, start = ctypes.c_int64, time.perf_counter()
        return function(*map(ctypes.c_int64, (*arguments, torch.get_num_threads()))) / (time.perf_counter() - start)
