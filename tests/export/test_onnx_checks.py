"""An export is right at every length, or it is refused with its cause."""

from pathlib import Path

import pytest
import torch
import transformers as tf
from torch.testing import assert_close

import structsurgeon
from structsurgeon.export.onnx.lengths import lengths_to_check
from structsurgeon.export.onnx.runtime import Exported

from ..tiny import GROUPED, TEXT, build

EXPORT = ("export", "converted", "--format=onnx", "--out=out")
LONGROPE = {"rope_type": "longrope", "rope_theta": 100.0, "short_factor": [1.0] * 4, "long_factor": [9.0] * 4}
ONE_BLOCK = {"num_hidden_layers": 1, "initializer_range": 0.2}


def save(model):
    structsurgeon.convert(model, bits=8, runtime="onnx", calibration_tokens=0)
    model.save_pretrained("converted")
    return model


@pytest.mark.parametrize(
    ("config", "threshold"),
    [
        (tf.MistralConfig(), 4096),
        (tf.Gemma3TextConfig(sliding_window=512), 512),
        (tf.Llama4TextConfig(), 8192),
        (tf.GPTNeoConfig(), 256),
        (tf.BigBirdConfig(), 704),
        (tf.LongformerConfig(attention_window=[300] * 12, max_position_embeddings=4098), 300),
        (tf.ModernBertConfig(local_attention=600), 600),
        (tf.LlamaConfig(rope_parameters={**LONGROPE, "original_max_position_embeddings": 1000}, head_dim=8), 1000),
    ],
    ids=lambda each: getattr(each, "model_type", each),
)
def test_a_model_is_checked_past_the_length_that_changes_its_path(config, threshold):
    with torch.device("meta"):
        lengths = lengths_to_check(tf.AutoModel.from_config(config))
    assert threshold + 200 < max(lengths) < threshold + 300


@pytest.mark.parametrize("family", ["gpt2", "roberta", "mpt"])
@torch.no_grad()
def test_no_check_is_longer_than_the_model_can_read(family):
    model = build(family)
    ids = torch.full((1, max(lengths_to_check(model)) + 1), 5)
    assert model(ids[:, 1:]).logits.isfinite().all()
    with pytest.raises((IndexError, RuntimeError)):
        model(ids)


def test_attention_that_turns_sparse_on_long_inputs_is_refused(run):
    sparse = {"block_size": 40, "num_random_blocks": 1, "max_position_embeddings": 640, "sep_token_id": 0}
    save(tf.BigBirdModel(tf.BigBirdConfig(**TEXT | ONE_BLOCK | sparse)).eval())
    assert "BigBirdModel is wrong at a length of 539 tokens" in run(*EXPORT, status=2)
    assert not Path("out").exists()


def test_a_decoder_that_branches_on_the_length_of_its_cache_is_refused(run, monkeypatch):
    def mask(**arguments):
        length = arguments["attention_mask"].shape[1]
        return (sliding if length > 600 else full)(**arguments)

    full, sliding = tf.masking_utils.create_causal_mask, tf.masking_utils.create_sliding_window_causal_mask
    monkeypatch.setattr(tf.models.mistral.modeling_mistral, "create_sliding_window_causal_mask", mask)
    save(build("mistral", **ONE_BLOCK, sliding_window=600, max_position_embeddings=1000))
    assert "is wrong at a length of 859 tokens" in run(*EXPORT, status=2)


@pytest.mark.usefixtures("float_activations")
@torch.no_grad()
def test_a_sliding_window_and_rotary_scales_that_switch_are_right_on_both_sides(run):
    rotary = {"rope_parameters": dict(LONGROPE), "original_max_position_embeddings": 20}
    model = save(build("phi3", **ONE_BLOCK, **rotary, sliding_window=520, max_position_embeddings=800))
    run(*EXPORT)
    exported = Exported(Path("out/onnx/model.onnx"))
    for length in (19, 21, 700, 3):
        ids = torch.randint(GROUPED["vocab_size"], (2, length))
        found = exported(input_ids=ids, attention_mask=torch.ones_like(ids))["logits"]
        assert_close(found, model(ids).logits, atol=1e-3, rtol=1e-3)


@pytest.mark.usefixtures("float_activations")
@torch.no_grad()
def test_layers_that_share_keys_and_values_need_no_cache_of_their_own(run):
    sharing = {"num_kv_shared_layers": 1, "layer_types": ["full_attention"] * 2, "head_dim": 8, "global_head_dim": 8}
    per_layer = {"vocab_size_per_layer_input": GROUPED["vocab_size"], "hidden_size_per_layer_input": 16}
    model = save(tf.Gemma4ForCausalLM(tf.Gemma4TextConfig(**GROUPED, **sharing, **per_layer)).eval())
    assert run(*EXPORT, "--json")["onnx"]["outputs"] == ["logits", "present.0.key", "present.0.value"]
    exported, ids = Exported(Path("out/onnx/model.onnx")), torch.randint(3, GROUPED["vocab_size"], (2, 30))
    cache = exported.step(ids[:, :20], torch.ones_like(ids[:, :20]), {})
    found = exported.step(ids[:, 20:], torch.ones_like(ids), cache)["logits"]
    assert_close(found, model(ids).logits[:, 20:], atol=1e-4, rtol=1e-4)


def test_values_may_have_another_head_size_than_keys(run):
    heads = {"qk_rope_head_dim": 4, "qk_nope_head_dim": 8, "v_head_dim": 8, "num_key_value_heads": 4}
    save(tf.DeepseekV3ForCausalLM(tf.DeepseekV3Config(**TEXT | ONE_BLOCK | heads, q_lora_rank=16, kv_lora_rank=16)))
    assert run(*EXPORT, "--json")["onnx"]["differences"]["logits"] < 1e-4


def test_a_failed_trace_names_the_models_line_and_prints_no_graph(run):
    save(build("llama", **ONE_BLOCK, rope_parameters={"rope_type": "dynamic", "rope_theta": 100.0, "factor": 4.0}))
    said = run(*EXPORT, status=2)
    assert "cannot be traced" in said and "in dynamic_frequency_update of modeling_rope_utils.py" in said
    assert "torch.ops" not in said and len(said[said.index("cannot be traced") :].splitlines()) == 2
