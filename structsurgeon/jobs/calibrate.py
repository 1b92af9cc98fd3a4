"""Run a model on calibration batches, and record the statistics of the layers to be replaced."""

import functools
import hashlib
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ..checkpoint.folder import require_space
from ..data.calibration import Calibration
from ..data.tasks import Batch, Outputs, Task
from ..errors import UserError
from ..fitting.statistics import Statistics
from ..progress import progress
from ..surgery.walk import Projection

_CACHE_VERSION = 1  # Raise it whenever the statistics change their meaning or their layout.


@contextmanager
def calibrated(
    model: PreTrainedModel, projections: Sequence[Projection], calibration: Calibration, seed: int, cache: Path | None
) -> Iterator[Statistics]:
    """The layers' statistics: in a temporary folder, or kept in `cache` for the same weights, data and seed."""
    task, split = calibration.task, calibration.fitting
    with tempfile.TemporaryDirectory(prefix="structsurgeon-", dir=cache) as scratch:
        statistics = Statistics(Path(scratch))
        if task is not None and split is not None:
            kept = None if cache is None else cache / _fingerprint(model, projections, split.batches, seed)
            if kept is None or not Statistics(kept).finished:
                needed = sum(4 * width**2 for projection in projections for width in projection.weight.shape)
                require_space(Path(scratch), needed, "calibration (set TMPDIR or --cache to move it)")
                _collect(model, projections, task, split.batches, statistics)
                if kept is not None and not kept.exists():
                    Path(scratch).rename(kept)
            if kept is not None:
                statistics = Statistics(kept)
        yield statistics


def _collect(
    model: PreTrainedModel, projections: Sequence[Projection], task: Task, batches: list[Batch], statistics: Statistics
) -> None:
    anchor = torch.zeros((), requires_grad=True)  # The weights are frozen, so the backward pass runs to this.

    def observe(name: str, module: nn.Module, inputs: tuple[Any, ...], output: Tensor) -> Tensor:
        statistics.add_inputs(name, inputs[0])
        if not output.requires_grad:
            output = output + anchor
        if output.requires_grad:  # It still does not where the model itself switches gradients off.
            output.register_hook(functools.partial(statistics.add_gradients, name))
        return output

    with (
        ExitStack() as hooks,
        torch.enable_grad(),
        progress("Calibrating", sum(batch.tokens for batch in batches)) as bar,
    ):
        for projection in projections:
            hooks.enter_context(projection.module.register_forward_hook(functools.partial(observe, projection.name)))
        for batch in batches:
            outputs = task.run(model, batch)
            if not outputs.rows.detach().sum().isfinite():
                raise UserError("The original model's outputs are not finite on the calibration data.")
            if outputs.rows.requires_grad:
                outputs.rows.backward(_probe(outputs))
            del outputs
            bar.update(batch.tokens)
    statistics.finish()


def _probe(outputs: Outputs) -> Tensor:
    """A random gradient at the outputs whose covariance is the curvature of the divergence from the original.

    For logits that is `diag(p) - p p^T`, as for a label drawn from p. Random signs on every class give the same
    mean with less noise, since a confident prediction no longer counts only on its rare misses.
    """
    rows = outputs.rows.detach()
    probe = torch.empty_like(rows)
    step = max(1, 2**21 // rows.shape[1])
    for start in range(0, len(rows), step):
        chunk = rows[start : start + step].float()
        signs = torch.empty_like(chunk, dtype=torch.int8).bernoulli_() * 2 - 1
        if outputs.are_logits:
            p = chunk.softmax(-1)
            signs = p.sqrt() * signs
            signs -= p * signs.sum(-1, keepdim=True)
        probe[start : start + step] = signs
    return probe


def _fingerprint(model: PreTrainedModel, projections: Sequence[Projection], batches: list[Batch], seed: int) -> str:
    names = [projection.name for projection in projections]
    digest = hashlib.sha256(repr((_CACHE_VERSION, seed, names, model.config.to_json_string())).encode())
    for tensor in (*model.state_dict().values(), *(ids for batch in batches for ids in batch.inputs.values())):
        digest.update(tensor.detach().cpu().flatten().view(torch.uint8).numpy().data)
    for file in (file for batch in batches for file in batch.images):
        digest.update(Path(file).read_bytes())
    return digest.hexdigest()[:16]
