"""What the names of two models say about whether they are one model."""

import os
import re
from typing import NamedTuple

from multigraft.model.files.hub import is_hub_id
from multigraft.model.gguf.source import split_tag

# A quantizer appends one of these to a model's name, and then details of its own.
_QUANTIZED = re.compile(
    r"[-_.](bnb|awq|auto(awq|gptq|round)|gptq|gguf|ggml|mlx|exl\d|hqq|aqlm|eetq|torchao|quanto"
    r"|(de)?quant(ized)?|smoothquant|loftq|qat|(int|fp|nf|nvfp|mxfp)[2-8]|[it]?q[1-8]|w\d+a\d+"
    r"|i1|imat(rix)?|b?f(16|32)(?=(-\d+-of-\d+)?\.gguf)"
    r"|\d[\d.]*-?(bits?|bpw))(?![a-z\d]).*"
)
_UNREAD = re.compile(r"(?i)(?<![a-z])(mlx|exl\d|hqq|aqlm|eetq|torchao|quanto)(?![a-z])")
# These words say how a model was packed, or who copied it.
_PACKING = re.compile(
    r"meta|nvidia|hf|ms|unsloth|ud|b?f(p|loat)?(16|32)|safetensors|(re)?shard(s|ed)|\d+[gm]b"
    r"|quantized|text|copy|clone|mirror|backup|fork|reupload(ed)?|ungated|local|reference"
    r"|peft|compatible"
)
_TUNINGS = {"base": "base", "pt": "base", "chat": "chat", "instruct": "instruct", "it": "instruct"}
# Unsloth shortened these names.
_MIRRORS = {
    "mistral-7b": "mistral-7b-v0.1",
    "solar-10.7b": "solar-10.7b-v1.0",
    "tinyllama": "tinyllama-1.1b-intermediate-step-1431k-3t",
    "tinyllama-chat": "tinyllama-1.1b-chat-v1.0",
    "zephyr-sft": "mistral-7b-sft-beta",
}
# A relative path that begins with one of these looks like a hub id once it is on another machine.
_USUAL_FOLDERS = re.compile(
    r"(.*[-_])?(base|cache|checkpoint|ckpt|data|download|export|hf|llm|merged|model|out|output"
    r"|experiment|final|local|pretrain(ed)?|result|run|saved?|tmp|weight|work(space)?)"
    r"s?([-_]dir)?",
    re.IGNORECASE,
)
_OWNER_PREFIX = re.compile(r"[a-z-]+_(?=[a-z])")
_WITHOUT_OWNER = "distilgpt2", "gpt2", "gpt2-large", "gpt2-medium", "gpt2-xl"
_SNAPSHOT = re.compile(r"(?:.*/)?models--([^/]+)/snapshots/([^/]+)")
# The chat models of these families have no suffix, so people add one to a folder's name.
_PLAIN_CHAT_NAMES = re.compile(
    r"deepseek|gptoss|granite4|idefics3|lfm|nemotron|phi|qwen3|qwq|smollm3"
)
_SIZE = re.compile(r"[\d.]+[bB]\b")
_NUMBER = re.compile(r"\d+(?:\.\d+)*")


class _Release(NamedTuple):
    """The parts of a model's name that its mirrors and quantizations share."""

    stem: str  # such as "llama-3.1-8b"
    tuning: str  # one of the values of _TUNINGS, or empty

    @property
    def bare(self) -> str:
        return re.sub(r"[-.]", "", self.stem)


def hub_id(name: str) -> str | None:
    """The repository that a model's name, or the path of its snapshot in a cache, stands for."""
    if snapshot := _SNAPSHOT.fullmatch(_as_posix(name)):
        return snapshot[1].replace("--", "/")
    owner, slash, rest = name.partition("/")
    is_path = _USUAL_FOLDERS.fullmatch(owner) or _SIZE.match(rest)  # as in llama3/8b-instruct
    is_likely = not is_path if slash else name in _WITHOUT_OWNER
    return name if is_likely and is_hub_id(name) and not os.path.isdir(name) else None  # noqa: PTH112


def short_name(name: str) -> str:
    """A hub id, or the last part of a path."""
    return hub_id(name) or _as_posix(name).rpartition("/")[2]


def is_quantized(name: str) -> bool:
    return bool(_QUANTIZED.search(_last_part(name)))


def is_unread(name: str) -> bool:
    """Whether the name is of a quantization that cannot be served."""
    return bool(_UNREAD.search(short_name(name)))


def same_by_inner_name(one: str, gguf: str, inner: str) -> bool | None:
    """`same_by_name` for a GGUF model, whose `general.name` is `inner`.

    A fine-tune often keeps its base's there, so that never overrules the name it is served by.
    `general.base_model` tells nothing: it is the converted model, or that model's own base.
    """
    by_inner = same_by_name(one, "/" + inner.rpartition("/")[2])
    if (same := same_by_name(one, gguf)) is not False:
        return same or by_inner
    # A repository of quantizations may have any name.
    is_other_tuning = _release(split_tag(gguf)[0], one).bare == _release(one, gguf).bare
    return None if by_inner and not is_other_tuning else False


def same_by_name(one: str, other: str) -> bool | None:
    """Whether two names are of one model, or None if the names do not tell."""
    one, other = split_tag(one)[0], split_tag(other)[0]
    first, second = _release(one, other), _release(other, one)
    are_hub_ids = hub_id(one) and hub_id(other)
    if (first.bare, first.tuning) == (second.bare, second.tuning):
        # Unrelated folders are called "model", "final" or "checkpoint-500".
        is_usual = _USUAL_FOLDERS.fullmatch(first.stem.rstrip("-0123456789") or "model")
        return None if is_usual and not are_hub_ids else True
    if are_hub_ids:
        return False
    if hub_id(one):
        return False if _contradicts(second, first) else None
    return False if hub_id(other) and _contradicts(first, second) else None


def _contradicts(folder: _Release, repository: _Release) -> bool:
    """A folder's name may leave out a part of its model's name, but it states nothing false."""
    if folder.bare == repository.bare:
        is_plain_chat = not repository.tuning and _PLAIN_CHAT_NAMES.match(repository.bare)
        is_chat = bool(is_plain_chat) or repository.tuning in ("chat", "instruct")
        return folder.tuning in (("base",) if is_chat else ("chat", "instruct"))
    patterns = {_NUMBER.sub("#", each.stem).replace("-", "") for each in (folder, repository)}
    numbers = zip(*(_NUMBER.findall(each.stem) for each in (folder, repository)), strict=False)
    return len(patterns) == 1 and not all(
        full.replace(".", "").startswith(short.replace(".", "")) for short, full in numbers
    )


def _release(name: str, other: str) -> _Release:
    last = _last_part(name).replace("___", ".")  # ModelScope's cache writes a dot so.
    # A copy's name may begin with the owner of the original, as in google_gemma-3-4b-it.
    if (owner := _owner(other)) and not _last_part(other).startswith(f"{owner}-"):
        last = re.sub(rf"\A{re.escape(owner)}[-_]+(?=[a-z])", "", last)
    # bartowski's names do so also where the other name is a mirror's.
    prefix = _OWNER_PREFIX.match(last) if _owner(name) == "bartowski" else None
    if prefix and not _last_part(other).startswith(prefix[0]):
        last = last.removeprefix(prefix[0])
    words = _words(last.replace(".", "-"))  # as in llama-3.1-8b-instruct.q4_k_m.gguf
    tuning = next((_TUNINGS[word] for word in words if word in _TUNINGS), "")
    plain = "-".join(_words(_QUANTIZED.sub("", last)))
    if _owner(name) == "unsloth":
        plain = _MIRRORS.get(plain, plain)
    return _Release("-".join(word for word in _words(plain) if word not in _TUNINGS), tuning)


def _owner(name: str) -> str:
    return (hub_id(name) or "").rpartition("/")[0].lower()


def _words(name: str) -> list[str]:
    return [word for word in re.split(r"[-_ ]+", name) if not _PACKING.fullmatch(word)]


def _last_part(name: str) -> str:
    return short_name(name).rpartition("/")[2].lower()


def _as_posix(path: str) -> str:
    return path.replace("\\", "/").rstrip("/")
