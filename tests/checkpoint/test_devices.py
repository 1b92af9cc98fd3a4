"""Sharding and offloading work, or are refused at loading."""

import copy

import pytest
import torch
import transformers
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.fsdp import fully_shard
from transformers.distributed import DistributedConfig

import structsurgeon
from structsurgeon import StructuredLinear, UserError

from ..tiny import build, outputs, same_weights, shake

load = transformers.AutoModelForCausalLM.from_pretrained


@pytest.fixture(scope="module", params=["trellis", "low-bit", "sparse"])
def folder(request, tmp_path_factory):
    structsurgeon.convert(model := build("gpt2"), core=request.param, effort="fast")
    model.save_pretrained(folder := tmp_path_factory.mktemp(request.param))
    return folder


@pytest.mark.parametrize("option", ["tp_size", "fsdp_size", "dp_replicate_size"])
def test_transformers_own_sharding_is_refused(folder, option, monkeypatch):
    monkeypatch.setattr("transformers.distributed.mixin.initialize_distributed_mesh", lambda config: (None, None))
    with pytest.raises(UserError, match=f"cannot be loaded with {option}=2"):
        load(folder, distributed_config=DistributedConfig(**{option: 2}))
    assert same_weights(load(folder, distributed_config=DistributedConfig(**{option: 1})), load(folder))


def test_an_offloaded_block_holds_nothing_and_runs_and_saves(folder, tmp_path, float_activations):
    places = dict.fromkeys(["lm_head", *(f"transformer.{name}" for name in ("wte", "wpe", "ln_f", "h.0"))], "cpu")
    model, whole = load(folder, device_map=places | {"transformer.h.1": "disk"}, offload_folder=tmp_path), load(folder)
    for _ in range(2):
        torch.testing.assert_close(outputs(model), outputs(whole))
        assert all(tensor.is_meta for tensor in model.transformer.h[1].state_dict().values())
    assert dict(model.named_buffers()).keys() == dict(whole.named_buffers()).keys()
    model.save_pretrained(tmp_path / "again")
    assert same_weights(load(tmp_path / "again"), whole)


def test_the_given_tensors_are_saved(folder, tmp_path):
    model, other = load(folder), shake(load(folder))
    core = other.transformer.h[0].mlp.c_fc.core
    if hasattr(core, "codes"):
        core.codes = core.codes.flip(0)
    model.save_pretrained(tmp_path, state_dict=other.state_dict())
    assert same_weights(load(tmp_path), other)
    with pytest.raises(UserError, match="not of this converted model"):
        model.save_pretrained(tmp_path, state_dict=build("gpt2").state_dict())
    assert same_weights(load(tmp_path), other)
    model.save_pretrained(tmp_path)
    assert same_weights(load(tmp_path), model)


def test_a_model_under_fsdp_saves_its_gathered_tensors(folder, tmp_path):
    model = shake(load(folder))
    whole, blocks = copy.deepcopy(model), model.transformer.h
    blocks[0] = checkpoint_wrapper(blocks[0])
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        for module in (*(each for each in blocks[1].modules() if type(each) is StructuredLinear), *blocks, model):
            fully_shard(module)
        with pytest.raises(UserError, match="get_state_dict"):
            model.save_pretrained(tmp_path)
        gathered = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))
        model.save_pretrained(tmp_path, state_dict=gathered)
    finally:
        torch.distributed.destroy_process_group()
    assert same_weights(load(tmp_path), whole)
