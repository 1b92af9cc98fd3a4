"""A converted model as a graph for stock ONNX Runtime. Its modules need the `onnx` extra."""

from contextlib import AbstractContextManager

from ...errors import explained, first_line

FILE = "onnx/model.onnx"  # where transformers.js looks
DATA = f"{FILE}_data"  # It holds the weights only if they are too large for the graph's file.
FILES = FILE, "model.onnx"  # The second is that of a version 1 folder.
FOLDER_VERSION = 2


def needing_extra() -> AbstractContextManager[None]:
    """To stand around the import of one of the modules."""
    advice = "Run `pip install '.[onnx]'` in the clone of structsurgeon."
    return explained("ONNX needs more packages", ImportError, cause=lambda error: f"{first_line(error)}. {advice}")
