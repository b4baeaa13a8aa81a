import asyncio
import json
import sys
from concurrent.futures import ThreadPoolExecutor

import torch
import vllm
from langchain_community.llms import VLLM
from vllm.lora.request import LoRARequest
from watch import Watch

model, tokenizer, adapter = sys.argv[1:]
llm = VLLM(
    model=model,
    tokenizer=tokenizer,
    trust_remote_code=True,
    top_k=10,
    top_p=0.95,
    temperature=0.2,
    max_new_tokens=15000,
    vllm_kwargs={"max_model_len": 24000},
    tensor_parallel_size=torch.cuda.device_count(),
)
assert isinstance(llm.client, vllm.LLM)
watch = Watch(llm.client)
requests = [None, LoRARequest("adapter", 1, adapter)] * 4
calls = [
    {"input": f"{number} is the story", "seed": number, "lora_request": request}
    for number, request in enumerate(requests)
]


async def together():
    with ThreadPoolExecutor(4) as pool:
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(4))
        invoked = [pool.submit(llm.invoke, **call) for call in calls[:4]]
        awaited = await asyncio.gather(*(llm.ainvoke(**call) for call in calls[4:]))
        return [future.result() for future in invoked] + awaited


# Others decode while an adapter loads, so a short answer could end before its requests start.
llm.invoke("Hi", max_tokens=1, lora_request=requests[1])
watch.gather(len(calls))
print(json.dumps({"texts": asyncio.run(together()), "largest_batch": watch.largest_batch()}))
