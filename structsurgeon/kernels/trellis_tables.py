"""Provisional tables of the trellis code: shuffled normal quantiles that obey the bounds."""

import torch

_normal = torch.special.ndtri((torch.arange(16) + 0.5) / 16)
_unit, _random = (_normal - _normal[0]) / (2 * _normal[-1]), torch.Generator().manual_seed(0)
TABLES = torch.zeros(17, 3, 16, dtype=torch.uint8)
for _q in range(2, 13):
    for _k, _top in enumerate((43, 42, 42) if _q <= 10 else (85, 85, 85)):
        TABLES[_q, _k] = (_unit * _top).round()[torch.randperm(16, generator=_random)]
TABLES[16, 0], TABLES[16, 1] = torch.arange(16), 16 * torch.arange(16)
