import json
import sys
import threading

import vllm
from vllm.lora.request import LoRARequest
from watch import Watch

model, first_path, second_path, block_bytes = sys.argv[1:]
first, second = LoRARequest("first", 1, first_path), LoRARequest("second", 2, second_path)


def greedy(max_tokens, n=1):
    return vllm.SamplingParams(temperature=0, ignore_eos=True, max_tokens=max_tokens, n=n)


def answer(orders, num_blocks, aborted=None):
    """Each prompt has 14 tokens, so that all outgrow their first block in the same step."""
    cache_bytes = num_blocks * int(block_bytes)
    # Drafts, which are timed, and a load that takes long would each change the steps.
    options = {"kv_cache_memory_bytes": cache_bytes, "speculative_config": {"method": "none"}}
    llm = vllm.LLM(model, enable_lora=True, max_loras=1, **options)
    llm.generate("Hi", greedy(1), None, False, second)
    engine, watch = llm.llm_engine, Watch(llm)

    def abort(batch):
        if aborted and len(batch) == 3 and batch[-1].start > 14:
            engine.abort_request(aborted)

    # The orders arrive during this call's only step, and so start together.
    watch.gather(1 + len(orders))
    threading.Thread(target=llm.generate, args=("Hi", greedy(1), None, False, first)).start()
    watch.is_holding.wait()
    watch.on_step = abort
    for name, (token, params, adapter) in orders.items():
        engine.add_request(name, {"prompt_token_ids": [token] * 14}, params, lora_request=adapter)
    tokens = {}
    while engine.has_unfinished_requests():
        tokens |= {o.request_id: o.outputs[0].token_ids for o in engine.step() if o.finished}
    return {"tokens": tokens, "steps": watch.steps, "blocks_used": llm.stats().kv_blocks_used}


runner, waiter = {"runner": (65, greedy(12), first)}, {"waiter": (65, greedy(4), second)}
two = {"one": (66, greedy(12), first), "other": (67, greedy(12), first)}
pair = {"pair": (66, greedy(100, n=2), first)}
results = {
    "preempted": answer(runner | two | waiter, num_blocks=3),
    "aborted": answer(runner | pair | waiter, num_blocks=16, aborted="pair"),
}
print(json.dumps(results))
