"""The model card."""

import re
from pathlib import Path
from typing import Any

import yaml

from ..summary import summarize


def model_card(report: dict[str, Any], model_class: str, folder: Path) -> str:
    """Whatever came from a user or a model stands inside a code fence, where it stays text."""
    metadata: dict[str, Any] = {"library_name": "transformers", "tags": ["structsurgeon"]}
    source = Path(report["source"])
    if not source.exists():
        metadata["base_model"] = report["source"]
    usage = (
        "import structsurgeon  # lets transformers load this checkpoint\n"
        f"from transformers import {model_class}\n\n"
        f"model = {model_class}.from_pretrained({folder.resolve().name!r})"
    )
    original = source.resolve().name if source.exists() else report["source"]
    paragraphs = [
        f"---\n{yaml.safe_dump(metadata)}---",
        "# A model converted by structsurgeon",
        _fenced(f"Original: {original}\n{summarize(report)}", "text"),
        "`report.json` has these figures, and those of each layer.",
        "## Loading",
        _fenced(usage, "python"),
        "Without the import, transformers stops with a size mismatch. Do not follow its advice to pass "
        "`ignore_mismatched_sizes=True`: that would fill the replaced layers with random numbers.",
    ]
    return "\n\n".join(paragraphs) + "\n"


def _fenced(text: str, language: str) -> str:
    fence = "`" * max(3, 1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence}{language}\n{text}\n{fence}"
