"""Measurements of a mixer, the same on every call. Those that need only its matrix also take a matrix."""

import copy

import torch
from torch import Tensor

from ..errors import UserError
from ..kernels.reference import widened
from .base import Mixer

__all__ = [
    "condition_number",
    "effective_rank",
    "involution_error",
    "minor_signs",
    "node_correlation",
    "random_target_error",
    "reconstruction_error",
    "sign_changes",
    "sign_variation",
    "singular_values",
    "spectral_norm",
]


def minor_signs(mixer: Mixer | Tensor, order: int, samples: int = 2000) -> dict[str, float]:
    """The fractions of sampled minors that are "negative", "zero" (to rounding) and "positive".

    Almost every minor of a banded matrix is zero, so rows are drawn close together, and columns where they are large.
    """
    matrix, generator = _matrix(mixer), _generator()
    if not 1 <= order <= min(matrix.shape):
        raise UserError(f"A {tuple(matrix.shape)} matrix has no minors of order {order}.")
    window = min(len(matrix), 3 * order)
    rows = torch.rand(samples, window, generator=generator).topk(order).indices.sort().values
    rows += torch.randint(len(matrix) - window + 1, (samples, 1), generator=generator)
    reach = matrix[rows].abs().sum(1) + 1e-30
    columns = torch.multinomial(reach, order, generator=generator).sort().values
    blocks = matrix[rows[:, :, None], columns[:, None, :]].double()
    minors = blocks.det() / blocks.norm(dim=2).prod(1).clamp_min(1e-300)
    signs = minors.sign() * (minors.abs() > 10 * order * torch.finfo(matrix.dtype).eps)
    return {name: float((signs == at - 1).double().mean()) for at, name in enumerate(("negative", "zero", "positive"))}


def singular_values(mixer: Mixer | Tensor) -> Tensor:
    """Largest first."""
    return torch.linalg.svdvals(_matrix(mixer))


def spectral_norm(mixer: Mixer | Tensor, iterations: int = 50) -> float:
    """The largest singular value, from below, by power iteration."""
    matrix = _matrix(mixer)
    v = torch.randn(matrix.shape[1], 8, generator=_generator()).to(matrix)
    for _ in range(iterations):
        v = torch.linalg.qr(matrix.T @ (matrix @ v)).Q
    return float(torch.linalg.matrix_norm(matrix @ v, 2))


def condition_number(mixer: Mixer | Tensor) -> float:
    spectrum = singular_values(mixer)
    return float(spectrum[0] / spectrum[-1])


def effective_rank(mixer: Mixer | Tensor) -> float:
    """The exponential of the entropy of the normalised singular values."""
    spectrum = singular_values(mixer)
    return float(torch.special.entr(spectrum / spectrum.sum()).sum().exp())


def node_correlation(mixer: Mixer | Tensor) -> float:
    """The mean absolute correlation between two different outputs, for white noise at the input."""
    unit = torch.nn.functional.normalize(_matrix(mixer), dim=1, eps=1e-30)
    return float((unit @ unit.T).abs().fill_diagonal_(0).sum()) / max(1, len(unit) * (len(unit) - 1))


def sign_changes(x: Tensor, negligible: float = 1e-6) -> Tensor:
    """The number of sign changes along the last axis, once the entries smaller than `negligible` are deleted."""
    signs = x.sign() * (x.abs() >= negligible)
    latest = (torch.arange(x.shape[-1], device=x.device) * (signs != 0)).cummax(-1).values
    held = signs.gather(-1, latest)
    return (held[..., 1:] * held[..., :-1] < 0).sum(-1)


@torch.no_grad()
def sign_variation(mixer: Mixer, x: Tensor | None = None) -> tuple[float, float]:
    """The median number of sign changes before and after the mixer, on `x` or on white noise."""
    x = _noise(mixer, 1000) if x is None else x
    return float(sign_changes(x).median()), float(sign_changes(mixer(x)).median())


@torch.no_grad()
def involution_error(mixer: Mixer) -> float:
    """||T T - I||_F / width."""
    identity = torch.eye(mixer.width).to(next(mixer.parameters()))
    return float(widened(mixer(mixer(identity)) - identity).norm()) / mixer.width


@torch.no_grad()
def reconstruction_error(mixer: Mixer, x: Tensor | None = None) -> float:
    """||T T x - x|| / ||x||, on `x` or on white noise."""
    x = _noise(mixer, 64) if x is None else x
    return float(widened(mixer(mixer(x)) - x).norm() / widened(x).norm())


def random_target_error(mixer: Mixer, steps: int = 30) -> float:
    """The relative error of a copy of the mixer, at its best scale, after Adam has fitted it to a Gaussian matrix."""
    fitted, generator = copy.deepcopy(mixer).cpu().float().requires_grad_(), _generator()
    target = torch.randn(mixer.width, mixer.width, generator=generator)
    optimizer = torch.optim.Adam(fitted.parameters(), lr=0.05)
    with torch.enable_grad():
        for _ in range(steps):
            x = torch.randn(64, mixer.width, generator=generator)
            optimizer.zero_grad()
            (-torch.cosine_similarity(fitted(x).flatten(), (x @ target.T).flatten(), 0)).backward()
            optimizer.step()
    cosine = torch.cosine_similarity(_matrix(fitted).flatten().double(), target.flatten().double(), 0)
    return float((1 - cosine**2).clamp_min(0).sqrt())


@torch.no_grad()
def _matrix(mixer: Mixer | Tensor) -> Tensor:
    if isinstance(mixer, Mixer):
        half = next(mixer.parameters()).element_size() < 4
        mixer = (copy.deepcopy(mixer).float() if half else mixer).to_dense()
    return widened(mixer.detach()).cpu()


def _noise(mixer: Mixer, rows: int) -> Tensor:
    return torch.randn(rows, mixer.width, generator=_generator()).to(next(mixer.parameters()))


def _generator() -> torch.Generator:
    return torch.Generator().manual_seed(0)
