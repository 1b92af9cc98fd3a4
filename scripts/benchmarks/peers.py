"""Time a quantized checkpoint beside dense torch, ONNX Runtime and llama.cpp, and against the machine's limits.

Contenders take turns, and each figure is a median over the rounds. ONNX Runtime needs `pip install onnxruntime onnx`.
"""

import argparse
import copy
import functools
import importlib.util
import math
import platform
import re
import statistics
import time
from pathlib import Path

import torch
from limits import Limits
from other_runtimes import MatMulNBits, llama_seconds
from random_weights import quantize_at_random, random_low_bit_layer
from torch import nn
from transformers.pytorch_utils import Conv1D

from structsurgeon import StructuredLinear
from structsurgeon.data.sampling import generate
from structsurgeon.export.onnx.opening import opener
from structsurgeon.kernels import cpu
from structsurgeon.measure.timing import compiling
from structsurgeon.models.source import Source
from structsurgeon.report.screen import table
from structsurgeon.runtime.forward import why_not_fused

PROMPT_TOKENS, NEW_TOKENS, LAYER_WIDTH = 512, 48, 4096
COPIED_BYTES = 400_000_000  # more than any cache holds
PAUSE = 0.1  # for the last contender's threads to stop spinning
OURS, DENSE, ONNX, LLAMA = "structsurgeon", "dense torch", "MatMulNBits", "llama.cpp"
COMPILED, EXPORTED = f"{OURS}, compiled", f"{OURS}, as ONNX"


def arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", nargs="?", help="a causal model from `convert --bits` (default: the layer alone)")
    parser.add_argument("--against", metavar="MODEL", help="the original (default: the one it was converted from)")
    parser.add_argument("--random", action="store_true", help="the checkpoint is dense: time random 4-bit weights")
    parser.add_argument("--llama", nargs=2, metavar=("LLAMA_BENCH", "GGUF"), help="that program, and the model's file")
    parser.add_argument("--onnx", metavar="FOLDER", help="also time this, from `export --format onnx`")
    parser.add_argument("--compile", action="store_true", help="also generate with a static cache, compiled")
    parser.add_argument("--no-layer", action="store_true", help="leave out the large layer")
    parser.add_argument("--no-dense", action="store_true", help="leave out dense torch, and the products alone")
    parser.add_argument("--context", type=int, help="also time a token after so many others")
    parser.add_argument("--depth", type=int, default=4, help="the factors in each mixer of the large layer")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    return parser.parse_args()


def timed(work, steps=1):
    """A contender: a function that does the work, and gives the seconds for one step of it."""

    def seconds():
        start = time.perf_counter()
        work()
        return (time.perf_counter() - start) / steps

    return seconds


def race(contenders, rounds):
    """Each contender's median seconds, after a round that warms up."""
    times = {name: [] for name in contenders}
    for _ in range(rounds + 1):
        for name, seconds in contenders.items():
            time.sleep(PAUSE)
            times[name].append(seconds())
    return {name: statistics.median(own[1:]) for name, own in times.items()}


def show(title, times, amounts=None, limit=None):
    """`amounts` are the contenders' bytes or multiply-adds, and `limit` is the most of those in a second."""
    others = [name for name in times if not name.startswith(OURS)]
    rows = [(title, "ms", *(f"speed over {name}" for name in others), "of the limit" if limit else "")]
    for name, seconds in times.items():
        share = f"{amounts[name] / seconds / limit:.0%}" if limit and name in amounts else ""
        rows.append((name, f"{1e3 * seconds:.4g}", *(f"{times[other] / seconds:.2f}" for other in others), share))
    print(f"\n{table(rows)}", flush=True)


def bytes_of(modules):
    return sum(tensor.nbytes for module in modules for tensor in (*module.parameters(), *module.buffers()))


def has_onnx():
    return all(map(importlib.util.find_spec, ("onnx", "onnxruntime")))


def loaded(source):
    model = source.model()
    for tensor in (*model.parameters(), *model.buffers()):
        tensor.data = tensor.data.clone()  # Some files map their weights unaligned, which slows them.
    return model


def products_of(model):
    """Each product that one token passes through, the head included, with its input."""
    calls = []
    layers = [each for each in model.modules() if isinstance(each, StructuredLinear | nn.Linear | Conv1D)]
    hooks = [
        layer.register_forward_pre_hook(lambda layer, inputs: calls.append((layer, inputs[0]))) for layer in layers
    ]
    model(torch.zeros(1, 1, dtype=torch.long))
    for hook in hooks:
        hook.remove()
    return calls


def repeated(work, count):
    return timed(lambda: [work() for _ in range(count)], count)


def whole_model(options, limits):
    source = Source(options.checkpoint, dtype="float32")
    models = {OURS: quantize_at_random(loaded(source)) if options.random else loaded(source)}
    if not options.no_dense:
        models[DENSE] = loaded(source if options.random else source.original(options.against))
    print(f"The plain path runs: {why}." if (why := why_not_fused(models[OURS])) else "The fused step runs.")
    ids = torch.randint(models[OURS].config.vocab_size, (1, PROMPT_TOKENS))
    prompt = {name: timed(functools.partial(generate, model, ids, 1)) for name, model in models.items()}
    start = functools.partial(generate, ids=ids[:, :1], new_tokens=NEW_TOKENS)
    token = {name: timed(functools.partial(start, model), NEW_TOKENS) for name, model in models.items()}
    if options.onnx:
        exported = opener(Source(options.onnx), "cpu")()
        prompt[EXPORTED] = timed(functools.partial(generate, exported, ids, 1))
        token[EXPORTED] = timed(functools.partial(start, exported), NEW_TOKENS)
    if options.compile:
        compiled = functools.partial(start, models[OURS], **compiling())
        token[COMPILED] = timed(compiled, NEW_TOKENS)
    late = {name: functools.partial(late_token, model, options.context) for name, model in models.items()}
    if options.llama:
        prompt[LLAMA] = functools.partial(llama_seconds, *options.llama, prompt=PROMPT_TOKENS)
        token[LLAMA] = lambda: llama_seconds(*options.llama, new_tokens=NEW_TOKENS) / NEW_TOKENS
        late[LLAMA] = lambda: llama_seconds(*options.llama, new_tokens=NEW_TOKENS, context=options.context) / NEW_TOKENS

    show(f"{PROMPT_TOKENS} tokens in", race(prompt, options.rounds))
    show("Each new token", race(token, options.rounds))
    if options.context:
        show(f"Each new token after {options.context}", race(late, options.rounds))
    if not options.no_dense:
        products_alone(models, options, limits)


def late_token(model, context):
    ids = torch.randint(model.config.vocab_size, (1, context + 1))
    cache = model(ids[:, :-1], logits_to_keep=1).cache
    return timed(functools.partial(generate, model, ids, NEW_TOKENS, cache=cache), NEW_TOKENS)()


def products_alone(models, options, limits):
    calls = {name: products_of(model) for name, model in models.items()}
    products = {name: repeated(lambda own=own: [layer(x) for layer, x in own], 8) for name, own in calls.items()}
    read = {name: bytes_of(layer for layer, _ in own) for name, own in calls.items()}
    if has_onnx():
        peer = MatMulNBits([(layer(x).shape[-1], x.shape[-1]) for layer, x in calls[DENSE]], tokens=1)
        products[ONNX], read[ONNX] = repeated(peer, 8), peer.bytes
    show_limited("Products alone, one token", products, read, limits.bytes_read, "GB read", options.rounds)


def large_layer(options, limits):
    shape = LAYER_WIDTH, LAYER_WIDTH
    layers = {OURS: random_low_bit_layer(*shape, options.depth, torch.zeros(LAYER_WIDTH)), DENSE: nn.Linear(*shape)}
    read = {name: bytes_of([layer]) for name, layer in layers.items()}
    copies = {name: [copy.deepcopy(layers[name]) for _ in range(COPIED_BYTES // size)] for name, size in read.items()}
    for tokens in (1, PROMPT_TOKENS):
        x, contenders = torch.randn(tokens, LAYER_WIDTH), {}
        counts = {name: len(own) if tokens == 1 else min(len(own), 6) for name, own in copies.items()}
        for name, count in counts.items():
            contenders[name] = timed(lambda own=copies[name][:count], x=x: [layer(x) for layer in own], count)
        if has_onnx():
            peer = MatMulNBits([shape] * counts[OURS], tokens)
            contenders[ONNX], read[ONNX] = timed(peer, counts[OURS]), peer.bytes / counts[OURS]
        title = f"{LAYER_WIDTH} x {LAYER_WIDTH}, {tokens} in"
        if tokens == 1:
            show_limited(title, contenders, read, limits.bytes_read, "GB read", options.rounds)
        else:
            work = dict.fromkeys(contenders, tokens * math.prod(shape))
            show_limited(title, contenders, work, limits.multiply_adds, "G integer multiply-adds", options.rounds)


def show_limited(title, contenders, amounts, rate, unit, rounds):
    """The limit takes its turn with the contenders, since what a shared machine gives changes by the minute."""
    times = race({**contenders, "limit": rate}, rounds)
    limit = times.pop("limit")
    show(title, times, amounts, limit)
    print(f"The limit: {limit / 1e9:.1f} {unit} in a second." if limit else "The limit is not known here.")


def processor_name():
    info = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return found[1] if found else platform.machine()


@torch.no_grad()
def main():
    options, limits = arguments(), Limits()
    torch.set_num_threads(options.threads)
    torch.manual_seed(0)
    print(f"{processor_name()}, {options.threads} threads, {cpu.instruction_set()} kernels, torch {torch.__version__}")
    if not has_onnx():
        print("ONNX Runtime is left out: `pip install onnxruntime onnx` adds it.")
    if options.checkpoint:
        whole_model(options, limits)
    if not options.no_layer:
        large_layer(options, limits)


if __name__ == "__main__":
    main()
