"""A model's tokenizer, safe to share between threads."""

import copy
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, cast

from multigraft.api.engine_config import EngineConfig
from multigraft.errors import InvalidRequestError, MultigraftError
from multigraft.model.files.hub import Hub
from multigraft.model.gguf.source import is_gguf
from multigraft.model.library import import_transformers
from multigraft.text.chat.image_parts import ImageMarkup, image_parts
from multigraft.text.chat.image_places import check_places
from multigraft.text.chat.inputs import ChatInputs, Render
from multigraft.text.chat.messages import (
    template_messages,
    with_known_roles,
    with_reasoning_apart,
    with_short_ids,
)
from multigraft.text.chat.omissions import render_whole
from multigraft.text.chat.parts import needs_parts, render_inline, render_parts, takes_parts
from multigraft.text.chat.renderer import Renderer, Template, template_failure
from multigraft.text.chat.turn_markers import QuotingPrompt, TurnMarkers, find_markers
from multigraft.text.encoder import SPECIAL_TOKENS, Encoder
from multigraft.text.panics import explained_panics
from multigraft.text.tokenizer_files.folder import borrowable_files
from multigraft.text.tokenizer_files.gguf.load import load_gguf_tokenizer
from multigraft.text.tokenizer_files.gguf.original import has_same_vocabulary, share_model
from multigraft.text.tokenizer_files.load import load_tokenizer
from multigraft.text.tokenizer_files.source import configured_tokenizer
from multigraft.text.tool_calls.templates import calls_of
from multigraft.text.truncation import Frame

if TYPE_CHECKING:
    from transformers import TokenizersBackend

# Encoding this much takes about as long as getting the GIL back from a busy thread.
_LONG_TEXT_CHARS = 4096
# About a million tokens of prose. Encoding takes up to 400 bytes of memory for each byte.
MAX_TEXT_BYTES = 4 << 20
_MAX_TEMPLATES = 32  # whose facts a tokenizer keeps
_MAX_COPIES = 16
# Tokenizers that share an encoder may still differ in these.
_SETTINGS = (
    *SPECIAL_TOKENS,
    *("clean_up_tokenization_spaces", "model_max_length", "padding_side", "truncation_side"),
)
_ADVICE = (
    "It needs a tokenizer.json or a tokenizer.model, Mistral's tekken.json or Qwen 1's "
    "qwen.tiktoken; or pass `tokenizer` to name another folder."
)


@dataclass
class TemplateFacts:
    """What is worked out once for each chat template of a tokenizer."""

    template: Template
    needs_parts: bool | None = None
    takes_parts: bool | None = None
    markers: TurnMarkers | None = None
    end_tokens: set[int] | None = None


class Tokenizer:
    """Turns text and chats into token ids. Nothing reconfigures it once it is loaded."""

    def __init__(self, path: Path, base: "Tokenizer | None" = None, advice: str = _ADVICE):
        """`path` is a folder or a GGUF file. An adapter's folder comes with the `base` tokenizer.

        `advice` ends the message of an error in a folder.
        """
        self.is_gguf = not path.is_dir() and is_gguf(path)
        hf = load_gguf_tokenizer(path) if self.is_gguf else load_tokenizer(path, advice)
        self.path, self.eos_token_id = path, cast("int | None", hf.eos_token_id)
        self.special_tokens = hf.special_tokens_map
        self.special_ids = frozenset(hf.all_special_ids)
        # The special tokens around a text and around a pair, with any EOS that `encode` leaves out.
        self.frames = cast("tuple[Frame, Frame]", vars(hf).pop("saved_frames"))
        self._settings = {name: getattr(hf, name) for name in _SETTINGS}
        self._encoder = Encoder(hf)
        self.is_base_vocabulary = not base  # and so takes little memory of its own
        self._original_of: Encoder | None = None
        if base and base.is_gguf:
            if has_same_vocabulary(self._encoder.backend, base._encoder.backend):
                self._original_of = base._encoder
                self.is_base_vocabulary = share_model(self._encoder.backend, base._encoder.backend)
        elif base and base._encoder.acts_as(self._encoder):
            self._encoder, self.is_base_vocabulary = base._encoder, True
        elif base and base.vocabulary_fingerprint == self.vocabulary_fingerprint:
            self._encoder.backend.model = base._encoder.backend.model
            self.is_base_vocabulary = True
        self.backend, self.token_bytes = self._encoder.backend, self._encoder.token_bytes
        # Adapters borrow these files, so that the base's folder may move or change.
        self.files: Mapping[str, bytes] = {} if base or self.is_gguf else borrowable_files(path)
        self._renderer: Renderer = base._renderer if base else Renderer(MAX_TEXT_BYTES)
        self._base_template: Any = base._base_template if base else hf.chat_template or None
        self._is_base = not base
        self._set_template(hf.chat_template)

    def with_template(self, template: object) -> "Tokenizer":
        """A cheap view of this tokenizer with another chat template, or the base's for None."""
        tokenizer = copy.copy(self)
        tokenizer._is_base = False
        tokenizer._set_template(template)
        return tokenizer

    def _set_template(self, template: Any) -> None:
        self.chat_template = template or self._base_template
        self.has_chat_template = self.chat_template is not None
        self._copy: TokenizersBackend | None = None
        find = self._renderer.template
        self.template_facts = lru_cache(_MAX_TEMPLATES)(lambda text: TemplateFacts(find(text)))

    def close(self) -> None:
        """End the template processes, which a base shares with all of its adapters."""
        self._renderer.close()

    @property
    def hf(self) -> "TokenizersBackend":
        """A transformers tokenizer that users may change at will: a copy, made on first use."""
        if (hf := self._copy) is None:
            hf = self._copy = copy.deepcopy(self._encoder.hf)
            for name, value in self._settings.items():
                setattr(hf, name, value)
            hf.chat_template = copy.copy(self.chat_template)
            # A copy is as large as the vocabulary, so only the latest adapters keep theirs.
            if not self._is_base:
                copied = self._encoder.copied_for
                copied.append(weakref.ref(self))
                if len(copied) > _MAX_COPIES and (oldest := copied.pop(0)()):
                    oldest._copy = None
        return hf

    def config(self) -> dict[str, Any]:
        """The main keys of a tokenizer_config.json, none of which holds a path."""
        kind = type(self._encoder.hf).__name__
        return {"tokenizer_class": kind, **self._settings, "chat_template": self.chat_template}

    @property
    def fingerprint(self) -> str:
        return self._encoder.fingerprint

    @property
    def vocabulary_fingerprint(self) -> str:
        """Equal for a tokenizer, its saved copies and a GGUF file that was made from it."""
        return (self._original_of or self._encoder).vocabulary_fingerprint

    @property
    def size(self) -> int:
        return self._encoder.size

    @property
    def max_token_chars(self) -> int:
        return self._encoder.max_token_chars

    @explained_panics()
    def encode(self, text: str, add_special_tokens: bool = True, name: str = "prompt") -> list[int]:
        try:
            size = len(text.encode())
        except UnicodeEncodeError as error:
            raise InvalidRequestError(
                f"{name} has a lone surrogate, {text[error.start]!r}, at character "
                f"{error.start}. Send valid Unicode."
            ) from None
        if size > MAX_TEXT_BYTES:
            raise InvalidRequestError(
                f"{name} has {size:,} bytes of text, and the limit is {MAX_TEXT_BYTES:,}. "
                "Shorten it, or send token ids."
            )
        if isinstance(text, QuotingPrompt):
            return text.markers.encode(text.segments, add_special_tokens)
        if len(text) < _LONG_TEXT_CHARS:
            encoding = self.backend.encode(text, add_special_tokens=add_special_tokens)
        else:
            # Only the batch call releases the GIL, but it starts the library's one thread pool.
            [encoding] = self.backend.encode_batch_fast(
                [text], add_special_tokens=add_special_tokens
            )
        return list(encoding.ids)

    @explained_panics()
    def offsets(self, text: str, num_tokens: int) -> list[int]:
        """Where in `text` each of the tokens that `encode` gave for it begins."""
        [encoding] = self._encoder.without_post_processor.encode_batch([text])
        starts = [start for start, _ in encoding.offsets]
        if num_added := num_tokens - len(starts):
            is_added = self.backend.encode("a").special_tokens_mask
            num_before = [*is_added, 0].index(0)
            return [0] * num_before + starts + [len(text)] * (num_added - num_before)
        return starts

    def template_source(self, given: str | None, tools: Sequence[Any] | None) -> str:
        """The template that `render_chat` takes for these arguments, or nothing."""
        if given is None and not self.has_chat_template:
            return ""
        with _template_failures():
            return _choose_template(self.chat_template, given, tools or None)

    def render_chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        tools: Sequence[Any] | None = None,
        requires_tools: bool = True,
        chat_template: str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        needs_short_ids: bool | None = False,
        content_format: str = "auto",
        image_markup: ImageMarkup | None = None,
    ) -> str:
        """A chat's prompt, which holds its special tokens: encode it without adding any.

        Without `requires_tools`, the template may leave `tools` out of the prompt. If
        `needs_short_ids` is None, the template's tool parser decides it. No image is read, and
        without `image_markup` the prompt is not checked for their placeholders.
        """
        if needs_short_ids is None:
            calls = calls_of(self.template_source(chat_template, tools))
            needs_short_ids = bool(calls and calls.needs_short_ids)
        read = with_short_ids if needs_short_ids else template_messages
        conversation = read(messages, content_format == "openai")
        images, markup = image_parts(messages), image_markup or ImageMarkup()
        if chat_template is None and not self.has_chat_template:
            raise InvalidRequestError(
                "This model has no chat template. Pass a Jinja template as `chat_template`, "
                "or send a plain prompt instead of messages."
            )
        if continue_final_message and add_generation_prompt:
            raise InvalidRequestError("continue_final_message needs add_generation_prompt=False.")
        with _template_failures():
            variables = dict(chat_template_kwargs or {})
            # Some templates announce tools whenever the list is not None.
            schemas = [_schema(tool) for tool in tools] if tools else None
            template = _choose_template(self.chat_template, chat_template, schemas)
            # Only a base's own template runs in this process.
            is_base = chat_template is None and self.chat_template == self._base_template
            facts = self.template_facts(template)
            plain: Callable[..., str] = partial(self._render, facts.template, is_base)
            if content_format == "auto" and facts.needs_parts is None:
                facts.needs_parts = needs_parts(template, plain)
            if content_format == "auto" and facts.needs_parts:
                conversation, content_format = read(messages, True), "openai"
            if content_format == "auto" and images and facts.takes_parts is None:
                facts.takes_parts = takes_parts(plain)
            if content_format == "openai":
                plain = partial(render_parts, plain, True)
            elif images and content_format == "auto" and facts.takes_parts:
                plain = partial(render_parts, plain, False)
            elif images:
                plain = partial(render_inline, plain, markup.text)
            conversation = with_known_roles(conversation, template)
            reasoning = self.token_bytes.separate_reasoning
            if reasoning and reasoning.opening in template:
                conversation = [with_reasoning_apart(each, reasoning) for each in conversation]
            inputs = ChatInputs(conversation, schemas, variables.pop("documents", None))
            render: Render = partial(
                plain,
                add_generation_prompt=add_generation_prompt,
                continue_final_message=continue_final_message,
                **variables,
            )
            render, prompt = render_whole(render, inputs, template, requires_tools)
            if facts.markers is None:
                opening = partial(plain, add_generation_prompt=True)
                facts.markers = self._turn_markers(template, opening)
            markers = facts.markers
            if images:  # A user may type these, and the template need not name them.
                own = markup.tokens.intersection(self.token_bytes.added)
                markers = self._encoder.turn_markers(markers.names | own, markers.turns | own)
            prompt = markers.quoting_prompt(render, inputs) or prompt
            if images and image_markup:
                check_places(render, inputs, prompt, images, markup.placeholder)
            return prompt

    def _render(
        self, template: Template, is_trusted: bool, inputs: ChatInputs, /, **given: Any
    ) -> str:
        messages = [m if "content" in m else m | {"content": ""} for m in inputs.messages]
        fixed = {"conversation": messages, "tools": inputs.tools, "tokenize": False}
        with _template_failures():
            options = self.special_tokens | dict(
                **fixed, documents=inputs.documents, chat_template=template.source, **given
            )
            if is_trusted:
                return str(self._encoder.plain_hf.apply_chat_template(**options))
            return self._renderer.render(template, options)

    def _turn_markers(self, template: str, render: Render) -> TurnMarkers:
        named = [str(v) for k, v in self.special_tokens.items() if k in template]
        found = find_markers(self.token_bytes.added, " ".join([template, *named]), render)
        return self._encoder.turn_markers(*found)

    def decode(self, token_ids: Sequence[int]) -> str:
        """The text with its special tokens, from the same bytes as an output's text."""
        table = self.token_bytes
        for index, token_id in enumerate(token_ids):
            if (opening := table.opening_text(token_id)) is not None:
                rest = map(table.within_text, token_ids[index + 1 :])
                return b"".join([opening, *rest]).decode(errors="replace")
        return ""

    def token_name(self, token_id: int) -> str | None:
        """A token as the vocabulary spells it."""
        return self.backend.id_to_token(token_id)

    def token_text(self, token_id: int) -> str:
        """A token as it reads inside a text, with U+FFFD for a part of a character."""
        return self.token_bytes.within_text(token_id).decode(errors="replace")


def open_tokenizer(config: EngineConfig, hub: Hub) -> Tokenizer:
    return Tokenizer(configured_tokenizer(config, hub))


def _choose_template(own: Any, given: str | None, tools: object) -> str:
    """transformers' choice among named templates, which reads only `chat_template`."""
    choose = import_transformers().PreTrainedTokenizerBase.get_chat_template
    return cast("str", choose(SimpleNamespace(chat_template=own), given, tools))


@contextmanager
def _template_failures() -> Iterator[None]:
    try:
        yield
    except MultigraftError:
        raise
    except Exception as error:  # A template is a program, and can raise anything.
        raise template_failure(type(error).__name__, error) from error


def _schema(tool: Any) -> Any:
    """A function's schema as transformers makes it, since a sandbox cannot take a function."""
    return import_transformers().utils.get_json_schema(tool) if callable(tool) else tool
