"""Gives freed memory back to the system. glibc would keep each thread's peak for that thread."""

import ctypes

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_LARGE_BYTES = 2 << 20

_libc = ctypes.CDLL(None)


def free_large_blocks_at_once() -> None:
    """Left alone, glibc raises both limits as large blocks are freed, to 64 and 32 MiB."""
    if mallopt := getattr(_libc, "mallopt", None):
        mallopt(_M_TRIM_THRESHOLD, 2 * _LARGE_BYTES)
        mallopt(_M_MMAP_THRESHOLD, _LARGE_BYTES)


def trim() -> None:
    if malloc_trim := getattr(_libc, "malloc_trim", None):
        malloc_trim(0)
