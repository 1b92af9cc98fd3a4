"""Builds the CPU kernels, and ships patches/ inside the package. Everything else is declared in pyproject.toml."""

import sys
from glob import glob

from setuptools import Extension, find_packages, setup

# On Linux the library binds to the OpenMP runtime that torch has loaded, so the two share one pool of threads.
openmp = ["-fopenmp"] if sys.platform == "linux" else []

setup(
    packages=[*find_packages(include=["structsurgeon*"]), "structsurgeon.patches"],
    package_dir={"structsurgeon": "structsurgeon", "structsurgeon.patches": "patches"},
    ext_modules=[
        Extension(
            "structsurgeon.kernels._cpu",
            sorted(glob("structsurgeon/kernels/c/*.c")),
            depends=sorted(glob("structsurgeon/kernels/c/*.h")),
            extra_compile_args=["-O3", "-g0", "-ffp-contract=fast", "-Wno-psabi", *openmp],
            extra_link_args=openmp,
            py_limited_api=True,
            optional=True,  # With no compiler the package still installs, and runs on plain torch.
        )
    ],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
