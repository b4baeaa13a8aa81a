"""The key of a config file, which needs no running Ray."""

import pickle

import pytest

from multigraft.cluster.builder import build, require_key
from multigraft.errors import InvalidRequestError
from multigraft.server.client import key_digest


def settings_of(args):
    return build(args)._bound_deployment.init_args[-1]


@pytest.mark.parametrize(
    ("args", "keys"),
    [
        ({}, ["from-env"]),
        ({"api_key": "mine"}, ["mine"]),
        ({"api_key": ["a-key", "b-key"]}, ["a-key", "b-key"]),
        ({"api_key": False}, []),
    ],
)
def test_deployments_get_digests_of_the_keys(monkeypatch, args, keys):
    monkeypatch.setenv("VLLM_API_KEY", "from-env")
    settings = settings_of(args)
    assert settings.key_digests == [key_digest(key.encode()) for key in keys]
    assert not any(key.encode() in pickle.dumps(settings) for key in keys)


def test_a_config_is_refused_if_its_key_may_have_been_lost(monkeypatch):
    monkeypatch.delenv("VLLM_API_KEY", raising=False)
    require_key(settings_of({}), "127.0.0.1")
    require_key(settings_of({"api_key": "mine"}), "0.0.0.0")
    require_key(settings_of({"tenants": "tenants.yaml"}), "0.0.0.0")
    for args, host in (({}, "0.0.0.0"), ({"allowed_hosts": ["llm.example.com"]}, "127.0.0.1")):
        with pytest.raises(InvalidRequestError, match=r"VLLM_API_KEY.* `api_key: false`"):
            require_key(settings_of(args), host)
    for unset in (None, "", []):  # as a template leaves a secret that is not set
        with pytest.raises(InvalidRequestError, match="is empty"):
            build({"api_key": unset})
        with pytest.raises(InvalidRequestError, match="is empty"):
            build({"tenants": unset})


def test_a_config_takes_the_flags_that_need_no_listener():
    args = {"api_key": "mine", "allowed_origins": ["https://a.example"]}
    assert settings_of(args).http.allowed_origins == ["https://a.example"]
    with pytest.raises(InvalidRequestError, match=r"ssl_certfile .* http_options"):
        build(args | {"ssl_certfile": "cert.pem"})
