import functools

import pytest
import torch

from structsurgeon.data import sampling
from structsurgeon.data.tasks import task_for
from structsurgeon.pipeline.cache import Cache

from ..tiny import build

PLAIN = "gpt2", "llama", "qwen3", "neox", "opt", "falcon", "phi3", "bloom", "mpt", "mixtral"


@pytest.mark.parametrize("family", [*PLAIN, "mistral", "gemma3", "mamba", "rwkv"])
@pytest.mark.parametrize("prompt", [1, 4])
def test_samples_are_those_of_the_stock_cache(family, prompt):
    model, starts = build(family, initializer_range=0.3), torch.randint(2, 100, (3, prompt))
    assert (sampling._roomy_cache(model, starts, 12) is not None) == (family in PLAIN)

    def choose(ids, scores):
        drawn = sampling._drawn(scores)
        return torch.eye(scores.shape[1])[starts[:, ids.shape[1]]] if ids.shape[1] < prompt else drawn

    torch.manual_seed(1)
    expected = sampling.generate(model, starts[:, :1], 11, choose=choose)
    assert torch.equal(sampling._sample(model, starts, 12, 1, bool), expected)
    assert torch.equal(expected[:, :prompt], starts)


def test_samples_with_and_without_an_opening_are_drawn_side_by_side():
    openings = torch.tensor([[0, sampling._FREE, sampling._FREE]] * 8 + [[5, 6, 7]])
    samples = sampling._sample(build("llama"), openings, 6, 0, bool)
    assert samples[-1, :3].tolist() == [5, 6, 7] and len(samples[:-1, 1].unique()) > 4 and samples.min() >= 0


def test_the_cache_is_sized_by_its_own_heads():
    model = build("qwen3", head_dim=16)
    layers = model(torch.zeros(1, 1, dtype=torch.int64)).past_key_values.layers
    assert sampling.cache_bytes(model) == sum(layer.keys.nbytes + layer.values.nbytes for layer in layers)


def test_a_killed_sampler_draws_only_the_groups_that_it_lacks(tokenizer, tmp_path, monkeypatch):
    model, sample, seeds = build("gpt2"), sampling._sample, []
    monkeypatch.setattr(sampling, "sequences_at_once", lambda *_: 2)
    monkeypatch.setattr(sampling, "_sample", lambda *given: seeds.append(given[3]) or sample(*given))

    def drawn():
        torch.manual_seed(0)
        memoize = functools.partial(Cache(tmp_path).memoized, "")
        return sampling.sample_batches(model, task_for(model, tokenizer), 6 * 64, memoize=memoize)[0][0].inputs

    first = drawn()["input_ids"]
    next(tmp_path.glob("samples-*")).unlink()
    assert torch.equal(drawn()["input_ids"], first) and len(seeds) == 4 and len(first.unique(dim=0)) == 6


def test_tokens_are_drawn_as_often_as_they_are_likely():
    likelihoods = torch.tensor([0, 0.5, 0.2, 0, 0.29, 0.01, 0])
    drawn = sampling._drawn((likelihoods.log() + 7).repeat(40_000, 1)).argmax(1)
    assert drawn.unique().tolist() == [1, 2, 4, 5]
    torch.testing.assert_close(drawn.bincount(minlength=7) / len(drawn), likelihoods, atol=0.01, rtol=0)
