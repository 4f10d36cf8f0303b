"""Small trained tokenizers that are built like those of published models."""

import json

import transformers
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

VOCAB_SIZE = 800
TEXTS = [
    "Hello world, it's 12345 apples and I'LL pay $6,789.50 (don't ask)!",
    "def f(x):\n    return x//2  # halfWay/HTTPServer\n\n\n\tpass;\n/usr/bin  ",
    "Grüße aus Köln. नमस्ते दुनिया 你好，世界 🦙 2024年",
]
UNSEEN = ["  Ünseen wörds 987654 ☃\r\n", "a<think>b</think> c"]
CHAT = (
    "{{ bos_token }}{% for m in messages %}<|{{ m.role }}|>\n{{ m.content }}{{ eos_token }}\n{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>\n{% endif %}"
)
_ROLES = ["<|system|>", "<|user|>", "<|assistant|>"]
_TAIL = r"|\s*[\r\n]+|\s+(?!\S)|\s+"
_LLAMA3 = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*" + _TAIL
_TEKKEN = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|"
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|"
    r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*" + _TAIL
)
_GPT4O = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?|"
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?|"
    r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*" + _TAIL
)


def split(pattern, behavior="isolated"):
    by_pattern = pre_tokenizers.Split(Regex(pattern), behavior, invert=behavior == "removed")
    return pre_tokenizers.Sequence([by_pattern, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)])


def byte_level(pre_tokenizer, normalizer=None, ignore_merges=False):
    """Its merges cross the borders of words, so the ids show where a text was split."""
    core = Tokenizer(models.BPE(ignore_merges=ignore_merges))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    core.train_from_iterator(TEXTS, trainers.BpeTrainer(vocab_size=450, initial_alphabet=alphabet, show_progress=False))
    if ignore_merges:
        # A word that no merges lead to.
        description = json.loads(core.to_str())
        description["model"]["vocab"]["Ġask"] = description["model"]["vocab"].get("Ġask", core.get_vocab_size())
        core = Tokenizer.from_str(json.dumps(description))
    core.normalizer, core.pre_tokenizer, core.decoder = normalizer, pre_tokenizer, decoders.ByteLevel()
    return core


def sentencepiece(normalizer=None, pre_tokenizer=None):
    """As transformers converts one: every way to make a token is a merge, and earlier tokens go first."""
    trained = Tokenizer(models.BPE())
    trained.pre_tokenizer = pre_tokenizers.Metaspace()
    trained.train_from_iterator(TEXTS, trainers.BpeTrainer(vocab_size=160, show_progress=False))
    pieces = sorted(trained.get_vocab(), key=trained.token_to_id)
    tokens = ["<unk>", *(f"<0x{byte:02X}>" for byte in range(256)), *pieces]
    cuts = [(piece[:cut], piece[cut:]) for piece in pieces for cut in range(1, len(piece))]
    merges = [pair for pair in cuts if set(pair) <= set(pieces)]
    core = Tokenizer(models.BPE({token: id for id, token in enumerate(tokens)}, merges, byte_fallback=True))
    core.normalizer, core.pre_tokenizer = normalizer, pre_tokenizer
    core.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    return core


def like(tokenizer_class):
    theirs = tokenizer_class().backend_tokenizer
    return {"pre_tokenizer": theirs.pre_tokenizer, "normalizer": theirs.normalizer}


def _with_prefix():
    return normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])


def _digits_apart():
    steps = [pre_tokenizers.Digits(individual_digits=True), pre_tokenizers.ByteLevel(add_prefix_space=False)]
    return pre_tokenizers.Sequence(steps)


KINDS = {
    "granite3": lambda: byte_level(pre_tokenizers.ByteLevel(add_prefix_space=False)),
    "smollm2": lambda: byte_level(_digits_apart()),
    "qwen2": lambda: byte_level(**like(transformers.Qwen2Tokenizer)),
    "qwen3.5": lambda: byte_level(**like(transformers.Qwen3_5Tokenizer)),
    "llama3": lambda: byte_level(split(_LLAMA3), ignore_merges=True),
    "olmo2": lambda: byte_level(split(_LLAMA3, "removed")),
    "mistral-nemo": lambda: byte_level(split(_TEKKEN), ignore_merges=True),
    "phi4-mini": lambda: byte_level(split(_GPT4O, "removed")),
    "llama2": lambda: sentencepiece(_with_prefix()),
    "phi3": lambda: sentencepiece(_with_prefix()),
    "mistral": lambda: sentencepiece(**like(transformers.LlamaTokenizer)),
    "gemma3": lambda: sentencepiece(**like(transformers.GemmaTokenizer)),
}


def wrap(core, template=CHAT, roles_take_spaces=False):
    """The tokenizer adds <s> to plain text."""
    core.add_special_tokens(["<s>", AddedToken("</s>", rstrip=roles_take_spaces, normalized=False), "<|endoftext|>"])
    core.add_special_tokens([AddedToken(role, rstrip=roles_take_spaces, normalized=False) for role in _ROLES])
    core.add_tokens([AddedToken(tag, rstrip=roles_take_spaces, normalized=False) for tag in ("<think>", "</think>")])
    core.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", core.token_to_id("<s>"))])
    special = {"bos_token": "<s>", "eos_token": "</s>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, chat_template=template, **special)
