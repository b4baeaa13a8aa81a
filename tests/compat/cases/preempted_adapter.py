import json
import sys

import vllm
from vllm.lora.request import LoRARequest
from watch import Watch

model, adapter, cache_bytes = sys.argv[1:]
prompts = [f"{number:03} is the story of what you" for number in range(214)]
params = vllm.SamplingParams(temperature=0, top_p=0.99, presence_penalty=0.07, max_tokens=720)
request = LoRARequest("adapter", 1, adapter)


def answer(**cache):
    llm = vllm.LLM(
        model=model,
        enable_lora=True,
        max_loras=1,
        max_lora_rank=64,
        max_cpu_loras=8,
        max_model_len=5000,
        gpu_memory_utilization=0.85,
        enable_prefix_caching=True,
        enforce_eager=True,
        **cache,
    )
    watch = Watch(llm)
    outputs = llm.generate(prompts, params, lora_request=request)
    return {
        "tokens": [output.outputs[0].token_ids for output in outputs],
        "reasons": [output.outputs[0].finish_reason for output in outputs],
        "preemptions": [step["preemptions"] for step in watch.steps],
        "blocks_used": llm.stats().kv_blocks_used,
        "base": llm.generate(prompts[0], params)[0].outputs[0].token_ids,
    }


print(json.dumps([answer(kv_cache_memory_bytes=int(cache_bytes)), answer()]))
