"""Compare ONNX files of one mean-pooled embedding model: their size, nearest neighbours and speed.

It needs only `pip install onnxruntime 'tokenizers<1'`. The overlap is that of each question's ten nearest passages with
those of the first file. Files take turns, and each time is a median over the rounds.
"""

import argparse
import json
import statistics
import time
from pathlib import Path

import numpy as np
import onnxruntime
from tokenizers import Tokenizer

NEIGHBOURS, BATCH, LONGEST, TIMED_TEXTS = 10, 32, 256, 64
PAUSE = 0.1  # for the last session's threads to stop spinning


def arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="JSON lines, each with a `question` and its `context`")
    parser.add_argument("tokenizer", help="a tokenizer.json")
    parser.add_argument("files", nargs="+", type=Path, help="the original in float32, and then the others")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5, help="0 leaves out the timing")
    parser.add_argument("--no-overlap", action="store_true")
    return parser.parse_args()


def batches(tokenizer, texts, size):
    """By length, as sentence-transformers makes them."""
    texts = sorted(texts, key=len)
    for start in range(0, len(texts), size):
        encoded = tokenizer.encode_batch(texts[start : start + size])
        rows = np.array([(each.ids, each.attention_mask, each.type_ids) for each in encoded]).transpose(1, 0, 2)
        yield dict(zip(("input_ids", "attention_mask", "token_type_ids"), rows.copy(), strict=True))


def embed(session, inputs):
    sums = [(session.run(["last_hidden_state"], each)[0] * each["attention_mask"][..., None]).sum(1) for each in inputs]
    return np.concatenate([each / np.linalg.norm(each, axis=1, keepdims=True) for each in sums])


def nearest(session, questions, passages):
    similarities = embed(session, questions) @ embed(session, passages).T
    return [set(row) for row in (-similarities).argsort(1)[:, :NEIGHBOURS]]


def race(sessions, inputs, rounds):
    times = [[] for _ in sessions]
    for _ in range(rounds):
        for session, own in zip(sessions, times, strict=True):
            time.sleep(PAUSE)
            start = time.perf_counter()
            embed(session, inputs)
            own.append(time.perf_counter() - start)
    return [statistics.median(own) for own in times]


def main():
    options, settings = arguments(), onnxruntime.SessionOptions()
    settings.intra_op_num_threads = options.threads
    tokenizer = Tokenizer.from_file(options.tokenizer)
    tokenizer.enable_padding()
    tokenizer.enable_truncation(LONGEST)
    rows = [json.loads(line) for line in options.data.read_text(encoding="utf-8").splitlines()]
    questions, passages = [row["question"] for row in rows], [*dict.fromkeys(row["context"] for row in rows)]
    sessions = [onnxruntime.InferenceSession(file, settings) for file in options.files]
    print("MB:", *(f"{file.stat().st_size / 1e6:.2f}" for file in options.files))
    if not options.no_overlap:
        inputs = [[*batches(tokenizer, texts, BATCH)] for texts in (questions, passages)]
        found = [nearest(session, *inputs) for session in sessions]
        shared = ([len(ours & theirs) for ours, theirs in zip(own, found[0], strict=True)] for own in found)
        print("Overlap:", *(f"{statistics.mean(counts) / NEIGHBOURS:.4f}" for counts in shared))
    work = {
        "questions, one at a time": (questions[:TIMED_TEXTS], 1),
        "questions, in batches": (questions[:TIMED_TEXTS], BATCH),
        "passages, in a batch": (passages[: BATCH // 2], BATCH),
    }
    for name, (texts, size) in work.items() if options.rounds else ():
        times = race(sessions, [*batches(tokenizer, texts, size)], options.rounds)
        print(f"ms for {len(texts)} {name}:", *(f"{1e3 * each:.0f}" for each in times))


if __name__ == "__main__":
    main()
