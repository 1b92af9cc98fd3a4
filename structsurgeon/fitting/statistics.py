"""Second moments of each layer's inputs and of the gradients at its outputs.

The sums live in files, and only one is mapped at a time, so they add nothing to memory as a model gets deeper.
"""

import json
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from ..cores.base import Problem
from ..errors import UserError
from ..linalg import add_lower_gram, from_lower

_INPUT_DAMPING, _GRADIENT_DAMPING = 0.01, 0.1


class Moments(NamedTuple):
    """Of one layer. A metric that was not observed is None."""

    mean: Tensor | None = None  # (in,)
    inputs: Tensor | None = None  # (in, in), the covariance
    gradients: Tensor | None = None  # (out, out)

    def problem(self, weight: Tensor, *, has_bias: bool) -> Problem:
        """The damped fitting problem. A bias takes up the error on the mean input; without one the weight must."""
        inputs = None if self.inputs is None else self.inputs.to(weight)
        if inputs is not None and self.mean is not None and not has_bias:
            inputs = inputs.addr(self.mean.to(weight), self.mean.to(weight))
        output_metric = _damped(self.gradients, _GRADIENT_DAMPING, weight.shape[0], weight)
        return Problem(weight, output_metric, _damped(inputs, _INPUT_DAMPING, weight.shape[1], weight))


def _damped(metric: Tensor | None, damping: float, size: int, like: Tensor) -> Tensor:
    if metric is None or not metric.diagonal().max() > 0:
        return torch.eye(size, dtype=like.dtype, device=like.device)
    metric = metric.to(like, copy=True)
    diagonal = metric.diagonal()
    typical = diagonal[diagonal > 1e-12 * diagonal.max()].median()  # Over live channels: most may be dead.
    diagonal += damping * (diagonal + typical) / 2
    return metric


class Statistics:
    """The moments of any number of layers, summed in `folder`."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._index = folder / "index.json"
        self._sums: dict[str, dict[str, int]] = json.loads(self._index.read_text()) if self.finished else {}

    @property
    def finished(self) -> bool:
        return self._index.exists()

    def finish(self) -> None:
        self._index.write_text(json.dumps(self._sums))

    def rows_seen(self, layer: str) -> int:
        return self._sums.get(f"{layer} inputs", {"rows": 0})["rows"]

    def add_inputs(self, layer: str, x: Tensor) -> None:
        self._add(f"{layer} inputs", x)

    def add_gradients(self, layer: str, gradient: Tensor) -> None:
        self._add(f"{layer} gradients", gradient)

    def moments(self, layer: str) -> Moments:
        mean, inputs = self._read(f"{layer} inputs")
        drift, gradients = self._read(f"{layer} gradients")
        return Moments(mean, inputs, None if gradients is None or drift is None else gradients.addr_(drift, drift))

    def _add(self, key: str, x: Tensor) -> None:
        rows = x.detach().reshape(-1, x.shape[-1]).float()
        if not len(rows):
            return
        entry = self._sums.setdefault(key, {"file": len(self._sums), "width": rows.shape[1], "rows": 0})
        stored = self._map(entry, fresh=not entry["rows"])
        sums = stored.to(rows.device)
        # Chan's update keeps the sums centred: subtracting a large mean afterwards would leave only rounding error.
        seen, mean = entry["rows"], rows.mean(0)
        shift, share = mean - sums[-1], len(rows) / (seen + len(rows))
        add_lower_gram(sums[:-1], torch.cat([rows - mean, (seen * share) ** 0.5 * shift[None]]))
        sums[-1] += share * shift
        if not sums.is_cpu:
            stored.copy_(sums)
        entry["rows"] += len(rows)

    def _read(self, key: str) -> tuple[Tensor, Tensor] | tuple[None, None]:
        """The mean and the covariance."""
        if (entry := self._sums.get(key)) is None:
            return None, None
        sums = self._map(entry)
        return sums[-1].clone(), from_lower(sums[:-1]).div_(entry["rows"])

    def _map(self, entry: dict[str, int], *, fresh: bool = False) -> Tensor:
        """(width + 1, width): the lower triangle of the centred sum of squares, then the mean."""
        file, width = self.folder / f"{entry['file']}.f32", entry["width"]
        if fresh:  # Written out now, a full disk is an error here and not a crash inside a mapped page.
            file.write_bytes(bytes(4 * (width + 1) * width))
        elif not file.exists() or file.stat().st_size != 4 * (width + 1) * width:
            raise UserError(f"The statistics in {self.folder} are damaged. Delete that folder, and run again.")
        return torch.from_file(str(file), True, (width + 1) * width, dtype=torch.float32).view(width + 1, width)
