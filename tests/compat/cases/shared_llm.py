"""A WSGI app, and a notebook's library. Each of its two models has one `LLM`."""

import asyncio
import json
import os
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import parse_qsl

import vllm
from watch import Watch

LOADED_BY = os.getpid()
LLMS = {
    "mpt": vllm.LLM(model=os.environ["MPT"], dtype="float16", trust_remote_code=True),
    "qwen1": vllm.LLM(model=os.environ["QWEN1"], revision="v1.1.8", trust_remote_code=True),
}
WATCHES = {family: Watch(llm) for family, llm in LLMS.items()}
PARAMS = vllm.SamplingParams(temperature=0, max_tokens=24, ignore_eos=True)


def answer(family, prompt):
    [output] = LLMS[family].generate([prompt], PARAMS, use_tqdm=False)
    return output.outputs[0].token_ids


async def answer_all(family, prompts):
    """The last call blocks the event loop, as one in a notebook's cell does."""
    loop = asyncio.get_running_loop()
    WATCHES[family].gather(len(prompts))
    with ThreadPoolExecutor(len(prompts)) as pool:
        futures = [loop.run_in_executor(pool, answer, family, each) for each in prompts[:-1]]
        last = answer(family, prompts[-1])
        return [*await asyncio.gather(*futures), last], WATCHES[family].largest_batch()


def app(environ, start_response):
    query = dict(parse_qsl(environ["QUERY_STRING"]))
    watch = WATCHES[query["family"]]
    match environ["PATH_INFO"]:
        case "/gather":
            result = watch.gather(4)
        case "/answer":
            result = answer(**query)
        case "/seen":
            result = {"largest_batch": watch.largest_batch(), "forked": os.getpid() != LOADED_BY}
    start_response("200 OK", [("Content-Type", "application/json")])
    return [json.dumps(result).encode()]
