"""The examples with which each command's help ends."""

_EXAMPLES = {
    "convert": {
        "gpt2 --out gpt2-4bit": "quantize to 4 bits, calibrated on the model's own samples",
        "gpt2 --size 60MB --data notes.txt --out gpt2-60mb": "quantize to a size, calibrated on your text",
        "gpt2 --runtime gguf --size 80MB": "a file for llama.cpp, Ollama and LM Studio",
        "gpt2 --keep 0.5 --data notes.txt": "half of the projections' parameters",
    },
    "inspect": {
        "gpt2 --bits 3": "the layers and the size that this would give",
        "gpt2-bidiag --diagnose --targets 'h.0.*'": "the mixers of the first block",
    },
    "finetune": {
        "gpt2-4bit --data notes.txt --out gpt2-tuned --max-minutes 30": "distil from the original",
        "gpt2-4bit --out gpt2-tuned": "the same, on text that the original writes",
        "gpt2-4bit --data notes.txt --out gpt2-lora --method lora --task-weight 1": "learn the text itself",
    },
    "run": {
        "smol-bidiag": "chat with a chat model, or try another on an example",
        "gpt2-4bit 'Once upon a time' --against": "a completion, and then the original's",
        "minilm 'a query' 'one text' 'another text'": "rank the texts",
    },
    "evaluate": {"gpt2-4bit --data other.txt --against gpt2": "both models' scores, and how far apart they are"},
    "bench": {"gpt2-4bit": "time and memory, beside the original's", "gpt2-4bit --compile": "also compiled"},
    "export": {
        "gpt2-4bit --format onnx --out gpt2-onnx": "for a page or ONNX Runtime; convert with --runtime onnx",
        "minilm --format onnx --products int8 --out minilm-onnx": "a byte a weight, and faster for an encoder",
        "gpt2-4bit --out gpt2-dense": "for stock transformers, at the original's size",
    },
    "add-loader": {"gpt2-4bit": "then: transformers serve gpt2-4bit --trust-remote-code"},
    "push": {"gpt2-4bit your-name/gpt2-4bit --private": "after `hf auth login`"},
    "patches": {"": "list them", "gpt2": "print one"},
}


def examples_of(command: str) -> str:
    shown = (f"  # {what}\n  structsurgeon {command} {given}".rstrip() for given, what in _EXAMPLES[command].items())
    return "\n".join(["examples:", *shown])
