import json
import sys

import vllm
from vllm.lora.request import LoRARequest

model, adapter = sys.argv[1:]
llm = vllm.LLM(model, enable_lora=True, max_lora_rank=16)
params = vllm.SamplingParams(temperature=0, max_tokens=12)
try:
    llm.generate("hello", params, lora_request=LoRARequest("large", 1, adapter))
except ValueError as error:
    print(json.dumps([str(error), llm.generate("hello", params)[0].outputs[0].text]))
