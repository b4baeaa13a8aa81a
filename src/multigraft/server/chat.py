"""`/v1/chat/completions`"""

from collections.abc import Iterator
from functools import partial

from multigraft import checks
from multigraft.engine.door import Door
from multigraft.outputs import CompletionOutput, Logprob, Logprobs, RequestOutput
from multigraft.sampling_params import SamplingParams
from multigraft.server.answer import Answer, Object, finite
from multigraft.server.bodies import ChatBody
from multigraft.server.settings import Settings
from multigraft.text.messages import template_messages


class ChatCompletion(Answer):
    id_prefix = "chatcmpl"
    whole_object, chunk_object = "chat.completion", "chat.completion.chunk"
    body: ChatBody

    def __init__(self, body: ChatBody, model: str, door: Door, settings: Settings) -> None:
        super().__init__(body, model, [body.chat(settings.chat_template)])
        self._door = door

    def checked_params(self) -> SamplingParams:
        body = self.body
        if body.top_logprobs and not body.logprobs:
            raise checks.refuse("logprobs", body.logprobs, "true, because top_logprobs is set")
        if body.tool_choice not in (("none",) if body.tools else ("none", "auto", None)):
            raise checks.refuse("tool_choice", body.tool_choice, "none: calls are not supported")
        limit = body.max_completion_tokens
        return body.params(
            self._door.model.generation_defaults,
            max_tokens=body.max_tokens if limit is None else limit,
            logprobs=body.top_logprobs or 0 if body.logprobs else None,
        )

    def top_fields(self, output: RequestOutput) -> Object:
        return self.prompt_fields(output)

    def choices(
        self, index: int, output: RequestOutput, sample: CompletionOutput, is_first: bool
    ) -> Iterator[Object]:
        message: Object
        if not self.body.stream:
            content = self._echo() + sample.text
            message = {"message": {"role": "assistant", "content": content, "refusal": None}}
        else:
            message = {"delta": {"content": sample.text}}
            if is_first:
                opening = {"role": "assistant", "content": self._echo()}
                yield {"index": index, "delta": opening, "logprobs": None, "finish_reason": None}
        choice = {
            "index": index,
            **message,
            "logprobs": None if sample.logprobs is None else partial(self._logprobs, sample),
            "finish_reason": sample.finish_reason,
            "stop_reason": sample.stop_reason,
        }
        yield choice | {"token_ids": sample.token_ids} if self.body.return_token_ids else choice

    def _echo(self) -> str:
        last = self.body.messages[-1:]
        is_echoed = self.body.echo and last[0]["role"] == "assistant"
        return template_messages(last)[0]["content"] if is_echoed else ""

    def _logprobs(self, sample: CompletionOutput) -> Object:
        pairs = zip(sample.token_ids, sample.logprobs or (), strict=True)
        return {"content": [partial(self._position, *pair) for pair in pairs], "refusal": None}

    def _position(self, token: int, position: Logprobs) -> Object:
        best = sorted(position.items(), key=lambda item: item[1].rank or 0)[: self.params.logprobs]
        top = [self._entry(*item) for item in best]
        return self._entry(token, position[token]) | {"top_logprobs": top}

    def _entry(self, token: int, entry: Logprob) -> Object:
        data = self.tokenizers[0].token_bytes.within_text(token)
        return {"token": self.token_name(token, entry), "logprob": finite(entry), "bytes": [*data]}
