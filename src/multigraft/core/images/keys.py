"""What a crop's embeddings depend on, for their cache and for the prefix cache."""

import hashlib

from multigraft.core.adapter import TowerDeltas
from multigraft.core.group import SequenceGroup
from multigraft.core.images.spans import ImageSpan

TowerBlend = tuple[tuple[TowerDeltas, float], ...]


def tower_blend(group: SequenceGroup, span: ImageSpan) -> TowerBlend:
    adapters = group.adapters_at(span.start)
    return tuple((each.tower, strength) for each, strength in adapters if each.tower)


def image_key(group: SequenceGroup, span: ImageSpan) -> bytes:
    """An adapter's own digest says nothing of its changes to the tower."""
    changes = [(deltas.digest, float(strength)) for deltas, strength in tower_blend(group, span)]
    scope = group.request.tenant.name, group.request.cache_salt
    return hashlib.sha256(ascii((span.image.digest, changes, scope)).encode()).digest()


def span_digest(group: SequenceGroup, span: ImageSpan) -> bytes:
    place = span.start, span.crop, *span.grid
    return hashlib.sha256(image_key(group, span) + ascii(place).encode()).digest()
