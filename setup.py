"""Builds the CPU kernels, and ships patches/ inside the package. Everything else is declared in pyproject.toml."""

import os
import shlex
import subprocess
import sys
import sysconfig
import tempfile
from glob import glob

from setuptools import Extension, find_packages, setup


def has_openmp() -> bool:
    compiler = shlex.split(os.environ.get("CC") or sysconfig.get_config_var("CC") or "cc")
    program = b"#include <omp.h>\nint main(void) { return omp_get_thread_num(); }"
    with tempfile.TemporaryDirectory() as folder:
        command = [*compiler, "-fopenmp", "-x", "c", "-", "-o", f"{folder}/program"]
        try:
            return subprocess.run(command, input=program, capture_output=True).returncode == 0
        except OSError:
            return False


# On Linux the library binds to the OpenMP runtime that torch has loaded, so the two share one pool of threads.
# Without OpenMP it has a pool of its own.
threads = ["-fopenmp"] if sys.platform == "linux" and has_openmp() else ["-pthread"]

setup(
    packages=[*find_packages(include=["structsurgeon*"]), "structsurgeon.patches"],
    package_dir={"structsurgeon": "structsurgeon", "structsurgeon.patches": "patches"},
    ext_modules=[
        Extension(
            "structsurgeon.kernels.cpu._library",
            sorted(glob("structsurgeon/kernels/cpu/c/*.c")),
            depends=sorted(glob("structsurgeon/kernels/cpu/c/*.h")),
            extra_compile_args=["-O3", "-g0", "-ffp-contract=fast", "-Wno-psabi", *threads],
            extra_link_args=threads,
            py_limited_api=True,
            # With no compiler, and on Windows, which lacks GNU C and POSIX threads, the package runs on plain torch.
            optional=True,
        )
    ],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
