"""Latency metrics start when a request arrives, before the work that precedes the queue."""

import asyncio
import json
import time

from multigraft import LLM
from multigraft.engine.engine import Engine
from multigraft.jobs.asgi import connect
from multigraft.server.app import build_app
from multigraft.server.service import GenerationService
from multigraft.server.settings import ServerSettings
from multigraft.text.grammar.compiler import GrammarCompiler
from multigraft.text.tokenizer import Tokenizer

HOUR = 3600
STAGES = [(Engine, "resolve_adapters"), (Tokenizer, "encode"), (GrammarCompiler, "compile")]


def test_the_adapter_check_the_tokenizer_and_the_grammar_count(
    tiny_model, make_adapter, monkeypatch
):
    reached, real_time = set(), time.time

    def take_an_hour(owner, name):
        real = getattr(owner, name)

        def stage(*arguments, **options):
            reached.add(name)
            return real(*arguments, **options)

        monkeypatch.setattr(owner, name, stage)

    async def ask():
        body = {"model": "a", "prompt": "Hi", "guided_regex": "a+", "max_tokens": 2}
        async with connect(build_app(service)) as post:
            return await post("/v1/completions", json.dumps(body).encode())

    with LLM(tiny_model, device="cpu", num_threads=1) as llm:
        settings = ServerSettings(adapters={"a": str(make_adapter(tiny_model))})
        service = GenerationService(llm.engine, settings)
        monkeypatch.setattr(time, "time", lambda: real_time() + HOUR * len(reached))
        for stage in STAGES:
            take_an_hour(*stage)
        assert asyncio.run(ask())[0] == 200
        values = {
            s.name: s.value for family in service.metrics.report(None) for s in family.samples
        }
    for name in ("time_to_first_token", "e2e_request_latency", "request_queue_time"):
        assert values[f"vllm:{name}_seconds_sum"] // HOUR == len(STAGES)
