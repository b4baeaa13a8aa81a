"""A thinking block's signature. Clients need one, and the server trusts none."""

import base64

from multigraft.utils import checks

SHOWN = "multigraft"  # for a block that shows its text
_OMITTED = "multigraft:"


def holding(text: str) -> str:
    """The signature of a block that omits its text, from which the next request restores it."""
    return _OMITTED + base64.b64encode(text.encode()).decode()


def signed_text(field: str, signature: object) -> str:
    if not isinstance(signature, str) or not signature.startswith(_OMITTED):
        return ""
    try:
        return base64.b64decode(signature.removeprefix(_OMITTED), validate=True).decode()
    except ValueError:
        raise checks.refuse(field, signature, "the signature as the server sent it") from None
