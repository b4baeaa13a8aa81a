"""`multigraft generate` and `multigraft chat`."""

import sys
from contextlib import closing, suppress
from dataclasses import replace
from typing import Annotated, Any

import typer

from multigraft.cli.options import Options, with_engine_flags, with_model
from multigraft.cli.terminal import printable
from multigraft.engine.door import Chat
from multigraft.errors import InvalidRequestError
from multigraft.llm import LLM
from multigraft.sampling_params import SamplingParams

MaxTokens = Annotated[int, typer.Option(help="The most tokens in an answer.")]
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
        list[str] | None, typer.Option(help="A folder or a hub id. Repeat it for more.")
    ] = None,
    raw: Annotated[bool, typer.Option("--raw", help="Do not apply the chat template.")] = False,
    max_tokens: MaxTokens = 256,
    temperature: Temperature = None,
) -> None:
    """Answer each prompt with each adapter, in one batch."""
    SamplingParams.from_optional(max_tokens=max_tokens, temperature=temperature)  # fails early
    prompts = prompts or _piped_prompts()
    adapters: list[str | None] = [*adapter] if adapter else [None]
    pairs = [(prompt, name) for prompt in prompts for name in adapters]
    with LLM(**with_model(options, adapter or [])) as llm:
        outputs = llm.generate(
            [text if raw else Chat([{"role": "user", "content": text}]) for text, _ in pairs],
            _params(llm, max_tokens, temperature),
            lora_request=[name for _, name in pairs],
            use_tqdm=sys.stderr.isatty() and len(pairs) > 1,
        )
    for (prompt, name), output in zip(pairs, outputs, strict=True):
        heading = f"== [{name or 'base'}] {prompt}\n" if len(pairs) > 1 else ""
        print(printable(heading + output.outputs[0].text))


@with_engine_flags
def chat(
    options: Options,
    adapter: Annotated[str | None, typer.Option(help="A folder or a hub id.")] = None,
    system: Annotated[str | None, typer.Option(help="A system message.")] = None,
    max_tokens: MaxTokens = 256,
    temperature: Temperature = None,
) -> None:
    """Chat in the terminal. Ctrl-C stops an answer, and Ctrl-D leaves."""
    messages: list[dict[str, Any]] = [{"role": "system", "content": system}] if system else []
    with LLM(**with_model(options, [adapter] if adapter else [])) as llm, suppress(EOFError):
        params = _params(llm, max_tokens, temperature)
        llm.engine.door.resolve(adapter)  # fails before the user has typed anything
        while True:
            if not (line := input("> " if sys.stdin.isatty() else "").strip()):
                continue
            messages.append({"role": "user", "content": line})
            answer = ""
            stream = llm.stream(Chat(messages), params, lora_request=adapter)
            with closing(stream), suppress(KeyboardInterrupt):
                for delta in stream:
                    answer += delta.outputs[0].text
                    print(printable(delta.outputs[0].text), end="", flush=True)
            print(flush=True)
            messages.append({"role": "assistant", "content": answer})


def _piped_prompts() -> list[str]:
    text = (
        "" if sys.stdin.isatty() else sys.stdin.buffer.read().decode("utf-8-sig", "surrogateescape")
    )
    if prompts := [line for line in text.splitlines() if line.strip()]:
        return prompts
    raise InvalidRequestError("there is no prompt; give one as an argument or on standard input")


def _params(llm: LLM, max_tokens: int, temperature: float | None) -> SamplingParams:
    if temperature is None:
        temperature = llm.engine.door.model.generation_defaults.get("temperature", 0.0)
    defaults = llm.get_default_sampling_params()
    return replace(defaults, max_tokens=max_tokens, temperature=temperature)
