"""`/v1/chat/completions`"""

from functools import partial

from multigraft.api.logprobs import packed
from multigraft.api.outputs import CompletionOutput, RequestOutput
from multigraft.api.sampling_params import SamplingParams
from multigraft.engine.engine import Engine
from multigraft.server.generation.builder import Object
from multigraft.server.generation.pieces import lazy_list
from multigraft.server.generation.turn import ChatTurn
from multigraft.server.openai.bodies import ChatBody
from multigraft.server.openai.choices import ChoicesBuilder, token_logprobs
from multigraft.server.openai.message import AssistantMessage
from multigraft.server.settings import ServerSettings
from multigraft.text.vocabulary import Vocabulary


class ChatCompletionBuilder(ChoicesBuilder):
    id_prefix = "chatcmpl-"
    whole_object, chunk_object = "chat.completion", "chat.completion.chunk"
    body: ChatBody

    def __init__(
        self, body: ChatBody, model: str, engine: Engine, settings: ServerSettings
    ) -> None:
        self._turn = ChatTurn(body, engine, settings)
        super().__init__(body, model, [self._turn.chat], settings.chat)
        self._role = settings.chat.response_role
        self._messages: dict[int, AssistantMessage] = {}

    def checked_params(self, vocabulary: Vocabulary) -> SamplingParams:
        return self._turn.checked_params(vocabulary)

    @property
    def markers(self) -> frozenset[str]:
        return self._turn.markers

    def constraint_field(self) -> str:
        return self._turn.constraint_field()

    def top_fields(self, output: RequestOutput) -> Object:
        return self.prompt_fields(0, output)

    def opening(self, index: int) -> Object:
        return {
            "index": index,
            "delta": {"role": self._role, "content": self._echo()},
            **dict.fromkeys(("logprobs", "finish_reason", "stop_reason")),
            "token_ids": [] if self.body.return_token_ids else None,
        }

    def choice(
        self, index: int, output: RequestOutput, sample: CompletionOutput, is_first: bool
    ) -> Object:
        if is_first:
            reader = self._turn.reader(output.prompt or "")
            self._messages[index] = AssistantMessage(reader, self._turn.tools.choice == "named")
        message, text = self._messages[index], sample.text
        if sample.finished():
            del self._messages[index]
        if not self.body.stream:
            part = {"message": (whole := message.whole(text))}
            whole["role"] = self._role
            for key in ("reasoning", "reasoning_content"):
                whole.setdefault(key, None)
            if echo := self._echo():
                whole["content"] = echo + (whole["content"] or "")
        else:
            part = {"delta": message.delta(text, sample.finish_reason is not None)}
        return {
            "index": index,
            **part,
            "logprobs": None if sample.logprobs is None else self._logprobs(sample),
            "finish_reason": message.finish_reason(sample.finish_reason),
            "stop_reason": sample.stop_reason,
            "token_ids": sample.token_ids if self.body.return_token_ids else None,
        }

    def _echo(self) -> str:
        is_echoed = self.body.echo and self.body.messages[-1]["role"] in ("assistant", self._role)
        return self._turn.last_content() if is_echoed else ""

    def _logprobs(self, sample: CompletionOutput) -> Object:
        entry = partial(token_logprobs, self.tokenizers[0], self.params.logprobs, self.spells_ids)
        positions = map(entry, sample.token_ids, packed(sample.logprobs or []))
        size = len(sample.token_ids) * ((self.params.logprobs or 0) + 1)
        return {"content": lazy_list(positions, size), "refusal": None}
