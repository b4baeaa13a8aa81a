"""Request bodies: OpenAI's fields and vLLM's. An unknown field is ignored."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field

from multigraft import checks
from multigraft.engine.door import Chat, Encoding
from multigraft.sampling_params import SamplingParams

MAX_PROMPTS = 2048
MAX_CHOICES = 4096  # prompts times n
MAX_LOGPROBS = 256

TokenIds = Annotated[list[int], Field(fail_fast=True)]
Texts = Annotated[list[str], Field(fail_fast=True)]
Objects = Annotated[list[dict[str, Any]], Field(fail_fast=True)]
NumLogprobs = Annotated[int, Field(ge=0, le=MAX_LOGPROBS)]

# Ignoring one of these would change the answer.
_UNSUPPORTED = (
    "audio",
    "guided_choice",
    "guided_grammar",
    "guided_json",
    "guided_regex",
    "logits_processors",
    "prompt_embeds",
    "structured_outputs",
    "suffix",
    "use_beam_search",
)


class StreamOptions(BaseModel):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class Generation(BaseModel, extra="allow"):
    """What completions and chats share. None takes the model's default."""

    model: str | None = None
    lora_weights: dict[str, float] | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    echo: bool | None = None
    response_format: dict[str, Any] | None = None
    return_token_ids: bool | None = None
    return_tokens_as_token_ids: bool | None = None
    add_special_tokens: bool | None = None
    truncate_prompt_tokens: Annotated[int, Field(ge=-1)] | None = None
    cache_salt: str | None = None

    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] | None = None
    best_of: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: dict[str, float] | None = None
    allowed_token_ids: TokenIds | None = None
    bad_words: Texts | None = None
    stop: str | Texts | None = None
    stop_token_ids: TokenIds | None = None
    include_stop_str_in_output: bool | None = None
    ignore_eos: bool | None = None
    min_tokens: int | None = None
    prompt_logprobs: NumLogprobs | None = None
    skip_special_tokens: bool | None = None

    def encoding(self) -> Encoding:
        return Encoding(self.add_special_tokens, self.truncate_prompt_tokens, self.cache_salt)

    def params(self, defaults: Mapping[str, Any], **own: Any) -> SamplingParams:
        for name in _UNSUPPORTED:
            if value := (self.model_extra or {}).get(name):
                raise checks.refuse(name, value, "null, because it is not supported")
        if (kind := (self.response_format or {}).get("type", "text")) != "text":
            raise checks.refuse("response_format.type", kind, "text")
        shared = Generation.model_fields.keys() & SamplingParams.__annotations__
        given = {name: getattr(self, name) for name in shared} | own
        chosen = {name: value for name, value in given.items() if value not in (None, "")}
        return SamplingParams.from_optional(**{"max_tokens": None, **defaults} | chosen)


class CompletionBody(Generation):
    prompt: str | TokenIds | Texts | Annotated[list[TokenIds], Field(fail_fast=True)]
    max_tokens: int | None = 16
    logprobs: NumLogprobs | None = None


class Conversation(BaseModel):
    messages: Objects
    tools: Objects | None = None
    chat_template: str | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False

    def chat(self, template: str | None) -> Chat:
        if self.chat_template or "chat_template" in (self.chat_template_kwargs or {}):
            # A template is a program, and could keep the server busy for ever.
            raise checks.refuse("chat_template", "set", "null; start the server with the flag")
        options = {
            "tools": self.tools,
            "chat_template": template,
            "chat_template_kwargs": self.chat_template_kwargs,
            "add_generation_prompt": self.add_generation_prompt,
            "continue_final_message": self.continue_final_message,
        }
        return Chat(self.messages, options)


class ChatBody(Generation, Conversation):
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    logprobs: bool | None = None
    top_logprobs: NumLogprobs | None = None
    tool_choice: Literal["none", "auto", "required"] | dict[str, Any] | None = None


class Tokenizing(BaseModel):
    model: str | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool | None = None


class TokenizeText(Tokenizing):
    prompt: str


class TokenizeChat(Tokenizing, Conversation):
    pass


class DetokenizeBody(BaseModel):
    model: str | None = None
    tokens: TokenIds


class UnloadBody(BaseModel):
    lora_name: Annotated[str, Field(min_length=1, max_length=255)]


class LoadBody(UnloadBody):
    lora_path: Annotated[str, Field(min_length=1, max_length=4096)]
    load_inplace: bool = False
