"""What the fused step cannot know takes the plain path, and no change to the model or its cache goes unseen."""

import copy
import gc
import pickle
import weakref
from types import SimpleNamespace

import peft
import pytest
import torch
from torch import nn
from torch.testing import assert_close
from transformers import DynamicCache, StaticCache
from transformers.models.llama import modeling_llama

from structsurgeon.kernels.cpu.transformer import Transformer
from structsurgeon.runtime.forward import why_not_fused
from structsurgeon.runtime.snapshot import Snapshot

from .models import converted, padded

pytestmark = pytest.mark.usefixtures("float_activations")
CLOSE = {"atol": 2e-4, "rtol": 1e-4}


def last(model):
    return model.model.layers[-1]


def adapt(model):
    config = peft.LoraConfig(target_modules=["down_proj"], init_lora_weights=False)
    peft.inject_adapter_in_model(config, model).eval()


def swap_data(tensor):
    tensor.data = 2 * tensor.data


STAYS_FUSED = {
    "a weight in place": lambda model: last(model).input_layernorm.weight.mul_(2),
    "one sibling's scales": lambda model: model.model.layers[0].self_attn.k_proj.core.column_scales[3].mul_(9),
    "a weight's data": lambda model: swap_data(last(model).mlp.up_proj.core.column_scales),
    "a parameter": lambda model: setattr(model.model.norm, "weight", nn.Parameter(torch.randn(64))),
    "a new bias": lambda model: setattr(last(model).self_attn.o_proj, "bias", nn.Parameter(torch.randn(64))),
    "a layer": lambda model: setattr(last(model), "mlp", copy.deepcopy(model.model.layers[0].mlp)),
    "the scaling": lambda model: setattr(last(model).self_attn, "scaling", 0.01),
    "an activation": lambda model: setattr(last(model).mlp, "act_fn", nn.ReLU()),
}
GOES_PLAIN = {
    "a hook": lambda model: last(model).mlp.register_forward_hook(lambda *given: 2 * given[2]),
    "a hook on a core": lambda model: last(model).mlp.up_proj.core.register_forward_pre_hook(lambda _, x: 2 * x[0]),
    "another forward": lambda model: setattr(last(model).mlp, "forward", lambda x: x),
    "a dense layer": lambda model: setattr(last(model).mlp, "up_proj", nn.Linear(64, 80).eval()),
    "another MLP": lambda model: setattr(last(model), "mlp", nn.Identity().eval()),
    "another norm": lambda model: setattr(last(model), "input_layernorm", nn.Tanh().eval()),
    "another activation": lambda model: setattr(last(model).mlp, "act_fn", nn.Tanh().eval()),
    "an adapter": adapt,
    "a merged adapter": lambda model: last(model).mlp.up_proj.add_low_rank(torch.randn(80, 2), torch.randn(2, 64)),
    "fewer blocks": lambda model: setattr(model.config, "num_hidden_layers", 1),
    "both directions": lambda model: setattr(model.config, "is_causal", False),
}


@pytest.mark.parametrize("change", [*STAYS_FUSED, *GOES_PLAIN])
def test_a_change_after_the_first_call_is_seen(change, plain):
    model, (ids, _) = converted("llama"), padded(9)
    before = model(ids).logits
    (STAYS_FUSED | GOES_PLAIN)[change](model)
    model.eval()
    found = model(ids).logits
    assert (why_not_fused(model) is None) == (change in STAYS_FUSED) and (found - before).abs().max() > 0.01
    with plain():
        assert_close(found, model(ids).logits, **CLOSE)


@pytest.mark.parametrize("through", ["logits_processor", "streamer", "hook"])
def test_a_hook_that_a_callback_adds_in_the_middle_of_generate_is_called(through, steps):
    model, calls, seen = converted("llama"), [], []

    def call_back(*given):
        calls.append(None)
        if len(calls) == 3:
            model.model.layers[0].mlp.register_forward_hook(lambda *_: seen.append(None))
        return given[1] if through == "logits_processor" else None

    options = {"logits_processor": [call_back], "streamer": SimpleNamespace(put=call_back, end=list)}
    if through == "hook":
        model.lm_head.register_forward_hook(call_back)
    chosen = {name: each for name, each in options.items() if name == through}
    model.generate(torch.tensor([[5, 6]]), max_new_tokens=6, min_new_tokens=6, **chosen)
    assert len(seen) >= 3 and len(steps[1:]) + len(seen) == 6


def test_a_plain_generate_checks_the_model_once_and_the_next_call_checks_again(monkeypatch):
    model, checks, holds = converted("llama"), [], Snapshot.holds
    assert why_not_fused(model) is None
    monkeypatch.setattr(Snapshot, "holds", lambda self: checks.append(None) or holds(self))
    model.generate(torch.tensor([[5, 6]]), max_new_tokens=6, min_new_tokens=6)
    assert len(checks) == 1
    model.model.layers[0].mlp.register_forward_hook(lambda *_: None)
    assert "has a hook" in why_not_fused(model)


def test_generate_with_a_tokenizer_as_transformers_serve_calls_it_is_fused(tokenizer, steps):
    converted("llama").generate(torch.tensor([[5, 6]]), max_new_tokens=3, min_new_tokens=3, tokenizer=tokenizer)
    assert steps[1:] == [2, 1, 1]


def test_it_is_fused_again_once_the_cause_is_gone(steps):
    model, (ids, _) = converted("gpt2"), padded(9)
    with model.transformer.wpe.register_forward_hook(lambda *_: None):
        assert why_not_fused(model) == "wpe has a hook"
    model.transformer.h[1].mlp.dropout.train()
    assert "training" in why_not_fused(model)
    assert len(model.eval()(ids, output_hidden_states=True).hidden_states) == 3 and not steps
    assert why_not_fused(model) is None


def test_calls_that_need_the_plain_path(steps):
    model, (ids, mask) = converted("llama"), padded(6)
    assert why_not_fused(model) is None and steps.pop()
    model(ids, attention_mask=torch.ones(1, 1, 6, 6, dtype=torch.bool))
    model(ids, position_ids=torch.arange(6)[None] % 3, use_cache=False)
    model(ids, cache=StaticCache(model.config, 16))
    model(ids, is_causal=False)
    with torch.autocast("cpu"):
        model(ids)
    with torch.enable_grad():
        model(ids, labels=ids).loss.backward()
    model.set_attn_implementation("eager")
    assert len(model(ids, attention_mask=mask, output_attentions=True).attentions) == 2
    assert not steps and last(model).input_layernorm.weight.grad.any()
    with pytest.raises(ValueError, match="exactly one"):
        model.model()


def test_a_model_that_computes_something_else_is_found_out(monkeypatch, caplog):
    monkeypatch.setattr(modeling_llama, "rotate_half", lambda x: 3 * x.flip(-1))
    assert "different results" in why_not_fused(converted("llama")) and "slower plain path" in caplog.text


def test_noise_at_the_attention_sink_is_not_taken_for_a_difference(monkeypatch):
    """The plain path of SmolLM2-1.7B in bfloat16 is 30 to 80% off there."""
    run = Transformer.run
    monkeypatch.setattr(Transformer, "run", lambda *given: run(*given).index_fill(1, torch.tensor(0), 0))
    assert why_not_fused(converted("llama")) is None


def test_a_function_that_is_replaced_later_is_seen(monkeypatch):
    model, (ids, _) = converted("llama"), padded(4)
    assert why_not_fused(model) is None and "of its own" in why_not_fused(model, so_far=True)
    before = model(ids).logits
    assert why_not_fused(model, so_far=True) is None
    monkeypatch.setattr(modeling_llama.LlamaMLP, "forward", lambda self, x: x)
    assert not torch.allclose(model(ids).logits, before) and "replaced" in why_not_fused(model)


def test_a_model_with_no_embeddings_and_a_replica_run():
    model, hidden = converted("llama").model, torch.randn(1, 3, 64)
    expected = model(inputs_embeds=hidden)[0]
    model.embed_tokens = None
    assert_close(model(inputs_embeds=hidden)[0], expected, **CLOSE)
    core = model.layers[0].self_attn.q_proj.core
    vars(core)["column_scales"] = core._parameters.pop("column_scales")  # as DataParallel has it
    assert_close(model(inputs_embeds=hidden)[0], expected, **CLOSE)


def test_a_head_size_that_the_kernel_lacks():
    assert "multiples of 16" in why_not_fused(converted("qwen3", head_dim=24))


def test_damaged_codes_raise_and_leave_the_cache_as_it_was():
    model, (ids, _) = converted("mistral"), padded(3)
    cache = model(ids).cache
    last(model).mlp.up_proj.core.rates[0] = 99
    with pytest.raises(ValueError, match="rates are unknown"):
        model(ids, cache=cache)
    assert [(layer.get_seq_length(), layer.keys.shape[2]) for layer in cache.layers] == [(3, 3)] * 2


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_runs_on_its_own_weights_and_the_model_is_freed(duplicate):
    model, (ids, _) = converted("llama"), padded(5)
    expected, other, weight = model(ids).logits, duplicate(model), weakref.ref(model.model.norm.weight)
    model.model.norm.weight.zero_()
    assert torch.equal(other(ids).logits, expected) and why_not_fused(other) is None
    del model
    gc.collect()
    assert weight() is None


def shallow_copy(cache):
    other = copy.copy(cache)
    other.layers = [*map(copy.copy, cache.layers)]
    return other


@pytest.mark.parametrize("duplicate", [copy.deepcopy, shallow_copy])
@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_two_caches_go_on_from_one_prompt(family, duplicate, plain):
    model, (ids, _) = converted(family), padded(12, 12)
    ids[1, :10] = ids[0, :10]
    first = model(ids[:1, :10], cache=DynamicCache(config=model.config)).cache
    caches = first, duplicate(first)
    found = [model(ids[row, None, at, None], cache=caches[row]).logits for at in (10, 11) for row in (0, 1)]
    with plain():
        assert_close(torch.cat(found[2:]), model(ids).logits[:, -1:], **CLOSE)


def test_the_cache_grows_in_place_but_never_over_what_was_cropped(plain):
    model, (ids, _) = converted("llama"), padded(12)
    cache = model(ids[:, :10], cache=DynamicCache()).cache
    address = cache.layers[0].keys.data_ptr()
    kept = model(ids[:, 10:], cache=cache).cache.layers[0].keys
    assert (
        kept.data_ptr() == address and kept.count_nonzero() == kept.new().set_(kept.untyped_storage()).count_nonzero()
    )
    expected, ids[:, 9:] = kept.clone(), ids[:, :3]
    cache.crop(-3)
    model(ids[:, 9:10], cache=cache)
    with plain():
        model(ids[:, 10:11], cache=cache)
        whole = model(ids).logits[:, -1:]
    assert_close(model(ids[:, 11:], cache=cache).logits, whole, **CLOSE)
    assert torch.equal(kept, expected)
