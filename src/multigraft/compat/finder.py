"""Makes the modules under `vllm` from the table of paths."""

from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from importlib.util import spec_from_file_location
from pathlib import Path
from types import ModuleType

from multigraft.compat.paths import COMMANDS, PATHS
from multigraft.compat.refusals import not_supported


class Finder(MetaPathFinder, Loader):
    """Every module is a package, so that `from vllm.x import Missing` also gets here."""

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        if not name.startswith("vllm."):
            return None
        if _exists(name):
            return ModuleSpec(name, self, is_package=True)
        if name.endswith(".__main__") and name.removesuffix(".__main__") in COMMANDS:
            return spec_from_file_location(name, Path(__file__).with_name("launch.py"))
        # With a `name`, Python would put its own "cannot import name" in place of the message.
        raise ModuleNotFoundError(not_supported(name))

    def exec_module(self, module: ModuleType) -> None:
        def missing(attribute: str) -> ModuleType:
            if _exists(name := f"{module.__name__}.{attribute}"):
                return import_module(name)
            raise AttributeError(not_supported(name))

        vars(module).update(PATHS.get(module.__name__, {}), __getattr__=missing)


def _exists(name: str) -> bool:
    return any(f"{path}.".startswith(f"{name}.") for path in (*PATHS, *COMMANDS))
