"""`multigraft generate` and `multigraft chat`."""

import json
import sys
from collections.abc import Generator
from contextlib import closing, suppress
from dataclasses import replace
from itertools import product
from typing import Annotated, Any

import typer

from multigraft.api.outputs import RequestOutput
from multigraft.api.sampling_params import SamplingParams
from multigraft.cli.image_files import read_images, user_message
from multigraft.cli.options import Options, open_llm, with_engine_flags
from multigraft.cli.terminal import error_line, printable, read_lines
from multigraft.engine.inputs import Chat, Prompt
from multigraft.entrypoints.llm import LLM
from multigraft.errors import InvalidRequestError, MultigraftError
from multigraft.utils.deferred import run
from multigraft.utils.escaping import escape

System = Annotated[str | None, typer.Option(help="A system message.")]
Images = Annotated[
    list[str] | None,
    typer.Option(metavar="FILE", help="An image that goes before the text. Repeat it for more."),
]
MaxTokens = Annotated[int | None, typer.Option(help="The most tokens in an answer.")]
Temperature = Annotated[
    float | None, typer.Option(help="0 is greedy. By default the model's own, else 0.")
]


@with_engine_flags
def generate(
    options: Options,
    prompts: Annotated[
        list[str] | None, typer.Argument(help="Without any, each line of standard input is one.")
    ] = None,
    adapter: Annotated[
        list[str] | None, typer.Option(help="A folder, a hub id or a URL. Repeat it for more.")
    ] = None,
    image: Images = None,
    raw: Annotated[bool, typer.Option("--raw", help="Do not apply the chat template.")] = False,
    system: System = None,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print each answer as an object on one line.")
    ] = False,
    max_tokens: MaxTokens = None,
    temperature: Temperature = None,
) -> None:
    """Answer each prompt with each adapter, in one batch."""
    SamplingParams.from_optional(max_tokens=max_tokens, temperature=temperature)  # fails early
    if raw and system:
        raise InvalidRequestError("--system needs the chat template, so it cannot go with --raw")
    images = read_images(image or [])
    lines = prompts or ([] if sys.stdin.isatty() else list(read_lines(keeps_blank=True)))
    asked = [text for text in lines if text or prompts]
    if not asked:
        raise InvalidRequestError(
            "there is no prompt; give one as an argument or on standard input"
        )
    adapters: list[str | None] = [*adapter] if adapter else [None]
    pairs = [(prompt, name) for prompt in asked for name in adapters]
    opening = [{"role": "system", "content": system}] if system else []

    def engine_prompt(text: str) -> Prompt:
        if raw:
            return {"prompt": text, "multi_modal_data": {"image": images}} if images else text
        return Chat([*opening, user_message(text, images)])

    with open_llm(options, adapter or [], bool(images)) as llm:
        if not raw:
            for name in adapters:
                _require_template(llm, name)
        outputs = llm.generate(
            [engine_prompt(text) for text, _ in pairs],
            _params(llm, max_tokens, temperature),
            lora_request=[name for _, name in pairs],
            use_tqdm=sys.stderr.isatty() and len(pairs) > 1,
        )
    samples = (output.outputs[0] for output in outputs)
    for (number, prompt), name in product(enumerate(lines, 1), adapters):
        sample = next(samples) if prompt or prompts else None
        if as_json:  # A blank line has an object too, so that the output lines up with the input.
            answer = {key: getattr(sample, key, None) for key in ("text", "finish_reason")}
            print(json.dumps({"line": number, "prompt": prompt, "adapter": name} | answer))
        elif sample:
            if len(pairs) > 1:
                print(f"== [{escape(name or 'base')}] {printable(prompt)}")
            print(printable(sample.text), flush=True)
        if sample and sample.finish_reason == "length":
            _tell_cut(len(sample.token_ids), max_tokens)


@with_engine_flags
def chat(
    options: Options,
    adapter: Annotated[str | None, typer.Option(help="A folder or a hub id.")] = None,
    image: Images = None,
    system: System = None,
    max_tokens: MaxTokens = None,
    temperature: Temperature = None,
) -> None:
    """Chat in the terminal. Ctrl-C stops an answer, /clear starts anew, and Ctrl-D leaves."""
    SamplingParams.from_optional(max_tokens=max_tokens, temperature=temperature)  # fails early
    opening = [{"role": "system", "content": system}] if system else []
    images = read_images(image or [])
    history: list[dict[str, Any]] = []
    with open_llm(options, [adapter] if adapter else [], bool(images)) as llm:
        params = _params(llm, max_tokens, temperature)
        _require_template(llm, adapter)  # This fails before the user has typed anything.
        for line in read_lines():
            if line.strip() == "/clear":
                history = []
                continue
            asked = [*history, user_message(line.strip(), [] if history else images)]
            try:
                stream = llm.stream(Chat(opening + asked), params, lora_request=adapter)
                answer = _show(stream, max_tokens)
            except MultigraftError as error:
                if not sys.stdin.isatty():
                    raise
                print(f"{error_line(error)} (/clear starts anew)", file=sys.stderr)
            else:
                history = [*asked, {"role": "assistant", "content": answer}]


def _show(stream: Generator[RequestOutput, None, None], max_tokens: int | None) -> str:
    """Print an answer as it comes, and return as much as was printed."""
    answer, num_tokens, reason = "", 0, None
    with closing(stream), suppress(KeyboardInterrupt):
        for delta in stream:
            sample = delta.outputs[0]
            answer += sample.text
            num_tokens += len(sample.token_ids)
            reason = sample.finish_reason
            print(printable(sample.text), end="", flush=True)
    print(flush=True)
    if reason == "length":
        _tell_cut(num_tokens, max_tokens)
    return answer


def _tell_cut(num_tokens: int, max_tokens: int | None) -> None:
    limit = "--max-tokens" if num_tokens == max_tokens else "the context (--max-model-len)"
    print(f"warning: the answer was cut at token {num_tokens:,}, by {limit}", file=sys.stderr)


def _require_template(llm: LLM, adapter: str | None) -> None:
    resolved = run(llm.engine.resolve_adapters(adapter))
    llm.engine.require_generation(resolved)  # A classifier often has no template either.
    if not resolved.vocabulary.tokenizer.has_chat_template:
        raise InvalidRequestError(
            f"{llm.engine.config.model} has no chat template; use `multigraft generate --raw`, "
            "or a --model or --tokenizer that has one"
        )


def _params(llm: LLM, max_tokens: int | None, temperature: float | None) -> SamplingParams:
    if temperature is None:
        temperature = llm.engine.model.generation_defaults.get("temperature", 0.0)
    defaults = llm.get_default_sampling_params()
    return replace(defaults, max_tokens=max_tokens, temperature=temperature)
