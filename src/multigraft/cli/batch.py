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
from multigraft.cli.named_adapters import Adapters, choose_models
from multigraft.cli.options import Options, with_engine_flags, with_flags
from multigraft.cli.serve import example_adapters
from multigraft.cli.served_app import RayAddress, Replicas, open_app
from multigraft.entrypoints.base_model import chosen_model
from multigraft.errors import MultigraftError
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
        Path, typer.Option("--input-file", "-i", help="A request on each line, as OpenAI takes it.")
    ],
    output_file: Annotated[
        Path, typer.Option("--output-file", "-o", help="A new file, or one to go on with.")
    ],
    retry_failed: Annotated[
        bool, typer.Option("--retry-failed", help="Redo the lines that have failed.")
    ] = False,
    adapter: Adapters = None,
    server_flags: Options,
    replicas: Replicas = None,
    ray_address: RayAddress = None,
    options: Options,
) -> None:
    """Answer a file in OpenAI's batch format. If it is stopped, the same command goes on."""
    gc.disable()  # until the job runs: imports make no garbage, and searching for it is slow
    # These imports are here, so that the other commands do not wait for FastAPI.
    from multigraft.jobs.identity import Identity
    from multigraft.jobs.job import open_job

    settings = replace(read_settings(**server_flags), is_batch_job=True)
    settings, options = choose_models(settings, options, None, adapter or [])
    with chosen_model(options, example_adapters(settings, options)) as options:
        identity = Identity(config := EngineConfig(**options), settings)
    with open_job(input_file, output_file, identity, retry_failed) as job:
        if job.needs_engine:
            purpose = str(output_file.absolute())
            # The engine starts on one core, which leaves another to hash the model's files.
            hashing = ThreadPoolExecutor(1).submit(lambda: identity.setup)
            with open_app(options, settings, replicas, ray_address, purpose) as served:
                hashing.result()
                # With two full batches in flight, a line is ready whenever a sequence ends.
                _run(job, served.app, 2 * config.max_num_seqs * (replicas or 1))
        (num_lines, _, num_failed), first_failure = job.index.counts(), job.first_failure()
        job.finish()
    if num_failed:
        raise MultigraftError(
            f"{num_failed:,} of {num_lines:,} lines failed, and --retry-failed redoes them. "
            f"The first is {first_failure}"
        )
    print(f"All {num_lines:,} lines are answered.", file=sys.stderr)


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
