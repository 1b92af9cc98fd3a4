"""PEFT as it comes, on converted models."""

import copy
from pathlib import Path

import peft
import pytest
import torch
import transformers
from torch.testing import assert_close

import structsurgeon
from structsurgeon import StructuredLinear, UserError
from structsurgeon.models.source import Source
from structsurgeon.registry import CORES, FORMATS
from structsurgeon.training.lora import add_adapter

from ..tiny import build, dense_equivalent, example, outputs

pytestmark = pytest.mark.usefixtures("float_activations", "fresh_accelerate")
CLOSE = {"atol": 1e-4, "rtol": 1e-4}


def adapted(model, targets="all-linear", **options):
    return peft.get_peft_model(model, peft.LoraConfig(target_modules=targets, init_lora_weights=False, **options))


def logits(model):
    with torch.no_grad():
        return model(torch.arange(24).view(2, 12)).logits


@pytest.fixture(scope="module")
def quantized(tmp_path_factory):
    model, folder = build("gpt2", hidden_size=64), tmp_path_factory.mktemp("quantized")
    structsurgeon.convert(model, bits=4, effort="fast")
    model.save_pretrained(folder)
    return Source(str(folder))


@pytest.mark.parametrize(("family", "core"), [("gpt2", "sparse"), *(("llama", core) for core in CORES)])
def test_an_adapter_of_the_dense_equivalent_does_the_same_and_merges(family, core, tmp_path):
    original = build(family, num_hidden_layers=1)
    model = copy.deepcopy(original)
    structsurgeon.convert(model, core=core, effort="fast", **({"bits": 6} if core in FORMATS else {}))
    start, dense = logits(model), adapted(dense_equivalent(original, model), fan_in_fan_out=family == "gpt2")
    assert {*adapted(copy.deepcopy(model)).targeted_module_names} == {*dense.targeted_module_names}
    dense.save_pretrained(tmp_path / "adapter")
    loaded = peft.PeftModel.from_pretrained(model, tmp_path / "adapter")
    assert_close(logits(loaded), logits(dense), **CLOSE)
    loaded.merge_adapter()
    with loaded.disable_adapter():
        assert_close(logits(loaded), start, **CLOSE)
    loaded.merge_and_unload().save_pretrained(tmp_path / "merged")
    assert_close(logits(Source(str(tmp_path / "merged")).model()), logits(dense), **CLOSE)
    assert (logits(dense) - start).abs().max() > 0.01


def test_the_trainer_trains_saves_reloads_and_merges(quantized, tmp_path):
    model = peft.get_peft_model(quantized.model(), peft.LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM"))
    ids = example(model.get_base_model())["input_ids"]
    before = model(ids, labels=ids).loss
    arguments = transformers.TrainingArguments(tmp_path, max_steps=4, learning_rate=1e-2, use_cpu=True, report_to=[])
    transformers.Trainer(model, arguments, train_dataset=[{"input_ids": row, "labels": row} for row in ids]).train()
    assert model.eval()(ids, labels=ids).loss < before - 0.01
    loaded = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "checkpoint-4")
    assert_close(logits(loaded), logits(model), **CLOSE)
    assert_close(logits(loaded.merge_and_unload()), logits(model), **CLOSE)
    assert loaded.config.tie_word_embeddings


def test_the_guides_snippet_runs(quantized, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("gpt2-4bit").symlink_to(quantized.name)
    guide = (Path(__file__).parents[2] / "docs/deploying.md").read_text(encoding="utf-8")
    exec(guide.partition("### Adapting and merging")[2].split("```")[1].removeprefix("python"), {})
    assert Source("gpt2-merged").record()["layers"]["transformer.h.0.mlp.c_fc"]["low_rank"] == 8


@pytest.mark.parametrize("family", ["mixtral", "convnext"])
def test_all_linear_reloads_beside_experts_and_convolutions(family, tmp_path):
    model = build(family)
    structsurgeon.convert(
        model, bits=8, effort="fast", **({"targets": ["convolutions", "pwconv1"]} if family == "convnext" else {})
    )
    fresh, tuned = copy.deepcopy(model), adapted(model)
    tuned.save_pretrained(tmp_path)
    assert not torch.allclose(outputs(model), outputs(fresh), atol=1e-3)
    assert_close(outputs(peft.PeftModel.from_pretrained(fresh, tmp_path).merge_and_unload()), outputs(model), **CLOSE)


@pytest.mark.parametrize("target", ["wte", "lm_head"])
def test_an_embedding_or_head_takes_an_adapter_but_no_merge(quantized, target, tmp_path):
    model = adapted(quantized.model(), [target])
    model.save_pretrained(tmp_path)
    assert not torch.allclose(logits(model), logits(quantized.model()), atol=1e-3)
    assert_close(logits(peft.PeftModel.from_pretrained(quantized.model(), tmp_path)), logits(model), **CLOSE)
    with pytest.raises(UserError, match="cannot be merged"):
        model.merge_and_unload()


def test_a_mixture_of_experts_is_adapted_as_named_or_refuses(tmp_path):
    model, names = build("qwen3-moe", mlp_only_layers=[0]), ["gate_proj", "up_proj", "down_proj"]
    for targets in ("q_proj", "experts"):
        converted = copy.deepcopy(model)
        structsurgeon.convert(converted, "none", keep=0.5, targets=[targets, "layers.0.mlp.*"], effort="fast")
        plain = {f"model.layers.0.mlp.{name}" for name in names}
        assert plain <= {*add_adapter(copy.deepcopy(converted), 2).targeted_module_names}
        assert plain <= {*adapted(copy.deepcopy(converted)).targeted_module_names}
        tuned = adapted(copy.deepcopy(converted), names + ["gate_up", "down"] * (targets == "experts"))
        assert plain <= {*tuned.targeted_module_names}
        tuned.save_pretrained(tmp_path)
        assert_close(logits(peft.PeftModel.from_pretrained(copy.deepcopy(converted), tmp_path)), logits(tuned))
    with pytest.raises(UserError, match="experts is converted"):
        adapted(converted, names)


def test_what_would_be_lost_is_refused(quantized):
    for options in ({"modules_to_save": ["lm_head"]}, {"trainable_token_indices": [3]}):
        with pytest.raises(UserError, match="is quantized"):
            adapted(quantized.model(), **options)
    with pytest.raises(UserError, match="pissa"):
        peft.get_peft_model(quantized.model(), peft.LoraConfig(init_lora_weights="pissa"))
    with pytest.raises(ValueError, match="not supported"):
        peft.get_peft_model(quantized.model(), peft.IA3Config(target_modules="all-linear", feedforward_modules="c_fc"))


@pytest.mark.parametrize("core", ["trellis", "low-bit", "sparse"])
def test_a_converted_weight_is_not_trained_whole_or_as_a_parameter(core):
    structsurgeon.convert(model := build("llama", num_hidden_layers=1), core=core, exclude="o_proj", effort="fast")
    for options in ({"modules_to_save": ["down_proj"]}, {"modules_to_save": ["mlp"]}):
        with pytest.raises(UserError, match=r"is converted.*target_modules"):
            adapted(model, ["q_proj"], **options)
    for targets in (["q_proj"], "all-linear"):
        with pytest.raises(UserError, match=r"up_proj is converted.*target_modules"):
            adapted(model, targets, target_parameters=["up_proj.weight"])
    with pytest.raises(UserError, match="is converted"):
        peft.get_peft_model(
            model, peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2, modules_to_save=["down_proj"])
        )
    tuned = adapted(model, ["q_proj"], modules_to_save=["o_proj", "norm"])
    assert sum(each.requires_grad for name, each in tuned.named_parameters() if "modules_to_save" in name) == 2


@pytest.mark.parametrize(("family", "core"), [("gpt2", "trellis"), ("llama", "low-bit"), ("t5", "trellis")])
def test_prompt_learning_does_what_it_does_on_the_dense_equivalent(family, core, tmp_path):
    original = build(family)
    structsurgeon.convert(model := copy.deepcopy(original), core=core, effort="fast")
    dense, inputs = dense_equivalent(original, model), example(model)
    settings = {"task_type": "SEQ_2_SEQ_LM" if family == "t5" else "CAUSAL_LM", "num_virtual_tokens": 3}
    for config in (
        peft.PromptTuningConfig(**settings, prompt_tuning_init="SAMPLE_VOCAB"),
        peft.PromptEncoderConfig(**settings),
        peft.PrefixTuningConfig(**settings),
    ):
        tuned = peft.get_peft_model(copy.deepcopy(model), config).eval()
        tuned.save_pretrained(tmp_path)
        found, expected = tuned(**inputs).logits, peft.PeftModel.from_pretrained(dense, tmp_path)(**inputs).logits
        assert_close(found, expected, **CLOSE)
        found.square().sum().backward()
        assert all(each.grad.any() for each in tuned.parameters() if each.requires_grad)


@pytest.mark.parametrize("family", ["mamba", "mamba2"])
@pytest.mark.parametrize("core", ["sparse", "trellis"])
def test_lora_on_a_state_space_model_merges_to_the_same(core, family):
    model = build(family, num_hidden_layers=1)
    structsurgeon.convert(model, core=core, effort="fast")
    start, tuned = outputs(model), add_adapter(model, 2)
    logits_with_gradient = tuned(**example(model)).logits
    logits_with_gradient.square().sum().backward()
    torch.optim.Adam([each for each in tuned.parameters() if each.requires_grad], 0.1).step()
    trained = outputs(model)
    assert_close(outputs(tuned.merge_and_unload()), trained, **CLOSE)
    assert (
        not torch.allclose(trained, start, atol=1e-3)
        and type(model.backbone.layers[0].mixer.in_proj) is StructuredLinear
    )
