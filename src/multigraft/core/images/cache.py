"""The embeddings of crops, within a budget of bytes. The least recently used go first."""

from collections import OrderedDict

from multigraft.model.vision.tower import Floats

CropKey = tuple[bytes, int]  # the `image_key`, and the crop's index


class EmbeddingCache:
    def __init__(self, max_bytes: int) -> None:
        self.num_bytes, self._max_bytes = 0, max_bytes
        self._entries: OrderedDict[CropKey, Floats] = OrderedDict()

    def get(self, key: CropKey) -> Floats | None:
        if key in self._entries:
            self._entries.move_to_end(key)
        return self._entries.get(key)

    def add(self, key: CropKey, embeddings: Floats) -> None:
        """The key is not in the cache."""
        if embeddings.nbytes > self._max_bytes:
            return
        self._entries[key] = embeddings
        self.num_bytes += embeddings.nbytes
        while self.num_bytes > self._max_bytes:
            self.num_bytes -= self._entries.popitem(last=False)[1].nbytes
