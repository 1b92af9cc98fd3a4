"""A class that loads one half of the original loads that half of its checkpoint."""

import json

import pytest
import torch
import transformers as tf
from torch.testing import assert_close

import structsurgeon
from structsurgeon import UserError

from ..tiny import GROUPED, IMAGE, build, outputs, shake

pytestmark = pytest.mark.usefixtures("float_activations")
IDS = torch.arange(4, 20).view(2, 8)
RECIPES = [{"bits": 8}, {"bits": 8, "core": "low-bit"}, {"keep": 0.5}, {"insert": "before-mlp"}]


def vision_model(family):
    text = {**GROUPED, "num_hidden_layers": 1, "pad_token_id": 1}
    if family == "mllama":  # Its modules, its files and its text half all have different names.
        model_class, vision = tf.MllamaForConditionalGeneration, {**IMAGE, "num_hidden_layers": 1}
        vision |= {"num_global_layers": 1, "intermediate_layers_indices": [0], "vision_output_dim": 64}
        text |= {"cross_attention_layers": []}
    else:
        model_class = tf.Qwen3_5ForConditionalGeneration
        vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
        vision |= {"patch_size": 4, "num_position_embeddings": 16}
        rope = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 1.0, "mrope_section": [2, 1, 1]}
        text |= {"head_dim": 8, "layer_types": ["full_attention"], "rope_parameters": rope, "tie_word_embeddings": True}
    config = model_class.config_class(text_config=text, vision_config=vision, tie_word_embeddings=family != "mllama")
    return model_class(config).eval()


@torch.no_grad()
def logits(model):
    return model(input_ids=IDS, use_cache=False).logits


@pytest.mark.parametrize("recipe", RECIPES, ids=str)
@pytest.mark.parametrize(("family", "half"), [("qwen3.5", "Qwen3_5ForCausalLM"), ("mllama", "MllamaForCausalLM")])
def test_the_text_half_gives_the_whole_models_logits_and_saves_again(family, half, recipe, tmp_path):
    model = vision_model(family)
    structsurgeon.convert(model, effort="fast", **recipe)
    shake(model, 0.1).save_pretrained(tmp_path)
    for loader in (tf.AutoModelForImageTextToText, tf.AutoModelForCausalLM, getattr(tf, half)):
        assert_close(logits(loaded := loader.from_pretrained(tmp_path)), logits(model))
    loaded.save_pretrained(tmp_path / "half")
    assert_close(logits(type(loaded).from_pretrained(tmp_path / "half")), logits(model))


@pytest.mark.parametrize("recipe", RECIPES[::3], ids=str)
@torch.no_grad()
def test_each_tower_of_clip_loads_and_the_export_has_no_mark(run, recipe, tmp_path):
    structsurgeon.convert(model := build("clip"), effort="fast", **recipe)
    shake(model, 0.1).save_pretrained("small")
    assert_close(tf.CLIPTextModel.from_pretrained("small")(IDS)[0], model.text_model(IDS)[0])
    assert_close(outputs(tf.CLIPVisionModel.from_pretrained("small")), outputs(model.vision_model))
    run("export", "small", "--out", "dense")
    assert "structsurgeon" not in (tmp_path / "dense/config.json").read_text()


@pytest.mark.parametrize("recipe", RECIPES[::3], ids=str)
def test_a_half_whose_layers_cannot_be_found_is_refused(recipe, tmp_path):
    structsurgeon.convert(model := vision_model("mllama"), effort="fast", **recipe)
    model.save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    del config["quantization_config"]["stored_names"]  # As in the files of earlier releases.
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(UserError, match="with the class that saved it"):
        tf.AutoModelForCausalLM.from_pretrained(tmp_path, ignore_mismatched_sizes=True)


@pytest.mark.parametrize(
    ("family", "name", "recipe"),
    [
        *(("llava", "model.language_model", recipe) for recipe in RECIPES[1:]),
        ("clip", "vision_model", RECIPES[0]),
        ("clip", "vision_model", {**RECIPES[1], "targets": "text_model.*"}),
        ("gpt2", "transformer", RECIPES[1]),
        ("bart", "model.decoder", RECIPES[1]),  # Another module owns its embedding.
        ("whisper", "model.encoder", RECIPES[1]),
    ],
    ids=str,
)
def test_a_part_that_is_saved_by_itself_loads_as_it_ran(family, name, recipe, tmp_path):
    structsurgeon.convert(model := build(family), effort="fast", **recipe)
    shake(model, 0.1).save_pretrained(tmp_path / "whole")
    for whole in (model, type(model).from_pretrained(tmp_path / "whole")):
        part, before = whole.get_submodule(name), ([*whole.state_dict()], whole.config.to_json_string())
        part.save_pretrained(tmp_path / "part")
        assert_close(outputs(type(part).from_pretrained(tmp_path / "part")), outputs(part))
        assert ("import structsurgeon" in (tmp_path / "part/config.json").read_text()) == ("targets" not in recipe)
        assert ([*whole.state_dict()], whole.config.to_json_string()) == before


@pytest.mark.parametrize("recipe", RECIPES[1:], ids=str)
@pytest.mark.parametrize("both", [False, True])
def test_a_model_that_is_built_around_converted_ones_loads_as_it_ran(recipe, both, tmp_path):
    encoder, decoder = tf.ViTModel(tf.ViTConfig(**IMAGE)), build("gpt2", add_cross_attention=True)
    for half in (encoder, decoder)[: 1 + both]:
        structsurgeon.convert(half, effort="fast", **recipe)
    model = shake(tf.VisionEncoderDecoderModel(encoder=encoder, decoder=decoder).eval(), 0.1)
    model.save_pretrained(tmp_path)
    inputs = {"pixel_values": torch.randn(2, 3, 16, 16), "decoder_input_ids": IDS}
    with torch.no_grad():
        assert_close(type(model).from_pretrained(tmp_path)(**inputs).logits, model(**inputs).logits)
    assert "import structsurgeon" in (tmp_path / "config.json").read_text()


@pytest.mark.parametrize("recipe", RECIPES[::2], ids=str)
def test_an_option_that_adds_or_drops_modules_loads_as_it_does_for_the_original(recipe, tmp_path):
    structsurgeon.convert(model := build("gpt2"), effort="fast", **recipe)
    model.save_pretrained(tmp_path)
    decoder = tf.AutoModelForCausalLM.from_pretrained(tmp_path, add_cross_attention=True)
    assert hasattr(decoder.transformer.h[0], "crossattention")
    assert_close(logits(decoder), logits(model))
    shallow = tf.AutoModelForCausalLM.from_pretrained(tmp_path, n_layer=1)
    del model.transformer.h[1:]
    assert_close(logits(shallow), logits(model))
