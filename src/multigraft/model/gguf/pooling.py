"""How a GGUF file says that its model pools."""

import reprlib
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from multigraft.errors import ModelError
from multigraft.model.gguf.keys import Keys
from multigraft.model.pooling.checkpoints import read_head
from multigraft.model.pooling.labels import classifier
from multigraft.model.pooling.pooler import Dense, Head, Method, Pooler
from multigraft.model.quantized.tensor import Tensors

HEAD = "cls.output."
_METHODS: Mapping[int, Method] = {0: "LAST", 1: "MEAN", 2: "CLS", 3: "LAST"}  # 0 is for none.
_RANK = 4


def read_pooler(keys: Keys) -> tuple[Pooler, Head]:
    number, labels = keys.count("pooling_type", 0), keys.get("classifier.output_labels", [])
    tensors: Tensors = {
        name.replace(HEAD, "score."): tensor
        for name, tensor in keys.tensors.items()
        if name.startswith(HEAD)
    }
    if not tensors:
        if number in _METHODS:
            return Pooler(method=_METHODS[number]), ()
        problem = f"pooling_type is {number}, and the file has no {HEAD}weight; convert it again"
        return Pooler(refusal=problem), ()
    if not isinstance(labels, list):
        raise ModelError(f"classifier.output_labels is {reprlib.repr(labels)}; expected a list")
    head = read_head(tensors, keys.count("embedding_length"), len(labels) or 1)
    if labels != ["yes", "no"] or number != _RANK:
        names = {str(index): label for index, label in enumerate(labels)}
        pooler = classifier({"id2label": names}, len(labels) or 1)
        return replace(pooler, method=_METHODS.get(number, "LAST")), head
    # The converter has copied the two rows from the LM head of Qwen's reranker.
    difference = Dense(np.array([[1, -1]], np.float32))
    return replace(classifier({}, 1), pair_format="qwen3"), (*head, difference)
