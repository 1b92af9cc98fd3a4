"""A tiny model of each family that GGUF has built in, with a tokenizer of its real kind."""

import collections
import copy

import torch
import transformers as tf
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

AWKWARD = [
    "Hello  world,\n\n\tit's   12345 o'clock (WE'LL see)!\r\n",
    "naïve café Ünïcödé ß 日本語のテキスト Привет 🙂👩‍💻",
    "def f(x):\n    return x**2  # 1,000.50  7   ",
    "a\u00a0b \u2013 “quoted” ... <b>&amp;</b> \\n %s {{ x }}",
]
ROWS = 640  # more than any of the tokenizers has
CHAT = (
    "{% for each in messages %}<|im_start|>{{ each.role }}\n{{ each.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}%s| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def wrapped(core, first=None, **special):
    if first:
        core.post_processor = processors.TemplateProcessing(f"{first} $A", None, [(first, core.token_to_id(first))])
    return tf.PreTrainedTokenizerFast(tokenizer_object=core, **special)


def byte_level(text, *splits, regex=True, ignore_merges=False, first=None):
    core = Tokenizer(models.BPE(ignore_merges=ignore_merges))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(False, use_regex=False), decoders.ByteLevel()
    special, alphabet = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"], pre_tokenizers.ByteLevel.alphabet()
    # It is trained with no splits, so that each wrong split changes the tokens.
    trainer = trainers.BpeTrainer(vocab_size=600, special_tokens=special, initial_alphabet=alphabet, max_token_length=4)
    core.train_from_iterator([*text.splitlines()[:20], *AWKWARD * 9], trainer)
    core.pre_tokenizer = pre_tokenizers.Sequence([*splits, pre_tokenizers.ByteLevel(False, use_regex=regex)])
    core.add_tokens(["<think>"])
    return wrapped(core, first, bos_token=special[0], eos_token=special[2], chat_template=CHAT)


def split(digits):
    return pre_tokenizers.Split(Regex(WORDS % digits), "isolated")


def sentence_pieces(text, prefix=True, strips=False):
    """As transformers converts a SentencePiece model: any two pieces that make a third are a merge."""
    text = (text[:2000] + "".join(AWKWARD[::2]) * 9).replace(" ", "▁")
    counts = collections.Counter(text[at : at + size] for size in (1, 2, 3) for at in range(len(text) - size))
    special = ["<unk>", "<s>", "</s>"]
    pieces = [*special, *(f"<0x{byte:02X}>" for byte in range(256)), *(each for each, _ in counts.most_common(350))]
    ids = {piece: at for at, piece in enumerate(pieces)}
    pairs = ((each[:cut], each[cut:]) for each in pieces[259:] for cut in range(1, len(each)))
    core = Tokenizer(models.BPE(ids, [pair for pair in pairs if set(pair) <= ids.keys()], byte_fallback=True))
    core.normalizer = normalizers.Sequence([*[normalizers.Prepend("▁")] * prefix, normalizers.Replace(" ", "▁")])
    core.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    stripping = ["</s>", "<|im_start|>", "<|im_end|>"]
    added = ["<unk>", "<s>", "<|endoftext|>", *stripping]
    core.add_special_tokens([AddedToken(each, rstrip=strips and each in stripping, normalized=False) for each in added])
    return wrapped(core, "<s>", bos_token="<s>", eos_token="<|endoftext|>", unk_token="<unk>")


def word_pieces(text, **options):
    letters = sorted(set((text + "".join(AWKWARD[::2])).lower()) - set(" \t\r\n"))
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters, *(f"##{each}" for each in letters)]
    pieces += ["hello", "clock", "##rld", "12", "##34", "語", *text.split()[:50]]
    return tf.BertTokenizer(vocab={piece: at for at, piece in enumerate(dict.fromkeys(pieces))}, **options)


TOKENIZERS = {
    "gpt-2": byte_level,
    "smollm": lambda text: byte_level(text, pre_tokenizers.Digits(individual_digits=True)),
    "qwen2": lambda text: byte_level(text, split(""), regex=False),
    "llama-3": lambda text: byte_level(text, split("{1,3}"), regex=False, ignore_merges=True, first="<|endoftext|>"),
    "dbrx": lambda text: byte_level(text, split("{1,3}"), regex=False),
    "llama-2": sentence_pieces,
    "gemma": lambda text: sentence_pieces(text, prefix=False),
    "phi-3": lambda text: sentence_pieces(text, strips=True),
    "bert": word_pieces,
}

SIZES = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 256}
SIZES |= {"vocab_size": ROWS, "max_position_embeddings": 512, "initializer_range": 0.1}
DECODER = {**SIZES, "num_key_value_heads": 1, "bos_token_id": 0, "eos_token_id": 2, "pad_token_id": None}
GEMMA = {**DECODER, "head_dim": 64, "query_pre_attn_scalar": 64, "sliding_window": 8, "final_logit_softcapping": 3.0}
STRETCHED = {"rope_theta": 500.0, "factor": 8.0, "original_max_position_embeddings": 64}
LLAMA3 = {**STRETCHED, "rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LINEAR = {"rope_type": "linear", "rope_theta": 500.0, "factor": 4.0}
LONG = {**STRETCHED, "rope_type": "longrope", "partial_rotary_factor": 0.75}
LONG |= {"short_factor": [1.5] * 12, "long_factor": [1.0 + at for at in range(12)]}
TWO_ROPES = {"full_attention": LINEAR, "sliding_attention": {"rope_type": "default", "rope_theta": 50.0}}
EXPERTS = {"num_experts": 3, "num_experts_per_tok": 3, "moe_intermediate_size": 32, "norm_topk_prob": True}

FAMILIES = {
    "llama-3": (tf.LlamaForCausalLM, "llama-3", {**DECODER, "rope_parameters": LLAMA3, "head_dim": 64}),
    "smollm": (tf.LlamaForCausalLM, "smollm", {**DECODER, "tie_word_embeddings": True, "attention_bias": True}),
    "mistral": (tf.MistralForCausalLM, "llama-2", {**DECODER, "rope_parameters": LINEAR, "sliding_window": 256}),
    "qwen2": (tf.Qwen2ForCausalLM, "qwen2", {**DECODER, "rope_parameters": {**STRETCHED, "rope_type": "yarn"}}),
    "qwen3": (tf.Qwen3ForCausalLM, "qwen2", {**DECODER, "head_dim": 64}),
    "qwen3-experts": (tf.Qwen3MoeForCausalLM, "dbrx", {**DECODER, **EXPERTS}),
    "gemma2": (tf.Gemma2ForCausalLM, "gemma", {**GEMMA, "attn_logit_softcapping": 2.0}),
    "gemma3": (tf.Gemma3ForCausalLM, "gemma", {**GEMMA, "num_hidden_layers": 6, "rope_parameters": TWO_ROPES}),
    "phi3": (tf.Phi3ForCausalLM, "phi-3", {**DECODER, "rope_parameters": LONG, "original_max_position_embeddings": 64}),
    "gpt2": (tf.GPT2LMHeadModel, "gpt-2", {**SIZES, "bos_token_id": 0, "eos_token_id": 0}),
    "bert": (tf.BertModel, "bert", SIZES),
}


def save(family, folder, text, tokenizer=None, dtype=torch.float32, **changes):
    """No norm or bias is at its start, and the tokens have a mean, so that a slip in any of those shows."""
    model_class, kind, settings = FAMILIES[family]
    torch.manual_seed(0)
    model = model_class(model_class.config_class(**copy.deepcopy({**settings, **changes}))).eval()
    for parameter in model.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter) * (parameter.ndim == 1)
    model.get_input_embeddings().weight.data += 0.1 * torch.randn(model.config.hidden_size)
    model.to(dtype).save_pretrained(folder)
    (tokenizer or TOKENIZERS[kind](text)).save_pretrained(folder)
    return folder
