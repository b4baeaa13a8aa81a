"""Replicas of a GGUF model."""

from multigraft.api.engine_config import EngineConfig
from multigraft.cluster.launch import with_absolute_paths
from multigraft.cluster.resources import fit_to_memory
from multigraft.server.settings import ServerSettings
from tests.model.gguf.convert import convert
from tests.model.gguf.families import small_model


def test_replicas_find_and_size_the_model(tmp_path_factory, monkeypatch):
    sizes = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64}
    llama = small_model("mistral", tmp_path_factory.mktemp("llama"), **sizes)[0]
    path = convert(llama, tmp_path_factory.mktemp("gguf") / "tiny-Q8_0.gguf", "Q8_0")
    monkeypatch.chdir(path.parent.parent)
    given = EngineConfig(model=f"{path.parent.name}:Q8_0")
    config, settings = with_absolute_paths(given, ServerSettings())
    assert (config.model, settings.names) == (f"{path.parent}:Q8_0", [given.model])
    quantized, floats = (fit_to_memory(c, 1 << 30) for c in (config, EngineConfig(model=llama)))
    assert 0 < floats.adapter_memory_bytes < quantized.adapter_memory_bytes
