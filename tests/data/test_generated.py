"""The scores of text that a model writes, against the field's libraries on the models' own `generate`."""

import copy
import json
import shutil

import jiwer
import pytest
import sacrebleu
import torch
import transformers as tf

import structsurgeon
from structsurgeon.data.reading import read_corpus
from structsurgeon.data.tasks import IGNORED, task_for
from structsurgeon.data.tasks.generated import Written, chrf, generate_greedily, word_error_rate
from structsurgeon.data.tasks.media import open_sound
from structsurgeon.measure.intervals import estimate
from structsurgeon.report.schema import RUINED

from ..tiny import build, example, processor_for, shake

LIVELY = {"t5": {"initializer_factor": 3.0}, "bart": {"init_std": 0.5}, "whisper": {"init_std": 0.5}}


def lively(family):
    """At the usual scale, a random model repeats one token whatever it is given."""
    return build(family, **LIVELY[family])


def saved(folder, model, processor):
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder


def translation(model, tokenizer, line, tokens=None):
    ids = tokenizer(line, return_tensors="pt").input_ids
    return model.generate(ids, max_new_tokens=min(63, 16 + 2 * (tokens or ids.shape[1])), do_sample=False)[0]


@pytest.fixture(scope="module")
def lines(text):
    return [" ".join(line.split()[: 1 + at % 3]) for at, line in enumerate(text.splitlines()[:40])]


def test_chrf_is_that_of_the_whole_corpus(text):
    truths = text.splitlines()[:30]
    texts = [truth[at:] + " a" * at for at, truth in enumerate(truths)]
    found = estimate(*chrf([*map(Written, texts, truths)], [*map(Written, truths, truths)]))
    assert found["after"] == pytest.approx(sacrebleu.corpus_chrf(texts, [truths]).score / 100) and found["before"] == 1
    assert found["interval"][0] < found["after"] < found["interval"][1] < 1


def test_word_errors_ignore_case_and_punctuation():
    pairs = [("It\u2019s a WELL known cat", "it's a well-known cat."), ("", "two gone"), ("我是猫", "我是狗。")]
    assert estimate(*word_error_rate([Written(*pair) for pair in pairs], None))["after"] == pytest.approx(3 / 10)
    silent = estimate(*word_error_rate([Written("a b", None)], [Written("", None)]))
    assert (silent["metric"], silent["before"], silent["after"]) == ("word_error_rate_against_original", 0, 2)


@pytest.mark.parametrize("family", ["t5", "bart"])
def test_prompts_are_led_through_the_originals_own_output(family, tokenizer, lines):
    model = lively(family)
    task = task_for(model, tokenizer)
    task.original = lambda: model
    prompts = [f"say: {line}" for line in lines[:4]]
    batches = task.batches(task.examples(read_corpus(["\n\n".join(prompts)])), 999)
    led = {
        example.text: row[row != IGNORED].tolist()
        for batch in batches
        for example, row in zip(batch.examples, batch.labels, strict=True)
    }
    alone = {prompt: translation(model, tokenizer, prompt)[1:].tolist() for prompt in prompts}
    assert len({*map(tuple, alone.values())}) > 1
    # BART ends whatever is cut short with a token of its own.
    assert {key: ids[:-1] for key, ids in led.items()} == {key: ids[:-1] for key, ids in alone.items()}
    [copied, *_] = task.batches(task.examples(read_corpus(["\n\n".join(lines)])), 1)
    assert torch.equal(copied.labels, copied.inputs["input_ids"])


def test_a_translator_that_stops_at_once_is_ruined_whatever_its_perplexity(run, tmp_path, tokenizer, lines):
    model = lively("t5")
    texts = [tokenizer.decode(translation(model, tokenizer, line), skip_special_tokens=True) for line in lines[:6]]
    rows = [json.dumps({"text": line, "label": text}) for line, text in zip(lines, texts, strict=False)]
    (tmp_path / "rows.jsonl").write_text("\n".join(rows))
    saved(tmp_path / "good", model, tokenizer)
    model.generation_config.eos_token_id = [*range(120)]
    saved(tmp_path / "bad", model, tokenizer)
    result = run("evaluate", "bad", "--data", "rows.jsonl", "--against", "good", "--json")
    first = [tokenizer.decode(translation(model, tokenizer, line), skip_special_tokens=True) for line in lines[:6]]
    assert result["metrics"]["chrf"] == pytest.approx(sacrebleu.corpus_chrf(first, [texts]).score / 100)
    assert result["against"]["difference"] == 0 and result["warnings"] == [RUINED]


def test_a_limit_rests_on_the_chrf(tokenizer, lines):
    options = {"max_accuracy_drop": 60, "effort": "fast", "mixer": "none", "core": "sparse", "targets": "fc2"}
    report = structsurgeon.convert(lively("bart"), data=lines, tokenizer=tokenizer, **options)
    [score] = report["quality"]["figures"]
    assert score["metric"] == "chrf_against_original" and score["before"] == 1 and score["after"] >= 0.4
    [chosen] = (each for each in report["search"]["tries"] if each["keep"] == report["search"]["keep"])
    assert chosen["spent"] == pytest.approx(100 * (1 - score["after"]))


@pytest.mark.usefixtures("fresh_accelerate")
def test_training_on_prompts_follows_the_teacher(run, tmp_path, tokenizer, lines):
    saved(tmp_path / "original", lively("bart"), tokenizer)
    (tmp_path / "prompts.txt").write_text("\n".join(lines))
    data = ("--data", "prompts.txt", "--json")
    ruined = run("convert", "original", "--keep", 0.1, "--mixer", "none", "--effort", "fast", "--out", "a", *data)
    assert RUINED in ruined["warnings"] and ruined["quality"]["figures"][0]["after"] < 0.6
    trained = run("finetune", "a", "--max-steps", 2, "--evaluations", 1, "--method", "lora", "--out", "b", *data)
    assert trained["quality"]["before"] == pytest.approx(ruined["quality"]["before"], rel=1e-3)
    assert trained["training"][0]["options"]["task_weight"] == 0
    assert trained["quality"]["figures"][0]["metric"] == "chrf_against_original"


def speller(folder):
    (folder / "vocab.json").write_text(json.dumps({key: at for at, key in enumerate(["<pad>", *"|ABCDE"])}))
    tokenizer = tf.Wav2Vec2CTCTokenizer(str(folder / "vocab.json"))
    return build("wav2vec2", vocab_size=7), tf.Wav2Vec2Processor(tf.Wav2Vec2FeatureExtractor(), tokenizer)


def test_whisper_does_not_warn_of_our_settings_at_every_sound(caplog, monkeypatch):
    model, library = lively("whisper"), tf.logging.get_logger()
    model.generation_config.max_length = 48
    monkeypatch.setattr(library, "handlers", [caplog.handler])
    inputs = example(model)
    generate_greedily(model, {"input_features": inputs["input_features"]}, 2)
    assert not caplog.text
    model.generate(inputs["input_features"], max_new_tokens=2)
    assert "max_new_tokens" in caplog.text


@pytest.mark.parametrize("family", ["whisper", "wav2vec2"])
@torch.no_grad()
def test_speech_is_scored_by_its_word_errors(family, run, tmp_path, tokenizer, audio_folder):
    model, tokenizer = lively("whisper"), copy.deepcopy(tokenizer)  # A processor that is saved marks its tokenizer.
    model, processor = (model, processor_for(model, tokenizer)) if family == "whisper" else speller(tmp_path)
    broken = shake(copy.deepcopy(model))
    (folder := tmp_path / "speech").mkdir()
    files = [shutil.copy(file, folder) for file in sorted(audio_folder.glob("*.wav"))[:3]]

    def transcripts(model):
        for file in files:
            inputs = processor.feature_extractor(open_sound(file, 16000), sampling_rate=16000, return_tensors="pt")
            if family == "whisper":
                ids = model.generate(**inputs, max_new_tokens=16)[0]
                yield " ".join(tokenizer.decode(ids, skip_special_tokens=True).split())
            else:
                yield processor.decode(model(**inputs).logits[0].argmax(-1))

    truths = [*transcripts(model)]
    for file, truth in zip(files, truths, strict=True):
        (folder / file).with_suffix(".txt").write_text(f"{truth.capitalize()}.")
    saved(tmp_path / "good", model, processor), saved(tmp_path / "bad", broken, processor)
    assert run("evaluate", "good", "--data", folder, "--json")["metrics"]["word_error_rate"] == 0
    result = run("evaluate", "bad", "--data", folder, "--against", "good", "--json")
    assert result["metrics"]["word_error_rate"] == pytest.approx(jiwer.wer(truths, [*transcripts(broken)]))
    assert result["warnings"] == [RUINED]
