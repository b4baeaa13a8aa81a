"""Small trained tokenizers of each kind that GGUF files are made from, and text to try them on."""

import io
import random
from functools import cache

import sentencepiece
import transformers
from sentencepiece.sentencepiece_model_pb2 import ModelProto
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, trainers
from tokenizers import pre_tokenizers as pre
from transformers.integrations.gguf.gguf_tokenizer_mapping import GGUF_PRE_TOKENIZER_SPLITS
from transformers.tokenization_utils_base import generate_merges

from multigraft.text.tokenizer_files.load import load_tokenizer
from tests.model.gguf.convert_tokenizer import convert_tokenizer

TEMPLATE = "{% for m in messages %}{{ bos_token }}{{ m.content }}{{ eos_token }}{% endfor %}"
ASCII = [
    *("the", " the", "Hello", " world", "camelCase", "HTTPServer", "I'm", "he'LL", "don't", "aaa"),
    *(" ", " ", "  ", " " * 5, " " * 37, "\n", "\n\n", "\r\n", "\t", " \n", ".", "!?", "//", "/\n"),
    *("1", "42", "2024", "1234567", "3.14", "<", "|>", "[PAD600]", " unmerged"),
]
WORDS = [
    *ASCII,
    *("東京", "日本語", "한국어", "привет", "ÉCOLE", "kočka", "हिन्दी", "ภาษา", "²", "٣", "\xa0"),
    *("caf\xe9", "cafe\u0301", "\u212b", "🦙", "👩\u200d🚀", "\ufffd", "\u3000"),
]
BYTE_LEVEL = "gpt-2 olmo smollm dbrx smaug-bpe llama-bpe lfm2 qwen2 qwen35 tekken pixtral gpt-4o"
PIECES = {"llama": "llama", "unscored": "llama", "phi3": "phi3", "gemma": "gemma3"}
KINDS = [*BYTE_LEVEL.split(), "phi4", "phi4-mini", *PIECES, "gemma4"]


def texts(seed, count, extra=(), words=WORDS):
    choose, pool = random.Random(seed), [*words, *extra]
    return ["".join(choose.choices(pool, k=choose.randrange(1, 14))) for _ in range(count)]


def write_pair(kind, folder):
    """The original tokenizer, which is saved in `folder`, and a GGUF file that is made from it."""
    folder.mkdir(exist_ok=True)
    options = {"architecture": PIECES.get(kind, "gemma4")}
    if kind in PIECES or kind == "gemma4":
        hf = _pieces(kind, folder)
    else:
        name = {"phi4": "dbrx", "phi4-mini": "gpt-4o"}.get(kind, kind)
        hf = _byte_level(kind, name)
        options = {"architecture": "llama" if name == kind else "phi3", "pre": name}
    hf.chat_template = TEMPLATE
    hf.save_pretrained(folder)
    path = convert_tokenizer(folder, folder / "vocabulary.gguf", vocab_size=1024, **options)
    return load_tokenizer(folder, ""), path


@cache
def _merged_across_words():
    """Its merges join any neighbours, so that every split shows in the ids."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre.ByteLevel(False, use_regex=False)
    alphabet = pre.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=900, initial_alphabet=alphabet, show_progress=False)
    backend.train_from_iterator(
        texts(0, 1500, words=[w for w in WORDS if w != " unmerged"]), trainer
    )
    return backend.to_str().replace('"vocab":{', '"vocab":{"Ġunmerged":900,')


def _byte_level(kind, name):
    backend = Tokenizer.from_str(_merged_across_words())
    pattern = GGUF_PRE_TOKENIZER_SPLITS.get("tekken" if name == "pixtral" else name)
    steps = [pre.Split(Regex(pattern), "isolated")] if pattern else []
    steps += [pre.Digits(True)] if name == "smollm" else []
    backend.pre_tokenizer = pre.Sequence([*steps, pre.ByteLevel(False, use_regex=not pattern)])
    backend.normalizer = normalizers.NFC() if name in ("olmo", "qwen2", "qwen35") else None
    backend.model.ignore_merges = bool(pattern) and name not in ("dbrx", "qwen2", "qwen35")
    backend.decoder = decoders.ByteLevel()
    special = ["<|endoftext|>", "<|begin text:|>", "<|im_sep|>", "<|endofprompt|>"]
    if kind == "phi4":
        special = [AddedToken(each, lstrip=True, rstrip=True) for each in special]
    elif kind == "phi4-mini":
        special[1:3] = [AddedToken(each, rstrip=True) for each in (special[1], "<|user|>")]
    backend.add_special_tokens(special)
    if kind == name:
        backend.add_tokens(["<think>", "kočka", *(["  ", "   "] if name == "olmo" else [])])
    adds_bos = name in ("llama-bpe", "lfm2", "tekken", "pixtral")
    if adds_bos:
        backend.add_special_tokens(["<s>"])
    return transformers.TokenizersBackend(
        tokenizer_object=backend,
        bos_token="<s>" if adds_bos else "<|begin text:|>",
        eos_token="<|endoftext|>",
        add_bos_token=adds_bos,
    )


_GEMMA_ADDED = ("<start_of_turn>", "<table>", "\n", "\n\n", *("▁" * n for n in range(2, 32)))
_GEMMA4_SPECIAL = ("<|turn>", "<turn|>", "<|channel>", "<channel|>", '<|"|>', "<|think|>")


@cache
def trained_pieces(is_gemma):
    written = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(texts(0, 1500, words=WORDS[:-4])),
        model_writer=written,
        model_type="bpe",
        vocab_size=600,
        hard_vocab_limit=False,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
        add_dummy_prefix=not is_gemma,
        user_defined_symbols=[*_GEMMA_ADDED, *_GEMMA4_SPECIAL] if is_gemma else [],
        num_threads=1,
        minloglevel=2,
    )
    model = ModelProto.FromString(written.getvalue())
    for each in model.pieces:
        if not is_gemma and not each.piece.strip("▁"):
            each.score = -1e9  # as in Llama 2
    return model


def _pieces(kind, folder):
    model = trained_pieces(is_gemma := kind.startswith("gemma"))
    if kind not in ("unscored", "gemma4"):
        (folder / "tokenizer.model").write_bytes(model.SerializeToString())
    vocab = {each.piece: index for index, each in enumerate(model.pieces)}
    merges = generate_merges(vocab, {each.piece: each.score for each in model.pieces})
    options = {"vocab": vocab, "merges": merges, "add_bos_token": True}
    if is_gemma:
        roles = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "</s>", "mask_token": None}
        hf = transformers.GemmaTokenizer(**options, **roles)
        hf.add_tokens([*_GEMMA4_SPECIAL] if kind == "gemma4" else _GEMMA_ADDED[0], True)
        if kind == "gemma4":
            hf.add_special_tokens({"extra_special_tokens": [*_GEMMA4_SPECIAL[:2]]})
        else:
            hf.add_tokens([AddedToken(each, normalized=False) for each in _GEMMA_ADDED[1:]])
        return hf
    hf = transformers.LlamaTokenizer(**options, legacy=False)
    names = ["<|placeholder1|>", "<|user|>"] if kind == "phi3" else ["<|im_end|>"]
    hf.add_tokens(
        [AddedToken(each, rstrip=kind == "phi3", normalized=False) for each in names], True
    )
    if kind != "phi3":
        hf.add_special_tokens({"extra_special_tokens": names})
        return hf
    backend = hf.backend_tokenizer
    backend.add_special_tokens([AddedToken("</s>", rstrip=True, normalized=False)])
    steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    backend.normalizer, backend.pre_tokenizer = normalizers.Sequence(steps), None
    return transformers.TokenizersBackend(tokenizer_object=backend, **hf.special_tokens_map)
