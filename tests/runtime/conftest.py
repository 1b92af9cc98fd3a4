from contextlib import contextmanager

import pytest
import torch

from structsurgeon.kernels.cpu.transformer import Transformer


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture
def plain(monkeypatch):
    """Within this, transformers' own blocks run."""

    @contextmanager
    def switched_off():
        with monkeypatch.context() as patch:
            patch.setenv("STRUCTSURGEON_FUSED", "0")
            patch.delattr(Transformer, "run")
            yield

    return switched_off


@pytest.fixture
def steps(monkeypatch):
    """The number of new tokens in each sequence, for each fused step so far."""
    lengths, run = [], Transformer.run
    monkeypatch.setattr(Transformer, "run", lambda self, x, *more: lengths.append(x.shape[1]) or run(self, x, *more))
    return lengths
