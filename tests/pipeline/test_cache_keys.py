"""Whatever has changed, a run with a cache gives the weights of a run without one."""

import pytest
import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules

import structsurgeon
from structsurgeon.pipeline import calibrate

from ..tiny import build, processor_for, same_weights

ONE = {"num_hidden_layers": 1, "initializer_range": 0.2}


@pytest.fixture
def check(tmp_path, monkeypatch):
    """`make(changed)` gives a model and options. An unchanged run must use the cache, and a changed one must not."""

    def converted(make, changed, cache):
        model, options = make(changed)
        structsurgeon.convert(model, "none", keep=0.5, cache=cache, **options)
        return model

    def check(make):
        earlier = converted(make, False, tmp_path / "cache")
        with monkeypatch.context() as patch:
            patch.setattr(calibrate, "survey", None)
            assert same_weights(converted(make, False, tmp_path / "cache"), earlier)
        cached, fresh = (converted(make, True, cache) for cache in (tmp_path / "cache", None))
        assert same_weights(cached, fresh) and not same_weights(fresh, earlier)

    return check


@pytest.mark.parametrize("family", ["vit", "clip", "wav2vec2"])
def test_a_processor(check, family, tokenizer, image_folder, audio_folder):
    def make(changed):
        processor = processor_for(model := build(family), tokenizer)
        getattr(processor, "image_processor", processor).do_normalize = not changed
        return model, {"tokenizer": processor, "data": audio_folder if family == "wav2vec2" else image_folder}

    check(make)


@pytest.mark.parametrize("change", [{"pooling_mode": "max"}, {"include_prompt": False}, {"truncate_dim": 8}], ids=str)
def test_a_pooling(check, change, tokenizer, text, tmp_path):
    build("bert-encoder", **ONE).save_pretrained(tmp_path / "source")
    tokenizer.save_pretrained(tmp_path / "source")

    def make(changed):
        settings = dict(change if changed else {})
        whole = {"truncate_dim": settings.pop("truncate_dim", None), "default_prompt_name": "query"}
        parts = modules.Transformer(str(tmp_path / "source")), modules.Pooling(32, **settings)
        parts[0].tokenizer.pad_token = "<unk>"
        return SentenceTransformer(modules=parts, prompts={"query": "ab: "}, **whole), {"data": text.splitlines()[:30]}

    check(make)


@pytest.mark.parametrize("part", ["buffer", "module"])
def test_a_model_that_was_changed_after_it_was_built(check, part, tokenizer, text):
    def make(changed):
        model = build("llama", **ONE)
        if changed and part == "buffer":
            model.model.rotary_emb.inv_freq *= 3
        elif changed:
            model.model.layers[0].mlp.act_fn = torch.nn.Tanh()
        return model, {"tokenizer": tokenizer, "data": [text]}

    check(make)


def test_other_data_beside_the_models_own_samples(check, tokenizer, text):
    def make(changed):
        data = [text * (2 if changed else 3)]
        return build("gpt2", **ONE), {"tokenizer": tokenizer, "data": data, "sample_share": 0.5}

    check(make)
