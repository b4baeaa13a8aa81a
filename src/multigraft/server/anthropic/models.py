"""The fields of a model that Anthropic's clients read."""

from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any


def model_info(card: dict[str, Any], headers: Mapping[str, str], context: int) -> dict[str, Any]:
    """A card of /v1/models, with those fields if the request's headers are such a client's."""
    if "anthropic-version" not in headers:
        return card
    created = datetime.fromtimestamp(card["created"], UTC).isoformat()
    names = {"type": "model", "display_name": card["id"], "lifecycle": "active"}
    return (
        card | names | {"created_at": created, "max_input_tokens": context, "max_tokens": context}
    )
