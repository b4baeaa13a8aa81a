"""A tenant that floods the steady phase, with more clients than its limit lets in."""

import json
import random
import string
from collections import Counter

from tests.soak.clients import MAX_MODEL_LEN
from tests.soak.tenants import NOISY, OWN
from tests.soak.wire import post

NUM_NOISY_CLIENTS = 6


class Noisy:
    """The client threads share this object, and only append to its lists."""

    def __init__(self, server, vocab_size):
        self._server, self._vocabulary = server, range(100, vocab_size)
        self._outcomes, self._faults, self.usages = [], [], []
        picks = random.Random(0)
        words = ["".join(picks.choices(string.ascii_lowercase, k=7)) for _ in range(9000)]
        longest = MAX_MODEL_LEN - 1
        # Each has its number of prompts, their length, and its other fields.
        self._floods = {
            "long prompts": (2, longest, {"max_tokens": 1}),
            "samples": (1, 8, {"n": 256, "max_tokens": 2}),
            "a list": (128, 4, {"max_tokens": 1}),
            "bad words": (1, 8, {"n": 32, "bad_words": words}),
            "stop strings": (1, 8, {"n": 32, "stop": words[:1024]}),
            "a long salt": (1, 8, {"n": 64, "max_tokens": 1, "cache_salt": "s" * 1_000_000}),
            "prompt logprobs": (1, longest, {"max_tokens": 1, "prompt_logprobs": 64}),
            "logprobs": (1, 8, {"n": 32, "logprobs": 256}),
        }

    def run(self, seed, over):
        picks = random.Random(seed)
        while not over.is_set():
            name = picks.choice([*self._floods])
            try:
                if not self._send(name, picks):
                    over.wait(1)
            except Exception as error:
                self._faults.append(f"{name}: {error!r:.400}")

    def check(self):
        outcomes = Counter(self._outcomes)
        num_limited = outcomes.pop(429, 0)
        text = (
            f"noisy tenant: {outcomes.total():,} floods of {len(outcomes)} kinds served, "
            f"{num_limited:,} past its limit, {len(self._faults)} wrong outcomes"
        )
        holds = bool(outcomes and num_limited and not self._faults)
        return "\n      ".join([text, *self._faults[:3]]), holds

    def _send(self, name, picks):
        """Return whether it was let in."""
        num_prompts, length, fields = self._floods[name]
        body = {
            "model": picks.choice(["base", *OWN[NOISY]]),
            "prompt": [picks.choices(self._vocabulary, k=length) for _ in range(num_prompts)],
            "max_tokens": 4,
        }
        response = post(self._server, body | fields, NOISY)
        if response.status == 429:
            assert response.retry_after, response
            self._outcomes.append(429)
            return False
        assert response.status == 200, response
        answer = json.loads(response.text)
        assert len(answer["choices"]) == num_prompts * fields.get("n", 1), response
        self.usages.append((NOISY, body["model"], answer["usage"]))
        self._outcomes.append(name)
        return True
