"""Makes the modules under `vllm`: from the table of paths, and of placeholders for the rest."""

from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from importlib.util import spec_from_file_location
from pathlib import Path
from types import ModuleType

from multigraft.compat.missing import callers, placeholders
from multigraft.compat.paths import COMMANDS, PATHS
from multigraft.compat.refusals import not_supported

# vLLM moves names between releases, and its modules import them from each other.
_ANYWHERE = {name: it for names in PATHS.values() for name, it in names.items() if name[0] != "_"}


class _MissingModule(ModuleType):
    def __setattr__(self, name: str, value: object) -> None:
        is_own = name.startswith("__") or isinstance(value, ModuleType)
        if not is_own:
            placeholders.assign(f"{self.__name__}.{name}", value)
        super().__setattr__(name, value)


class VllmFinder(MetaPathFinder, Loader):
    """Every module is a package, so that any path below it also gets here."""

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        if not name.startswith("vllm."):
            return None
        if _exists(name):
            return ModuleSpec(name, self, is_package=True)
        if name.endswith(".__main__") and name.removesuffix(".__main__") in COMMANDS:
            return spec_from_file_location(name, Path(__file__).with_name("launch.py"))
        frame = callers.caller()
        if frame.f_globals.get("__name__") != "runpy":  # `-m` is a use.
            if callers.is_find_spec():
                return None
            if callers.needs_module(frame):
                return ModuleSpec(name, self, is_package=True)
        # With a `name`, Python would put its own "cannot import name" in place of the message.
        raise ModuleNotFoundError(not_supported(name))

    def create_module(self, spec: ModuleSpec) -> ModuleType | None:
        return None if _exists(spec.name) else _MissingModule(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        def missing(attribute: str) -> object:
            if _exists(name := f"{module.__name__}.{attribute}"):
                return import_module(name)
            return _ANYWHERE.get(attribute) or placeholders.attribute(module.__name__, attribute)

        vars(module).update(PATHS.get(module.__name__, {}), __getattr__=missing)


def _exists(name: str) -> bool:
    return any(f"{path}.".startswith(f"{name}.") for path in (*PATHS, *COMMANDS))
