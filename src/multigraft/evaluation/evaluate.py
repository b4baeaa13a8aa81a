"""`multigraft.evaluate`: how the base and each adapter do on the same examples."""

import logging
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from typing import Any

from multigraft.api.engine_config import EngineConfig
from multigraft.api.sampling_params import SamplingParams
from multigraft.engine.engine import Engine
from multigraft.entrypoints.base_model import chosen_model
from multigraft.entrypoints.llm import LLM
from multigraft.entrypoints.progress import Bar
from multigraft.errors import AdapterError, InvalidRequestError, OverloadedError
from multigraft.evaluation.checkpoints import Candidate, Source, find_adapters
from multigraft.evaluation.classifying import Classifying
from multigraft.evaluation.examples import Data, Example, read_examples
from multigraft.evaluation.metrics import Functions, load_metrics
from multigraft.evaluation.results import Evaluation, Result
from multigraft.evaluation.task import Task
from multigraft.evaluation.tokens import Format
from multigraft.evaluation.writing import Writing
from multigraft.lora.source.finder import Finder
from multigraft.model.files.hub import Hub
from multigraft.utils import checks
from multigraft.utils.deferred import run

logger = logging.getLogger("multigraft")


def evaluate(
    data: Data,
    adapters: Source | Iterable[Source] = (),
    *,
    adapter_dir: Source | None = None,
    llm: LLM | None = None,
    messages_column: str | None = None,
    prompt_column: str | None = None,
    completion_column: str | None = None,
    label_column: str | None = None,
    system: str | None = None,
    raw: bool = False,
    chat_template_kwargs: Mapping[str, Any] | None = None,
    generate: bool = False,
    max_tokens: int | None = None,
    metrics: Functions = (),
    include_base: bool = True,
    use_tqdm: bool | Callable[..., Any] = True,
    **options: Any,
) -> Evaluation:
    """The loss on the reference answers, or a classifier's accuracy and F1.

    `raw` joins a plain prompt and its completion without the chat template. `metrics` take
    `(answer, reference)` or `(answer, reference, row)`, and imply `generate`. `options` are
    `LLM`'s. Bad data raises before any work starts, and an adapter's failure is in its result.
    """
    options = {name: value for name, value in options.items() if value is not None}
    if llm is not None and options:
        raise InvalidRequestError(f"{min(options)} cannot go with llm; give it to LLM instead")
    if not isinstance(chat_template_kwargs, Mapping | None):
        raise checks.refuse("chat_template_kwargs", chat_template_kwargs, "a dict")
    SamplingParams.from_optional(max_tokens=max_tokens)  # fails early
    config = llm.engine.config if llm else EngineConfig.from_options(options)
    scorers = load_metrics(metrics) if generate or metrics else {}
    examples = read_examples(
        data,
        messages_column=messages_column,
        prompt_column=prompt_column,
        completion_column=completion_column,
        label_column=label_column,
    )
    if raw and (chat := next((e for e in examples if not isinstance(e.prompt, str)), None)):
        raise InvalidRequestError(
            f"{chat.place} has messages, which need the chat template; leave out raw (--raw)"
        )
    found = find_adapters(adapters, adapter_dir, config)
    if not (found or include_base):
        raise InvalidRequestError("there is nothing to evaluate; give an adapter, or keep the base")
    with ExitStack() as stack:
        if llm is None:
            with chosen_model(options, _readable(found, config), by_majority=True) as chosen:
                llm = stack.enter_context(LLM(**chosen))
        engine, notes = llm.engine, []
        base = [Candidate(None, Result(None))] if include_base else []
        task: Task[Any]
        if _classifies(engine, found or base, examples):
            if metrics:
                raise InvalidRequestError("a classifier writes no answers; leave out the metrics")
            if system or chat_template_kwargs:
                raise InvalidRequestError(
                    "a classifier reads each example as it is; leave out system and "
                    "chat_template_kwargs"
                )
            task = Classifying(engine, examples)
            if base and engine.model.pooler.kind != "classify":
                base = []
                notes.append("The base is left out: it has no classification head.")
        else:
            form = Format(raw, system, chat_template_kwargs)
            task = Writing(engine, examples, form, scorers, max_tokens)
        _run(task, _checked(task, base + found), use_tqdm)
    results = [candidate.result for candidate in base + found]
    return Evaluation(engine.config.model, examples, results, notes + task.notes(results))


def _readable(candidates: Sequence[Candidate], config: EngineConfig) -> Iterator[str]:
    """The adapters from which the base is chosen. Without any, a default would be a guess."""
    finder, errors = Finder(config, Hub(config.download_dir, config.hf_token)), []
    for source in filter(None, (each.source for each in candidates)):
        try:
            finder.base(source)
        except AdapterError as error:
            errors.append(error)
        else:
            yield source
    if errors and len(errors) == len(candidates):
        raise errors[0]


def _classifies(
    engine: Engine, candidates: Sequence[Candidate], examples: Sequence[Example]
) -> bool:
    """Labels are answers to an adapter that writes. Among both kinds, the data decides."""
    kinds = []
    for candidate in candidates:
        with suppress(AdapterError, OverloadedError):
            resolved = run(engine.resolve_adapters(candidate.source))
            kinds.append(engine.pooler(resolved).kind == "classify")
    return any(kinds) and (all(kinds) or examples[0].is_label)


def _checked(task: Task[Any], candidates: Sequence[Candidate]) -> list[Candidate]:
    """Those that can start. An example that none of them can take is the data's fault."""
    refusals = []
    for candidate in candidates:
        with candidate.failing_alone():
            try:
                task.prepare(candidate.source)
            except InvalidRequestError as error:
                refusals += [] if isinstance(error, AdapterError) else [error]
                raise
    ready = [each for each in candidates if not each.result.error]
    if refusals and not ready:
        raise refusals[0]
    for result in (each.result for each in candidates if each.result.error):
        logger.warning("%s is left out: %s", result.adapter or "The base", result.error)
    return ready


def _run(task: Task[Any], ready: Sequence[Candidate], use_tqdm: bool | Callable[..., Any]) -> None:
    each_total = task.num_passes * len(task.examples)
    options: dict[str, Any] = {"total": len(ready) * each_total, "desc": "Evaluating"}
    bar = use_tqdm(**options) if callable(use_tqdm) else Bar(**options, disable=not use_tqdm)
    task.on_output = bar.update
    with closing(bar):
        for start in range(0, len(ready), task.num_together):
            together = ready[start : start + task.num_together]
            with ExitStack() as stack:
                loaded = []
                for candidate in together:
                    with candidate.failing_alone():
                        loaded.append(_load(task.engine, candidate, stack))
                task.run(loaded)
            if any(each.result.error for each in together):
                bar.update((start + len(together)) * each_total - bar.n)
    for result in (each.result for each in ready if each.result.error):
        result.metrics = {}
        result.answers = result.num_cut_off = result.tokenization = None


def _load(engine: Engine, candidate: Candidate, stack: ExitStack) -> Candidate:
    """A name of its own lets the adapter be unloaded. One that the caller has loaded stays."""
    if candidate.source is None or candidate.source in engine.loaded_adapters():
        return candidate
    name = f"evaluate-{uuid.uuid4().hex}"
    run(engine.load_adapter(name, candidate.source, fresh=False))
    stack.callback(engine.unload_adapter, name)
    return candidate._replace(source=name)
