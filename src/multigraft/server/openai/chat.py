"""`/v1/chat/completions`"""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

from multigraft.api.logprobs import PackedLogprobs, packed
from multigraft.api.outputs import CompletionOutput, RequestOutput
from multigraft.api.sampling_params import SamplingParams
from multigraft.api.structured_outputs import StructuredOutputsParams
from multigraft.engine.engine import Engine
from multigraft.errors import InvalidRequestError
from multigraft.server.openai.bodies import ChatBody
from multigraft.server.openai.message import AssistantMessage
from multigraft.server.openai.pieces import lazy_list
from multigraft.server.openai.serving import Object, ResponseBuilder, finite
from multigraft.server.settings import ServerSettings
from multigraft.text.chat.messages import template_messages
from multigraft.text.tool_calls.formats import OutputFormats, ReasoningFormat
from multigraft.text.tool_calls.parser import OutputParser
from multigraft.text.tool_calls.tools import ToolChoice, check_tools
from multigraft.text.vocabulary import Vocabulary
from multigraft.utils import checks


class ChatCompletionBuilder(ResponseBuilder):
    id_prefix = "chatcmpl"
    whole_object, chunk_object = "chat.completion", "chat.completion.chunk"
    body: ChatBody

    def __init__(
        self, body: ChatBody, model: str, engine: Engine, settings: ServerSettings
    ) -> None:
        # A call to the only tool, or to a named one, is forced whatever the model has seen.
        is_choosing = body.tool_choice in (None, "auto") or (
            body.tool_choice == "required" and len(body.tools or ()) > 1
        )
        self._chat = replace(body.chat(settings), requires_tools=is_choosing)
        super().__init__(body, model, [self._chat])
        self._engine, self._served = engine, settings.formats
        self._messages: dict[int, AssistantMessage] = {}

    def checked_params(self, vocabulary: Vocabulary) -> SamplingParams:
        body = self.body
        if body.top_logprobs and not body.logprobs:
            raise checks.refuse("logprobs", body.logprobs, "true, because top_logprobs is set")
        if self._tools.choice == "auto" and not self._served.calls:
            raise InvalidRequestError(
                "tool_choice is auto, which needs a server started with --enable-auto-tool-choice "
                "and --tool-call-parser; none, required and a named function work without them"
            )
        reasoning = self._served.reasoning or vocabulary.tokenizer.token_bytes.separate_reasoning
        if body.include_reasoning is False:
            reasoning = reasoning or ReasoningFormat()
        self._served = replace(self._served, reasoning=reasoning)
        constraint = self._constraint(vocabulary)
        # Some templates have no switch that turns reasoning off.
        budget = 0 if body.forbids_reasoning and not constraint else body.thinking_token_budget
        return body.params(
            self._engine.model.generation_defaults,
            max_tokens=body.max_tokens,
            logprobs=body.top_logprobs or 0 if body.logprobs else None,
            structured_outputs=constraint,
            thinking_token_budget=budget,
        )

    @property
    def markers(self) -> frozenset[str]:
        return self._formats.markers

    def constraint_field(self) -> str:
        own = super().constraint_field()
        return self._tools.constraint_field(own if self.body.constraints() else None) or own

    def top_fields(self, output: RequestOutput) -> Object:
        return self.prompt_fields(0, output)

    def choices(
        self, index: int, output: RequestOutput, sample: CompletionOutput, is_first: bool
    ) -> Iterator[Object]:
        if is_first:
            is_reasoning = self._is_reasoning(output.prompt or "")
            parser = OutputParser(self._formats, self._tools.schemas, is_reasoning)
            shows_reasoning = self.body.include_reasoning is not False
            self._messages[index] = AssistantMessage(parser, self._tools, shows_reasoning)
        message, text = self._messages[index], sample.text
        if sample.finished():
            del self._messages[index]
        if not self.body.stream:
            part = {"message": (whole := message.whole(text))}
            if echo := self._echo():
                whole["content"] = echo + (whole["content"] or "")
        else:
            part = {"delta": message.delta(text, sample.finish_reason is not None)}
            if is_first:
                opening = {"role": "assistant", "content": self._echo()}
                yield {"index": index, "delta": opening, "logprobs": None, "finish_reason": None}
        choice = {
            "index": index,
            **part,
            "logprobs": None if sample.logprobs is None else self._logprobs(sample),
            "finish_reason": message.finish_reason(sample.finish_reason),
            "stop_reason": sample.stop_reason,
        }
        yield choice | {"token_ids": sample.token_ids} if self.body.return_token_ids else choice

    @cached_property
    def _tools(self) -> ToolChoice:
        body = self.body
        return check_tools(
            body.tools or (), body.tool_choice, body.parallel_tool_calls is not False
        )

    @cached_property
    def _formats(self) -> OutputFormats:
        return self._tools.formats(self.body.constraint(), self._served)

    def _constraint(self, vocabulary: Vocabulary) -> StructuredOutputsParams | None:
        constraint, reasoning = self.body.constraint(), self._served.reasoning
        if self._tools.needs_grammar(constraint):
            added = vocabulary.tokenizer.token_bytes.added
            constraint = self._tools.constraint(constraint, self._served, added)
        if not constraint or not reasoning or constraint.reasoning_end is not None:
            return constraint
        prompt = self._chat.render(vocabulary)
        if prompt.rstrip().endswith(reasoning.end):  # The template has turned reasoning off.
            return constraint
        start = None if self._is_reasoning(prompt) else reasoning.opening
        if self.body.forbids_reasoning:
            if start:
                return constraint
            expected = "another, as the prompt opens the reasoning and a grammar covers it"
            raise checks.refuse("reasoning_effort", "none", expected)
        return replace(constraint, reasoning_start=start, reasoning_end=reasoning.end)

    def _is_reasoning(self, prompt: str) -> bool:
        """Whether the output starts within reasoning. Earlier messages may quote the markers."""
        if not (reasoning := self._served.reasoning):
            return False
        if not self.body.continue_final_message:
            return prompt.rstrip().endswith(reasoning.opening)
        begun = self._last_content()
        return begun.rfind(reasoning.opening) > begun.rfind(reasoning.closing)

    def _echo(self) -> str:
        is_echoed = self.body.echo and self.body.messages[-1]["role"] == "assistant"
        return self._last_content() if is_echoed else ""

    def _last_content(self) -> str:
        return str(template_messages(self.body.messages[-1:])[0].get("content", ""))

    def _logprobs(self, sample: CompletionOutput) -> Object:
        positions = map(self._position, sample.token_ids, packed(sample.logprobs or []))
        size = len(sample.token_ids) * ((self.params.logprobs or 0) + 1)
        return {"content": lazy_list(positions, size), "refusal": None}

    def _position(self, token: int, position: PackedLogprobs) -> Object:
        scores = position.scores()
        best = sorted(scores.items(), key=lambda item: item[1][1])[: self.params.logprobs]
        top = [self._entry(other, value) for other, (value, _) in best]
        return self._entry(token, scores[token][0]) | {"top_logprobs": top}

    def _entry(self, token: int, value: float) -> Object:
        tokenizer = self.tokenizers[0]
        data = tokenizer.token_bytes.within_text(token)
        name = self.token_name(tokenizer, token)
        return {"token": name, "logprob": finite(value), "bytes": [*data]}
