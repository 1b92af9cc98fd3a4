"""A converted model beside its original on SQuAD rows or lines of text, through the libraries that users load it with.

    python scripts/benchmarks/task_quality.py search ORIGINAL CHECKPOINT test.jsonl
    python scripts/benchmarks/task_quality.py rerank ORIGINAL CHECKPOINT test.jsonl
    python scripts/benchmarks/task_quality.py answer ORIGINAL CHECKPOINT... test.jsonl
    python scripts/benchmarks/task_quality.py entities ORIGINAL CHECKPOINT... lines.txt

Of structsurgeon it uses only the loader, so that it checks the figures of a report.
"""

import argparse
import json
import re
import string
from collections import Counter
from pathlib import Path

import numpy as np
import torch
from sentence_transformers import CrossEncoder, SentenceTransformer
from transformers import AutoModelForQuestionAnswering, AutoTokenizer, pipeline

import structsurgeon  # noqa: F401

Rows = list[dict]
LINES = 500


def nearest_passages(name: str, rows: Rows, count: int) -> list[list[str]]:
    model, passages = SentenceTransformer(name, device="cpu"), sorted({row["context"] for row in rows})
    scores = model.similarity(model.encode_query([row["question"] for row in rows]), model.encode_document(passages))
    return [[passages[at] for at in places] for places in scores.topk(count).indices.tolist()]


def search(name: str, rows: Rows) -> tuple[list[set], dict[str, float]]:
    found = nearest_passages(name, rows, 10)
    right = np.mean([row["context"] == passages[0] for row, passages in zip(rows, found, strict=True)])
    return [{*passages} for passages in found], {"right passage first": right}


def rerank(name: str, rows: Rows) -> tuple[list[set], dict[str, float]]:
    pairs = [(row["question"], passage) for row in rows for passage in row["candidates"]]
    best = CrossEncoder(name, device="cpu").predict(pairs, batch_size=8).reshape(len(rows), -1).argmax(1)
    chosen = [row["candidates"][at] for row, at in zip(rows, best, strict=True)]
    right = np.mean([row["context"] == passage for row, passage in zip(rows, chosen, strict=True)])
    return [{passage} for passage in chosen], {"right passage first": right}


@torch.no_grad()
def answer(name: str, rows: Rows) -> tuple[list[set], dict[str, float]]:
    model, tokenizer = AutoModelForQuestionAnswering.from_pretrained(name), AutoTokenizer.from_pretrained(name)
    given, f1, exact = [], [], []
    for row in rows:
        inputs = tokenizer(row["question"], row["context"], truncation="only_second", return_tensors="pt")
        output, inside = model(**inputs), [at for at, half in enumerate(inputs.sequence_ids()) if half == 1]
        starts, ends = output.start_logits[0].tolist(), output.end_logits[0].tolist()
        _, a, b = max((starts[a] + ends[b], a, b) for a in inside for b in range(a, min(a + 30, inside[-1] + 1)))
        said = words(row["context"][inputs.token_to_chars(a).start : inputs.token_to_chars(b).end])
        truths = [words(text) for text in row["answers"]["text"]]
        given.append({" ".join(said)})
        exact.append(said in truths)
        f1.append(max(2 * (Counter(said) & Counter(each)).total() / max(1, len(said + each)) for each in truths))
    return given, {"F1": np.mean(f1), "exact match": np.mean(exact)}


def entities(name: str, rows: Rows) -> tuple[list[set], dict[str, float]]:
    tagger = pipeline("token-classification", name, aggregation_strategy="first", device="cpu")
    found = tagger([row["text"] for row in rows])
    spans = {(at, each["start"], each["end"], each["entity_group"]) for at, own in enumerate(found) for each in own}
    return [spans], {"entities": len(spans)}


def words(text: str) -> list[str]:
    """As SQuAD compares them: with no case, punctuation or articles."""
    return re.sub(r"\b(a|an|the)\b", " ", text.lower().translate(str.maketrans("", "", string.punctuation))).split()


def main(argv: list[str] | None = None) -> None:
    tasks = {task.__name__: task for task in (search, rerank, answer, entities)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("task", choices=tasks)
    parser.add_argument("models", nargs="+", help="the original, then the checkpoints")
    parser.add_argument("data", type=Path)
    parser.add_argument("--retriever", default="sentence-transformers/all-MiniLM-L6-v2", help="finds five to rerank")
    arguments = parser.parse_args(argv)
    lines = [line for line in arguments.data.read_bytes().splitlines() if line.strip()]
    if arguments.task == "entities":
        rows = [{"text": line.decode()} for line in lines[:LINES]]
    else:
        rows = [*map(json.loads, lines)]
    if arguments.task == "rerank":
        found = nearest_passages(arguments.retriever, rows, 5)
        rows = [row | {"candidates": passages} for row, passages in zip(rows, found, strict=True)]
    wanted: list[set] = []
    for name in arguments.models:
        given, figures = tasks[arguments.task](name, rows)
        wanted = wanted or given
        f1 = [2 * len(a & b) / (len(a) + len(b)) for a, b in zip(given, wanted, strict=True)]
        figures["as the original"] = np.mean(f1)
        print(f"{name}:", ", ".join(f"{metric} {value:.4f}" for metric, value in figures.items()), flush=True)


if __name__ == "__main__":
    main()
