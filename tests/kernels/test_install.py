"""The C build with another compiler, what is said when it is missing, and scripts/run."""

import ctypes
import os
import shutil
import subprocess
import sys
from importlib.machinery import ModuleSpec
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from structsurgeon.kernels import cpu
from structsurgeon.kernels.cpu import library

from ..random_matrices import random_form, rounded_product

ROOT = Path(__file__).parents[2]


@pytest.fixture
def reloading_kernels():
    library.load.cache_clear()
    yield
    library.load.cache_clear()


@pytest.mark.usefixtures("reloading_kernels")
@pytest.mark.parametrize("found", [None, ModuleSpec("_library", None, origin=__file__)], ids=["absent", "broken"])
def test_convert_says_at_once_that_the_kernels_are_missing(run, monkeypatch, found, source):
    find_spec = library.importlib.util.find_spec
    monkeypatch.setattr(
        library.importlib.util, "find_spec", lambda name: found if "._library" in name else find_spec(name)
    )
    assert "several times slower" in run("convert", "./absent", status=2)
    assert "needs the compiled kernels" in run("convert", source, "--bits", 6, status=2)


@pytest.mark.parametrize(("platform", "advice"), [("win32", "in WSL"), ("darwin", "Install gcc or clang")])
def test_no_compiler_is_advised_where_none_would_help(monkeypatch, platform, advice):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", platform)
        said = library.remedy()
    assert advice in said


@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("clang"), reason="Needs Linux and clang.")
@pytest.mark.parametrize("openmp", [True, False])
def test_the_kernels_build_with_clang(tmp_path, monkeypatch, openmp):
    """By setup.py itself. For time it is not optimised, unless CFLAGS says otherwise."""
    refusal = "" if openmp else 'case "$*" in *-fopenmp*) exit 1;; esac; '
    flags = os.environ.get("CFLAGS", "-O0 -Dalways_inline=unused")
    compiler = script(tmp_path / "cc", f'{refusal}exec clang "$@" {flags}')
    command = [sys.executable, "setup.py", "-q", "build_ext", "-b", tmp_path, "-t", tmp_path]
    subprocess.run(command, cwd=ROOT, env=os.environ | {"CC": str(compiler)}, check=True)
    built = ctypes.CDLL(next(tmp_path.rglob("_library*.so")))
    monkeypatch.setattr(library, "load", lambda: built)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    (form, dense), x = random_form(1200, 256), torch.randn(40, 256)
    for tokens in (1, 40):
        with cpu.activations("float"):
            found = cpu.structured_linear(x[:tokens], core=form.kernel_form()).double()
        assert_close(found, x[:tokens].double() @ dense.T, atol=1e-3, rtol=1e-4)
        assert_close(
            cpu.structured_linear(x[:tokens], core=form.kernel_form()).double(),
            rounded_product(x[:tokens], form),
            atol=1e-3,
            rtol=1e-4,
        )


def script(file, text):
    file.write_text(f"#!/bin/sh\n{text}\n")
    file.chmod(0o755)
    return file


def test_the_run_script_checks_the_version_and_remakes_a_half_made_environment(tmp_path):
    def run(python):
        environment = os.environ | {"PYTHON": str(python), "STRUCTSURGEON_VENV": str(tmp_path / "venv")}
        return subprocess.run([ROOT / "scripts/run", "echo", "ran"], env=environment, capture_output=True, text=True)

    inner = script(tmp_path / "inner", f'[ "$1" = -c ] || [ -e {tmp_path}/online ]')
    new = script(tmp_path / "new", f'[ "$1" = -c ] || {{ mkdir "$3/bin" "$3/lib" && cp {inner} "$3/bin/python"; }}')
    assert "needs Python 3.11.4" in run(script(tmp_path / "old", "exit 1")).stderr and not (tmp_path / "venv").exists()
    assert run(new).returncode
    (tmp_path / "venv/lib/half of torch").touch()
    (tmp_path / "online").touch()
    assert run(new).stdout == "ran\n" and not (tmp_path / "venv/lib/half of torch").exists()
    assert run("false").stderr == ""
    (tmp_path / "venv/bin/python").unlink()
    assert run(new).stdout == "ran\n" and (tmp_path / "venv/bin/python").exists()
