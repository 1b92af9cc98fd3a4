import pytest
import torch

from structsurgeon.data import sampling

from .tiny import build

PLAIN = "gpt2", "llama", "qwen3", "neox", "opt", "falcon", "phi3", "bloom", "mpt", "mixtral"


@pytest.mark.parametrize("family", [*PLAIN, "mistral", "gemma3", "mamba", "rwkv"])
@pytest.mark.parametrize("prompt", [1, 4])
def test_samples_are_those_of_the_stock_cache(family, prompt):
    model, starts = build(family, initializer_range=0.3), torch.randint(2, 100, (3, prompt))
    assert (sampling._roomy_cache(model, starts, 12) is not None) == (family in PLAIN)
    torch.manual_seed(1)
    expected = sampling.generate(model, starts, 12 - prompt, do_sample=True, top_k=0)
    torch.manual_seed(1)
    assert torch.equal(sampling._sample(model, [starts], 12), expected)
