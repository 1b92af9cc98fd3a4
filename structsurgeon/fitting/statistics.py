"""Second moments of each layer's inputs and of the gradients at its outputs.

The sums live in files, and only one is read at a time, so they add nothing to memory as a model gets deeper.
"""

import glob
import json
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import psutil
import torch
from torch import Tensor

from ..cores.base import Problem
from ..errors import UserError
from ..linalg import add_gram, from_panels, panels_size

_INPUT_DAMPING, _GRADIENT_DAMPING = 0.01, 0.1
_FAINT, _LOUD = 0.1, 10.0  # A token's gradient energy, over the mean, below and above which its weights level off.
_SIDES = ("inputs", "gradients")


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
    """The moments of any number of layers, in `folder`. A layer that was never observed has none."""

    def __init__(self, folder: Path, *, weighted: bool = False) -> None:
        """`weighted` asks for observations through `add_weighted`, wherever a layer has a gradient."""
        self.folder, self.weighted = folder, weighted
        self._rows: Counter[str] = Counter()

    def holds(self, layer: str) -> bool:
        return (self.folder / f"{layer}.json").exists()

    @contextmanager
    def collecting(self, layers: Sequence[str]) -> Iterator[None]:
        """The layers count as held only once this has ended well. Until then their sums are in scratch files."""
        scratch = [file for layer in layers for file in self.folder.glob(f"{glob.escape(layer)}.*.partial")]
        for file in scratch:  # Left by a run that was killed.
            if not psutil.pid_exists(int(file.suffixes[-2][1:])) or file.suffixes[-2] == f".{os.getpid()}":
                file.unlink()
        yield
        for layer in layers:
            rows = {side: self._rows.pop(f"{layer}.{side}", 0) for side in _SIDES}
            for side in filter(rows.get, _SIDES):
                with self._scratch(f"{layer}.{side}").open("rb+") as written:
                    os.fsync(written.fileno())
                self._scratch(f"{layer}.{side}").replace(self.folder / f"{layer}.{side}")
            self._scratch(f"{layer}.json").write_text(json.dumps(rows))
            self._scratch(f"{layer}.json").replace(self.folder / f"{layer}.json")

    def rows_seen(self, layer: str, side: str = "inputs") -> int:
        return json.loads((self.folder / f"{layer}.json").read_text())[side] if self.holds(layer) else 0

    def add_inputs(self, layer: str, x: Tensor) -> None:
        self._add(f"{layer}.inputs", x)

    def add_gradients(self, layer: str, gradient: Tensor) -> None:
        self._add(f"{layer}.gradients", gradient)

    def add_weighted(self, layer: str, x: Tensor, gradient: Tensor) -> None:
        """Both sides. A token's input counts for more where its gradient is large, and the largest gradients are
        tempered: a few tokens would otherwise make up most of G, which then fits no other data."""
        rows = gradient.detach().reshape(-1, gradient.shape[-1]).float()
        if not len(rows):
            return
        energy = (rows / rows.abs().max().clamp_min(1e-30)).square_().sum(1).add_(1e-12)
        energy /= energy.mean()
        tempered, importance = (energy + _FAINT).rsqrt(), 1 + energy.clamp_max(_LOUD)
        self._add(f"{layer}.inputs", x, importance / importance.mean())
        self.add_gradients(layer, rows * (tempered / (tempered * energy).mean()).sqrt()[:, None])

    def moments(self, layer: str, shape: Sequence[int]) -> Moments:
        """`shape` is the weight's (out, in)."""
        mean, inputs = self._read(layer, "inputs", shape[1])
        drift, gradients = self._read(layer, "gradients", shape[0])
        return Moments(mean, inputs, None if gradients is None or drift is None else gradients.addr_(drift, drift))

    def _scratch(self, key: str) -> Path:
        return self.folder / f"{key}.{os.getpid()}.partial"

    def _add(self, key: str, x: Tensor, weights: Tensor | None = None) -> None:
        """A file holds the mean, then the centred sum of squares as panels. The rows' weights average 1."""
        rows = x.detach().reshape(-1, x.shape[-1]).float()
        if not len(rows):
            return
        seen, width = self._rows[key], rows.shape[1]
        mean = rows.mean(0) if weights is None else weights @ rows / len(rows)
        centred = rows - mean if weights is None else (rows - mean).mul_(weights.sqrt()[:, None])
        stored = torch.zeros(width + panels_size(width))
        with self._scratch(key).open("rb+" if seen else "wb+") as file:
            file.readinto(stored.numpy().data)
            sums = stored.to(rows.device)
            # Chan's update keeps the sums centred: subtracting a large mean afterwards would leave only rounding.
            shift, share = mean - sums[:width], len(rows) / (seen + len(rows))
            add_gram(sums[width:], torch.cat([centred, (seen * share) ** 0.5 * shift[None]]))
            sums[:width] += share * shift
            file.seek(0)
            file.write(sums.cpu().numpy().data)
        self._rows[key] += len(rows)

    def _read(self, layer: str, side: str, width: int) -> tuple[Tensor, Tensor] | tuple[None, None]:
        """The mean and the covariance."""
        if not (rows := self.rows_seen(layer, side)):
            return None, None
        file, size = self.folder / f"{layer}.{side}", width + panels_size(width)
        if not file.exists() or file.stat().st_size != 4 * size:
            raise UserError(f"The statistics in {self.folder} are damaged. Delete that folder, and run again.")
        sums = torch.from_file(str(file), size=size, dtype=torch.float32)
        return sums[:width].clone(), from_panels(sums[width:], width).div_(rows)
