"""`multigraft serve` without PyTorch, whose steps and reads obey the files in the folder LEVERS."""

import os
import time
from pathlib import Path


def is_pulled(name):
    return Path(os.environ["LEVERS"], name).exists()


def wait_at(name):
    if is_pulled(name):
        Path(os.environ["LEVERS"], f"{name}.reached").touch()
    while is_pulled(name):
        time.sleep(0.005)


def main():
    from multigraft.cli.main import main as command
    from multigraft.core.drafts import Drafts
    from multigraft.engine import engine, loop
    from multigraft.lora.source import folder
    from multigraft.server.http.transport import connection
    from multigraft.server.http.transport import header_limits as arrival
    from multigraft.text.tokenizer import Tokenizer

    real_step, real_read, real_encode = loop.run_step, folder._read, Tokenizer.encode
    real_assign = Drafts.assign

    def step(*arguments):
        wait_at("stall")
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
    if seconds := os.environ.get("ARRIVAL_SECONDS"):
        arrival.MAX_ARRIVAL_SECONDS = float(seconds)
    engine.STALL_SECONDS = float(os.environ.get("STALL_SECONDS", engine.STALL_SECONDS))
    command()


if __name__ == "__main__":
    main()
