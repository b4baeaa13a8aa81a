"""The methods of `LLM` that give vectors, labels and scores in place of text."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any, TypedDict, Unpack

from multigraft.api.pooling_outputs import (
    ClassificationRequestOutput,
    EmbeddingRequestOutput,
    PoolingOutput,
    PoolingRequestOutput,
    ScoringRequestOutput,
    pooling_output,
)
from multigraft.api.pooling_params import TASKS, PoolingParams, truncation_length
from multigraft.engine.engine import Engine
from multigraft.engine.inputs import Chat, Pair, Prompt, TokenizeOptions
from multigraft.engine.pooling.scoring import pairs
from multigraft.entrypoints.calls import (
    Adapters,
    Priorities,
    new_requests,
    one_each,
    raises,
    read_prompts,
    with_processor_kwargs,
)
from multigraft.entrypoints.progress import Progress
from multigraft.utils import checks
from multigraft.utils.deferred import run

Params = PoolingParams | Sequence[PoolingParams | None] | None
Prompts = Prompt | Iterable[Prompt | Sequence[Mapping[str, Any]]]

_TOKENIZATION_KEYS = (
    *("add_special_tokens", "max_length", "truncate_prompt_tokens"),
    *("truncation", "truncation_side"),
)


class Options(TypedDict, total=False):
    lora_request: Adapters
    priority: Priorities
    use_tqdm: bool | Callable[..., Any]
    on_error: str
    truncate_prompt_tokens: int | None
    tokenization_kwargs: Mapping[str, Any] | None
    mm_processor_kwargs: Mapping[str, Any] | None
    # For conversations, and for the pairs of `score`.
    chat_template: str | None
    chat_template_kwargs: Mapping[str, Any] | None
    add_generation_prompt: bool | None


class PoolingMethods:
    engine: Engine
    _chat_template: str | None = None  # replaces the base's

    def encode(
        self,
        prompts: Prompts,
        pooling_params: Params = None,
        *,
        pooling_task: str | None = None,
        **options: Unpack[Options],
    ) -> list[PoolingRequestOutput[PoolingOutput]]:
        """An array for each prompt or conversation: by default, what its adapter gives."""
        return self._pool(_read(prompts), pooling_params, pooling_task, lambda x: x, **options)

    def embed(
        self, prompts: Prompts, *, pooling_params: Params = None, **options: Unpack[Options]
    ) -> list[EmbeddingRequestOutput]:
        convert = EmbeddingRequestOutput.from_base
        return self._pool(_read(prompts), pooling_params, "embed", convert, **options)

    def classify(
        self, prompts: Prompts, *, pooling_params: Params = None, **options: Unpack[Options]
    ) -> list[ClassificationRequestOutput]:
        convert = ClassificationRequestOutput.from_base
        return self._pool(_read(prompts), pooling_params, "classify", convert, **options)

    def reward(
        self, prompts: Prompts, *, pooling_params: Params = None, **options: Unpack[Options]
    ) -> list[PoolingRequestOutput[PoolingOutput]]:
        """A row for each token, as in vLLM. `classify` gives one reward for a whole prompt."""
        return self.encode(prompts, pooling_params, pooling_task="token_classify", **options)

    def score(
        self,
        queries: str | Iterable[str],
        documents: str | Iterable[str],
        *,
        pooling_params: Params = None,
        max_tokens_per_query: int = 0,
        max_tokens_per_doc: int = 0,
        **options: Unpack[Options],
    ) -> list[ScoringRequestOutput]:
        """A score for one query with each document, or for each query with its own."""
        limits = {
            "max_tokens_per_query": max_tokens_per_query,
            "max_tokens_per_doc": max_tokens_per_doc,
        }
        convert = ScoringRequestOutput.from_base
        return self._pool(
            pairs(queries, documents, **limits), pooling_params, None, convert, **options
        )

    def _pool(
        self,
        prompts: Sequence[Prompt],
        params: Params,
        task: str | None,
        convert: Callable[[PoolingRequestOutput[PoolingOutput]], Any],
        *,
        lora_request: Adapters = None,
        priority: Priorities = None,
        use_tqdm: bool | Callable[..., Any] = True,
        on_error: str = "raise",
        truncate_prompt_tokens: int | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
        chat_template: str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        add_generation_prompt: bool | None = None,
    ) -> list[Any]:
        prompts = with_processor_kwargs(prompts, mm_processor_kwargs)
        given = one_each("pooling_params", params, len(prompts))
        distinct = {id(each): each for each in given}  # The engine checks each object once.
        tasked = {key: with_task(each, task) for key, each in distinct.items()}
        templating = {
            "chat_template": chat_template,
            "chat_template_kwargs": chat_template_kwargs,
            "add_generation_prompt": add_generation_prompt,
        }
        templating = {name: value for name, value in templating.items() if value is not None}
        requests = new_requests(
            self.engine,
            [self._templated(prompt, templating) for prompt in prompts],
            [tasked[id(each)] for each in given],
            one_each("lora_request", lora_request, len(prompts)),
            priority,
        )
        options = tokenize_options(truncate_prompt_tokens, tokenization_kwargs)
        requests, scoring = [replace(each, tokenize=options) for each in requests], None
        if prompts and isinstance(prompts[0], Pair):
            scoring = run(self.engine.scoring(requests))
            requests = scoring.requests
        handle = self.engine.generate(requests, streaming=False, raises=raises(on_error))
        run(handle.process())
        with (
            Progress[Any](len(prompts), use_tqdm) as progress,
            closing(handle.outputs()) as outputs,
        ):
            for each in outputs:
                for index, output in scoring.add(*each) if scoring else [each]:
                    if output.error and raises(on_error):
                        raise output.error
                    progress.add(index, output, convert(pooling_output(output)))
        return progress.outputs()

    def _templated(self, prompt: Prompt, options: Mapping[str, Any]) -> Prompt:
        if isinstance(prompt, Chat):
            base = None if "chat_template" in options else self._chat_template
            return replace(prompt, options={**prompt.options, **options}, base_template=base)
        if isinstance(prompt, Pair) and "add_generation_prompt" not in options:
            return replace(prompt, base_template=self._chat_template, **options)
        if options:
            name = [*options][-1]
            raise checks.refuse(name, options[name], "None, unless each prompt is a conversation")
        return prompt


def with_task(params: object, task: str | None) -> PoolingParams:
    if params is None:
        params = PoolingParams()
    if not isinstance(params, PoolingParams):
        raise checks.refuse("pooling_params", params, "a PoolingParams or None")
    copy = params.checked_copy()
    if task is not None:
        task = checks.choice("pooling_task", task, TASKS)
        if copy.task not in (None, task):
            raise checks.refuse("the task of pooling_params", copy.task, f"None or {task!r}")
        copy.task = task
    return copy


def tokenize_options(truncate_to: object, keywords: object) -> TokenizeOptions:
    """vLLM's `truncate_prompt_tokens`, and those of transformers' keywords that shape one text."""
    if not isinstance(keywords, Mapping | None):
        raise checks.refuse("tokenization_kwargs", keywords, "a dict")
    given = {name: value for name, value in (keywords or {}).items() if value is not None}
    if given.get("padding") is False:
        del given["padding"]
    for name in given.keys() - _TOKENIZATION_KEYS:
        expected = f"one of {', '.join(_TOKENIZATION_KEYS)}"
        raise checks.refuse("a key of tokenization_kwargs", name, expected)
    asked = given | ({} if truncate_to is None else {"truncate_prompt_tokens": truncate_to})
    names = [name for name in ("truncate_prompt_tokens", "max_length") if name in asked]
    length = truncation_length(asked[names[0]], names[0]) if names else None
    truncation = given.get("truncation")
    if truncation in (True, "longest_first"):
        length = length or -1
    elif truncation in (False, "do_not_truncate"):
        length = length if "truncate_prompt_tokens" in asked else 0
    elif truncation is not None:
        raise checks.refuse("truncation", truncation, "True, False or 'longest_first'")
    special, side = given.get("add_special_tokens"), given.get("truncation_side")
    return TokenizeOptions(
        None if special is None else checks.flag("add_special_tokens", special),
        length,
        keeps_start=None
        if side is None
        else checks.choice("truncation_side", side, ("left", "right")) == "right",
    )


def _read(prompts: Any) -> list[Prompt]:
    listed: list[Any] = read_prompts(prompts)
    return [
        Chat(each) if _is_conversation(each) else each
        for each in ([listed] if _is_conversation(listed) else listed)
    ]


def _is_conversation(value: object) -> bool:
    first = value[0] if isinstance(value, list | tuple) and value else None
    return isinstance(first, Mapping) and "role" in first
