"""The ways in which programs hand vLLM its options, parameters and prompts."""

import argparse
import difflib
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields
from typing import Any, Self, get_args, get_origin

from multigraft.api import sampling_params
from multigraft.api.engine_config import EngineConfig
from multigraft.api.options.flag_values import join_dotted_flags
from multigraft.api.options.vllm_options import FLAGS, Arity, Unsupported, refuse_unsupported
from multigraft.api.request_fields import FIELDS, Refused
from multigraft.compat.refusals import Refusing
from multigraft.entrypoints.async_llm import AsyncEngineArgs
from multigraft.errors import InvalidRequestError
from multigraft.utils import checks

_TOKENIZE = Unsupported("tokenize the prompt yourself, and give its prompt_token_ids")
_IN_PROMPT = Unsupported("make the prompt a dict, and give it this key")
# The fields that only vLLM's SamplingParams has. Two of them differ from their namesakes over HTTP.
_OTHER_PARAMS = {
    name: FIELDS[name]
    for name in (
        *("early_stopping", "extra_args", "length_penalty", "logits_processors"),
        *("logprob_token_ids", "prompt_logprob_start", "prompt_logprob_token_ids"),
        *("repetition_detection", "routed_experts_prompt_start", "skip_clone"),
        *("skip_reading_prefix_cache", "spaces_between_special_tokens", "stream_interval"),
        *("trace_decode_token_ids", "use_beam_search", "watermarking"),
    )
} | {
    "flat_logprobs": Refused("logprobs come as a list of dicts"),
    "truncate_prompt_tokens": Refused(_TOKENIZE.instead),
}
_REFUSED_PARAMS = {name: kind for name, kind in _OTHER_PARAMS.items() if isinstance(kind, Refused)}
_UNSUPPORTED_KEYWORDS = {
    "chat_template_content_format": Unsupported("parts become one string", ("auto", "string")),
    "data_parallel_rank": Unsupported("start one engine for each replica"),
    "mm_processor_kwargs": _IN_PROMPT,
    "multi_modal_data": _IN_PROMPT,
    "prompt_adapter_request": Unsupported("use a LoRA adapter, as lora_request"),
    "tokenization_kwargs": _TOKENIZE,
}
_IGNORED_KEYWORDS = ("prompt_text", "session_id", "trace_headers")
# A program's own flags may have these names, since vLLM's do not.
_NOT_FLAGS = ("adapter_memory_bytes", "num_threads", "request_memory_bytes")
_OTHER_FLAGS = {
    name: flag.arity
    for name, flag in FLAGS.items()
    if flag.is_of_engine and name not in EngineConfig.__annotations__
}
_SHORT_FLAGS = {
    name: [FLAGS[name].alias or ""]
    for name in ("tensor_parallel_size", "quantization", "speculative_config")
}


class SamplingParams(sampling_params.SamplingParams):
    # LangChain passes on only what is listed here, and would drop a request for beams silently.
    __annotations__ = sampling_params.SamplingParams.__annotations__ | dict.fromkeys(
        _REFUSED_PARAMS, Any
    )

    def __init__(self, *positional: Any, **values: Any) -> None:
        own = {each.name: values.pop(each.name) for each in fields(self) if each.name in values}
        check_names(values, _OTHER_PARAMS, [*self.__annotations__])
        vars(self).update(dict.fromkeys(_REFUSED_PARAMS))
        for name, value in values.items():
            setattr(self, name, value)
        super().__init__(*positional, **own)

    def __setattr__(self, name: str, value: object) -> None:
        if (kind := _REFUSED_PARAMS.get(name)) and kind.asks(value):
            raise checks.refuse(name, value, f"None, as no other is supported: {kind.instead}")
        super().__setattr__(name, value)


@dataclass(init=False, repr=False, eq=False)  # for `LLM(**asdict(engine_args))`
class EngineArgs(AsyncEngineArgs, Refusing):
    __annotations__ = dict(EngineConfig.__annotations__)

    @staticmethod
    def add_cli_args(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
        for option in fields(EngineConfig):
            if option.name not in _NOT_FLAGS:
                kind = option.metadata.get("parse") or (get_args(option.type) or [option.type])[0]
                text = option.metadata["help"]
                _add_flag(parser, option.name, kind, default=option.default, help=text)
        for name, arity in _OTHER_FLAGS.items():
            kind, count = bool if arity is Arity.SWITCH else str, {Arity.LIST: {"nargs": "+"}}
            _add_flag(parser, name, kind, help=argparse.SUPPRESS, **count.get(arity, {}))
        return parser

    @classmethod
    def from_cli_args(cls, args: argparse.Namespace) -> Self:
        names = {*EngineConfig.__annotations__, *_OTHER_FLAGS} - {*_NOT_FLAGS}
        return cls(**{name: value for name, value in vars(args).items() if name in names})


class FlexibleArgumentParser(argparse.ArgumentParser):
    """A parser that takes `--max_model_len` for `--max-model-len`, and the other way round."""

    def add_argument(self, *names: Any, **options: Any) -> argparse.Action:
        twins = [re.sub(r"(?<=\w)[-_]", mark, name) for name in names for mark in "-_"]
        flags = dict.fromkeys([*names, *(twin for twin in twins if twin.startswith("--"))])
        return super().add_argument(*flags, **options)

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        words = sys.argv[1:] if args is None else args
        return super().parse_known_args(join_dotted_flags(words, self._full_name), namespace)

    def _full_name(self, name: str) -> str | None:
        """Only vLLM's flags take dotted keys, since a program's own may have dots or a `-sc`."""
        flag = FLAGS.get(getattr(self._option_string_actions.get(name), "dest", ""))
        return flag.spelling if flag and flag.spelling in self._option_string_actions else None


def check_keywords(keywords: Mapping[str, Any], own: Sequence[str]) -> None:
    """Check the keywords that are left once a method has taken its `own`."""
    refuse_unsupported(keywords, _UNSUPPORTED_KEYWORDS)
    check_names(keywords, (*_UNSUPPORTED_KEYWORDS, *_IGNORED_KEYWORDS), own)


def with_tokens(prompt: Any, token_ids: Any) -> Any:
    """Old releases took a prompt's token ids beside its text."""
    return prompt if token_ids is None else {"prompt": prompt, "prompt_token_ids": token_ids}


def check_names(given: Mapping[str, Any], known: Iterable[str], own: Sequence[str]) -> None:
    for name in sorted(given.keys() - known):
        [nearest] = difflib.get_close_matches(name, own, n=1, cutoff=0)
        raise InvalidRequestError(f"{name!r} is not supported; the nearest is {nearest!r}")


def _add_flag(parser: argparse.ArgumentParser, name: str, kind: Any, **options: Any) -> None:
    if get_origin(kind) is tuple:
        kind, options["nargs"] = str, "+"
    options |= {"action": argparse.BooleanOptionalAction} if kind is bool else {"type": kind}
    with suppress(argparse.ArgumentError):  # The program has defined it already.
        parser.add_argument(f"--{name.replace('_', '-')}", *_SHORT_FLAGS.get(name, []), **options)
