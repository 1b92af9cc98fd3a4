"""The kernels of other processors, in emulation, and the pool of threads for compilers without OpenMP.

On Debian the tools are gcc-aarch64-linux-gnu, qemu-user and libsimde-dev. These builds are not optimised, for time:
set CFLAGS=-O3 to test what a user would run.
"""

import ctypes
import os
import platform
import shutil
import struct
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from structsurgeon.kernels import cpu
from structsurgeon.kernels.cpu import grouped, library
from structsurgeon.kernels.packing import BITS

from ..random_matrices import random_form
from . import test_grouped_kernels as low_bit
from . import test_kernels as sparse
from . import test_trellis_kernels as trellis

SOURCES, HELPERS = Path(cpu.__file__).with_name("c"), Path(__file__).with_name("emulation")
TABLES = {
    "portable": "PORTABLE",
    "avx2": "WITH_AVX2",
    "avx512": "WITH_AVX512",
    "avx512-vnni": "WITH_VNNI",
    "neon": "WITH_NEON",
}
COMMON = ["entry", "by_tiles", "by_tokens", "by_strips", "by_batches", "unpacking", "trellis_rows", "threads"]
ROUTINES = ["structured_linear", "decode_rows", "decode_codes", "apply_butterfly"]  # as serve.c numbers them


def build(compiler, name, result, *more):
    """Without OpenMP, and with one instruction set's routines in the place of all."""
    flags = [
        *os.environ.get("CFLAGS", "-Dalways_inline=unused").split(),
        "-ffp-contract=fast",
        "-Wno-psabi",
        f"-I{SOURCES}",
    ]
    only = [f"-D{table}={TABLES[name]}" for table in TABLES.values() if table != TABLES[name]]
    sources = [SOURCES / f"{stem}.c" for stem in (*COMMON, name.replace("-", "_"))]
    subprocess.run([compiler, *flags, *only, *sources, *more, "-pthread", "-lm", "-o", result], check=True)
    return result


@pytest.fixture(scope="module", params=["neon", "avx512", "avx512-vnni"])
def server(request, tmp_path_factory):
    if request.param == "neon":
        compiler, runner, flags = "aarch64-linux-gnu-gcc", ["qemu-aarch64"], ["-static"]
        found = shutil.which(compiler) and shutil.which(runner[0])
    else:
        compiler, runner, flags = "gcc", [], [f"-I{HELPERS}"]
        found = shutil.which(compiler) and platform.machine() == "x86_64" and Path("/usr/include/simde").is_dir()
    if not found:
        pytest.skip(f"The tools to emulate {request.param} are not installed.")
    program = build(
        compiler, request.param, tmp_path_factory.mktemp("emulation") / "serve", HELPERS / "serve.c", *flags
    )
    with subprocess.Popen([*runner, program], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        yield process


@pytest.fixture
def emulated(server, monkeypatch):
    """Sends every call to the server, with the arrays whose addresses it was given."""
    sizes, address, launch = {}, cpu.Call.address, cpu.Call.run

    def noted_address(self, tensor, dtype, *shape):
        sizes[at := address(self, tensor, dtype, *shape)] = tensor.numel() * dtype.itemsize
        return at

    def remote_launch(self, routine, count, x, y, extra=None):
        def send(call, extra):
            arrays = [*sizes.items(), (x.data_ptr(), x.nbytes), (y.data_ptr(), y.nbytes)]
            server.stdin.write(
                struct.pack("2q", ROUTINES.index(routine), bool(extra)) + call + struct.pack("q", len(arrays))
            )
            for at, size in arrays:
                server.stdin.write(struct.pack("2q", at, size) + ctypes.string_at(at, size))
            server.stdin.flush()
            sizes.clear()
            answer = server.stdout.read(1 + y.nbytes)
            assert len(answer) == 1 + y.nbytes, "The server crashed."
            ctypes.memmove(y.data_ptr(), answer[1:], y.nbytes)
            return answer[0]

        monkeypatch.setattr(library, "load", lambda: SimpleNamespace(is_intel=bool, **{routine: send}))
        return launch(self, routine, count, x, y, extra)

    monkeypatch.setattr(cpu.Call, "address", noted_address)
    monkeypatch.setattr(cpu.Call, "run", remote_launch)
    monkeypatch.setattr(library, "level", lambda: 1)


def test_the_kernels_of_another_processor(emulated, monkeypatch):
    monkeypatch.setattr(low_bit, "TOKENS", (7, 17))
    for rows, columns in ((25, 43), (13, 1111)):
        low_bit.test_products_and_rows_equal_the_dense_matrix(rows, columns, BITS)
    for width in BITS:
        low_bit.test_products_and_rows_equal_the_dense_matrix(3, 130, (width,))
        low_bit.test_the_largest_codes_and_activations_overflow_no_sum(width)
    low_bit.test_a_whole_layer_in_each_dtype("in out", torch.bfloat16)
    low_bit.test_what_is_not_finite_stays_so_and_spoils_no_other_token(20, "int8")
    monkeypatch.setattr(sparse, "TOKENS", (1, 3, 33))
    for dtype in (torch.float32, torch.bfloat16):
        for unpack_from in sparse.UNPACK_FROM:
            sparse.test_fused_product_equals_dense_matrices(21, 300, 0.5, True, dtype, unpack_from, None, monkeypatch)


def test_the_trellis_kernels_of_another_processor(emulated, monkeypatch):
    monkeypatch.setattr(trellis, "TOKENS", (1, 2, 3, 13))
    for refined in (0, 8):
        trellis.test_matmuls_equal_the_dense_matrix(170, 75, 3, trellis.RATES, refined)
    trellis.test_rows_equal_the_dense_matrix(170, 75, 3, torch.float32)
    for rate in (2, 8, 12, 16):
        trellis.test_the_largest_levels_and_activations_overflow_no_sum(rate, 128, monkeypatch)
    for width in (1, 7, 33, 100):
        trellis.test_the_butterfly_and_its_transpose(width, torch.float32)


@pytest.mark.skipif(not shutil.which("cc") or sys.platform != "linux", reason="Needs Linux and cc.")
def test_a_short_run_of_the_trellis_fuzzer_under_sanitizers(tmp_path):
    """fuzz_trellis.c says how to run it for longer."""
    name, sanitizers = library.instruction_set(), ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
    program = build("cc", name, tmp_path / "fuzz", Path(__file__).with_name("fuzz_trellis.c"), *sanitizers)
    ran = subprocess.run([program, "0", "150"], capture_output=True, text=True)
    assert ran.returncode == 0 and "150 cases" in ran.stdout, ran.stderr


@pytest.mark.skipif(not shutil.which("cc") or not Path("/proc/self/task").is_dir(), reason="Needs Linux and cc.")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_without_openmp_a_pool_serves_several_callers_and_a_forked_child(tmp_path, monkeypatch):
    built = ctypes.CDLL(build("cc", "portable", tmp_path / "pool.so", "-shared", "-fPIC"))
    monkeypatch.setattr(library, "load", lambda: built)
    (form, _), x = random_form(400, 256), torch.randn(2, 256)

    def run(threads):
        monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
        return cpu.structured_linear(x, core=form.kernel_form()).tolist()

    alone = run(1)
    with ThreadPoolExecutor(3) as callers:
        assert all(y == alone for y in callers.map(run, [4, 2, 3] * 10))
    if not (child := os.fork()):
        try:
            os._exit(0 if run(3) == alone and len(os.listdir("/proc/self/task")) == 3 else 1)
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.skipif(not shutil.which("cc") or not Path("/proc/self/task").is_dir(), reason="Needs Linux and cc.")
def test_without_openmp_the_quantizer_uses_the_pool_too(tmp_path, monkeypatch):
    sources = SOURCES / "rounding.c", SOURCES / "threads.c"
    subprocess.run(["cc", *sources, "-shared", "-fPIC", "-pthread", "-lm", "-o", tmp_path / "pool.so"], check=True)
    monkeypatch.setattr(library, "level", lambda: 0)
    monkeypatch.setattr(library, "load", lambda: ctypes.CDLL(tmp_path / "pool.so"))
    targets, pivots = torch.randn(301, 16), torch.rand(16)
    alone = torch.cat([grouped.estimate_group(rows, pivots) for rows in targets.split(100)])
    before = {*os.listdir("/proc/self/task")}
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    assert torch.equal(grouped.estimate_group(targets, pivots), alone)
    assert len({*os.listdir("/proc/self/task")} - before) == 2
