"""Tells a file that is not there from one that the system cannot show now.

The errors name no file, since a listing that fails may have reached any tenant's.
"""

import errno
import os
from pathlib import Path

from multigraft.errors import OverloadedError

_ABSENCES = (errno.ENOENT, errno.ENOTDIR, errno.ENAMETOOLONG, errno.ELOOP)
_SHORTAGES = (errno.EMFILE, errno.ENFILE, errno.ENOMEM)


def file_mode(path: Path | str) -> int:
    """The `st_mode` of what the path leads to, or 0 if it leads to nothing that may be seen."""
    try:
        return os.stat(path).st_mode  # noqa: PTH116 (every request pays for this)
    except (ValueError, PermissionError):  # A name may hold a null byte or a lone surrogate.
        return 0
    except OSError as error:
        if is_absence(error):
            return 0
        raise _unavailable(error) from None


def is_absence(error: OSError) -> bool:
    return error.errno in _ABSENCES


def raise_if_shortage(error: OSError) -> None:
    """Running out of descriptors or memory is no fault of an adapter's, and it passes."""
    if error.errno in _SHORTAGES:
        raise _unavailable(error) from None


def _unavailable(error: OSError) -> OverloadedError:
    return OverloadedError(f"adapters' files cannot be read now ({error.strerror}); try again")
