"""`/v1/chat/completions`"""

from collections.abc import Iterator

from multigraft import checks
from multigraft.engine.door import Door
from multigraft.outputs import CompletionOutput, Logprob, Logprobs, RequestOutput
from multigraft.server.answer import Answer, Object, finite
from multigraft.server.bodies import ChatBody
from multigraft.server.settings import Settings
from multigraft.text.messages import template_messages


class ChatCompletion(Answer):
    id_prefix = "chatcmpl"
    whole_object, chunk_object = "chat.completion", "chat.completion.chunk"

    def __init__(self, body: ChatBody, model: str, door: Door, settings: Settings) -> None:
        if body.top_logprobs and not body.logprobs:
            raise checks.refuse("logprobs", body.logprobs, "true, because top_logprobs is set")
        if body.tools and body.tool_choice != "none":
            raise checks.refuse("tool_choice", body.tool_choice, "none: calls are not supported")
        limit = body.max_completion_tokens
        params = body.params(
            door.model.generation_defaults,
            max_tokens=body.max_tokens if limit is None else limit,
            logprobs=body.top_logprobs or 0 if body.logprobs else None,
        )
        super().__init__(body, model, [body.chat(settings.chat_template)], params)
        self._door = door
        last = template_messages(body.messages)[-1] if body.echo else {}
        self._echo: str = last["content"] if last.get("role") == "assistant" else ""

    def top_fields(self, output: RequestOutput) -> Object:
        return self.prompt_fields(output)

    def choices(
        self, index: int, output: RequestOutput, sample: CompletionOutput, is_first: bool
    ) -> Iterator[Object]:
        opening = {"role": "assistant", "content": self._echo}
        if not self.body.stream:
            message = {"message": opening | {"content": self._echo + sample.text}}
        else:
            message = {"delta": {"content": sample.text}}
            if is_first:
                yield {"index": index, "delta": opening, "logprobs": None, "finish_reason": None}
        choice = {
            "index": index,
            **message,
            "logprobs": self._logprobs(sample),
            "finish_reason": sample.finish_reason,
            "stop_reason": sample.stop_reason,
        }
        yield choice | {"token_ids": sample.token_ids} if self.body.return_token_ids else choice

    def _logprobs(self, sample: CompletionOutput) -> Object | None:
        if sample.logprobs is None:
            return None
        pairs = zip(sample.token_ids, sample.logprobs, strict=True)
        return {"content": [self._position(*pair) for pair in pairs]}

    def _position(self, token: int, position: Logprobs) -> Object:
        best = sorted(position.items(), key=lambda item: item[1].rank or 0)[: self.params.logprobs]
        top = [self._entry(*item) for item in best]
        return self._entry(token, position[token]) | {"top_logprobs": top}

    def _entry(self, token: int, entry: Logprob) -> Object:
        data = self._door.tokenizer.token_bytes.within_text(token)
        return {"token": self.token_name(token, entry), "logprob": finite(entry), "bytes": [*data]}
