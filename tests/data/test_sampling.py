import pytest
import torch

from structsurgeon.data import sampling

from ..tiny import build

PLAIN = "gpt2", "llama", "qwen3", "neox", "opt", "falcon", "phi3", "bloom", "mpt", "mixtral"


@pytest.mark.parametrize("family", [*PLAIN, "mistral", "gemma3", "mamba", "rwkv"])
@pytest.mark.parametrize("prompt", [1, 4])
def test_samples_are_those_of_the_stock_cache(family, prompt):
    model, starts = build(family, initializer_range=0.3), torch.randint(2, 100, (3, prompt))
    assert (sampling._roomy_cache(model, starts, 12) is not None) == (family in PLAIN)
    torch.manual_seed(1)
    expected = sampling.generate(model, starts, 12 - prompt, draw=True)
    torch.manual_seed(1)
    assert torch.equal(sampling._sample(model, [starts], 12), expected)


def test_tokens_are_drawn_as_often_as_they_are_likely():
    likelihoods = torch.tensor([0, 0.5, 0.2, 0, 0.29, 0.01, 0])
    drawn = sampling._drawn(None, (likelihoods.log() + 7).repeat(40_000, 1)).argmax(1)
    assert drawn.unique().tolist() == [1, 2, 4, 5]
    torch.testing.assert_close(drawn.bincount(minlength=7) / len(drawn), likelihoods, atol=0.01, rtol=0)
