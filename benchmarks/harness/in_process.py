"""Run a workload through `LLM`, without HTTP."""

import asyncio
import time
from pathlib import Path

from multigraft import LLM, SamplingParams


async def run_clients(llm: LLM, bodies: list[dict], clients: int, adapters: Path) -> float:
    queue = iter(bodies)

    async def client() -> None:
        for body in queue:
            fields = body.keys() & SamplingParams.__annotations__
            params = SamplingParams(**{name: body[name] for name in fields})
            adapter = None if body["model"] == "base" else adapters / body["model"]
            [output] = await llm.agenerate([body["prompt"]], params, lora_request=adapter)
            assert len(output.outputs[0].token_ids) == params.max_tokens

    start = time.perf_counter()
    await asyncio.gather(*(client() for _ in range(clients)))
    return time.perf_counter() - start
