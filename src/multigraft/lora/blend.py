"""Check a request's adapters and their strengths."""

import reprlib
import sys
from array import array
from collections.abc import Iterable, Sequence
from numbers import Real
from typing import Any, NamedTuple

from multigraft.core.adapter import AdapterRef
from multigraft.errors import AdapterError, InvalidRequestError
from multigraft.lora.peft.config import FLOAT32_MAX
from multigraft.text.vocabulary import Vocabulary

Blend = tuple[tuple[AdapterRef, float], ...]


class ResolvedAdapters(NamedTuple):
    """The versions that a request will use, and the vocabulary that comes with them."""

    blend: Blend
    vocabulary: Vocabulary


def checked_strength(name: object, strength: Any) -> float:
    is_number = not isinstance(strength, bool) and isinstance(strength, Real)
    if not (is_number and abs(strength) < FLOAT32_MAX):
        raise InvalidRequestError(
            f"the strength of {reprlib.repr(name)} in lora_request is {reprlib.repr(strength)}; "
            "expected a finite number"
        )
    return float(strength)


def blend_of(parts: Iterable[tuple[AdapterRef, float]]) -> Blend:
    """Each adapter once, with the sum of its strengths."""
    blend: dict[AdapterRef, float] = {}
    for ref, strength in parts:
        blend[ref] = blend.get(ref, 0.0) + strength
    for ref, strength in blend.items():
        if not ref.blends and (len(blend) > 1 or strength != 1):
            raise AdapterError(
                f"{ref.source} uses {', '.join(sorted(ref.features))}, so a blend or a "
                "strength has no meaning for it; use it alone, at strength 1"
            )
    return tuple(blend.items())


def check_images(blend: Blend) -> None:
    """Refuse images to adapters that could answer them only by leaving out some of their files."""
    for ref, strength in blend:
        if ref.no_images:
            raise AdapterError(f"{ref.source} cannot be used with images: {ref.no_images}")
        if not ref.tower_blends and (len(blend) > 1 or strength != 1):
            raise AdapterError(
                f"{ref.source} has norms, DoRA or IA3 in the vision tower, so a blend or a "
                "strength has no meaning for images; use it alone, at strength 1"
            )


def activations(blend: Blend, prompt: Sequence[int]) -> tuple[int, ...]:
    """The position from which each adapter applies, or nothing if all apply from the first."""
    if not any(ref.invocation for ref, _ in blend):
        return ()
    return tuple(_last_match(prompt, ref.invocation) if ref.invocation else 0 for ref, _ in blend)


def _last_match(prompt: Sequence[int], invocation: Sequence[int]) -> int:
    """As in PEFT, an adapter whose invocation tokens are not in the prompt never applies."""
    data, wanted = (array("i", tokens).tobytes() for tokens in (prompt, invocation))
    end = len(data)
    while (start := data.rfind(wanted, 0, end)) > 0 and start % 4:
        end = start + len(wanted) - 1
    return start // 4 if start >= 0 else sys.maxsize
