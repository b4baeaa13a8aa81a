"""`multigraft push`, `versions` and `rollback`."""

import json
import sys
from dataclasses import asdict
from typing import Annotated

import typer

from multigraft.entrypoints.rollouts.client import Rollout, RolloutClient
from multigraft.errors import InvalidRequestError
from multigraft.lora.history.pins import split_pin
from multigraft.utils.escaping import escape

Name = Annotated[str, typer.Argument(help="The adapter's name on the server.")]
Server = Annotated[str, typer.Option(metavar="URL", help="Such as http://localhost:8000.")]
Key = Annotated[str | None, typer.Option(help="The server's key; or set VLLM_API_KEY.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def push(
    folder: Annotated[str, typer.Argument(help="A folder, a GGUF file, a hub id or a URL.")],
    name: Annotated[str, typer.Option(help="The name that is to serve it.")],
    server: Server,
    api_key: Key = None,
    as_json: AsJson = False,
) -> None:
    """Upload an adapter to a running server, and print NAME@DIGEST once it serves."""
    _show(RolloutClient(server, api_key).push(folder, name, None, sys.stderr.isatty()), as_json)


def versions(name: Name, server: Server, api_key: Key = None, as_json: AsJson = False) -> None:
    """List the versions that a server keeps of an adapter, newest first."""
    infos = RolloutClient(server, api_key).versions(name)
    if as_json:
        print(json.dumps([info._asdict() for info in infos], indent=2))
        return
    for digest, pushed_at, is_current in infos:
        line = f"{(digest or 'unreadable')[:12]:12}  {pushed_at or 'not pushed':20}"
        print(escape(f"{line}  current" if is_current else line.rstrip()))


def rollback(
    name: Name,
    server: Server,
    digest: Annotated[
        str | None, typer.Argument(help="Or its start. By default, the version before.")
    ] = None,
    api_key: Key = None,
    as_json: AsJson = False,
) -> None:
    """Make a server's adapter serve another of its versions, and print NAME@DIGEST."""
    name, pinned = split_pin(name)
    if pinned and digest is not None:
        raise InvalidRequestError("NAME@DIGEST and DIGEST both name a version; give one of them")
    _show(RolloutClient(server, api_key).roll_back(name, pinned or digest), as_json)


def _show(rollout: Rollout, as_json: bool) -> None:
    if as_json:
        print(json.dumps(asdict(rollout), indent=2))
        return
    for warning in rollout.warnings:
        print(escape(f"warning: {warning}"), file=sys.stderr)
    if rollout.digest == rollout.previous:
        print("That version was serving already.", file=sys.stderr)
    print(escape(rollout.model))
