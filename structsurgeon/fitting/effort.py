"""What each `--effort` spends."""

from typing import NamedTuple


class Effort(NamedTuple):
    tokens: int  # of calibration text
    depth: int  # the most factors in one mixer
    iterations: int  # of the core's solver


EFFORTS = {
    "fast": Effort(tokens=8192, depth=4, iterations=6),
    "default": Effort(tokens=24576, depth=12, iterations=14),
}
