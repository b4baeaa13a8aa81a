"""URLs in Python, on the command line and over HTTP."""

import json
import sys

import pytest

from multigraft import LLM, SamplingParams
from multigraft.cli.main import main
from tests.server.rig import body, refusal, tokens
from tests.server.running import serving


@pytest.fixture(scope="module")
def adapter(tiny_model, make_adapter):
    return make_adapter(tiny_model)


def test_a_server_whose_adapters_are_in_a_store(bucket, adapter, tmp_path):
    def ask(model):
        return server.http.post("/v1/completions", json=body(model))

    def load(name, url):
        return server.http.post("/v1/load_lora_adapter", json={"lora_name": name, "lora_path": url})

    for name in ("root/a", "root/cold", "root/bad"):
        bucket.upload(adapter, name)
    bucket.put("root/bad/adapter_model.safetensors", b"damaged")
    url = bucket.upload(adapter, "other")
    flags = "--adapter-dir", f"{bucket.url}/root/", "--adapter-cache-dir", tmp_path
    flags += "--lora-modules", f"named={url}", f"local={adapter.as_uri()}"
    flags += "--served-model-name", "base", "--allow-adapter-updates", "--num-threads", 1
    with serving(*flags) as server:
        assert "adapter_model.safetensors" in bucket.gate.fetched()
        assert load("loaded", url).status_code == 200
        wanted = tokens(ask("local"))
        assert wanted != tokens(ask("base"))
        assert [tokens(ask(name)) for name in ("a", "named", "loaded")] == [wanted] * 3
        assert refusal(ask("bad"), 400).startswith("bad/adapter_model.safetensors")
        assert refusal(ask(url), 404).startswith("the model 's3://bucket")
        assert refusal(load("x", f"{url}x"), 400).startswith(f"{url}x has no")
        assert refusal(load("x", "ftp://127.0.0.1/a"), 400).startswith("an adapter's URL begins")

        bucket.gate.fail()
        assert [tokens(ask(name)) for name in ("a", "named", "local")] == [wanted] * 3
        assert tokens(ask("base")) and server.http.get("/health").is_success
        assert refusal(load("x", url), 503).startswith(url)
        cards = server.http.get("/v1/models")
        names = {"base", "a", "cold", "bad", "named", "local", "loaded"}
        assert {card["id"] for card in cards.json()["data"]} == names
        seen = refusal(ask("cold"), 503) + refusal(ask("unknown"), 503) + cards.text
        assert not any(secret in seen for secret in (bucket.name, str(tmp_path), "127.0.0.1"))
        assert str(tmp_path) not in server.log.read_text()


def test_check_and_batch(bucket, adapter, tmp_path, monkeypatch, capsys):
    def invoke(*arguments):
        flags = "--adapter-cache-dir", tmp_path / "cache", "--num-threads", 1
        monkeypatch.setattr(sys, "argv", ["multigraft", *map(str, (*arguments, *flags))])
        with pytest.raises(SystemExit) as ending:
            main()
        assert not ending.value.code
        return capsys.readouterr().out

    url = bucket.upload(adapter, "root/a")
    remote, local = json.loads(invoke("check", url, adapter, "--json"))
    assert remote == local | {"adapter": url}

    line = {"method": "POST", "url": "/v1/completions"}
    lines = [line | {"custom_id": name, "body": body(name)} for name in ("a", "named", "local")]
    (tmp_path / "in").write_text("\n".join(map(json.dumps, lines)))
    files = "-i", tmp_path / "in", "-o", tmp_path / "out", "--adapter-dir", f"{bucket.url}/root"
    invoke("batch", *files, "--lora-modules", f"named={url}", "--lora-modules", f"local={adapter}")
    answers = map(json.loads, (tmp_path / "out").read_text().splitlines())
    texts = [answer["response"]["body"]["choices"][0]["text"] for answer in answers]
    assert texts == texts[:1] * 3


def test_a_batch_of_more_adapters_than_the_cache_holds(bucket, tiny_model, make_adapter, tmp_path):
    folders = [make_adapter(tiny_model, seed=seed) for seed in range(3)]
    urls = [bucket.upload(folder, folder.name) for folder in folders]
    size = sum(path.stat().st_size for path in folders[0].iterdir())
    options = {"adapter_cache_dir": tmp_path, "adapter_cache_bytes": size, "num_threads": 1}
    with LLM(tiny_model, **options) as llm:
        params = SamplingParams(temperature=0, max_tokens=8)
        outputs = llm.generate(["Hello"] * 6, params, lora_request=[*urls, *folders])
    texts = [output.outputs[0].text for output in outputs]
    assert texts[:3] == texts[3:] and len(set(texts)) == 3
    assert len(list((tmp_path / "copies").iterdir())) == 1
