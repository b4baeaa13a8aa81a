"""How much memory a completion or a chat takes, at each stage of its way."""

from array import array

from multigraft.api.outputs import RequestOutput
from multigraft.engine.engine import Engine
from multigraft.engine.inputs import Chat, ProcessedRequest
from multigraft.server.http.body_limits import Body
from multigraft.server.openai.serving import ResponseBuilder
from multigraft.text.tokenizer import MAX_TEXT_BYTES

_REQUEST_BYTES = 48 << 10  # its connection, tasks and handle, and the outputs that it has not read
# What a response holds while its socket is full: unsent pieces, and the objects of the next.
_WRITING_BYTES = 384 << 10
_JSON_BYTES = 512  # of those, for each logprob
_PROMPT_BYTES, _SAMPLE_BYTES = 3 << 10, 2 << 10
_ID_BYTES = 4
_RUNNING_ID_BYTES = 8  # a running sample's copy of a token, and the hashes of its blocks
_CHARS_A_TOKEN = 8  # that are reserved ahead. Longer text is counted as it comes.
_CHAR_BYTES = 4
_POSITION_BYTES, _LOGPROB_BYTES = 160, 8
_PLACED_BYTES = 256  # for each position of the one choice that is being written
_LIST_BYTES, _MAX_LIST_CHARS = 256, 1 << 17  # for compiling `stop` and `bad_words`
_TOKENIZING_BYTES = 400  # for each byte of text
_SHORT_TEXT_BYTES = 1 << 10


def tokenizing_bytes(text_bytes: int) -> int:
    return _TOKENIZING_BYTES * min(text_bytes, MAX_TEXT_BYTES)


class Footprint:
    """Keeps a request's reservation up to date. Each step raises if the request does not fit."""

    def __init__(self, builder: ResponseBuilder, body: Body, engine: Engine) -> None:
        """Call this once the body's bytes and JSON have been dropped."""
        self._builder, self._memory, self._engine = builder, body.memory, engine
        prompts, fields, shape = builder.prompts, builder.body, body.shape
        num_ids = sum(len(prompt) for prompt in prompts if isinstance(prompt, array))
        if is_chat := isinstance(prompts[0], Chat):
            sizes = [shape.text_bytes - len(fields.cache_salt or "")]
        else:
            sizes = [_utf8_size(prompt) for prompt in prompts if isinstance(prompt, str)]
            sizes = [size for size in sizes if size <= MAX_TEXT_BYTES]  # Others get a refusal.
        self.longest_text = max(sizes, default=0)
        self.is_small = len(prompts) == 1 and self.longest_text <= _SHORT_TEXT_BYTES
        self._rendered_bytes = shape.char_bytes if is_chat else 0  # for each character
        self._prompt_bytes = self._output_bytes = self._num_chars = self._num_free_chars = 0
        self._longest = self._longest_scored = self._list_bytes = self._num_logprobs = 0

        # Until a text is tokenized, each of its bytes counts as a token.
        num_ids_of_texts = sum(min(size, engine.max_model_len) for size in sizes)
        stops = [fields.stop] if isinstance(fields.stop, str) else fields.stop or ()
        num_list_chars = sum(map(len, (*stops, *(fields.bad_words or ()))))
        self._memory.resize(
            body=_REQUEST_BYTES + shape.parsed_bytes(num_ids),
            prompts=len(prompts) * _PROMPT_BYTES + (num_ids + num_ids_of_texts) * _ID_BYTES,
            lists=_LIST_BYTES * min(num_list_chars, _MAX_LIST_CHARS),
        )

    def add_prompt(self, processed: ProcessedRequest) -> None:
        """This only counts, so it is safe on a worker thread."""
        request, rules = processed.request, processed.request.rules
        length, num_outputs = len(request.prompt), rules.num_samples * request.max_tokens
        text_rules = processed.text_rules  # All of the prompts share these and `rules`.
        self._list_bytes = rules.num_bytes + (text_rules.num_bytes if text_rules else 0)
        self._longest = max(self._longest, length)
        self._prompt_bytes += _PROMPT_BYTES + max(length, _given_ids(processed)) * _ID_BYTES
        self._prompt_bytes += len(processed.text or "") * self._rendered_bytes
        self._num_free_chars += num_outputs * _CHARS_A_TOKEN
        self._output_bytes += rules.num_samples * _SAMPLE_BYTES
        self._output_bytes += num_outputs * (_ID_BYTES + _RUNNING_ID_BYTES + _CHARS_A_TOKEN)
        for count, width in (length, rules.num_prompt_logprobs), (num_outputs, rules.num_logprobs):
            if width >= 0:
                self._num_logprobs += count * (width + 1)
                self._output_bytes += count * (_POSITION_BYTES + width * _LOGPROB_BYTES)
        if rules.num_logprobs >= 0:
            self._longest_scored = max(self._longest_scored, request.max_tokens)

    def reserve_outputs(self) -> None:
        """Reserve the most that the outputs can take, even if the client reads none of them."""
        builder = self._builder
        num_samples = len(builder.prompts) * builder.params.n
        num_running = min(num_samples, self._engine.config.max_num_seqs)
        self._prompt_bytes += num_running * self._longest * _RUNNING_ID_BYTES
        self._output_bytes += self._longest_scored * _PLACED_BYTES
        self._output_bytes += min(
            self._output_bytes + self._num_logprobs * _JSON_BYTES, _WRITING_BYTES
        )
        self._memory.resize(
            prompts=self._prompt_bytes, outputs=self._output_bytes, lists=self._list_bytes
        )

    def add_output(self, delta: RequestOutput) -> None:
        if not self._builder.body.stream:
            self._num_chars += sum(len(sample.text) for sample in delta.outputs)
            if (excess := self._num_chars - self._num_free_chars) > 0:
                self._memory.resize(outputs=self._output_bytes + excess * _CHAR_BYTES)


def _utf8_size(text: str) -> int:
    return len(text) if text.isascii() else len(text.encode(errors="replace"))


def _given_ids(processed: ProcessedRequest) -> int:
    """A prompt that was cut is kept whole too, in case it has to be processed again."""
    given, used = processed.raw.prompt, processed.prompt_token_ids
    return len(given) + len(used) if isinstance(given, array) and given is not used else 0
