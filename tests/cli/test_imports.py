"""The command line starts without torch, and transformers still learns the format, whatever is imported first."""

import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest

import structsurgeon

CHECKPOINT = Path(__file__).parents[1] / "stored/v1/bidiag"


def python(program):
    return subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout


@pytest.mark.parametrize(
    ("arguments", "shown"),
    [
        ("--help", "convert"),
        ("--version", version("structsurgeon")),
        ("convert --help", "sparse"),
        ("convert a --kep", ""),
    ],
)
def test_the_command_line_answers_without_torch(arguments, shown):
    output = python(
        "import contextlib, sys\nfrom structsurgeon.cli.main import main\n"
        f"with contextlib.suppress(SystemExit): main({arguments.split()})\n"
        "print({'torch', 'transformers', 'numpy'} & sys.modules.keys())"
    )
    assert shown in output and output.endswith("set()\n")


@pytest.mark.parametrize(
    "imports",
    [
        "import structsurgeon; import transformers; import peft, sys; sys.modules['structsurgeon.training.lora']",
        "import transformers; transformers.GPT2Model; import structsurgeon",
        f"import structsurgeon, transformers.quantizers as q;"
        f"q.AutoQuantizationConfig.from_pretrained({str(CHECKPOINT)!r});"
        "import transformers",
        "from structsurgeon.surgery import insertion; import structsurgeon.checkpoint.hub, transformers",
    ],
)
def test_a_checkpoint_loads_in_any_order_of_imports(imports):
    load = f"transformers.AutoModelForCausalLM.from_pretrained({str(CHECKPOINT)!r})"
    assert "StructuredLinear" in python(f"{imports}; print({load})")


def test_every_public_name_is_there():
    assert all(hasattr(structsurgeon, name) for name in structsurgeon.__all__) and not hasattr(structsurgeon, "other")
