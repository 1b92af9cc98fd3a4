"""A tokenizer as GGUF metadata. llama.cpp has a few fixed algorithms, and any other tokenizer is refused."""

import json
import re
from typing import Any

from gguf import TokenType

from ...errors import UserError
from .layout import refused_tokenizer

_SPACE = "▁"
_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
_MARKS = r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_BYTE_LEVEL, _DIGITS = "GPT-2's own", "each digit"
# llama.cpp's name for the splits that a pre-tokenizer makes, with whether a word in the vocabulary skips the merges.
_PRE_TOKENIZERS = {
    (_BYTE_LEVEL, False): "gpt-2",
    (_DIGITS, _BYTE_LEVEL, False): "smollm",
    (_WORDS + r"\p{N}" + _MARKS, False): "qwen2",
    (_WORDS + r"\p{N}{1,3}" + _MARKS, True): "llama-bpe",
    (_WORDS + r"\p{N}{1,3}" + _MARKS, False): "dbrx",
}
_STRIPPING_NAME = re.compile(r"(phi)(-?3)", re.IGNORECASE)  # Only by its name does llama.cpp know such a model.
_NEVER_STRIPPING = {"<unk>", "<s>", "<|endoftext|>"}


def vocabulary_keys(tokenizer: Any, model: Any, name: str) -> dict[str, Any]:
    """And the model's name, on which the tokenizer depends."""
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise UserError("A GGUF file holds the model's tokenizer, so --runtime gguf needs its tokenizer.json.")
    state, rows = json.loads(tokenizer.backend_tokenizer.to_str()), len(model.get_input_embeddings().weight)
    kind = state["model"]["type"]
    if kind not in ("BPE", "WordPiece"):
        raise refused_tokenizer(f"it is a {kind} model")
    if max(state["model"]["vocab"].values()) >= rows:
        raise refused_tokenizer(f"it has more tokens than the {rows:,} that the model embeds")
    tokens, types = [f"[PAD{at}]" for at in range(rows)], [TokenType.UNUSED] * rows
    for token, at in state["model"]["vocab"].items():
        tokens[at], types[at] = token, TokenType.NORMAL
    added = [each for each in state["added_tokens"] if each["id"] < rows]
    for each in added:
        tokens[each["id"]] = each["content"]
        types[each["id"]] = TokenType.CONTROL if each["special"] else TokenType.USER_DEFINED
    algorithm = _word_pieces if kind == "WordPiece" else _sentence_pieces if state["model"]["byte_fallback"] else _bytes
    keys = algorithm(tokenizer, state, tokens, types)
    keys |= {"tokens": tokens, "token_type": [*map(int, types)], **_special_tokens(tokenizer, model, kind)}
    keys["token_type_count"] = getattr(model.config, "type_vocab_size", None)
    templates = (
        tokenizer.chat_template if isinstance(tokenizer.chat_template, dict) else {"default": tokenizer.chat_template}
    )
    return {
        "general.name": name if kind == "WordPiece" else _name_for(name, added),
        **{f"tokenizer.ggml.{key}": value for key, value in keys.items()},
        **{f"tokenizer.chat_template.{key}".removesuffix(".default"): text for key, text in templates.items()},
    }


def end_ids(tokenizer: Any, model: Any) -> list[int]:
    """The tokens that end an answer, the tokenizer's own first."""
    given = getattr(model, "generation_config", None) and model.generation_config.eos_token_id
    ends = [tokenizer.eos_token_id, *(given if isinstance(given, list) else [given])]
    return [each for each in dict.fromkeys(ends) if each is not None and each < len(tokenizer)]


def _special_tokens(tokenizer: Any, model: Any, kind: str) -> dict[str, Any]:
    bare, whole = (tokenizer("a", add_special_tokens=special).input_ids for special in (False, True))
    start = next(at for at in range(len(whole) + 1) if whole[at : at + len(bare)] == bare)
    before, after, ends = whole[:start], whole[start + len(bare) :], end_ids(tokenizer, model)
    if kind == "WordPiece" and (before, after) != ([tokenizer.cls_token_id], [tokenizer.sep_token_id]):
        raise refused_tokenizer("it does not frame a text as BERT does")
    if kind != "WordPiece" and (len(before) > 1 or after not in ([], ends[:1])):
        raise refused_tokenizer("it puts other tokens around a text than one at its start and its eos_token at its end")
    ids = {
        "bos": next((each for each in (*before, tokenizer.bos_token_id, *ends) if each is not None), None),
        **dict(zip(("eos", "eot", "eom"), ends, strict=False)),
        "unknown": tokenizer.unk_token_id,
        "seperator": tokenizer.sep_token_id,  # sic
        "padding": tokenizer.pad_token_id,
        "mask": tokenizer.mask_token_id,
    }
    ids = {key: at for key, at in ids.items() if at is not None and at < len(model.get_input_embeddings().weight)}
    adds = {"add_bos_token": bool(before), "add_eos_token": bool(after) and after == ends[:1]}
    return {f"{key}_token_id": at for key, at in ids.items()} | adds


def _name_for(name: str, added: list[dict[str, Any]]) -> str:
    """In a model that is called Phi-3, nearly all added tokens swallow the spaces after them. In others none does."""
    contents, stripping = {each["content"] for each in added}, {each["content"] for each in added if each["rstrip"]}
    if stripping and contents >= _NEVER_STRIPPING and "</s>" in stripping and stripping == contents - _NEVER_STRIPPING:
        name, added = name if _STRIPPING_NAME.search(name) else f"{name} (Phi-3)", [{**e, "rstrip": 0} for e in added]
    else:
        name = _STRIPPING_NAME.sub(r"\1 3", name)
    if odd := [each["content"] for each in added if each["lstrip"] or each["rstrip"] or each["single_word"]]:
        raise refused_tokenizer(f"its token {odd[0]!r} depends on the spaces beside it")
    return name


def _bytes(tokenizer: Any, state: dict[str, Any], tokens: list[str], types: list[TokenType]) -> dict[str, Any]:
    model, pre = state["model"], state["pre_tokenizer"] or {}
    steps, splits = pre.get("pretokenizers", [pre]), []
    for step in steps:
        if step.get("type") == "ByteLevel" and not step["add_prefix_space"]:
            splits += [_BYTE_LEVEL] * step["use_regex"]
        elif step.get("type") == "Split" and (step["behavior"], step["invert"]) in (
            ("Isolated", False),
            ("Removed", True),
        ):
            splits.append(step["pattern"].get("Regex"))
        else:
            splits.append(_DIGITS if step == {"type": "Digits", "individual_digits": True} else "")
    name = _PRE_TOKENIZERS.get((*splits, model["ignore_merges"]))
    if (
        name is None
        or steps[-1]["type"] != "ByteLevel"
        or model["continuing_subword_prefix"]
        or model["end_of_word_suffix"]
    ):
        raise refused_tokenizer("it splits a text into words in another way than GPT-2, SmolLM, Qwen or Llama 3")
    if state["normalizer"] not in (None, {"type": "NFC"}, {"type": "Sequence", "normalizers": []}):
        raise refused_tokenizer("it normalizes a text")
    if not model["merges"]:
        raise refused_tokenizer("it has no merges")
    return {"model": "gpt2", "pre": name, "merges": [" ".join(pair) for pair in model["merges"]]}


def _sentence_pieces(
    tokenizer: Any, state: dict[str, Any], tokens: list[str], types: list[TokenType]
) -> dict[str, Any]:
    """llama.cpp has no merges for these. It joins any two neighbours that make a token, the best scored first."""
    backend, probe = tokenizer.backend_tokenizer, "A  b\té\u0301 \uff21\n12, c "
    text = backend.normalizer.normalize_str(probe) if backend.normalizer else probe
    pieces = [piece for piece, _ in backend.pre_tokenizer.pre_tokenize_str(text)] if backend.pre_tokenizer else [text]
    if pieces not in ([prefix + probe.replace(" ", _SPACE)] for prefix in ("", _SPACE)):
        raise refused_tokenizer("it normalizes or splits a text before its merges")
    ids, merges = {token: at for at, token in enumerate(tokens)}, [(*pair,) for pair in state["model"]["merges"]]
    for byte in range(256):
        if (token := f"<0x{byte:02X}>") in ids:
            types[ids[token]] = TokenType.BYTE
        elif byte > 127 or chr(byte) not in ids:
            raise refused_tokenizer(f"it has no token for the byte {byte}")
    ranks, known = {left + right: rank for rank, (left, right) in reversed([*enumerate(merges)])}, {*merges}
    for at, token in enumerate(tokens):
        if types[at] == TokenType.USER_DEFINED and _SPACE in token and token in ranks:
            types[at] = TokenType.NORMAL  # llama.cpp would print the mark in place of a space.
        pairs = ((token[:cut], token[cut:]) for cut in range(1, len(token))) if types[at] == TokenType.NORMAL else ()
        if any(left in ids and right in ids and (left, right) not in known for left, right in pairs):
            raise refused_tokenizer(f"its merges are not SentencePiece's, which make {token!r} of any two parts")
    scores = [-float(ranks.get(token, len(merges))) for token in tokens]
    return {"model": "llama", "pre": "default", "scores": scores, "add_space_prefix": pieces[0].startswith(_SPACE)}


def _word_pieces(tokenizer: Any, state: dict[str, Any], tokens: list[str], types: list[TokenType]) -> dict[str, Any]:
    """llama.cpp marks a word's first piece, where WordPiece marks the others."""
    uncased = {"type": "BertNormalizer", "clean_text": True, "handle_chinese_chars": True, "lowercase": True}
    if state["normalizer"] not in ({**uncased, "strip_accents": each} for each in (None, True)):
        raise refused_tokenizer("it does not normalize a text as the uncased BERT does")
    if state["pre_tokenizer"] != {"type": "BertPreTokenizer"}:
        raise refused_tokenizer("it does not split a text as BERT does")
    mark = state["model"]["continuing_subword_prefix"]
    for at, token in enumerate(tokens):
        if types[at] == TokenType.NORMAL:
            tokens[at] = token.removeprefix(mark) if token.startswith(mark) and token != mark else _SPACE + token
    return {"model": "bert", "pre": "default"}
