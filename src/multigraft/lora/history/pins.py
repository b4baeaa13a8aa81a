"""NAME@DIGEST, which names one version of an adapter."""

import re

_PINNED = re.compile(r"(.+)@([0-9a-fA-F]{1,64})", re.DOTALL)


def split_pin(model: str) -> tuple[str, str]:
    """The adapter's name, and the start of a digest or else an empty string."""
    match = _PINNED.fullmatch(model) if "@" in model[-65:] else None
    return (match[1], match[2].lower()) if match else (model, "")
