"""Everything that a killed run needs to go on, in one safetensors file that is replaced atomically."""

import dataclasses
import json
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file
from torch import Tensor
from torch.distributed.tensor import DTensor, distribute_tensor

from ..checkpoint.folder import write_tensors
from ..errors import UserError, explained

# In a run of version 1, all the data is read and tokenized whatever --max-steps is. Up to version 2, large data is
# read from its start, and the task is as `Task.outdate` leaves it.
STATE_VERSION = 3
_MOMENTS = ("exp_avg", "exp_avg_sq")


@dataclasses.dataclass
class Position:
    """How far a run has come."""

    run: str  # A digest of all that defines the run.
    step: int = 0
    tokens: int = 0
    seconds: float = 0.0
    evaluations: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    best: int = 0  # Which of the evaluations.
    scaler: dict[str, Any] | None = None
    version: int = STATE_VERSION


def read_position(file: Path) -> Position | None:
    if not file.exists():
        return None
    with _readable(file), safe_open(file, "pt") as tensors:
        saved = json.loads(tensors.metadata()["position"])
        if saved["version"] > STATE_VERSION:
            raise UserError(f"{file} has format version {saved['version']}. Upgrade structsurgeon to resume it.")
        return Position(**saved)


def _readable(file: Path) -> AbstractContextManager[None]:
    errors = OSError, SafetensorError, KeyError, TypeError, ValueError, RuntimeError
    return explained(f"{file} is damaged. Delete it to start again", *errors)


def snapshot(parameters: dict[str, Tensor], *, copy: bool = True) -> dict[str, Tensor]:
    """Whole tensors on the CPU. With sharded parameters, every process must call this."""
    whole = {name: value.full_tensor() if isinstance(value, DTensor) else value for name, value in parameters.items()}
    return {name: value.detach().to("cpu", copy=copy).contiguous() for name, value in whole.items()}


def gather_state(parameters: dict[str, Tensor], optimizer: Any, best: dict[str, Tensor]) -> dict[str, Tensor]:
    live = {f"value/{name}": value for name, value in parameters.items()}
    for name, value in parameters.items():
        live |= {f"{key}/{name}": tensor for key, tensor in optimizer.state.get(value, {}).items()}
    return snapshot(live, copy=False) | {f"best/{name}": value for name, value in best.items()}


def write_state(file: Path, position: Position, tensors: dict[str, Tensor]) -> None:
    write_tensors(file, tensors, {"position": json.dumps(dataclasses.asdict(position))}, file.with_suffix(".partial"))


@torch.no_grad()
def restore_state(file: Path, parameters: dict[str, Tensor], optimizer: Any) -> dict[str, Tensor]:
    """Load the parameters and the optimizer's moments, and return the best parameters so far."""
    with _readable(file):
        saved = load_file(file)
        for name, value in parameters.items():
            value.copy_(_placed_like(saved[f"value/{name}"], value))
            if f"step/{name}" in saved:
                moments = {key: _placed_like(saved[f"{key}/{name}"], value) for key in _MOMENTS}
                optimizer.state[value] = {"step": saved[f"step/{name}"].clone(), **moments}
        return {name: saved[f"best/{name}"].clone() for name in parameters}


def _placed_like(whole: Tensor, like: Tensor) -> Tensor:
    whole = whole.to(like.device, copy=True)
    return distribute_tensor(whole, like.device_mesh, like.placements) if isinstance(like, DTensor) else whole
