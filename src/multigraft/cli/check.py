"""`multigraft check`."""

import json
import shutil
import textwrap
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import asdict
from functools import cache, partial
from itertools import zip_longest
from typing import Annotated

import numpy as np
import typer

from multigraft.api.sampling_params import SamplingParams
from multigraft.cli.generate import MaxTokens
from multigraft.cli.options import Options, with_engine_flags
from multigraft.engine.inputs import Chat
from multigraft.entrypoints.llm import LLM
from multigraft.errors import MultigraftError
from multigraft.lora.inspect import Inspector, Report
from multigraft.utils.deferred import run
from multigraft.utils.escaping import escape

_MAX_LABELS = 20  # that the text shows


@with_engine_flags
def check(
    options: Options,
    adapters: Annotated[list[str], typer.Argument(help="Folders, GGUF files, hub ids or URLs.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print a list of objects.")] = False,
    prompt: Annotated[
        str | None, typer.Option(help="Load the base, and show its answer beside each adapter's.")
    ] = None,
    max_tokens: MaxTokens = 64,
) -> None:
    """Say what each adapter holds, and exit with 1 if one is refused or changes nothing."""
    params = SamplingParams(temperature=0, max_tokens=max_tokens)
    reports = list(map(Inspector(options).report, adapters))
    if prompt is not None:
        groups = defaultdict(list)
        for report in reports:
            if report.ok:
                groups[report.model, report.revision].append(report)
        for (model, revision), group in groups.items():
            _add_answers(group, options | {"model": model, "revision": revision}, prompt, params)
    if as_json:
        print(json.dumps([asdict(report) | {"ok": report.ok} for report in reports], indent=2))
    else:
        print("\n\n".join("\n".join(_lines(report)) for report in reports))
    raise typer.Exit(0 if all(report.ok for report in reports) else 1)


def _add_answers(
    reports: list[Report], options: Options, prompt: str, params: SamplingParams
) -> None:
    def answer(llm: LLM, adapter: str | None) -> str:
        is_chat = run(llm.engine.adapter_tokenizer(adapter)).has_chat_template
        asked = Chat([{"role": "user", "content": prompt}]) if is_chat else prompt
        return llm.generate(asked, params, lora_request=adapter, use_tqdm=False)[0].outputs[0].text

    with LLM(**options) as llm:
        usual = cache(partial(answer, llm, None))
        for report in reports:
            try:
                if report.kind == "generate":
                    report.answers = {"base": usual(), "adapter": answer(llm, report.adapter)}
                else:
                    report.answers = {"adapter": _pooled(llm, report, prompt)}
            except MultigraftError as error:
                report.error = str(error)


def _pooled(llm: LLM, report: Report, prompt: str) -> str:
    [output] = llm.encode(prompt, lora_request=report.adapter, use_tqdm=False)
    values, labels = np.asarray(output.outputs.data), report.labels
    if not labels:
        return f"{values.shape[-1]:,} dimensions: {np.round(values.ravel()[:4], 4)} ..."
    if values.ndim > 1:
        return " ".join(labels[index] for index in values.argmax(1))
    return "\n".join(f"{values[i]:.4f} {labels[i]}" for i in np.argsort(-values)[:_MAX_LABELS])


def _lines(report: Report) -> Iterator[str]:
    failure = "changes nothing" if report.changes_nothing else "cannot be served"
    yield escape(f"{report.adapter}: {'ok' if report.ok else failure}")
    rows = [("base", report.base or f"not recorded; checked against {report.model}")]
    if report.quantization:
        rows.append(("model", f"{report.model}, quantized with {report.quantization}"))
    if report.digest:
        rows += [
            *_kind_rows(report),
            ("ranks", ", ".join(map(str, report.ranks))),
            ("targets", ", ".join(report.targets)),
            ("tower", ", ".join(report.tower_targets)),
            ("features", ", ".join(report.features) or "plain LoRA"),
            ("size", f"{report.num_values:,} values, {report.num_bytes:,} bytes on disk"),
            ("digest", report.digest),
        ]
    elif not report.base:
        rows = []
    rows += [("warning", warning) for warning in report.warnings]
    for label, value in [*rows, ("error", report.error)]:
        if value:
            yield f"  {label:9}{escape(value)}"
    if report.answers:
        yield from _side_by_side(report.answers)


def _kind_rows(report: Report) -> Iterator[tuple[str, str]]:
    yield "kind", report.kind or ""
    more = len(report.labels) - _MAX_LABELS
    yield "labels", ", ".join(report.labels[:_MAX_LABELS]) + (f" and {more:,} more" * (more > 0))
    if report.pooling:
        last = "no activation" if report.activation == "identity" else report.activation
        yield "pooling", f"{report.pooling}, {last}"
    yield "prompts", ", ".join(name for name, text in report.prompts.items() if text)
    if report.invocation_tokens:
        yield "from", f'the invocation "{report.invocation}", tokens {report.invocation_tokens}'


def _side_by_side(answers: dict[str, str]) -> Iterator[str]:
    width = max((shutil.get_terminal_size().columns - 5) // 2, 16)
    columns = []
    for name, text in answers.items():
        lines = escape(text, is_prose=True).split("\n")
        columns.append(
            [name, "-" * width, *(x for line in lines for x in textwrap.wrap(line, width))]
        )
    yield ""
    for cells in zip_longest(*columns, fillvalue=""):
        yield "  " + " | ".join(cell.ljust(width) for cell in cells).rstrip()
