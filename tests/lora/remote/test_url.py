import pytest

from multigraft.errors import AdapterError
from multigraft.lora.remote import store
from multigraft.lora.remote.directory import names_among
from multigraft.lora.remote.url import path_or_url
from multigraft.server.paths import hide_paths, spellings


@pytest.mark.parametrize(
    ("given", "wanted"),
    [
        ("S3A://bucket/a b/c/", "s3://bucket/a b/c"),
        ("gcs://bucket", "gs://bucket"),
        ("abfss://box@account.dfs.core.windows.net/a", "az://box@account.dfs.core.windows.net/a"),
        ("file:///srv/a%20b", "/srv/a b"),
        ("file://localhost/srv", "/srv"),
        ("owner/name", "owner/name"),
        ("./s3://a", "./s3://a"),
    ],
)
def test_spellings(given, wanted):
    assert path_or_url(given) == wanted


@pytest.mark.parametrize(
    "url",
    [
        *("https://127.0.0.1/secret", "simplecache::s3://b/secret", "s3://b/secret::s3://c/d"),
        *("s3://key:secret@b/a", "az://b/a?sig=secret", "gs://b/secret#1", "s3:///secret"),
        *("s3://b/../secret", "s3://b//secret", "s3://b/secret\n", "file://secret/a"),
    ],
)
def test_a_refused_url_is_not_quoted(url):
    with pytest.raises(AdapterError, match="URL") as caught:
        path_or_url(url)
    assert "secret" not in str(caught.value)


def test_a_missing_library_gives_the_command(monkeypatch):
    monkeypatch.setattr(store, "find_spec", lambda name: None)
    with pytest.raises(AdapterError, match=r"need gcsfs; run pip install 'multigraft\[gcs\]'"):
        store.list_objects("gs://bucket/a")


def test_names_follow_the_rules_of_a_disk():
    keys = ["adapter_config.json", "top.gguf", "one/x.gguf", "two/x.gguf", "two/y.gguf"]
    keys += ["a/adapter_config.json", "a/x.gguf", "a/b/c/d/adapters.safetensors", "notes/README"]
    keys += ["a/b/c/d/e/adapter_config.json", ".versions/p/000001-f/adapter_config.json"]
    keys += ["p/multigraft_version.json", "__MACOSX/a/adapter_config.json"]
    wanted = {"top.gguf", "one", "two/x.gguf", "two/y.gguf", "a", "a/b/c/d", "p"}
    assert names_among(keys) == wanted


def test_a_client_reads_only_the_url_that_it_sent():
    shown = dict.fromkeys(spellings(sent := "s3a://mine/a/"), sent)
    message = "s3://mine/a differs from 's3://theirs/b/c', and gs://theirs: failed"
    wanted = "s3a://mine/a/ differs from 'an object store', and an object store: failed"
    assert hide_paths(message, shown, hides_others=True) == wanted
