"""What a quantized model's weights cost in resident memory, against the size of their file."""

import re

import pytest

from multigraft.model.gguf.container import open_gguf
from tests.model.gguf.convert import convert
from tests.model.gguf.families import small_model
from tests.model.gguf.writing import usual_blocks, write
from tests.model.resident import check_memory, on_linux

WIDTH, INNER, LAYERS, VOCABULARY = 2048, 8192, 4, 32768


def widened(tiny, path, usual, better):
    """As in Q4_K_M, the tied embedding and two of each layer's matrices have a better type."""
    file = open_gguf(tiny)
    sizes = {64: WIDTH, 32: WIDTH // 2, 96: INNER, file.metadata["llama.vocab_size"]: VOCABULARY}
    metadata = {key: value for key, value in file.metadata.items() if "architecture" not in key}
    metadata |= {
        "llama.vocab_size": VOCABULARY,
        "llama.embedding_length": WIDTH,
        "llama.feed_forward_length": INNER,
        "llama.attention.head_count": WIDTH // 16,
        "llama.attention.head_count_kv": WIDTH // 32,
    }
    tensors = {}
    for name, tensor in file.tensors.items():
        shape = tuple(sizes[size] for size in tensor.shape)
        kind = better if re.search("token_embd|attn_v|ffn_down", name) else usual
        is_matrix = len(shape) == 2
        tensors[name] = (usual_blocks(kind, shape), kind) if is_matrix else tensor.read().repeat(32)
    return write(path, tensors, metadata)


@on_linux
@pytest.mark.parametrize("types", [("Q4_K", "Q6_K"), ("Q4_0", "Q8_0")], ids="+".join)
def test_weights_take_little_more_than_their_file(tmp_path, types):
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": LAYERS}
    folder, _ = small_model("mistral", tmp_path / "tiny", tie_word_embeddings=True, **sizes)
    tiny = convert(folder, tmp_path / "tiny.gguf", "Q8_0")
    path = widened(tiny, tmp_path / "wide.gguf", *types)
    check_memory(tiny, path, path.stat().st_size)
    path.unlink()
