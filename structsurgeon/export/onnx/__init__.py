"""A converted model as a graph for stock ONNX Runtime. Its modules need the `onnx` extra."""

from contextlib import AbstractContextManager

from ...errors import explained, first_line

FILE, DATA = "model.onnx", "model.onnx_data"  # The second holds the weights only if they are too large for the first.


def needing_extra() -> AbstractContextManager[None]:
    """To stand around the import of one of the modules."""
    advice = "Run `pip install '.[onnx]'` in the clone of structsurgeon."
    return explained("ONNX needs more packages", ImportError, cause=lambda error: f"{first_line(error)}. {advice}")
