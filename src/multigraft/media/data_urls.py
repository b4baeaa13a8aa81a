"""Data URLs (RFC 2397) as people write them. The content shows its own type, so none is read."""

import binascii
from urllib.parse import unquote_to_bytes

from multigraft.errors import InvalidRequestError

_PIECE_CHARS = 1 << 20  # Other threads get the GIL between pieces.
_MAX_HEADER_CHARS = 1024
_URL_SAFE = bytes.maketrans(b"-_", b"+/")
_IGNORED = b" \t\r\n\f\v="


def is_data_url(url: str) -> bool:
    return url[:_MAX_HEADER_CHARS].lstrip()[:5].lower() == "data:"


def read_data_url(field: str, url: str, max_bytes: int) -> bytes:
    if (start := url.find(",", 0, _MAX_HEADER_CHARS) + 1) == 0:
        raise InvalidRequestError(
            f"{field} is a data URL with no comma; expected data:image/jpeg;base64, and the data"
        )
    is_base64 = "base64" in (each.strip() for each in url[: start - 1].lower().split(";"))
    if url.startswith(("b'", 'b"'), start):
        raise InvalidRequestError(
            f"{field} is a data URL with the repr of Python's bytes, b'...'; decode the base64 "
            "to a string first"
        )
    pieces: list[bytes] = []
    size, rest = 0, b""
    try:
        while start < len(url):
            stop = start + _PIECE_CHARS
            if (escape := url.find("%", stop - 2, stop)) >= 0:
                stop = escape
            piece, start = unquote_to_bytes(url[start:stop]), stop
            if is_base64:
                digits = rest + piece.translate(_URL_SAFE, _IGNORED)
                whole = len(digits) - len(digits) % 4 if start < len(url) else len(digits)
                digits, rest = digits[:whole] + b"=" * (-whole % 4), digits[whole:]
                piece = binascii.a2b_base64(digits, strict_mode=True)
            pieces.append(piece)
            if (size := size + len(piece)) > max_bytes:
                raise InvalidRequestError(
                    f"{field} is over the limit of {max_bytes:,} bytes; send a smaller image"
                )
    except (binascii.Error, UnicodeError):
        raise InvalidRequestError(
            f"{field} is a data URL whose base64 is damaged or cut short; encode the file again"
        ) from None
    return b"".join(pieces)
