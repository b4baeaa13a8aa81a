"""The small things that programs import from vLLM."""

import gc
import os
import uuid
from enum import StrEnum
from typing import Any, NotRequired, TypedDict

from multigraft.model.files.hub import Hub
from multigraft.text.tokenizer import Tokenizer
from multigraft.text.tokenizer_files.source import find_tokenizer


class _PromptOptions(TypedDict, total=False):
    cache_salt: str
    multi_modal_data: dict[str, Any] | None
    mm_processor_kwargs: dict[str, Any] | None
    multi_modal_uuids: dict[str, Any]


class TextPrompt(_PromptOptions):
    prompt: str


class TokensPrompt(_PromptOptions):
    prompt_token_ids: list[int]
    prompt: NotRequired[str]


UsageContext = StrEnum(
    "UsageContext", "UNKNOWN_CONTEXT LLM_CLASS API_SERVER OPENAI_API_SERVER ENGINE_CONTEXT"
)


def random_uuid() -> str:
    return uuid.uuid4().hex


def get_tokenizer(
    tokenizer_name: str | os.PathLike[str],
    *,
    revision: str | None = None,
    tokenizer_revision: str | None = None,
    download_dir: str | None = None,
    tokenizer_mode: object = None,
    trust_remote_code: object = None,
    add_bos_token: bool | None = None,
) -> Any:
    hub = Hub(download_dir, None)
    path = find_tokenizer(os.fspath(tokenizer_name), hub, revision or tokenizer_revision)
    tokenizer: Any = Tokenizer(path).hf
    if add_bos_token is not None:
        tokenizer.add_bos_token = add_bos_token
    return tokenizer


def resolve_chat_template(
    tokenizer: Any, chat_template: str | None, tools: Any, *, model_config: object = None
) -> Any:
    """The text of the given or named template, or of the tokenizer's own. None if there is none."""
    if chat_template is None and not tokenizer.chat_template:
        return None
    return tokenizer.get_chat_template(chat_template, tools=tools)


def collect_engines(shutdown_ray: bool = False) -> None:
    """There is no global state to destroy: an engine closes when it is collected."""
    gc.collect()
