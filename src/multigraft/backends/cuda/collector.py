"""Keeps Python's cycle collector out of steady steps."""

import gc

_YOUNG_OBJECTS = 20_000  # more than a step of a thousand sequences holds at a time


def collect_less_often() -> None:
    """A step's inputs and outputs die with it, by their reference counts.

    By default they set off collections first, outlive them and count as old. A search of the whole
    heap then follows every few seconds, and the GPU idles through it.
    """
    young, *older = gc.get_threshold()
    if young:  # Zero turns the collector off.
        gc.set_threshold(max(young, _YOUNG_OBJECTS), *older)
