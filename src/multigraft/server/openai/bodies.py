"""Request bodies: OpenAI's fields and vLLM's. `api/request_fields.py` lists all the others."""

from array import array
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, Field, StrictInt, ValidationError, WrapValidator
from pydantic_core import PydanticCustomError

from multigraft.api.request_fields import IMAGE_OPTIONS, STREAM_OPTIONS
from multigraft.api.sampling_params import SMALLEST_TOP_P, SamplingParams
from multigraft.engine.inputs import Chat, TokenizeOptions
from multigraft.errors import InvalidRequestError
from multigraft.server.generation.image_parts import has_images
from multigraft.server.openai.constraints import ConstraintFields
from multigraft.server.openai.fields import CheckedFields
from multigraft.server.openai.flags import ChatOptions
from multigraft.server.settings import ServerSettings
from multigraft.utils import checks

MAX_PROMPTS = 2048
MAX_CHOICES = 4096  # prompts times n
MAX_LOGPROBS = 256
MAX_DETOKENIZED = 2**20
MAX_TEMPLATE_CHARS = 2**17  # A tokenizer keeps the latest templates, after their requests end.
# Qwen 3's template reads the first, and those of Granite and DeepSeek V3.1 the second.
_THINKING_SWITCHES = ("enable_thinking", "thinking")

# A report of every bad item of a long list would take seconds.
TokenIds = Annotated[list[StrictInt], Field(fail_fast=True)]
Weights = Annotated[dict[str, float], Field(fail_fast=True)]
Strings = Annotated[list[str], Field(fail_fast=True)]
Objects = Annotated[list[dict[str, Any]], Field(fail_fast=True)]
NumLogprobs = Annotated[int, Field(ge=0, le=MAX_LOGPROBS)]


def _not_empty(name: str) -> str:
    """An empty name is most often a variable that was never set, and must not mean the base."""
    if not name:
        raise PydanticCustomError("empty", "is empty; name a model, or leave it out for the base")
    return name


# Pydantic's `min_length` would also refuse the name of a folder that is not UTF-8.
ModelName = Annotated[str, AfterValidator(_not_empty)]


def one_of(kinds: str) -> WrapValidator:
    """Report one error for a union, in place of one for each of its members."""

    def validate(value: object, handler: Callable[[object], object]) -> object:
        try:
            return handler(value)
        except ValidationError:
            raise PydanticCustomError("union", f"Input should be {kinds}") from None

    return WrapValidator(validate)


class StreamOptions(CheckedFields):
    table = STREAM_OPTIONS

    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


Prompts = Annotated[
    str | TokenIds | Strings | Annotated[list[TokenIds], Field(fail_fast=True)],
    one_of("a string, a list of token ids, or a list of either kind"),
]


def listed_prompts(given: Any) -> list[Any]:
    is_list = given and isinstance(given, list) and not isinstance(given[0], int)
    return list(given) if is_list else [given]


def compact(prompt: str | list[int]) -> str | Sequence[int]:
    try:
        return prompt if isinstance(prompt, str) else array("i", prompt)
    except OverflowError:  # The engine will name the token.
        return prompt


class RequestBody(CheckedFields):
    """The fields of every request that the engine runs."""

    model: ModelName | None = None
    lora_weights: Weights | None = None
    add_special_tokens: bool | None = None
    truncate_prompt_tokens: Annotated[int, Field(ge=-1)] | None = None
    truncation_side: Literal["left", "right"] | None = None
    cache_salt: str | None = None
    priority: Any = None  # The engine checks it, and only under scheduling_policy="priority".

    def tokenize_options(self) -> TokenizeOptions:
        keeps_start = self.truncation_side == "right" if self.truncation_side else None
        return TokenizeOptions(
            self.add_special_tokens, self.truncate_prompt_tokens, self.cache_salt, keeps_start
        )


class GenerationBody(RequestBody, ConstraintFields):
    """The fields that completions and chats share. A field of None takes the model's default."""

    stream: bool | None = None
    stream_options: StreamOptions | None = None
    echo: bool | None = None
    return_token_ids: bool | None = None
    return_tokens_as_token_ids: bool | None = None

    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] | None = None
    best_of: int | None = None
    do_sample: bool | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: Weights | None = None
    allowed_token_ids: TokenIds | None = None
    suppress_tokens: TokenIds | None = None
    bad_words: Strings | None = None
    stop: Annotated[str | Strings, one_of("a string or a list of strings")] | None = None
    stop_token_ids: TokenIds | None = None
    include_stop_str_in_output: bool | None = None
    ignore_eos: bool | None = None
    min_tokens: int | None = None
    max_completion_tokens: Annotated[int, Field(ge=1, lt=2**63)] | None = None
    thinking_token_budget: StrictInt | None = None
    prompt_logprobs: NumLogprobs | None = None
    skip_special_tokens: bool | None = None

    def params(self, defaults: Mapping[str, Any], **own: Any) -> SamplingParams:
        given = {name: getattr(self, name) for name in _SAMPLING_FIELDS}
        given |= {"structured_outputs": self.constraint()} | own
        chosen = {name: value for name, value in given.items() if value not in (None, "")}
        if self.max_completion_tokens:
            chosen["max_tokens"] = self.max_completion_tokens
        if self.top_p == 0:
            chosen["top_p"] = SMALLEST_TOP_P
        if isinstance(self.stop, list):
            chosen["stop"] = [each for each in self.stop if each]
        values: dict[str, Any] = {"max_tokens": None, **defaults} | chosen
        if self.do_sample is not None and self.temperature is None:
            values["temperature"] = (values.get("temperature") or 1.0) if self.do_sample else 0.0
        if "min_tokens" in defaults and self.min_tokens is None and values["max_tokens"]:
            values["min_tokens"] = min(values["min_tokens"], values["max_tokens"])
        return SamplingParams(**values)


_SAMPLING_FIELDS = GenerationBody.model_fields.keys() & SamplingParams.__annotations__


class CompletionBody(GenerationBody):
    prompt: Prompts
    max_tokens: int | None = 16
    logprobs: NumLogprobs | None = None


class ChatFields(CheckedFields):
    messages: Objects
    tools: Objects | None = None
    tool_choice: Annotated[
        Literal["none", "auto", "required"] | dict[str, Any] | None,
        one_of("none, auto, required or an object"),
    ] = None
    documents: Objects | None = None
    reasoning_effort: str | None = None
    chat_template: str | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    mm_processor_kwargs: dict[str, Any] | None = None

    def chat(self, settings: ServerSettings) -> Chat:
        self._check_image_options()
        served, own = settings.chat, dict(self.chat_template_kwargs or {})
        template = checked_template(own.pop("chat_template", None) or self.chat_template, served)
        defaults = served.default_chat_template_kwargs
        own = {key: value for key, value in own.items() if value is not None or key not in defaults}
        given = {"documents": self.documents, "reasoning_effort": self.reasoning_effort}
        variables = {name: value for name, value in given.items() if value is not None}
        switches = _THINKING_SWITCHES if self.reasoning_effort else ()
        thinking = dict.fromkeys(switches, self.reasoning_effort != "none")
        calls = settings.formats.calls
        hides_tools = served.exclude_tools_when_tool_choice_none and self.tool_choice == "none"
        options = {
            "tools": None if hides_tools else self.tools,
            "chat_template": template,
            "chat_template_kwargs": {**defaults, **thinking, **own, **variables},
            "content_format": served.chat_template_content_format,
            "add_generation_prompt": self.add_generation_prompt,
            "continue_final_message": self.continue_final_message,
            "needs_short_ids": calls.needs_short_ids if calls else None,
        }
        base_template = None if template else settings.chat_template
        return Chat(
            self.messages,
            options,
            base_template,
            requires_tools=False,
            mm_processor_kwargs=self.mm_processor_kwargs,
        )

    def _check_image_options(self) -> None:
        for name in IMAGE_OPTIONS:
            value = (self.model_extra or {}).get(name)
            if name == "media_io_kwargs" and isinstance(value, dict):
                value = value.get("image")
            if value and has_images(self.messages):
                raise InvalidRequestError(f"{name} is not supported; use mm_processor_kwargs")


def checked_template(template: object, served: ChatOptions) -> str | None:
    if not template:
        return None
    if not served.trust_request_chat_template:
        raise InvalidRequestError(
            "chat_template: a template is a program, so start the server with --chat-template, "
            "or with --trust-request-chat-template"
        )
    if not isinstance(template, str) or len(template) > MAX_TEMPLATE_CHARS:
        expected = f"a Jinja template of at most {MAX_TEMPLATE_CHARS:,} characters"
        raise checks.refuse("chat_template", template, expected)
    return template


class ChatBody(GenerationBody, ChatFields):
    max_tokens: int | None = None
    logprobs: bool | None = None
    top_logprobs: NumLogprobs | None = None
    parallel_tool_calls: bool | None = None
    include_reasoning: bool | None = None

    @property
    def forbids_reasoning(self) -> bool:
        switches = map((self.chat_template_kwargs or {}).get, _THINKING_SWITCHES)
        return self.reasoning_effort == "none" and not any(switches)


class TokenizeBody(CheckedFields):
    model: ModelName | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool | None = None


class TokenizeText(TokenizeBody):
    prompt: str


class TokenizeChat(TokenizeBody, ChatFields):
    pass


class DetokenizeBody(CheckedFields):
    model: ModelName | None = None
    tokens: Annotated[TokenIds, Field(max_length=MAX_DETOKENIZED)]


class UnloadBody(BaseModel):
    lora_name: Annotated[str, Field(min_length=1, max_length=255)]


class LoadBody(UnloadBody):
    lora_path: Annotated[str, Field(min_length=1, max_length=4096)]
    load_inplace: bool = False
