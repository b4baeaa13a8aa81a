"""What to say about the parts of vLLM that are not here."""

import re

from multigraft.api.options.vllm_options import NO_PROCESSORS

# The first pattern that is found in a name gives its alternative.
_ALTERNATIVES = {
    "guided|structured|logits_?process": NO_PROCESSORS.instead,
    "beam": "sample with n and logprobs=0, and take the highest cumulative_logprob",
    "pool|classif|scor|reward": "use LLM.embed, classify, score or encode, with PoolingParams",
    "multi_?modal|assets": "give PIL images in multi_modal_data; audio and video are not read",
    r"entrypoints\.": "start the server with `multigraft serve`",
    "sleep|wake_up": "close() frees an engine's memory, and a new one takes it again",
    "metrics|stats|profile": "LLM.stats() and the server's /metrics have the figures",
    "enqueue|wait_for_completion": "use generate, or llm_engine.add_request and step",
    "registry": "see docs/models.md for how to add a model",
    "executor|worker|collective_rpc|apply_model|weight": (
        "there is no PyTorch model inside; send new weights as an adapter, with load_adapter"
    ),
    "lora": "pass a LoRARequest from vllm.lora.request with each request",
    r"distributed|\bray\b|_ray": "set tensor_parallel_size, and the engine starts its own workers",
    "hf_.*config": "read it with transformers' AutoConfig",
    "config|envs": "give options to LLM or EngineArgs, and read them in llm_engine.model_config",
    "": "docs/from-vllm.md lists what is, and LLM, LLMEngine and AsyncLLMEngine cover generation",
}


def not_supported(name: str) -> str:
    instead = next(text for key, text in _ALTERNATIVES.items() if re.search(key, name, re.I))
    return f"{name} is not supported by multigraft, which stands in for vLLM here: {instead}"


class Refusing:
    """Says what to use in place of an attribute that only vLLM's class has."""

    def __getattr__(self, name: str) -> object:
        # A second lookup lets an AttributeError from inside a property keep its own message.
        if hasattr(type(self), name):
            return object.__getattribute__(self, name)
        raise AttributeError(not_supported(f"{type(self).__name__}.{name}"))
