"""`multigraft batch`"""

import asyncio
import gc
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from tqdm import tqdm

from multigraft.api.engine_config import EngineConfig
from multigraft.cli.generate import MaxTokens, System, Temperature
from multigraft.cli.named_adapters import Adapters, choose_models
from multigraft.cli.options import Options, with_engine_flags, with_flags
from multigraft.cli.serve import example_adapters
from multigraft.cli.served_app import RayAddress, Replicas, open_app
from multigraft.entrypoints.base_model import chosen_model
from multigraft.errors import InvalidRequestError, MultigraftError
from multigraft.server.flags import HTTP_ONLY_FLAGS, SERVER_FLAGS, read_settings

if TYPE_CHECKING:
    from starlette.types import ASGIApp

    from multigraft.jobs.job import BatchJob

_LOG_SECONDS = 30  # between reports of progress, where there is no terminal
_SERVER_FLAGS = [flag for name, flag in SERVER_FLAGS.items() if name not in HTTP_ONLY_FLAGS]


@with_engine_flags
@with_flags("server_flags", _SERVER_FLAGS)
def batch(
    *,
    input_file: Annotated[
        Path, typer.Option("--input-file", "-i", help="Prompts in CSV, or OpenAI's batch format.")
    ],
    output_file: Annotated[
        Path, typer.Option("--output-file", "-o", help="A new file, or one to go on with.")
    ],
    retry_failed: Annotated[
        bool, typer.Option("--retry-failed", help="Redo the lines that have failed.")
    ] = False,
    adapter: Adapters = None,
    prompt_column: Annotated[
        str | None, typer.Option(help="In a table; by default prompt, question or text.")
    ] = None,
    system: System = None,
    raw: Annotated[bool, typer.Option("--raw", help="Do not apply the chat template.")] = False,
    max_tokens: MaxTokens = None,
    temperature: Temperature = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace a table that this job did not write.")
    ] = False,
    server_flags: Options,
    replicas: Replicas = None,
    ray_address: RayAddress = None,
    options: Options,
) -> None:
    """Answer a table of prompts or a file of requests. If it stops, the same command goes on."""
    gc.disable()  # until the job runs: imports make no garbage, and searching for it is slow
    # These imports are here, so that the other commands do not wait for FastAPI.
    from multigraft.jobs.identity import Identity
    from multigraft.jobs.job import open_job
    from multigraft.jobs.sheets.input import Asking, SheetInput, is_table_job, read_prompts
    from multigraft.jobs.sheets.output import SheetOutput

    asking, prompts = Asking(system, raw, max_tokens, temperature), None
    if is_table_job(input_file, output_file):
        prompts = read_prompts(input_file, prompt_column)
        sheet = SheetOutput(output_file, input_file, overwrite)
    elif asking != Asking() or prompt_column or overwrite:
        raise InvalidRequestError(
            "--prompt-column, --system, --raw, --max-tokens, --temperature and --overwrite are "
            "for a table of prompts, whose output ends in .csv; in a file of requests, set the "
            "fields in each line's body"
        )
    settings = replace(read_settings(**server_flags), is_batch_job=True)
    settings, options = choose_models(settings, options, None, adapter or [])
    with chosen_model(options, example_adapters(settings, options)) as options:
        identity = Identity(config := EngineConfig(**options), settings)

    def answer(job: "BatchJob") -> tuple[int, int, int]:
        if job.needs_engine:
            purpose = str(output_file.absolute())
            # The engine starts on one core, which leaves another to hash the model's files.
            hashing = ThreadPoolExecutor(1).submit(lambda: identity.setup)
            with open_app(options, settings, replicas, ray_address, purpose) as served:
                hashing.result()
                # With two full batches in flight, a line is ready whenever a sequence ends.
                _run(job, served.app, 2 * config.max_num_seqs * (replicas or 1))
        return job.index.counts()

    if prompts:
        source = SheetInput(prompts, asking, identity)
        with sheet.open_job(source, identity, retry_failed) as job:
            num_lines, _, num_failed = answer(job)
            sheet.write(source, job)
            job.finish()
        unit, first_failure = "cells", sheet.first_failure
    else:
        with open_job(input_file, output_file, identity, retry_failed) as job:
            num_lines, _, num_failed = answer(job)
            unit, first_failure = "lines", job.first_failure()
            job.finish()
    if num_failed:
        raise MultigraftError(
            f"{num_failed:,} of {num_lines:,} {unit} failed, and --retry-failed redoes them. "
            f"The first is {first_failure}"
        )
    print(f"All {num_lines:,} {unit} are answered.", file=sys.stderr)


def _run(job: "BatchJob", app: "ASGIApp", max_in_flight: int) -> None:
    gc.freeze()  # Each full collection would search all that was imported, at exit too.
    gc.enable()
    try:
        asyncio.run(_answer(job, app, max_in_flight))
    except KeyboardInterrupt:
        print("Stopped. The same command goes on from here.", file=sys.stderr)
        raise


async def _answer(job: "BatchJob", app: "ASGIApp", max_in_flight: int) -> None:
    from multigraft.jobs.asgi import connect
    from multigraft.jobs.runner import ask_context, run

    async with connect(app) as post:
        job.set_context(await ask_context(post))
        num_lines, num_answered, _ = job.index.counts()
        # Lines end in bursts, so the time left comes from the whole run's rate.
        with tqdm(
            total=num_lines,
            initial=num_answered,
            unit="line",
            smoothing=0,
            mininterval=0.2 if sys.stderr.isatty() else _LOG_SECONDS,
            miniters=1,
        ) as bar:
            await run(job, post, max_in_flight, bar.update)
