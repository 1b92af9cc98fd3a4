import math
import random
from pathlib import Path

import pytest

import structsurgeon
from structsurgeon import UserError
from structsurgeon.pipeline import calibrate
from structsurgeon.pipeline.search import Limit
from structsurgeon.recipes.recipe import Recipe

from ..tiny import build


@pytest.mark.parametrize("seed", range(40))
def test_the_search_ends_where_trying_every_keep_does(seed):
    rng = random.Random(seed)
    slope, bend, floor, ratio = rng.uniform(3, 15), rng.uniform(0.5, 2), rng.uniform(0, 0.3), rng.uniform(1.01, 2)

    def quality(keep):
        return None if keep < floor else (20, 20 * math.exp(5 * (1 - keep) ** 2 * math.exp(-slope * keep**bend)))

    found = Limit("--max-perplexity-ratio", ratio).search(quality)
    keeps = [step / 50 for step in range(1, 50)]
    assert found["keep"] == min(keep for keep in keeps if quality(keep) and quality(keep)[1] / 20 <= ratio)
    assert len(found["tries"]) <= 11


@pytest.mark.parametrize(("enough", "expected"), [(0, 1.25), (1.3, 1.375), (2, 2), (4.01, 4.125), (8, 8)])
def test_bits_are_searched_in_eighths_from_1_25_to_8(enough, expected):
    limit = Limit.given(1.1, None, Recipe(), {})
    found = limit.search(lambda bits: (20, 21 if bits >= enough else 30))
    assert found["bits"] == expected and len(found["tries"]) <= 11


def test_an_accuracy_that_jumps_and_a_limit_that_is_met_exactly():
    found = Limit("--max-accuracy-drop", 1).search(lambda keep: (0.91, 0.9 if keep > 0.13 else 0.5))
    assert found["keep"] == 0.14 and len(found["tries"]) <= 11


@pytest.mark.parametrize("after", [2.0, math.inf, math.nan])
def test_a_limit_that_nothing_meets(after):
    with pytest.raises(UserError, match=r"No smaller model .* --keep 0.98 gives"):
        Limit("--max-perplexity-ratio", 1.1).search(lambda keep: (1.0, after))


@pytest.mark.parametrize(
    ("options", "ratio", "searched", "layers"), [(["--core=sparse"], 1.02, "keep", 8), ([], 1.002, "bits", 10)]
)
def test_it_calibrates_once_and_its_recipe_gives_the_same_model(
    run, source, text_file, monkeypatch, options, ratio, searched, layers
):
    calls, collect = [], calibrate.survey
    monkeypatch.setattr(calibrate, "survey", lambda *arguments: calls.append(1) or collect(*arguments))
    report = run(
        "convert", source, "--data", text_file, *options, "--max-perplexity-ratio", ratio, "--out", "a", "--json"
    )
    found, tries = report["recipe"][searched], {each[searched]: each["spent"] for each in report["search"]["tries"]}
    assert len(calls) == 1 < len(tries) and len(report["layers"]) == layers
    quality = report["quality"]
    assert max(quality["after"] / quality["before"], math.exp(quality["divergence"])) == pytest.approx(tries[found])
    assert tries[found] <= ratio
    assert all(spent > ratio for tried, spent in tries.items() if tried < found)
    assert f"--{searched} {found} is the least" in Path("a/README.md").read_text(encoding="utf-8")
    run("convert", source, "--patch", "a", "--out", "b")
    assert Path("a/model.safetensors").read_bytes() == Path("b/model.safetensors").read_bytes()


def test_a_classifier_in_python(tokenizer, labelled_file):
    model = build("gpt2-classifier", initializer_range=0.1)
    with pytest.raises(UserError, match="by its accuracy, so use --max-accuracy-drop"):
        structsurgeon.convert(model, data=labelled_file, tokenizer=tokenizer, max_perplexity_ratio=1.1)
    with pytest.raises(UserError, match="Pass --data"):
        structsurgeon.convert(model, max_accuracy_drop=1)
    options = {"mixer": "none", "data": labelled_file, "tokenizer": tokenizer}
    quality = structsurgeon.convert(model, max_accuracy_drop=5, **options)["quality"]
    assert quality["after"] >= quality["before"] - 0.05 and quality["agreement"] >= 0.95


def score(metric, before, after, **more):
    return {"metric": metric, "before": before, "after": after, "samples": 50, **more}


@pytest.mark.parametrize(
    ("scores", "agreement", "spent"),
    [
        ([score("accuracy", 0.1, 0.12)], 0.7, 30),
        ([score("accuracy", 0.9, 0.88)], 0.98, 2),
        ([score("entity_f1", 0.1, 0.1), score("entity_agreement", 1, 0.6)], 0.95, 40),
        ([score("answer_f1", 0, 0), score("exact_match", 0, 0), score("answer_agreement", 1, 0.5)], 0.9, 50),
        ([score("rank_correlation", -0.8, 0), score("rank_agreement", 1, 0.1)], None, 90),
        ([score("rank_correlation", 0.8, 0.3), score("rank_agreement", 1, 0.9)], None, 50),
        ([score("perplexity", 900, 800), score("chrf", 0.05, 0.06)], 0.4, 60),
        ([score("word_error_rate", 0.1, 0.3, lower_is_better=True)], 0.9, 20),
        ([score("similarity", 1, 0.999), score("explained_variance", 1, 0.2)], None, 80),
        ([score("neighbour_overlap", 1, 0.9), score("explained_variance", 1, 0.2)], None, 10),
    ],
)
def test_a_drop_is_that_of_the_score_or_of_the_agreement_whichever_is_more(scores, agreement, spent):
    limit, quality = Limit("--max-accuracy-drop", 1), {**scores[0], "figures": scores[1:], "agreement": agreement}
    assert limit.spent(*limit.worst(quality)) == spent


def test_a_perplexity_that_falls_on_unsuitable_text_does_not_lift_its_limit():
    limit, quality = Limit("--max-perplexity-ratio", 1.1), score("perplexity", 900, 800, divergence=math.log(2))
    assert limit.spent(*limit.worst(quality)) == pytest.approx(2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--max-perplexity-ratio 0.1", "above 1"),
        ("--max-perplexity-ratio nan", "above 1"),
        ("--max-accuracy-drop -1", "percentage points"),
        ("--max-accuracy-drop 1 --max-perplexity-ratio 2", "not both"),
        ("--max-perplexity-ratio 2 --keep 0.3", "leave out --keep, and give --core sparse"),
        ("--max-perplexity-ratio 2 --insert before-mlp", "leave out --insert"),
        ("--max-perplexity-ratio 2 --core 2:4", "fixed for --core 2:4"),
    ],
)
def test_mistakes(run, source, options, message):
    assert message in run("convert", source, *options.split(), status=2)
