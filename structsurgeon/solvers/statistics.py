"""Second moments of each layer's inputs and of the gradients at its outputs.

The sums live in files, and only one is read at a time, so they add nothing to memory as a model gets deeper. While they
are collected they stay in memory if they are one block's, and on an accelerator that has room.
"""

import glob
import json
import os
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import psutil
import torch
from torch import Tensor

from ..errors import WorkLost
from ..kernels.linalg import add_gram, from_panels, panels_size
from .hessians import EmbeddingMoments, Moments

_ENERGY_FLOOR, _ENERGY_CAP = 0.1, 10.0  # A token's weight levels off past these multiples of the mean gradient energy.
INPUT_SIDES, LOOKUP_SIDES = ("inputs", "firsts"), ("lookups", "lookup-energies")
SIDES = (*INPUT_SIDES, "gradients", "head-energies", *LOOKUP_SIDES)
MOST_IN_MEMORY = 2**32  # bytes. A block of many experts can have more.
_MOST_FIRSTS = 128


class Statistics:
    """The moments of any number of layers, in `folder`. A layer that was never observed has none."""

    def __init__(self, folder: Path, *, weighted: bool = False) -> None:
        """`weighted` asks for observations through `add_weighted`, wherever a layer has a gradient."""
        self.folder, self.weighted = folder, weighted
        self._rows: Counter[str] = Counter()
        self._expected: set[str] = set()
        self._held: dict[str, Tensor] = {}
        self._in_memory = False
        self._diagonal: Collection[str] = ()
        self._readers: Collection[str] = ()  # of inputs that several layers read, the one that adds them

    def holds(self, layer: str, *, embedding: bool = False, sides: Sequence[str] = SIDES) -> bool:
        """A head is a layer to some cores and an embedding to others."""
        counts = self._counts(layer)
        whole = all(counts.get(side) == 0 or (side in counts and self._file(layer, side).exists()) for side in sides)
        return whole and counts.get("embedding") == embedding

    def reads(self, layer: str) -> str:
        """The layer under whose name its inputs are stored."""
        return self._counts(layer).get("reads", layer)

    def expect(self, layers: Iterable[str]) -> None:
        """These have been observed, so files of theirs that are missing are lost, and do not stand for no data."""
        self._expected.update(layers)

    @contextmanager
    def collecting(
        self,
        layers: Sequence[str],
        embeddings: Collection[str] = (),
        *,
        sides: Mapping[str, Sequence[str]] | None = None,
        diagonal: Collection[str] = (),
        reads: Mapping[str, str] | None = None,
        in_memory: bool = False,
    ) -> Iterator[None]:
        """The layers count as held only once this has ended well. Until then their sums are in scratch files.

        Args:
            layers: all that are observed.
            embeddings: those among them.
            sides: what is observed of a layer, if not all. Its other sides stay as they are.
            diagonal: layers of whose G only the diagonal is kept.
            reads: for a layer that reads the same inputs as others, the name that they share.
            in_memory: whether the sums can stay there.
        """
        self._in_memory, self._diagonal = in_memory, diagonal
        observed = {layer: (sides or {}).get(layer, SIDES) for layer in layers}
        names = {layer: (reads or {}).get(layer, layer) for layer in layers if "inputs" in observed[layer]}
        first_readers = {name: layer for layer, name in reversed(names.items())}
        self._readers = {*first_readers.values()}
        self.folder.mkdir(parents=True, exist_ok=True)
        scratch = [file for layer in layers for file in self.folder.glob(f"{glob.escape(layer)}.*.partial")]
        for file in scratch:  # Left by a run that was killed.
            if not psutil.pid_exists(int(file.suffixes[-2][1:])) or file.suffixes[-2] == f".{os.getpid()}":
                file.unlink()
        yield
        while self._held:
            self._write(*self._held.popitem())
        for layer in layers:
            counts, kind = self._counts(layer), {"embedding": layer in embeddings, "diagonal": layer in diagonal}
            counts = counts if kind.items() <= counts.items() else kind
            counts |= {"reads": names[layer]} if layer in names else {}
            for side in observed[layer]:
                name, adder = (names[layer], first_readers[names[layer]]) if side in INPUT_SIDES else (layer, layer)
                counts[side] = self._rows[key := f"{adder}.{side}"]
                if counts[side] and adder == layer:
                    with self._scratch(key).open("rb+") as written:
                        os.fsync(written.fileno())
                    self._scratch(key).replace(self.folder / f"{name}.{side}")
            self._scratch(f"{layer}.json").write_text(json.dumps(counts))
            self._scratch(f"{layer}.json").replace(self.folder / f"{layer}.json")
        self._rows.clear()

    def rows_seen(self, layer: str, side: str = "inputs") -> int:
        """For an embedding, the rows that were looked up count too."""
        counts = self._counts(layer)
        if counts.get("embedding"):
            return counts["lookups"] + counts["inputs" if side == "inputs" else "head-energies"]
        return counts.get(side, 0)

    def add_inputs(self, layer: str, x: Tensor) -> None:
        if layer in self._readers:
            self._add(f"{layer}.inputs", x)

    def add_gradients(self, layer: str, gradient: Tensor) -> None:
        (self._add_squares if layer in self._diagonal else self._add)(f"{layer}.gradients", gradient)

    def add_firsts(self, layer: str, x: Tensor) -> None:
        """Keeps the input at each sequence's first position. Of sequences that are laid end to end, only the first."""
        key = f"{layer}.firsts"
        if x.numel() and layer in self._readers and self._rows[key] < _MOST_FIRSTS:
            firsts = x.detach().reshape(len(x) if x.ndim > 2 else 1, -1, x.shape[-1])[
                : _MOST_FIRSTS - self._rows[key], 0
            ]
            with self._scratch(key).open("ab") as file:
                file.write(firsts.float().cpu().contiguous().numpy().data)
            self._rows[key] += len(firsts)

    def add_head_gradients(self, embedding: str, gradient: Tensor) -> None:
        """gradient: (..., rows). An embedding has too many rows for more than the diagonal of G."""
        self._add_squares(f"{embedding}.head-energies", gradient)

    def add_lookups(self, embedding: str, height: int, indices: Tensor, gradient: Tensor) -> None:
        """indices: (...), into `height` rows. gradient: (..., width), at the rows that they gave.

        A row has the same error wherever it is looked up, so its gradients add up before they are squared.
        """
        seen, places = indices.flatten().to(gradient.device).unique(return_inverse=True)
        rows = gradient.detach().reshape(-1, gradient.shape[-1]).float()
        sums = rows.new_zeros(len(seen), rows.shape[1])
        # Each of these adds in an order that varies from run to run on the other kind of device.
        sums = sums.index_add_(0, places, rows) if rows.is_cpu else sums.index_put_((places,), rows, accumulate=True)
        self._add(f"{embedding}.lookups", sums)
        energies = sums.new_zeros(height).index_put_((seen,), sums.square().sum(1))
        self._add_vector(f"{embedding}.lookup-energies", energies, len(seen))

    def add_weighted(self, layer: str, x: Tensor | None, gradient: Tensor) -> None:
        """Both sides, or with no `x` the gradients. A token's input counts for more where its gradient is large.

        The largest gradients are tempered: a few would otherwise make up most of G, which then fits no other data.
        """
        rows = gradient.detach().reshape(-1, gradient.shape[-1]).float()
        if not len(rows):
            return
        energy = (rows / rows.abs().max().clamp_min(1e-30)).square_().sum(1).add_(1e-12)
        energy /= energy.mean()
        tempered, importance = (energy + _ENERGY_FLOOR).rsqrt(), 1 + energy.clamp_max(_ENERGY_CAP)
        if x is not None:
            self._add(f"{layer}.inputs", x, importance / importance.mean())
        self.add_gradients(layer, rows * (tempered / (tempered * energy).mean()).sqrt()[:, None])

    def moments(self, layer: str, shape: Sequence[int]) -> Moments:
        """`shape` is the weight's (out, in)."""
        (rows, width), counts = shape, self._counts(layer)
        mean, inputs = self._read(layer, "inputs", width)
        if counts.get("embedding"):
            heads, lookups = (
                self._mapped(layer, side, rows).clone() if counts[side] else torch.zeros(rows).float()
                for side in ("head-energies", "lookup-energies")
            )
            products = self._uncentred(layer, "lookups", width)
            moments = EmbeddingMoments(
                heads, lookups, None if products is None else products.mul_(counts["lookups"]), counts["lookups"]
            )
            return Moments(mean, inputs, embedding=moments, input_tokens=counts["inputs"])
        firsts, tokens = None, counts.get("gradients", 0)
        if sequences := counts.get("firsts"):
            firsts = self._mapped(layer, "firsts", sequences * width).view(sequences, width).clone()
        is_diagonal = tokens and counts["diagonal"]
        gradients = self._mapped(layer, "gradients", rows) / tokens if is_diagonal else None
        gradients = self._uncentred(layer, "gradients", rows) if gradients is None else gradients
        return Moments(mean, inputs, gradients, firsts, tokens, input_tokens=counts.get("inputs", 0))

    def _counts(self, layer: str) -> dict[str, Any]:
        file = self.folder / f"{layer}.json"
        try:
            return json.loads(file.read_text())
        except (FileNotFoundError, ValueError):
            if layer in self._expected:
                raise WorkLost(f"{file} was missing or damaged.") from None
            return {}

    def _file(self, layer: str, side: str) -> Path:
        return self.folder / f"{self.reads(layer) if side in INPUT_SIDES else layer}.{side}"

    def _scratch(self, key: str) -> Path:
        return self.folder / f"{key}.{os.getpid()}.partial"

    def _add(self, key: str, x: Tensor, weights: Tensor | None = None) -> None:
        """A file holds the mean, then the centred sum of squares as panels. The rows' weights average 1."""
        rows = x.detach().reshape(-1, x.shape[-1]).float()
        if not len(rows):
            return
        seen, width = self._rows[key], rows.shape[1]
        mean = rows.mean(0) if weights is None else weights @ rows / len(rows)
        centred = rows.new_empty(len(rows) + 1, width)
        torch.sub(rows, mean, out=centred[:-1])
        if weights is not None:
            centred[:-1] *= weights.sqrt()[:, None]
        with self._sums(key, width + panels_size(width), rows.device) as sums:
            # Chan's update keeps the sums centred: subtracting a large mean afterwards would leave only rounding.
            shift, share = mean - sums[:width], len(rows) / (seen + len(rows))
            centred[-1] = (seen * share) ** 0.5 * shift
            add_gram(sums[width:], centred)
            sums[:width] += share * shift
        self._rows[key] += len(rows)

    def _add_squares(self, key: str, x: Tensor) -> None:
        rows = x.detach().reshape(-1, x.shape[-1])
        squares = rows.new_zeros(rows.shape[1], dtype=torch.float32)
        for chunk in rows.split(max(1, 2**18 // rows.shape[1])):
            squares += chunk.float().square().sum(0)
        self._add_vector(key, squares, len(rows))

    def _add_vector(self, key: str, vector: Tensor, count: int) -> None:
        if count:
            with self._sums(key, len(vector), vector.device) as sums:
                sums += vector
            self._rows[key] += count

    @contextmanager
    def _sums(self, key: str, size: int, device: torch.device) -> Iterator[Tensor]:
        """The sums so far, to be added to in place."""
        if not self._rows[key] and self._has_room(device, 4 * size):
            self._held[key] = torch.zeros(size, dtype=torch.float32, device=device)
        if key in self._held:
            yield self._held[key]
            return
        stored = torch.zeros(size, dtype=torch.float32)
        if self._rows[key]:
            with self._scratch(key).open("rb") as file:
                file.readinto(stored.numpy().data)
        yield (sums := stored.to(device))
        self._write(key, sums)

    def _write(self, key: str, sums: Tensor) -> None:
        self._scratch(key).touch()
        with self._scratch(key).open("rb+") as file:  # In place: to truncate a file costs more than to write it.
            file.write(sums.cpu().numpy().data)

    def _read(self, layer: str, side: str, width: int) -> tuple[Tensor, Tensor] | tuple[None, None]:
        """The mean and the covariance."""
        if not (rows := self._counts(layer).get(side)):
            return None, None
        sums = self._mapped(layer, side, width + panels_size(width))
        return sums[:width].clone(), from_panels(sums[width:], width).div_(rows)

    def _uncentred(self, layer: str, side: str, width: int) -> Tensor | None:
        mean, covariance = self._read(layer, side, width)
        return None if mean is None or covariance is None else covariance.addr_(mean, mean)

    def _mapped(self, layer: str, side: str, size: int) -> Tensor:
        file = self._file(layer, side)
        if not file.exists() or file.stat().st_size != 4 * size:
            file.unlink(missing_ok=True)
            raise WorkLost(f"{file} was missing or damaged.")
        return torch.from_file(str(file), size=size, dtype=torch.float32)

    def _has_room(self, device: torch.device, size: int) -> bool:
        """Half of an accelerator's memory is left to the model's passes. Apple's shares the CPU's."""
        if device.type in ("cpu", "mps"):
            return self._in_memory and size + sum(each.nbytes for each in self._held.values()) <= MOST_IN_MEMORY
        free, total = torch.accelerator.get_memory_info(device)
        return free - size > total / 2
