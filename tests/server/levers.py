"""`multigraft serve` without PyTorch, whose steps and reads obey the files in the folder LEVERS."""

import os
import time
from pathlib import Path
from types import SimpleNamespace


def is_pulled(name):
    return Path(os.environ["LEVERS"], name).exists()


def wait_at(name):
    if is_pulled(name):
        Path(os.environ["LEVERS"], f"{name}.reached").touch()
    while is_pulled(name):
        time.sleep(0.005)


def stop_the_clock_of_saves():
    """Under "settle", a check that suspects a save waits for it however long it takes."""
    from multigraft.lora.source import version

    real_age = version._age_ns

    def sleep(seconds):
        wait_at("settle")
        time.sleep(seconds)

    version._age_ns = lambda each: version._TICK_NS if is_pulled("settle") else real_age(each)
    version.time = SimpleNamespace(**vars(time) | {"sleep": sleep})


def wait_for_the_disk():
    """These waits give up within a second, so a busy machine would pass for a stuck disk."""
    from multigraft.lora import registry
    from multigraft.server.telemetry import asked
    from multigraft.server.tenants import file

    file.PATIENCE_SECONDS = registry._CLASH_SECONDS = asked._FIND_SECONDS = 20


def shorten_arrivals():
    """Under "hurry", a new connection has ARRIVAL_SECONDS to send its request."""
    from multigraft.server.http.transport import header_limits as arrival

    real_begin, usual = arrival.HeaderLimits._begin_arrival, arrival.MAX_ARRIVAL_SECONDS

    def begin(self):
        is_short = is_pulled("hurry")
        arrival.MAX_ARRIVAL_SECONDS = float(os.environ["ARRIVAL_SECONDS"]) if is_short else usual
        real_begin(self)

    arrival.HeaderLimits._begin_arrival = begin


def main():
    from multigraft.cli.main import main as command
    from multigraft.core.drafts import Drafts
    from multigraft.engine import engine, loop
    from multigraft.lora.source import folder
    from multigraft.server.http.transport import connection
    from multigraft.server.http.transport import header_limits as arrival
    from multigraft.text.tokenizer import Tokenizer

    real_step, real_read, real_encode = loop.run_step, folder._read, Tokenizer.encode
    real_assign, usual_stall = Drafts.assign, engine.STALL_SECONDS

    def step(*arguments):
        if is_pulled("stall"):  # Only a held step has the short limit.
            engine.STALL_SECONDS = float(os.environ.get("STALL_SECONDS", usual_stall))
            wait_at("stall")
            engine.STALL_SECONDS = usual_stall
        if is_pulled("die"):
            raise RuntimeError("the device fell out")
        if is_pulled("slow"):
            time.sleep(0.03)
        return real_step(*arguments)

    def assign(*arguments):
        # A slowed answer must last as long as its length says, so it gets one token a step.
        if not is_pulled("slow"):
            real_assign(*arguments)

    def read(reader, path, *arguments):
        wait_at(f"read-{path.name}")
        return real_read(reader, path, *arguments)

    def encode(self, text, *arguments, **options):
        if len(text) > 256 << 10:
            print("A huge text is being encoded.", flush=True)
            wait_at("encode")
        return real_encode(self, text, *arguments, **options)

    loop.run_step, folder._read, Tokenizer.encode = step, read, encode
    Drafts.assign = assign
    connection.MAX_LAG_SECONDS = float(os.environ.get("LAG_SECONDS", connection.MAX_LAG_SECONDS))
    arrival.MAX_ARRIVING = int(os.environ.get("MAX_ARRIVING", arrival.MAX_ARRIVING))
    stop_the_clock_of_saves()
    wait_for_the_disk()
    shorten_arrivals()
    command()


if __name__ == "__main__":
    main()
