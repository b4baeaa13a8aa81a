"""How much memory a request takes, at each stage of its way."""

from abc import ABC, abstractmethod
from array import array
from functools import cache

from multigraft.api.outputs import RequestOutput
from multigraft.engine.engine import Engine
from multigraft.engine.inputs import Chat, Pair, ProcessedRequest, Prompt
from multigraft.server.generation.builder import GenerationBuilder, ResponseBuilder
from multigraft.server.generation.image_parts import NO_IMAGES, SentImages, sent_images
from multigraft.server.http.body_limits import MAX_JSON_BYTES, Body, too_much_json
from multigraft.text.tokenizer import MAX_TEXT_BYTES

_REQUEST_BYTES = 48 << 10  # its connection, tasks and handle, and the outputs that it has not read
# What a response holds while its socket is full: unsent pieces, and the objects of the next.
WRITING_BYTES = 384 << 10
_JSON_BYTES = 512  # of those, for each logprob
_PROMPT_BYTES, _SAMPLE_BYTES = 3 << 10, 2 << 10
_ID_BYTES = 4
_RUNNING_ID_BYTES = 8  # a running sample's copy of a token, and the hashes of its blocks
_CHARS_A_TOKEN = 8  # that are reserved ahead. Longer text is counted as it comes.
_CHAR_BYTES = 4
_TOKEN_BYTES = _ID_BYTES + _RUNNING_ID_BYTES + _CHARS_A_TOKEN  # of an output
# Without max_tokens a sample may fill the context, and few do. So a whole response reserves this
# many tokens for each, and counts more as they come. A stream's may come while nothing reads them.
_TOKENS_AHEAD = 1024
_POSITION_BYTES, _LOGPROB_BYTES = 160, 8
_PLACED_BYTES = 256  # for each position of the one choice that is being written
_LIST_BYTES, _MAX_LIST_CHARS = 256, 1 << 17  # for compiling `stop` and `bad_words`
_TOKENIZING_BYTES = 400  # for each byte of text
_SHORT_TEXT_BYTES = 1 << 10
_FETCHED_BYTES, _MOST_FOR_FETCHING = 16 << 20, 1 / 16


def tokenizing_bytes(text_bytes: int) -> int:
    return _TOKENIZING_BYTES * min(text_bytes, MAX_TEXT_BYTES)


def chat_size(body: Body, messages: object) -> tuple[int, SentImages]:
    """The bytes of text that a body may bring to the tokenizer, and its images.

    Base64 counts as text unless it is in an image's part, since a template may write any other.
    """
    images = sent_images(messages)
    if (
        size := body.shape.text_bytes + body.shape.base64_bytes - images.num_chars
    ) > MAX_JSON_BYTES:
        raise too_much_json()
    return size, images


def reading_bytes(images: SentImages, memory_limit: int) -> int:
    """For the files of a request's images. Those that are fetched count as a guess until then."""
    guess = min(images.num_fetched * _FETCHED_BYTES, int(memory_limit * _MOST_FOR_FETCHING))
    return images.num_chars * 3 // 4 + guess


class Footprint(ABC):
    """Keeps a request's reservation up to date. Each step raises if the request does not fit."""

    def __init__(
        self, builder: ResponseBuilder, body: Body, engine: Engine, list_bytes: int = 0
    ) -> None:
        """Call this once the body's bytes and JSON have been dropped."""
        self._builder, self._memory, self._engine = builder, body.memory, engine
        prompts, shape = builder.prompts, body.shape
        num_ids = sum(len(prompt) for prompt in prompts if isinstance(prompt, array))
        self.images = NO_IMAGES
        if isinstance(prompts[0], Chat):
            text_bytes, self.images = chat_size(body, prompts[0].messages)
            sizes = [text_bytes - len(builder.body.cache_salt or "")]
        else:
            size_of = cache(_tokenized_bytes)  # One query may be in every pair.
            sizes = [sum(map(size_of, _texts(prompt))) for prompt in prompts]
        self.longest_text = max(sizes, default=0)
        is_short = self.longest_text <= _SHORT_TEXT_BYTES and not self.images.num_images
        self.is_small = len(prompts) == 1 and is_short
        self._char_bytes = shape.char_bytes
        self._prompt_bytes = self._image_bytes = self._longest = 0

        # Until a text is tokenized, each of its bytes counts as a token.
        id_bytes = (num_ids + sum(min(size, engine.max_model_len) for size in sizes)) * _ID_BYTES
        joined_bytes = sum(sizes) * shape.char_bytes if isinstance(prompts[0], Pair) else 0
        self._memory.resize(
            body=_REQUEST_BYTES + shape.parsed_bytes(num_ids),
            prompts=len(prompts) * _PROMPT_BYTES + id_bytes + joined_bytes,
            lists=list_bytes,
        )

    def add_prompt(self, processed: ProcessedRequest) -> None:
        """This only counts, so it is safe on a worker thread."""
        length = len(processed.request.prompt)
        self._longest = max(self._longest, length)
        self._prompt_bytes += _PROMPT_BYTES + max(length, _given_ids(processed)) * _ID_BYTES
        if processed.text is not processed.raw.prompt:  # It was rendered.
            self._prompt_bytes += len(processed.text or "") * self._char_bytes
        # Only a chat has images, and it is its request's one prompt.
        held = {id(span.image): span.image.num_bytes for span in processed.request.images}
        self._image_bytes = sum(held.values())

    @abstractmethod
    def reserve_outputs(self) -> None:
        """Reserve what the outputs can take, even if the client reads none of them."""

    def add_output(self, delta: RequestOutput) -> None:  # noqa: B027
        """Count what a whole response holds past its reservation."""

    def _reserve(self, num_running: int, **parts: int) -> None:
        running_bytes = num_running * self._longest * _RUNNING_ID_BYTES
        self._memory.resize(
            prompts=self._prompt_bytes + running_bytes, images=self._image_bytes, **parts
        )


class GenerationFootprint(Footprint):
    _builder: GenerationBuilder

    def __init__(self, builder: GenerationBuilder, body: Body, engine: Engine) -> None:
        fields = builder.body
        stops = [fields.stop] if isinstance(fields.stop, str) else fields.stop or ()
        num_list_chars = sum(map(len, (*stops, *(fields.bad_words or ()))))
        super().__init__(builder, body, engine, _LIST_BYTES * min(num_list_chars, _MAX_LIST_CHARS))
        self._output_bytes = self._later_token_bytes = 0
        self._num_tokens = self._num_reserved_tokens = self._num_chars = 0  # of the outputs
        self._longest_scored = self._list_bytes = self._num_logprobs = 0

    def add_prompt(self, processed: ProcessedRequest) -> None:
        super().add_prompt(processed)
        request, rules = processed.request, processed.request.rules
        num_ahead = request.max_tokens
        if processed.params.max_tokens is None and not self._builder.body.stream:
            num_ahead = min(num_ahead, _TOKENS_AHEAD)
        length, num_outputs = len(request.prompt), rules.num_samples * num_ahead
        text_rules = processed.text_rules  # All of the prompts share these and `rules`.
        self._list_bytes = rules.num_bytes + (text_rules.num_bytes if text_rules else 0)
        self._num_reserved_tokens += num_outputs
        self._output_bytes += rules.num_samples * _SAMPLE_BYTES + num_outputs * _TOKEN_BYTES
        for count, width in (length, rules.num_prompt_logprobs), (num_outputs, rules.num_logprobs):
            if width >= 0:
                self._num_logprobs += count * (width + 1)
                self._output_bytes += count * _position_bytes(width)
        self._later_token_bytes = _TOKEN_BYTES
        if rules.num_logprobs >= 0:
            self._later_token_bytes += _position_bytes(rules.num_logprobs) + _PLACED_BYTES
            self._longest_scored = max(self._longest_scored, request.max_tokens)

    def reserve_outputs(self) -> None:
        num_running = min(self._builder.num_samples, self._engine.config.max_num_seqs)
        self._output_bytes += min(self._longest_scored, self._num_reserved_tokens) * _PLACED_BYTES
        self._output_bytes += min(
            self._output_bytes + self._num_logprobs * _JSON_BYTES, WRITING_BYTES
        )
        self._reserve(num_running, outputs=self._output_bytes, lists=self._list_bytes)

    def add_output(self, delta: RequestOutput) -> None:
        if self._builder.body.stream:
            return
        for sample in delta.outputs:
            self._num_tokens += len(sample.token_ids)
            self._num_chars += len(sample.text)
        num_tokens = max(self._num_tokens, self._num_reserved_tokens)
        excess = (num_tokens - self._num_reserved_tokens) * self._later_token_bytes
        excess += max(self._num_chars - num_tokens * _CHARS_A_TOKEN, 0) * _CHAR_BYTES
        if excess:
            self._memory.resize(outputs=self._output_bytes + excess)


def _position_bytes(width: int) -> int:
    return _POSITION_BYTES + width * _LOGPROB_BYTES


def _texts(prompt: Prompt) -> tuple[str, ...]:
    if isinstance(prompt, Pair):
        return prompt.query, prompt.document
    return (prompt,) if isinstance(prompt, str) else ()


def _tokenized_bytes(text: str) -> int:
    size = len(text) if text.isascii() else len(text.encode(errors="replace"))
    return size if size <= MAX_TEXT_BYTES else 0  # A longer text gets a refusal.


def _given_ids(processed: ProcessedRequest) -> int:
    """A prompt that was cut is kept whole too, in case it has to be processed again."""
    given, used = processed.raw.prompt, processed.prompt_token_ids
    return len(given) + len(used) if isinstance(given, array) and given is not used else 0
