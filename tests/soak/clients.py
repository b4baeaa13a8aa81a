"""The clients of the steady phase. A third of their requests are bad or abandoned."""

import math
import random
import time
from collections import defaultdict
from typing import NamedTuple

from tests.soak.folders import BROKEN, DELETED, NAMES
from tests.soak.tenants import CARELESS, GOOD, OWN
from tests.soak.wire import connect, message, post

MAX_MODEL_LEN = 256
# Each bad request has its fields, the status, and a word of the error.
BAD = [
    *(({"model": name}, 400, word) for name, word in BROKEN.items()),
    ({"model": "missing"}, 404, "missing"),
    ({"prompt": [5, -1]}, 400, "prompt"),
    ({"prompt": [2**31]}, 400, "prompt"),
    ({"prompt": ""}, 400, "empty"),
    ({"prompt": [5] * MAX_MODEL_LEN}, 400, "max_model_len"),
    ({"prompt": "word " * 3000}, 400, "max_model_len"),
    ({"temperature": math.nan}, 400, "temperature"),
    ({"seed": 2**64}, 400, "seed"),
    ({"logprobs": 10**6}, 400, "logprobs"),
    ({"stop_token_ids": [-1]}, 400, "stop_token_ids"),
    ({"lora_weights": {"loud": 1e38}}, 500, "NaN"),
]


class Completion(NamedTuple):
    body: dict
    start: float
    end: float
    digest: str | None
    samples: dict  # by index, each token with its logprob


class Clients:
    """The client threads share this object, and only append to its lists."""

    def __init__(self, server, vocab_size):
        self._server, self._vocabulary = server, range(100, vocab_size)
        self.kinds, self.completions, self.faults, self.usages = [], [], [], []

    def run(self, seed, over):
        picks = random.Random(seed)
        while not over.is_set():
            [kind] = picks.choices(("good", "bad", "abandoned", "foreign"), (12, 2, 3, 1))
            tenant = picks.choice(GOOD)
            self.kinds.append(kind)
            try:
                getattr(self, f"_{kind}")(self._body(tenant, picks), tenant, picks)
            except Exception as error:
                self.faults.append(f"{kind} request: {error!r:.400}")
                if len(self.faults) <= 10:
                    print(self.faults[-1], flush=True)

    def _body(self, tenant, picks):
        opening = random.Random(picks.randrange(4)).choices(self._vocabulary, k=32)
        own = picks.choices(self._vocabulary, k=picks.randint(1, 32))
        return {
            "model": "base" if picks.random() < 0.1 else picks.choice(OWN[tenant]),
            "prompt": picks.choice([opening + own, own]),
            "max_tokens": picks.randint(1, 48),
            "n": picks.choice([1, 1, 1, 2]),
            "temperature": picks.choice([0, 0.8]),
            "top_p": 0.95,
            "seed": picks.getrandbits(32),
            "logprobs": 0,
            "ignore_eos": True,
            "stream": picks.random() < 0.5,
            "return_token_ids": True,
        }

    def _good(self, body, tenant, _):
        options = {"stream_options": {"include_usage": True}} if body["stream"] else {}
        start, response = time.monotonic(), post(self._server, body | options, tenant)
        is_refused = response.status in (400, 404) and body["model"] in response.text
        if is_refused and body["model"] in DELETED:
            self.kinds.append("gone")
            return
        assert response.status == 200, response
        chunks, samples = response.chunks(), defaultdict(list)
        for chunk in chunks:
            assert "error" not in chunk, chunk
            for choice in chunk["choices"]:
                values = choice["logprobs"]["token_logprobs"]
                samples[choice["index"]] += zip(choice["token_ids"], values, strict=True)
        assert [*map(len, samples.values())] == [body["max_tokens"]] * body["n"], response
        digest = chunks[0]["system_fingerprint"]
        self.completions.append(Completion(body, start, time.monotonic(), digest, samples))
        self.usages.append((tenant, body["model"], chunks[-1]["usage"]))

    def _foreign(self, body, tenant, picks):
        """Another tenant's adapter must get the answer of one that does not exist."""
        is_blend = picks.random() < 0.5

        def answer(name):
            fields = {"model": "base", "lora_weights": {name: 1}} if is_blend else {"model": name}
            response = post(self._server, body | fields, tenant)
            return response.status, response.text.replace(name, "NAME")

        foreign = answer(picks.choice([name for name in NAMES if name not in OWN[tenant]]))
        assert foreign[0] == 404 and foreign == answer("a200"), foreign

    def _bad(self, body, _, picks):
        fields, status, word = picks.choice([*BAD, (None, 400, "JSON")])
        sent = body | {"model": "base"} | fields if fields else b'{"a": '
        response = post(self._server, sent, CARELESS)
        assert response.status == status and word in response.text, (word, response)

    def _abandoned(self, body, _, picks):
        whole = message(body | {"max_tokens": 128}, CARELESS)
        moment = picks.choice(["sending", "waiting", "reading"])
        with connect(self._server) as connection:
            connection.sendall(whole[:-20] if moment == "sending" else whole)
            if moment == "reading" and body["stream"]:
                connection.recv(1)
            time.sleep(picks.expovariate(1))
