"""The work that the engine has done for one handle, whether or not its outputs are read."""

from dataclasses import dataclass


@dataclass(slots=True)
class TokenCounts:
    """Only the engine thread writes these, and they only grow."""

    prompt: int = 0  # A prompt counts once for all its samples, and whole as soon as it starts.
    cached: int = 0  # the part of `prompt` that the prefix cache held
    output: int = 0
