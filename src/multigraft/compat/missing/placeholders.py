"""Classes that stand for the missing names, whether those are classes, functions or values."""

import inspect
from abc import ABCMeta
from collections.abc import Iterator
from functools import cache
from typing import Any

from multigraft.compat.missing import callers, patches
from multigraft.compat.refusals import not_supported
from multigraft.errors import MultigraftError

_PATH = "__vllm_path__"


class NotSupportedError(MultigraftError, ImportError):
    """A missing part was used."""


class Placeholder(ABCMeta):
    """Bears what a module does as it is imported, and raises when it is used afterwards.

    It derives from `ABCMeta` so that a library's class can have both it and `ABC` as bases.
    """

    def __getattr__(cls, name: str) -> "Placeholder":
        return attribute(type.__getattribute__(cls, _PATH), name)

    def __setattr__(cls, name: str, value: object) -> None:
        if path := vars(cls).get(_PATH):
            assign(f"{path}.{name}", value)
        super().__setattr__(name, value)

    def __call__(cls, *arguments: Any, **options: Any) -> Any:
        path = getattr(cls, _PATH)
        wraps = len(arguments) == 1 and not options and _is_definition(arguments[0])
        if not callers.is_decorating(callers.caller(), without_source=wraps):
            _use(cls)
        if "regist" in path.lower():
            patches.record(path)
        return arguments[0] if wraps else cls

    @property
    def register(cls) -> "Placeholder":
        """vLLM's registries have this name too, and `ABCMeta`'s method would hide it."""
        return cls.__getattr__("register")

    def __getitem__(cls, key: object) -> "Placeholder":
        return cls

    def __setitem__(cls, key: object, value: object) -> None:
        patches.record(getattr(cls, _PATH))

    def __bool__(cls) -> bool:
        if _PATH in vars(cls) and callers.is_engine():
            _use(cls)
        return _PATH not in vars(cls)

    def __iter__(cls) -> Iterator[Any]:
        _use(cls)
        return iter(())

    def _operate(cls, *_: object) -> Any:
        _use(cls)
        return cls

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = _operate
    __truediv__ = __rtruediv__ = __floordiv__ = __rfloordiv__ = _operate
    __lt__ = __le__ = __gt__ = __ge__ = __enter__ = __exit__ = _operate


class _Base(Exception):
    """An exception, since any name may follow `except`."""

    def __init_subclass__(cls, **_: object) -> None:
        """vLLM's base classes may take keywords."""

    @classmethod
    def __get_pydantic_core_schema__(cls, source: object, handler: object) -> dict[str, object]:
        return {"type": "is-instance", "cls": cls}


@cache
def placeholder(path: str) -> Placeholder:
    module, _, name = path.rpartition(".")
    made = Placeholder(name, (_Base,), {"__module__": module})
    type.__setattr__(made, _PATH, path)
    return made


def attribute(owner: str, name: str) -> Placeholder:
    """A placeholder for code that needs the name, and the usual error for code that probes."""
    if name.startswith("__") or not callers.needs_attribute(callers.caller()):
        raise AttributeError(not_supported(f"{owner}.{name}"))
    return placeholder(f"{owner}.{name}")


def assign(path: str, value: object) -> None:
    if isinstance(value, Placeholder) and vars(value).get(_PATH) == path:
        patches.patched.pop(path, None)  # The original is put back.
    else:
        patches.record(path)


def _is_definition(value: object) -> bool:
    return inspect.isfunction(value) or inspect.isclass(value)


def _use(cls: Placeholder) -> None:
    # The engine would take a placeholder for an option that is off, or for an empty list.
    if not callers.is_importing() or callers.is_engine():
        raise NotSupportedError(not_supported(getattr(cls, _PATH)))
