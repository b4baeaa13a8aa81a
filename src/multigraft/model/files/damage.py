"""Say what became of a file that was badly copied, unpacked, cloned or downloaded."""

import os
import re
import stat
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

COPY_AGAIN = "copy or download it again"
_WITH_FILES = "copy the folder with its links resolved (`cp -rL`), or download it again"
HEAD_BYTES = 1024
_SIGNATURES = {
    rb"\Z": f"is empty; {COPY_AGAIN}",
    rb"version https://(git-lfs|hawser)": "is a Git LFS pointer; fetch it with `git lfs pull`",
    # Zip tools and Git on Windows write a link's target. Samba and Cygwin mark their links.
    rb"(\.\.[/\\]|[^\s{]*[/\\]blobs[/\\])[^\s{]+\s*\Z|XSym\n|IntxLNK|!<symlink>": (
        f"is a symbolic link that was copied as text; {_WITH_FILES}"
    ),
    rb"(?is)\s*<(!doctype html|html(?!.*\{[{%]))": (
        "is an HTML page; download the file itself, from its /resolve/ address"
    ),
    rb"(Found|Temporary Redirect|Moved Permanently)\. Redirecting to": (
        "is an HTTP redirect; download it again and follow redirects (`curl -L`)"
    ),
    rb"Entry not found|Repository not found|Invalid username or password|Access to model ": (
        "is an error message from the hub; check its address and your token, and download it again"
    ),
    rb"\x00\x05\x16\x07": "is the metadata that macOS keeps beside a file; copy the file itself",
    rb"\x00{16}": f"begins with zeros, as an unfinished download does; {COPY_AGAIN}",
    rb"GGUF": "is a GGUF file; give it a name that ends in .gguf",
}


def describe_damage(path: Path) -> str | None:
    """What is wrong with the file and what to do, as words that follow its name.

    The result is None for a file that is absent or shows no known damage. The words quote nothing
    from the file, and no other path, so a client may see them.
    """
    try:
        if not stat.S_ISREG(path.stat().st_mode):  # Opening a pipe would hang.
            return f"is not a regular file; {COPY_AGAIN}"
        with path.open("rb") as file:
            return describe_content(file, path.suffix)
    except FileNotFoundError:
        return f"is a broken symbolic link; {_WITH_FILES}" if path.is_symlink() else None
    except OSError as error:
        return f"cannot be read: {error.strerror}"


def describe_content(file: BinaryIO, suffix: str) -> str | None:
    """Like `describe_damage`, for a file that is open."""
    head, size = file.read(HEAD_BYTES), file.seek(0, os.SEEK_END)
    if substitute := describe_signature(head):
        return substitute
    if head.startswith(b"PK\3\4") and not zipfile.is_zipfile(file):
        return f"is cut short; {COPY_AGAIN}"
    if suffix == ".json" and head.startswith(b"{") and b"\0" not in head:
        file.seek(max(size - HEAD_BYTES, 0))
        if not file.read().rstrip().endswith(b"}"):
            return f"is cut short, since its JSON object is not closed; {COPY_AGAIN}"
    return None


def describe_signature(head: bytes) -> str | None:
    """Like `describe_damage`, from the first `HEAD_BYTES` of a file."""
    return next((words for start, words in _SIGNATURES.items() if re.match(start, head)), None)


def describe_absence(folder: Path, name: str) -> str | None:
    """Where the file `name` seems to be, if `folder` lacks it, as advice."""
    if advice := describe_renaming(folder, name):
        return advice
    with suppress(OSError):
        # The second pattern is that of a repository in the hub's cache.
        for pattern in (f"*/{name}", f"snapshots/*/{name}"):
            if inner := [str(path.parent) for path in folder.glob(pattern)]:
                last = max(inner, key=lambda each: (len(each), each))
                return f"pass a subfolder that holds one, such as {last}"
    return None


def describe_renaming(folder: Path, name: str) -> str | None:
    """What to do if `folder` holds the file `name` as a browser, wget or Notepad left it."""
    stem, suffix = map(re.escape, os.path.splitext(name))  # noqa: PTH122 (for both parts)
    endings = r"\.txt|\?download=true|(?P<partial>\.(crdownload|download|part|aria2))"
    renamed = re.compile(rf"{stem}( ?\(\d+\))?{suffix}({endings})?", re.IGNORECASE)
    with suppress(OSError):
        for other in sorted(path.name for path in folder.iterdir()):
            if other != name and (match := renamed.fullmatch(other)):
                if match["partial"]:
                    return f"{other!r} is an unfinished download; finish it"
                return f"rename {other!r} to {name}"
    return None
