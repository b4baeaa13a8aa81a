"""The adapters to evaluate, with the training run and step of each."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from multigraft.api.engine_config import EngineConfig
from multigraft.errors import EngineClosedError, InvalidRequestError, ModelError, MultigraftError
from multigraft.evaluation.results import Result
from multigraft.lora.remote.url import is_url, path_or_url
from multigraft.lora.source.adapter_dir import open_adapter_dir
from multigraft.lora.source.folder import is_adapter
from multigraft.model.files.hub import expand_home
from multigraft.model.files.json_file import parse_object
from multigraft.utils import checks

Source = str | os.PathLike[str]

# transformers writes checkpoint-5, verl global_step_5 and torchtune step_5.
_STEP = re.compile(r"(?:^|/)(?:checkpoint|global_step|step)[-_]?([0-9]{1,18})(?=$|[/._-])")


class Candidate(NamedTuple):
    source: str | None  # a path, a hub id, a URL or a loaded name; None for the base
    result: Result

    @contextmanager
    def failing_alone(self) -> Iterator[None]:
        try:
            yield
        except EngineClosedError:
            raise
        except MultigraftError as error:
            self.result.error = str(error)


def find_adapters(
    adapters: Source | Iterable[Source], adapter_dir: Source | None, config: EngineConfig
) -> list[Candidate]:
    """Those that are given, and then the folder's in natural order. Each comes once."""
    listed = checks.items("adapters", adapters) if checks.is_collection(adapters) else [adapters]
    given = [path_or_url(checks.text("an adapter", each)) for each in listed]
    named = [(source, source) for source in given]
    if adapter_dir is not None:
        named += _in_folder(path_or_url(checks.text("adapter_dir", adapter_dir)), config)
    found: dict[str, Candidate] = {}
    names = set()
    for name, source in named:
        if (place := _place(source)) not in found:
            result = Result(source if name in names else name, *_step_and_run(place, name))
            found[place] = Candidate(source, result)
            names.add(name)
    return [*found.values()]


def _in_folder(location: str, config: EngineConfig) -> list[tuple[str, str]]:
    """Names and sources. A trainer leaves its last adapter in the folder itself."""
    root = _place(location) if is_url(location) else str(Path(expand_home(location)).absolute())
    if not (is_url(root) or Path(root).is_dir()):
        raise InvalidRequestError(f"{location} is not a folder; give the trainer's output folder")
    folder = open_adapter_dir(root if is_url(root) else Path(root), config)
    folder.examples()  # This lists an object store, and raises if that fails.
    names = sorted(folder.names(), key=_natural)
    found = [(name, f"{root}/{name}") for name in names]
    # A folder with one GGUF file is an adapter too, and that file is among the names already.
    if not is_url(root) and is_adapter(Path(root)) and not any(map(_is_file, found)):
        found.append((Path(_place(root)).name, root))
    if not found:
        raise InvalidRequestError(
            f"{location} holds no adapter; give a folder with checkpoints that PEFT has saved"
        )
    return found


def _is_file(named: tuple[str, str]) -> bool:
    return "/" not in named[0] and Path(named[1]).is_file()


def _place(source: str) -> str:
    """One spelling for a local folder."""
    path = expand_home(source)
    return os.path.abspath(path) if os.path.lexists(path) else source.rstrip("/")  # noqa: PTH100


def _step_and_run(place: str, name: str) -> tuple[int | None, str | None]:
    """Folders above the name do not count, since a run may itself be called step-2."""
    name = name.rstrip("/")
    own = len(place) - len(name) - 1 if place.endswith(name) else place.rfind("/")
    last = [None, *_STEP.finditer(place, max(own, 0))][-1]
    step, run = (int(last[1]), place[: last.start()]) if last else (None, place)
    with suppress(OSError, ModelError):  # The name's step will do, if this file is of no use.
        state = Path(place, "trainer_state.json")
        saved = parse_object(state.name, state.read_bytes()).get("global_step")
        step = saved if type(saved) is int else step
    return step, None if step is None else run


def _natural(name: str) -> list[str | int]:
    parts = re.split(r"([0-9]+)", name)
    return [int(part) if index % 2 else part.casefold() for index, part in enumerate(parts)]
