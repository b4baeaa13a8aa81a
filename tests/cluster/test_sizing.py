"""What needs no running Ray."""

import sys

import pytest

from multigraft.api.engine_config import EngineConfig
from multigraft.cluster.launch import launch, threads_each, with_absolute_paths
from multigraft.cluster.resources import fit_to_memory
from multigraft.errors import InvalidRequestError, ModelError
from multigraft.server.settings import ServerSettings


@pytest.mark.parametrize(
    ("cores", "count", "threads"), [([16], 3, 5), ([8, 8], 3, 4), ([0, 8], 1, 8), ([2], 3, 1)]
)
def test_replicas_get_the_most_threads_with_which_all_fit(cores, count, threads):
    assert threads_each(cores, count) == threads


def test_memory_stays_within_a_replicas_share_unless_it_is_given(tiny_model):
    config = fit_to_memory(EngineConfig(model=tiny_model), 1 << 30)
    assert 1 << 27 < config.kv_cache_memory_bytes + config.adapter_memory_bytes < 1 << 29
    paired = fit_to_memory(EngineConfig(model=tiny_model, spec_model=tiny_model), 1 << 30)
    assert paired.kv_cache_memory_bytes < config.kv_cache_memory_bytes
    sizes = {"kv_cache_memory_bytes": 5, "adapter_memory_bytes": 7, "request_memory_bytes": 9}
    given = EngineConfig(model=tiny_model, **sizes)
    assert fit_to_memory(given, 1 << 30) == given
    with pytest.raises(ModelError, match="use fewer replicas"):
        fit_to_memory(config, 1 << 20)


def test_a_cluster_gets_absolute_paths_and_the_base_keeps_its_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("model", "small", "sql"):
        (tmp_path / name).mkdir()
    config, settings = with_absolute_paths(
        EngineConfig(
            model="model", tokenizer="some/tokenizer", spec_model="small", generation_config="small"
        ),
        ServerSettings(adapters={"a": "sql", "b": "some/adapter"}),
    )
    assert (config.model, config.tokenizer) == (f"{tmp_path}/model", "some/tokenizer")
    assert settings.adapters == {"a": f"{tmp_path}/sql", "b": "some/adapter"}
    assert config.speculation.model == f"{tmp_path}/small"
    assert config.generation_config == f"{tmp_path}/small"
    assert settings.names == ["model"]


def test_without_the_extra_the_error_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with (
        pytest.raises(InvalidRequestError, match=r"pip install 'multigraft\[ray\]'"),
        launch(EngineConfig(), ServerSettings(), 2, None, ""),
    ):
        pass
