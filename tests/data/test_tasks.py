"""Each task against an oracle of its own, and through the commands."""

import copy
import json
import math
import random
from pathlib import Path

import pytest
import torch
import transformers as tf
from scipy.stats import spearmanr
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from seqeval.metrics import f1_score
from tokenizers import Tokenizer, processors
from torch.testing import assert_close

import structsurgeon
from structsurgeon.data.calibration import prepare
from structsurgeon.data.reading import read_corpus
from structsurgeon.data.tasks import Outputs, task_for
from structsurgeon.measure.numbering import require_same_numbering
from structsurgeon.measure.quality import quality_of, quality_warnings
from structsurgeon.measure.scores import as_is, collect
from structsurgeon.report.schema import RUINED
from structsurgeon.report.screen import NOT_QUALITY, summarize
from structsurgeon.training.loop import Loop

from ..tiny import TEXT, build, example, processor_for, shake

TAGS = ["O", "B-PER", "I-PER", "B-LOC", "I-LOC"]
HEADS = {
    "pairs": (tf.BertForSequenceClassification, {}),
    "reranking": (tf.BertForSequenceClassification, {"num_labels": 1}),
    "regression": (tf.BertForSequenceClassification, {"num_labels": 1, "problem_type": "regression"}),
    "answering": (tf.BertForQuestionAnswering, {}),
    "tagging": (tf.BertForTokenClassification, {"id2label": dict(enumerate(TAGS))}),
    "embedding": (tf.BertModel, {}),
}
HEADLINES = {
    "pairs": "accuracy",
    "reranking": "best_passage_agreement",
    "regression": "rank_correlation",
    "answering": "answer_f1",
    "tagging": "entity_f1",
    "embedding": "neighbour_overlap",
}


@pytest.fixture(scope="module")
def paired(tokenizer):
    """A tokenizer that marks and pads pairs as BERT's does."""
    core = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
    core.no_truncation()
    core.post_processor = processors.BertProcessing(("<eos>", 0), ("<mask>", 2))
    names = ["input_ids", "token_type_ids", "attention_mask"]
    special = {"pad_token": "<unk>", "sep_token": "<eos>", "cls_token": "<mask>"}
    return tf.PreTrainedTokenizerFast(tokenizer_object=core, model_input_names=names, **special)


def model_for(task):
    model_class, settings = HEADS[task]
    torch.manual_seed(0)
    model = model_class(tf.BertConfig(**TEXT, **settings, initializer_range=0.5)).eval()
    if task in ("pairs", "tagging"):  # Random weights favour one class.
        model.classifier.bias.data -= model(torch.randint(120, (64, 30))).logits.flatten(0, -2).mean(0)
    return model


@torch.no_grad()
def rows_for(task, model, tokenizer, text, count=60):
    """Their labels are what the model says, worked out without the product."""
    lines = text.splitlines()[:count]
    for line, other in zip(lines, lines[::-1], strict=True):
        query = " ".join(other.split()[:2])
        inputs = tokenizer(query, line, return_tensors="pt")
        if task == "pairs":
            yield {"premise": query, "hypothesis": line, "label": int(model(**inputs).logits.argmax())}
        elif task == "regression":
            yield {"sentence1": query, "sentence2": line, "score": float(model(**inputs).logits)}
        elif task == "answering":
            output, inside = model(**inputs), [at for at, half in enumerate(inputs.sequence_ids()) if half == 1]
            starts, ends = output.start_logits[0].tolist(), output.end_logits[0].tolist()
            _, a, b = max((starts[a] + ends[b], a, b) for a in inside for b in inside if 0 <= b - a < 30)
            start, end = inputs.token_to_chars(a).start, inputs.token_to_chars(b).end
            yield {"question": query, "context": line, "answers": {"text": [line[start:end]], "answer_start": [start]}}
        elif task == "tagging":
            yield {"tokens": line.split(), "ner_tags": tags_of(model, tokenizer, line.split())}
        else:
            yield {"query": query, "passage": line}


def tags_of(model, tokenizer, words):
    inputs = tokenizer(words, is_split_into_words=True, return_tensors="pt")
    chosen = model(**inputs).logits[0].argmax(-1)
    return [TAGS[chosen[inputs.word_to_tokens(at).start]] for at in range(len(words))]


@pytest.fixture(scope="module")
def prepared(tmp_path_factory, paired, text):
    """For each task, a model's folder and its data."""
    root = tmp_path_factory.mktemp("tasks")
    for task in HEADS:
        model = model_for(task)
        model.save_pretrained(root / task)
        paired.save_pretrained(root / task)
        rows = rows_for(task, model, paired, text)
        (root / f"{task}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    first = modules.Transformer(str(root / "embedding"), max_seq_length=20)
    later = modules.Pooling(32, "mean", include_prompt=False), modules.Dense(32, 12), modules.Normalize()
    whole = SentenceTransformer(modules=[first, *later], prompts={"query": "ab: ", "document": "bad dog: "})
    whole.save(str(root / "embedding"), create_model_card=False)
    return lambda task: (root / task, root / f"{task}.jsonl")


def measured(model, original, tokenizer, rows, encoder=None):
    corpus = read_corpus(rows)
    task = task_for(model, tokenizer, corpus, encoder)
    batches = task.batches(task.examples(corpus), torch.inf)
    quality = quality_of(collect(as_is(model), as_is(original), task, batches, None), task, "")
    return quality, {each["metric"]: each for each in (quality, *quality["figures"])}


@pytest.mark.usefixtures("fresh_accelerate")
@pytest.mark.parametrize("task", HEADS)
def test_a_ruined_model_gets_the_warning_and_training_is_on_its_task(run, prepared, task):
    source, data = prepared(task)
    options = "--mixer", "none", "--keep", 0.1, "--calibration-tokens", 400
    report = run("convert", source, "--data", data, *options, "--out", "a", "--json")
    assert report["quality"]["metric"] == HEADLINES[task] and RUINED in report["warnings"]
    assert "95% interval of" in Path("a/README.md").read_text(encoding="utf-8")

    result = run("evaluate", "a", "--data", data, "--against", source, "--json")
    assert result["metric"] == HEADLINES[task] and result["warnings"] == [RUINED]
    assert result["interval"][0] <= result["value"] <= result["interval"][1] < 0.9
    assert result["against"]["value"] == pytest.approx(1)

    short = "--max-steps", 6, "--learning-rate", 3e-3, "--evaluations", 1, "--device", "cpu"
    trained = run("finetune", "a", "--data", data, "--eval-data", data, *short, "--out", "b", "--json")
    record = trained["training"][0]
    assert record["options"]["task_weight"] == (0 if task in ("reranking", "embedding") else 0.5)
    assert record["evaluations"][-1]["objective"] != record["evaluations"][0]["objective"]
    assert trained["quality"]["metric"] == HEADLINES[task] and trained["quality"]["interval"]


@pytest.mark.parametrize("task", HEADS)
def test_a_limit_rests_on_the_headline_and_a_healthy_model_gets_no_warning(run, prepared, task):
    source, data = prepared(task)
    options = "--mixer", "none", "--core", "sparse", "--calibration-tokens", 200, "--max-accuracy-drop", 60
    report = run("convert", source, "--data", data, *options, "--json")
    quality, tries = report["quality"], {each["keep"]: each["spent"] for each in report["search"]["tries"]}
    assert quality["metric"] == HEADLINES[task]
    scores = {each["metric"]: each["after"] for each in (quality, *quality["figures"])}
    name = {"regression": "rank_agreement", "answering": "answer_agreement", "tagging": "entity_agreement"}.get(task)
    agreement = quality["agreement"] if task == "pairs" else scores[name or HEADLINES[task]]
    drop = max(quality["before"] - quality["after"], 1 - agreement)
    assert 100 * drop == pytest.approx(tries[report["recipe"]["keep"]], abs=1e-6)
    model = model_for(task)
    tokenizer = tf.AutoTokenizer.from_pretrained(source)
    assert not quality_warnings(measured(shake(copy.deepcopy(model), 1e-4), model, tokenizer, data)[0])


@pytest.mark.parametrize("family", ["gpt2", "bert", "t5", "bert-encoder", "vit", "dinov2", "wav2vec2", "whisper"])
def test_the_other_tasks_know_ruin_too(family, tokenizer, text_file, image_folder, audio_folder):
    original = shake(build(family), 0.5)
    if family == "vit":  # Or it gives all images one class, as a ruined model does.
        original.classifier.bias.data -= original(**example(original)).logits.mean(0)
    data = {"vit": image_folder, "dinov2": image_folder, "wav2vec2": audio_folder, "whisper": audio_folder}
    processor = processor_for(original, tokenizer)
    task, _, held_out = prepare(
        original, processor, None, read_corpus(data.get(family, text_file)), 1024, fitting=False
    )
    for size, warnings in ((1e-5, []), (1, [RUINED])):
        scores = collect(as_is(shake(copy.deepcopy(original), size)), as_is(original), task, held_out.batches, None)
        assert quality_warnings(quality_of(scores, task, "")) == warnings


def test_a_shared_offset_hides_no_ruin_and_a_similarity_is_not_called_quality(paired, text, caplog):
    model = model_for("embedding")
    model.encoder.layer[-1].output.LayerNorm.bias.data += 30
    options = {"core": "sparse", "data": text.splitlines(), "tokenizer": paired}
    limited = structsurgeon.convert(copy.deepcopy(model), "none", max_accuracy_drop=20, **options)
    assert limited["quality"]["figures"][0]["after"] >= 0.8 and RUINED not in limited["warnings"]
    report = structsurgeon.convert(model, "none", keep=0.1, **options)
    assert report["quality"]["metric"] == "similarity" and report["quality"]["after"] > 0.99
    assert RUINED in report["warnings"] and NOT_QUALITY in summarize(report) and "not the task's" in caplog.text


def test_embeddings_and_their_neighbours_are_those_of_sentence_transformers(prepared, tmp_path):
    source, data = prepared("embedding")
    rows = [json.loads(line) for line in data.read_text().splitlines()]
    queries, passages = ([*dict.fromkeys(row[name] for row in rows)] for name in ("query", "passage"))
    original, whole = SentenceTransformer(str(source)), SentenceTransformer(str(source))
    task = task_for(whole.transformers_model, None, encoder=whole)
    [batch] = task.batches(read_corpus([passages[0] * 9]).rows, 1)
    assert_close(
        task.run(whole.transformers_model, batch).rows, whole.encode([passages[0] * 9], convert_to_tensor=True)
    )

    assert structsurgeon.convert(whole, keep=0.8, data=data)["quality"]["metric"] == "neighbour_overlap"
    whole.save(str(tmp_path), create_model_card=False)
    nearest = [
        each.similarity(each.encode_query(queries), each.encode_document(passages)).topk(6).indices.tolist()
        for each in (original, SentenceTransformer(str(tmp_path)))
    ]
    overlap = sum(len({*a} & {*b}) for a, b in zip(*nearest, strict=True)) / 6 / len(queries)
    quality, _ = measured(whole.transformers_model, original.transformers_model, None, data, original)
    assert 0.3 < quality["after"] == pytest.approx(overlap) and overlap < 1

    nearest = [each.similarity(*[each.encode(passages)] * 2).topk(7).indices[:, 1:] for each in (original, whole)]
    overlap = sum(int(torch.isin(a, b).sum()) for a, b in zip(*nearest, strict=True)) / 6 / len(passages)
    quality, _ = measured(whole.transformers_model, original.transformers_model, None, passages, original)
    assert quality["after"] == pytest.approx(overlap) and overlap < 1


def test_a_decoder_that_was_saved_with_its_head_embeds_without_it(paired, text, tmp_path):
    build("qwen3").save_pretrained(tmp_path)
    paired.save_pretrained(tmp_path)
    whole = SentenceTransformer(modules=[modules.Transformer(str(tmp_path)), modules.Pooling(32, "lasttoken")])
    task = task_for(model := build("qwen3"), None, encoder=whole)
    [batch] = task.batches(read_corpus([text[:40]]).rows, 1)
    assert_close(task.run(model, batch).rows, whole.encode([text[:40]], convert_to_tensor=True))


def test_a_cross_encoder_is_converted_and_its_rank_correlation_is_spearmans(prepared):
    source, data = prepared("regression")
    rows = [json.loads(line) for line in data.read_text().splitlines()]
    rows = [(row["sentence1"], row["sentence2"], round(row["score"])) for row in rows]  # With ties.
    whole = CrossEncoder(str(source), activation_fn=torch.nn.Identity())
    structsurgeon.convert(whole, keep=0.7, data=rows)
    scores = whole.predict([row[:2] for row in rows])
    quality, _ = measured(whole.transformers_model, model_for("regression"), whole.tokenizer, rows)
    assert quality["after"] == pytest.approx(spearmanr(scores, [row[2] for row in rows]).statistic)
    assert quality["after"] < quality["before"]


def test_a_query_with_one_passage_meets_those_most_like_it(paired):
    rows = [(word, f"{word} {other}") for word, other in zip("abcdefg", "bcdefga", strict=True)]
    task = task_for(model_for("reranking"), paired)
    met = [each for batch in task.batches(task.examples(read_corpus(rows)), 1) for each in batch.examples]
    passages = {each.texts["text_pair"] for each in met}
    assert {each.text for each in met} == {"a"} and len(passages) == 5 and {"a b", "g a"} <= passages


@pytest.mark.parametrize("task", ["reranking", "answering", "tagging"])
def test_a_model_that_ignores_its_input_is_ruined_though_its_outputs_stay_close(task, paired, text):
    original = model_for(task)
    head = [*original.children()][-1]
    head.weight.data *= 0.01
    head.bias.data.fill_(10)
    ruined = copy.deepcopy(original)
    [*ruined.children()][-1].weight.data.zero_()
    pairs = [(line[:5], line) for line in text.splitlines()[:30]]
    quality, _ = measured(ruined, original, paired, [line for _, line in pairs] if task == "tagging" else pairs)
    assert (quality["divergence"] or 0) < 0.01 and quality["after"] < 0.3 and quality_warnings(quality) == [RUINED]


@pytest.mark.parametrize("seed", range(5))
def test_an_answer_anywhere_in_a_long_context_is_labelled_and_read_back(seed, paired, text):
    words, rng = text.split()[:90], random.Random(seed)
    at = 88 if seed == 0 else rng.randrange(88)
    start, answer = len(" ".join(words[:at])) + (at > 0), " ".join(words[at : at + 2])
    spans = [{"text": [answer], "answer_start": [start]}, {"text": [], "answer_start": []}]
    rows = [{"question": text[: 9 + 40 * seed + n], "context": " ".join(words), "answers": spans[n]} for n in (0, 1)]
    task = task_for(model := model_for("answering"), paired)
    found = []
    for batch in task.batches(task.examples(read_corpus(rows)), torch.inf):
        length = batch.inputs["input_ids"].shape[1]
        assert length <= 64
        certain = torch.nn.functional.one_hot(batch.labels.flatten(), length).float()
        certain[:, 1:] *= 2
        found += task.predictions(model, batch, Outputs(certain, True))
    assert len(found) > 8 and [metric.own[:, 0].tolist() for metric in task.metrics(found, None)] == [[1, 1]] * 2


@pytest.mark.parametrize("model_names_them", [True, False])
def test_entity_f1_is_seqevals_whoever_names_the_tags(model_names_them, paired, text):
    original = model_for("tagging")
    model, rows = shake(copy.deepcopy(original), 0.03), [*rows_for("tagging", original, paired, text)]
    wanted = f1_score([row["ner_tags"] for row in rows], [tags_of(model, paired, row["tokens"]) for row in rows])
    order = TAGS[::-1] if model_names_them else TAGS
    if not model_names_them:
        model.config.id2label = {at: f"LABEL_{at}" for at in range(5)}
    corpus = read_corpus([row | {"ner_tags": [order.index(tag) for tag in row["ner_tags"]]} for row in rows])
    task = task_for(model, paired)
    batches = task.batches(task.examples(corpus._replace(classes=tuple(order))), torch.inf)
    quality = quality_of(collect(as_is(model), as_is(original), task, batches, None), task, "")
    assert quality["before"] == 1 > quality["after"] == pytest.approx(wanted) == quality["figures"][0]["after"]


@pytest.mark.parametrize("window", [9, 64])
def test_every_word_of_a_long_sentence_is_scored(window, paired, text):
    """With no blocks and no positions, the model tags a word alike in any window."""
    model = model_for("tagging")
    model.bert.encoder.layer = torch.nn.ModuleList()
    model.bert.embeddings.position_embeddings.weight.data.zero_()
    model.classifier.bias.data.zero_()
    model.config.max_position_embeddings, rng = window, random.Random(0)
    sentences = [text.split()[start : start + length] for start, length in ((0, 150), (200, 3), (300, 70))]
    found = [[tags_of(model, paired, [word])[0] for word in words] for words in sentences]
    truths = [[tag if at < 20 else rng.choice([tag, *TAGS]) for at, tag in enumerate(tags)] for tags in found]
    rows = [{"tokens": words, "ner_tags": tags} for words, tags in zip(sentences, truths, strict=True)]
    assert 0.6 > measured(model, model, paired, rows)[0]["after"] == pytest.approx(f1_score(truths, found))

    task = task_for(model, paired)
    examples = task.examples(read_corpus(rows))
    batches = task.batches(examples, torch.inf)
    assert sum(int((batch.labels >= 0).sum()) for batch in batches) == 223
    assert max(batch.inputs["input_ids"].shape[1] for batch in batches) == window
    task.outdate()
    [first] = task.batches(examples[:1], torch.inf)
    cut = paired(" ".join(sentences[0]), truncation=True, max_length=window).input_ids
    assert first.inputs["input_ids"].tolist() == [cut]


@torch.no_grad()
def test_a_multi_label_classifier_is_measured_on_every_label(paired, text):
    config = tf.BertConfig(**TEXT, num_labels=3, problem_type="multi_label_classification", initializer_range=0.5)
    model = copy.deepcopy(original := tf.BertForSequenceClassification(config).eval())
    model.classifier.bias += 1  # The top label stays, and so does the softmax.
    lines = text.splitlines()[:40]
    ours, theirs = (
        torch.distributions.Bernoulli(logits=torch.cat([each(**paired([x], return_tensors="pt"))[0] for x in lines]))
        for each in (model, original)
    )
    quality, _ = measured(model, original, paired, lines)
    same = ((ours.probs > 0.5) == (theirs.probs > 0.5)).all(1).float().mean()
    assert quality["metric"] == "label_agreement" and 0.9 > quality["after"] == pytest.approx(same.item())
    assert quality["divergence"] == pytest.approx(torch.distributions.kl_divergence(theirs, ours).mean().item(), 1e-3)


@pytest.mark.usefixtures("fresh_accelerate")
@pytest.mark.parametrize("task", ["pairs", "tagging"])
def test_classes_that_are_numbered_in_another_order_give_no_score(run, paired, text, caplog, task):
    model, order = model_for(task), [TAGS[at] for at in (0, 3, 4, 1, 2)]
    if task == "pairs":
        model.config.id2label = {0: "contradiction", 1: "entailment"}
    model.save_pretrained("source")
    paired.save_pretrained("source")
    rows = [*rows_for(task, model, paired, text)]
    for name, tags in (("own.jsonl", TAGS), ("other.jsonl", order)):
        numbered = [
            row | {"label": row["label"] ^ (tags is order)}
            if task == "pairs"
            else row | {"ner_tags": [*map(tags.index, row["ner_tags"])]}
            for row in rows
        ]
        Path(name).write_text("\n".join(map(json.dumps, numbered)))
    assert run("evaluate", "source", "--data", "own.jsonl", "--json")["value"] == 1
    assert "in another order" in run("evaluate", "source", "--data", "other.jsonl", status=2)
    data = "--data", "own.jsonl", "--eval-data", "other.jsonl"
    Path("own.jsonl").write_text("\n".join(json.dumps(row) for row in rows_for(task, model, paired, text[5000:], 9)))
    options = "--mixer", "none", "--bits", 8, "--calibration-tokens", 4000
    report = run("convert", "source", *data, *options, "--out", "a", "--json")
    assert report["quality"]["metric"].endswith("agreement") and "labels are not used" in caplog.text
    assert "in another order" in run("finetune", "a", *data, "--device", "cpu", "--out", "b", status=2)


@pytest.mark.parametrize("skill", [0, 0.2, 0.6])
@pytest.mark.parametrize("classes", [2, 5, 100])
def test_a_bad_or_one_sided_model_is_not_taken_for_another_numbering(classes, skill):
    task = task_for(model_for("pairs"), tf.ByT5Tokenizer())
    task.guesses_numbering = True
    for count in (5, 30, 300) * 5:
        labels = torch.multinomial(torch.rand(classes) ** 3, count, replacement=True)
        for guesses in (torch.randint(classes, (count,)), torch.ones(count, dtype=torch.long)):
            predictions = torch.where(torch.rand(count) < skill, labels, guesses)
            require_same_numbering({"label": labels, "prediction": predictions}, task, "")


def test_text_with_no_entities_gives_no_score(paired, text):
    model = model_for("tagging")
    model.classifier.bias.data[0] += 20
    report = structsurgeon.convert(model, "none", data=text.splitlines()[:30], tokenizer=paired)
    assert math.isnan(report["quality"]["after"]) and "nothing to measure entity agreement on" in summarize(report)


@pytest.mark.parametrize("task", ["regression", "tagging"])
def test_labels_that_the_model_cannot_give_stop_an_evaluation(run, prepared, task):
    Path("a.jsonl").write_text(json.dumps({"text": "a", "label": "high", "tokens": ["a"], "ner_tags": ["B-DATE"]}))
    cause = "'high' is not a number" if task == "regression" else "no class 'b-date'"
    assert cause in run("evaluate", prepared(task)[0], "--data", "a.jsonl", status=2)


def test_held_out_pairs_share_no_passage_and_grow_with_what_can_be_spared(paired, text):
    lines = text.splitlines()
    corpus = read_corpus([(line[:6], lines[at // 5]) for at, line in enumerate(lines)])
    sizes = {}
    for limited in (False, True):
        _, fitting, held_out = prepare(model_for("pairs"), paired, corpus, None, 300, for_a_limit=limited)
        fitted, held = ({e.other_texts for b in split.batches for e in b.examples} for split in (fitting, held_out))
        assert not fitted & held
        sizes[held_out.name.split(" of")[0]] = held_out.tokens
    assert 300 <= sizes["a tenth"] < 350 and 1200 <= sizes["half"] < 1250


def embedder(model, tokenizer, folder):
    """Saved as its own class, whatever sentence-transformers makes of it."""
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    whole = SentenceTransformer(modules=[modules.Transformer(folder), modules.Pooling(32, "mean")])
    whole.save(folder, create_model_card=False)
    model.save_pretrained(folder)
    return whole


def test_an_embedding_model_may_name_a_head_that_it_lacks(run, paired, text):
    whole = embedder(tf.MPNetModel(tf.MPNetConfig(**TEXT)), paired, "source")
    config = Path("source/config.json")
    config.write_text(config.read_text().replace("MPNetModel", "MPNetForMaskedLM"))  # as in all-mpnet-base-v2
    run("convert", "source", "--bits", 8, "--mixer", "none", "--effort", "fast", "--out", "a")
    assert_close(SentenceTransformer("a").encode([text[:40]]), whole.encode([text[:40]]), atol=0.05, rtol=0)


def test_an_embedding_model_with_a_head_is_exported_without_it(run, paired, text):
    embedder(build("qwen3", num_hidden_layers=1), paired, "source")
    Path("a.txt").write_text(text[:1500], encoding="utf-8")
    run("convert", "source", "--mixer", "none", "--keep", 0.5, "--effort", "fast", "--data", "a.txt", "--out", "a")
    assert run("export", "a", "--format=onnx", "--out=b", "--json")["onnx"]["outputs"] == ["last_hidden_state"]
    assert run("evaluate", "b", "--data", "a.txt", "--against", "a", "--json")["value"] == 1


def test_a_model_that_searches_for_its_own_span_is_compared_by_its_outputs(paired, text):
    model = tf.XLNetForQuestionAnswering(tf.XLNetConfig(vocab_size=120, d_model=32, n_layer=1, n_head=4, d_inner=48))
    assert measured(model.eval(), model, paired, text.splitlines()[:3])[0]["metric"] == "similarity"


@pytest.mark.usefixtures("fresh_accelerate")
def test_a_run_that_an_earlier_release_measured_otherwise_keeps_its_training(run, prepared, monkeypatch):
    source, data = prepared("reranking")
    run("convert", source, "--mixer", "none", "--keep", 0.3, "--out", "a")
    command = "finetune", "a", "--data", data, "--max-steps", 2, "--evaluations", 2, "--device", "cpu", "--out", "b"
    save = Loop._save

    def save_as_then(self):
        if self.position.step:
            for each in self.position.evaluations:
                del each["quality"]
                each |= {"metric": "similarity", "value": 0.999, "objective": 1e-6}
            save(self)
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Loop, "_save", save_as_then)
        run(*command, status=130)
    evaluations = run(*command, "--json")["training"][0]["evaluations"]
    assert [(each["step"], each["metric"]) for each in evaluations] == [(at, HEADLINES["reranking"]) for at in (0, 2)]
