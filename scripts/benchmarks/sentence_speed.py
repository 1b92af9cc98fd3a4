"""Time a converted embedding model in `SentenceTransformer`, in turn with an ONNX file in ONNX Runtime.

Usage: sentence_speed.py CHECKPOINT FILE.onnx DATA. DATA has JSON lines, each with a `question` and its `context`.
Both times include tokenizing and pooling.
"""

import json
import sys
from pathlib import Path

import onnxruntime
import torch
from onnx_embeddings import BATCH, LONGEST, batches, embed
from peers import OURS, processor_name, race, show, timed
from sentence_transformers import SentenceTransformer
from tokenizers import Tokenizer

from structsurgeon.runtime.forward import why_not_fused

checkpoint, file, data = sys.argv[1:]
model, settings = SentenceTransformer(checkpoint, device="cpu").eval(), onnxruntime.SessionOptions()
settings.intra_op_num_threads = torch.get_num_threads()
session, tokenizer = onnxruntime.InferenceSession(file, settings), Tokenizer.from_file(f"{checkpoint}/tokenizer.json")
tokenizer.enable_padding()
tokenizer.enable_truncation(LONGEST)
rows = [json.loads(line) for line in Path(data).read_text(encoding="utf-8").splitlines()]
print(f"{processor_name()}, {torch.get_num_threads()} threads. {why_not_fused(model) or 'The fused step runs'}.")
for name, count in (("question", 8 * BATCH), ("context", BATCH)):
    texts = [*dict.fromkeys(row[name] for row in rows)][:count]
    contenders = {
        OURS: timed(lambda texts=texts: model.encode(texts, batch_size=BATCH)),
        "ONNX Runtime": timed(lambda texts=texts: embed(session, batches(tokenizer, texts, BATCH))),
    }
    show(f"{len(texts)} {name}s", race(contenders, 7))
