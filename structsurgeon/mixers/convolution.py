"""Causal convolution on the last axis."""

import torch
from torch import Tensor


def causal_convolution(taps: Tensor, x: Tensor, last: int | None = None) -> Tensor:
    """y[n] = sum_k taps[n - k] x[k], at all positions or at the `last` final ones. Leading axes broadcast."""
    length = x.shape[-1]
    taps = taps[..., :length]
    if last == 1:
        return (taps.flip(-1) * x[..., -taps.shape[-1] :]).sum(-1, keepdim=True)
    if not x.numel():  # The FFT refuses an empty batch.
        return x.clone()
    size = -(-(length + taps.shape[-1]) // 64) * 64  # Long enough not to wrap round, and rich in factors of two.
    y = torch.fft.irfft(torch.fft.rfft(taps, size) * torch.fft.rfft(x, size), size)
    return y[..., length - (last or length) : length]
