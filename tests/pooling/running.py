"""Send requests of any kinds to an engine in one call."""

import random


def prompt(seed, length):
    """No token is special, or one of an invocation."""
    return random.Random(seed).choices(range(20, 250), k=length)


def run(llm, wanted):
    """Each of `wanted` is (tokens, params, adapter). A failure is left in its output."""
    requests = llm.engine.new_requests(
        ({"prompt_token_ids": tokens}, params, adapter) for tokens, params, adapter in wanted
    )
    outputs = dict(llm.engine.generate(requests, streaming=False, raises=False).outputs())
    return [outputs[index] for index in range(len(requests))]
