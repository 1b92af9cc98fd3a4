"""A converted t5-small's translations and a converted Whisper's transcripts. It uses none of the product's metrics.

python scripts/benchmarks/generated_text.py make FOLDER WIKITEXT_TRAIN WIKITEXT_VALID    (needs espeak-ng)
python scripts/benchmarks/generated_text.py translate FOLDER ORIGINAL [CHECKPOINT...]
python scripts/benchmarks/generated_text.py transcribe FOLDER ORIGINAL [CHECKPOINT...]

Calibrate on FOLDER/prompts.txt or FOLDER/speech. The original's outputs are kept in FOLDER for the next run.
"""

import json
import random
import re
import subprocess
import sys
from pathlib import Path

import soundfile
import soxr
import torch
from transformers import AutoModelForSeq2SeqLM, AutoModelForSpeechSeq2Seq, AutoProcessor, AutoTokenizer

import structsurgeon  # noqa: F401


def sentences(file):
    """Those of 8 to 30 words and marks that have only letters, commas and apostrophes."""
    found = (each.strip() for line in Path(file).read_text().split("\n") for each in re.split(r"(?<= \.) ", line))
    plain = (each for each in found if re.fullmatch(r"[A-Z][A-Za-z ,']+ \.", each) and 8 <= len(each.split()) <= 30)
    chosen = sorted({re.sub(r" ([,.]|'s)", r"\1", each) for each in plain})
    random.Random(0).shuffle(chosen)
    return chosen


def make(folder, train, valid):
    for prefix, texts, spoken in (("", sentences(train), 150), ("test_", sentences(valid)[:200], 100)):
        (speech := folder / f"{prefix}speech").mkdir(parents=True)
        (folder / f"{prefix}prompts.txt").write_text("".join(f"translate English to German: {x}\n" for x in texts))
        for at, text in enumerate(texts[:spoken]):
            subprocess.run(["espeak-ng", "-v", "en-us", "-s", "150", "-w", speech / f"{at:03}.wav", text], check=True)
            (speech / f"{at:03}.txt").write_text(text)


def share(counts, totals):
    """With its 95% interval, by a bootstrap over the sentences."""
    draws = torch.randint(len(counts), (2000, len(counts)), generator=torch.Generator().manual_seed(0))
    low, high = (counts[draws].sum(1) / totals[draws].sum(1)).quantile(torch.tensor([0.025, 0.975]))
    return f"{counts.sum() / totals.sum():.1%} of {totals.sum()} ({low:.1%} to {high:.1%})"


def translate(folder, original, *checkpoints):
    """Each checkpoint is teacher-forced through the original's greedy German."""
    tokenizer = AutoTokenizer.from_pretrained(original)
    lines = sorted((folder / "test_prompts.txt").read_text().splitlines(), key=len)
    parts = [tokenizer(lines[at : at + 25], padding=True, return_tensors="pt") for at in range(0, len(lines), 25)]
    if not (kept := folder / "german.pt").exists():
        model = AutoModelForSeq2SeqLM.from_pretrained(original, dtype=torch.float32)
        torch.save([model.generate(**part, max_new_tokens=128, num_beams=1, do_sample=False) for part in parts], kept)
    for name in checkpoints:
        model, same, counts = AutoModelForSeq2SeqLM.from_pretrained(name, dtype=torch.float32), [], []
        for part, ids in zip(parts, torch.load(kept), strict=True):
            written = ids[:, 1:] != tokenizer.pad_token_id
            best = model(**part, decoder_input_ids=ids[:, :-1]).logits.argmax(-1)
            same.append(((best == ids[:, 1:]) & written).sum(1))
            counts.append(written.sum(1))
        print(f"{name}: the original's next token for {share(torch.cat(same), torch.cat(counts))}")


def words(text):
    return re.sub(r"[^\w\s]", "", text.lower()).split()


def edits(truth, heard):
    row = list(range(len(heard) + 1))
    for at, word in enumerate(truth, 1):
        above, row = row, [at]
        for place, other in enumerate(heard, 1):
            row.append(min(above[place] + 1, row[-1] + 1, above[place - 1] + (word != other)))
    return row[-1]


def transcribe(folder, original, *checkpoints):
    processor, files = AutoProcessor.from_pretrained(original), sorted(folder.glob("test_speech/*.wav"))
    truths = [words(file.with_suffix(".txt").read_text()) for file in files]

    def transcripts(name):
        model, texts = AutoModelForSpeechSeq2Seq.from_pretrained(name, dtype=torch.float32), []
        for at in range(0, len(files), 10):
            sounds = [soxr.resample(*soundfile.read(file, dtype="float32"), 16000) for file in files[at : at + 10]]
            ids = model.generate(**processor(sounds, sampling_rate=16000, return_tensors="pt"), max_new_tokens=80)
            texts += processor.batch_decode(ids, skip_special_tokens=True)
        return texts

    def errors(texts):
        return torch.tensor([edits(truth, words(text)) for truth, text in zip(truths, texts, strict=True)])

    if not (kept := folder / "transcripts.json").exists():
        kept.write_text(json.dumps(transcripts(original)))
    before, totals = errors(json.loads(kept.read_text())), torch.tensor([*map(len, truths)])
    print(f"{original}: word errors {share(before, totals)}")
    for name in checkpoints:
        after = errors(texts := transcripts(name))
        (folder / f"{Path(name).name}.json").write_text(json.dumps(texts))
        print(f"{name}: word errors {share(after, totals)}, a change of {share(after - before, totals)}")


if __name__ == "__main__":
    if len(sys.argv) < 4:
        sys.exit(__doc__)
    with torch.no_grad():
        {"make": make, "translate": translate, "transcribe": transcribe}[sys.argv[1]](Path(sys.argv[2]), *sys.argv[3:])
