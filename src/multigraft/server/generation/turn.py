"""One turn of a chat, whichever protocol asks for it: its prompt, its grammar and its parser."""

from dataclasses import replace
from functools import cached_property

from multigraft.api.sampling_params import SamplingParams
from multigraft.api.structured_outputs import StructuredOutputsParams
from multigraft.engine.engine import Engine
from multigraft.errors import InvalidRequestError
from multigraft.server.openai.bodies import ChatBody
from multigraft.server.settings import ServerSettings
from multigraft.text.chat.messages import template_messages
from multigraft.text.tool_calls.events import (
    Arguments,
    CallEnd,
    CallStart,
    Event,
    Reasoning,
    joined,
)
from multigraft.text.tool_calls.formats import OutputFormats, ReasoningFormat
from multigraft.text.tool_calls.parser import OutputParser
from multigraft.text.tool_calls.templates import calls_of, reasoning_of
from multigraft.text.tool_calls.tools import ToolChoice, check_tools
from multigraft.text.vocabulary import Vocabulary
from multigraft.utils import checks


class AnswerReader:
    """The events of one sample that its client gets."""

    def __init__(self, parser: OutputParser, is_parallel: bool, shows_reasoning: bool) -> None:
        self.num_calls = 0  # that are complete
        self._parser, self._is_parallel = parser, is_parallel
        self._hidden: tuple[type, ...] = () if shows_reasoning else (Reasoning,)

    def push(self, text: str, is_last: bool) -> list[Event]:
        events = []
        for event in self._parser.push(text, is_last):
            if isinstance(event, self._hidden):
                continue
            events.append(event)
            if isinstance(event, CallEnd) and event.is_complete:
                self.num_calls += 1
                self._hidden += () if self._is_parallel else (CallStart, Arguments, CallEnd)
        return events

    def whole(self, text: str) -> list[Event]:
        return joined(self.push(text, is_last=True))


class ChatTurn:
    """Other protocols translate their bodies into chat completions', so tokens are the same."""

    def __init__(
        self,
        body: ChatBody,
        engine: Engine,
        settings: ServerSettings,
        splits_reasoning: bool = False,
    ) -> None:
        """`splits_reasoning` parses reasoning even with no --reasoning-parser."""
        # A call to the only tool, or to a named one, is forced whatever the model has seen.
        match body.tool_choice:
            case None | "auto" | {"allowed_tools": {"mode": "auto"}}:
                is_choosing = True
            case {"allowed_tools": {"tools": list(allowed)}}:
                is_choosing = len(allowed) > 1
            case choice:
                is_choosing = choice == "required" and len(body.tools or ()) > 1
        self.chat = replace(body.chat(settings), requires_tools=is_choosing)
        self.body, self._splits_reasoning = body, splits_reasoning
        self._engine, self._served = engine, settings.formats

    def checked_params(self, vocabulary: Vocabulary) -> SamplingParams:
        body = self.body
        if body.top_logprobs and not body.logprobs:
            raise checks.refuse("logprobs", body.logprobs, "true, because top_logprobs is set")
        tokenizer, flagged = vocabulary.tokenizer, self._served
        template = tokenizer.template_source(self.chat.template(vocabulary), body.tools)
        calls = flagged.calls or calls_of(template)
        if self.tools.choice == "auto" and not calls:
            self.chat.render(vocabulary)  # A template that leaves out the tools is the cause.
            raise InvalidRequestError(
                "tool_choice is auto, but the chat template matches no tool parser; start the "
                "server with --tool-call-parser, or send none, required or a named function"
            )
        picked = reasoning_of(template, tokenizer.token_bytes.added, flagged.reasoning)
        reasoning = picked if flagged.reasoning else tokenizer.token_bytes.separate_reasoning
        if body.include_reasoning is False:
            reasoning = reasoning or picked
        self._served = OutputFormats(calls, reasoning)
        constraint = self._constraint(vocabulary)
        # This comes after the grammar, so that it changes no token. A grammar that knows of no
        # reasoning leaves no room for it, unless it is free text in which each call has a marker.
        is_free = not (self.tools.is_forced or body.constraints())
        is_free &= not (constraint and calls and calls.may_be_bare)
        if self._splits_reasoning and is_free:
            self._served = OutputFormats(calls, reasoning or picked)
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
        own = next(iter(self.body.constraints()), "structured_outputs")
        return self.tools.constraint_field(own if self.body.constraints() else None) or own

    def reader(self, prompt: str) -> AnswerReader:
        formats = self._formats
        is_reasoning = self._is_reasoning(prompt, formats.reasoning)
        parser = OutputParser(formats, self.tools.schemas, is_reasoning, self.tools.strict)
        return AnswerReader(
            parser, self.tools.is_parallel, self.body.include_reasoning is not False
        )

    def last_content(self) -> str:
        return str(template_messages(self.body.messages[-1:])[0].get("content", ""))

    @cached_property
    def tools(self) -> ToolChoice:
        body = self.body
        return check_tools(
            body.tools or (), body.tool_choice, body.parallel_tool_calls is not False
        )

    @cached_property
    def _formats(self) -> OutputFormats:
        return self.tools.formats(self.body.constraint(), self._served)

    def _constraint(self, vocabulary: Vocabulary) -> StructuredOutputsParams | None:
        constraint, reasoning = self.body.constraint(), self._served.reasoning
        if self.tools.needs_grammar(constraint):
            added = vocabulary.tokenizer.token_bytes.added
            constraint = self.tools.constraint(constraint, self._served, added)
            calls = None if self.tools.is_forced else self._served.calls
            if reasoning and calls and calls.syntax == "harmony":  # Its grammar has the headers.
                reasoning = replace(reasoning, before_answer="")
        if not constraint or not reasoning or constraint.reasoning_end is not None:
            return constraint
        prompt = self.chat.render(vocabulary)
        if prompt.rstrip().endswith(reasoning.end):  # The template has turned reasoning off.
            return constraint
        start = None if self._is_reasoning(prompt, reasoning) else reasoning.opening
        if self.body.forbids_reasoning:
            if start:
                return constraint
            expected = "another, as the prompt opens the reasoning and a grammar covers it"
            raise checks.refuse("reasoning_effort", "none", expected)
        return replace(constraint, reasoning_start=start, reasoning_end=reasoning.end)

    def _is_reasoning(self, prompt: str, reasoning: ReasoningFormat | None) -> bool:
        """Whether the output starts within reasoning. Earlier messages may quote the markers."""
        if not reasoning:
            return False
        if not self.body.continue_final_message:
            return prompt.rstrip().endswith(reasoning.opening)
        begun = self.last_content()
        return begun.rfind(reasoning.opening) > begun.rfind(reasoning.closing)
