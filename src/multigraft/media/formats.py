"""The image formats that are opened, and what to say of a file that is in none of them."""

import re

# By Pillow's names. Its other readers are little used, or run programs, as the one for EPS does.
FORMATS = "JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF"

_EXPECTED = "expected a JPEG, PNG, WebP, GIF, BMP, TIFF or AVIF image"
_DAMAGED = "is a damaged or truncated {} image; send the whole file, or save it again"
_AUDIO, _VIDEO = (f"is {kind}, which is not supported; {_EXPECTED}" for kind in ("audio", "video"))
# The first pattern that matches the start of a file counts.
_SIGNATURES = {
    rb"\Z": f"is empty; {_EXPECTED}",
    rb"\xff\xd8": _DAMAGED.format("JPEG"),
    rb"\x89PNG": _DAMAGED.format("PNG"),
    rb"RIFF....WEBP": _DAMAGED.format("WebP"),
    rb"GIF8": _DAMAGED.format("GIF"),
    rb"BM": _DAMAGED.format("BMP"),
    rb"II[*+]\0|MM\0[*+]": _DAMAGED.format("TIFF"),
    rb"....ftyp(.{4}){0,6}avi[fs]": _DAMAGED.format("AVIF"),
    rb"....ftyp(he[iv][cxms]|m[is]f1)": "is a HEIC image, which is not supported; save it as JPEG",
    rb"\xff\x0a|....JXL ": "is a JPEG XL image, which is not supported; save it as JPEG or PNG",
    rb"%PDF": "is a PDF, which is not supported; send its pages as PNG or JPEG images",
    rb"%!PS|\xc5\xd0\xd3\xc6": "is PostScript (EPS), which is not supported; save it as PNG",
    rb"(\xef\xbb\xbf)?\s*<(?i:html|!doctype html)": "is a web page; send the image's own file",
    rb"(\xef\xbb\xbf)?\s*(<.*)?<svg": "is an SVG drawing, which is not supported; save it as PNG",
    rb"....ftypM4[AB]|RIFF....WAVE|ID3|fLaC|OggS|FORM....AIF|\xff[\xe0-\xfb]": _AUDIO,
    rb"....ftyp|RIFF....AVI |\x1a\x45\xdf\xa3|FLV\x01|\0\0\x01[\xb3\xba]": _VIDEO,
    rb"/9j/|iVBORw0K|data:": "is base64 text, and not an image's own bytes; decode it once more",
}


def describe_unreadable(data: bytes) -> str:
    """The end of a sentence about a file that Pillow could not read. It quotes none of it."""
    head = data[:1024]
    found = (text for start, text in _SIGNATURES.items() if re.match(start, head, re.DOTALL))
    return next(found, f"is not an image in a known format; {_EXPECTED}")
