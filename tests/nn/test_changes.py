"""A change to a converted model takes effect, or raises with the remedy."""

import copy
import operator

import pytest
import torch
import transformers
from torch import nn

import structsurgeon
from structsurgeon import UserError

from ..tiny import build, outputs

WRITES = {
    "an entry": lambda weight: operator.setitem(weight, 1, 0.0),
    "its data": lambda weight: operator.setitem(weight.data, 1, 0.0),
    "new data": lambda weight: setattr(weight, "data", torch.zeros(weight.shape)),
    "a row": lambda weight: weight[1].zero_(),
    "a row by a tensor": lambda weight: weight[torch.tensor(1)].zero_(),
    "a view of a view": lambda weight: weight.detach().transpose(0, 1)[:2].mul_(2),
    "a part": lambda weight: weight.chunk(2)[1].fill_(1),
    "an operator": lambda weight: operator.iadd(weight.data, 1),
    "an initializer": nn.init.normal_,
    "another initializer": nn.init.xavier_uniform_,
    "out": lambda weight: torch.neg(torch.ones(weight.shape), out=weight),
    "inplace": lambda weight: nn.functional.relu(weight, inplace=True),
    "a list": lambda weight: torch._foreach_mul_([weight], 2),
}


@pytest.fixture(scope="module", params=["trellis", "low-bit", "sparse"])
def converted(request):
    structsurgeon.convert(model := build("gpt2", num_hidden_layers=1), core=request.param, effort="fast")
    return model


@pytest.fixture(scope="module")
def layers(converted):
    """A projection, and a convolution, an embedding and a head."""
    structsurgeon.convert(images := build("vit", num_hidden_layers=1), bits=6, targets="convolutions", effort="fast")
    tied = [each for each in (converted.transformer.wte, converted.lm_head) if hasattr(each, "table")]
    return [converted.transformer.h[0].mlp.c_fc, images.vit.embeddings.patch_embeddings.projection, *tied]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_write_into_a_weight_raises(layers, mode):
    for layer in layers:
        for write in WRITES.values():
            with mode(), pytest.raises(UserError, match="--exclude"):
                write(layer.weight)
        with pytest.raises(UserError, match="--exclude"):
            layer.weight = nn.Parameter(torch.zeros(layer.weight.shape))
        with pytest.raises(ValueError, match="read-only"):
            layer.weight.detach().numpy()[0] = 0


@torch.no_grad()
def test_what_is_computed_from_a_weight_is_ones_own(layers):
    for weight in (layer.weight for layer in layers):
        target = torch.empty(weight.shape).copy_(weight)
        for own in (target, weight.clone(), weight.data * 1, weight[torch.arange(len(target))], weight.double()):
            assert type(own) is torch.Tensor and torch.allclose(own.float(), weight, atol=1e-6)
            own.zero_()


def test_freezing_a_weight_freezes_its_parameters(layers):
    for layer in map(copy.deepcopy, layers):
        layer.weight.requires_grad = False
        assert all(each is getattr(layer, "bias", None) for each in layer.parameters() if each.requires_grad)
        assert not layer.weight.requires_grad and layer.weight.requires_grad_().requires_grad


def test_an_initializer_that_writes_does_not_stop_loading(converted, tmp_path, monkeypatch):
    def initialize(model, module):
        if hasattr(module, "c_fc"):
            module.c_fc.weight.data.normal_().mul_(2)

    converted.save_pretrained(tmp_path)
    monkeypatch.setattr(transformers.GPT2PreTrainedModel, "_init_weights", initialize)
    assert torch.equal(outputs(type(converted).from_pretrained(tmp_path)), outputs(converted))


@pytest.mark.parametrize("place", ["transformer.wte", "lm_head"])
def test_a_replaced_embedding_or_head_is_saved_as_it_runs(run, converted, place, float_activations):
    model = copy.deepcopy(converted)
    model.set_submodule(place, nn.Linear(32, 120, bias=False) if place == "lm_head" else nn.Embedding(120, 32))
    model.save_pretrained("changed")
    run("export", "changed", "--out", "dense")
    for folder in ("changed", "dense"):
        torch.testing.assert_close(outputs(type(model).from_pretrained(folder)), outputs(model), atol=1e-4, rtol=0)


@pytest.mark.parametrize("family", ["gpt2", "t5", "llama"])
def test_only_an_untied_quantized_embedding_is_replaced_through_the_setter(family, tmp_path):
    structsurgeon.convert(model := build(family), effort="fast")
    new, before = nn.Embedding(120, 32), outputs(model)
    if family == "llama":
        model.set_input_embeddings(new)
        model.save_pretrained(tmp_path)
        assert torch.equal(outputs(type(model).from_pretrained(tmp_path)), outputs(model))
        assert not torch.equal(outputs(model), before)
        return
    for part in (model, model.get_encoder() if family == "t5" else model.transformer):
        with pytest.raises(UserError, match="--exclude embeddings"):
            part.set_input_embeddings(new)
    model.set_input_embeddings(model.get_input_embeddings())
    assert torch.equal(outputs(model), before)


def test_fused_experts_cannot_be_assigned():
    structsurgeon.convert(model := build("mixtral", num_hidden_layers=1), "none", bits=6, effort="fast")
    for name in ("gate_up_proj", "down_proj", "down_proj_bias"):
        with pytest.raises(UserError, match="--exclude"):
            setattr(model.model.layers[0].mlp.experts, name, nn.Parameter(torch.ones(4, 32, 48)))


@torch.no_grad()
def test_a_convolution_takes_a_new_bias(layers):
    convolution, pixels, shift = copy.deepcopy(layers[1]), torch.randn(1, 3, 16, 16), torch.randn(32)
    before = convolution(pixels)
    convolution.bias = nn.Parameter(convolution.bias + shift)
    torch.testing.assert_close(convolution(pixels), before + shift[:, None, None])
