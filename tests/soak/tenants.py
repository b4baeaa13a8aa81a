"""The tenants of the steady phase, and an operator who keeps rewriting their file."""

import json
import random
from collections import Counter, defaultdict

from tests.soak.folders import NAMES

GOOD, NOISY = ("first", "second"), "noisy"
# It sends the bad and the abandoned requests, so the others see every token of their bills.
CARELESS = "careless"
ADMIN = "admin"
OWN = {"first": NAMES[:95], "second": NAMES[95:190], NOISY: NAMES[192:195]}
_REWRITE_SECONDS = 2
# Each is the last line of a file that is otherwise sound.
_MISTAKES = (
    "\tlate: {keys: [late]}",
    "  late: {keys: [late], wieght: 2}",
    "  late: {keys: [late], weight: 0}",
    "  late: {keys: [first]}",
    "  late: {keys: [late], adapters: [*]}",
)


class TenantsFile:
    """A tenant's key is its name. Each version also gives the noisy tenant a key of its own."""

    def __init__(self, path):
        self.path, self.counts, self.faults = path, Counter(), []
        path.write_text(self._text("key-0", random.Random(0)))

    def churn(self, server, seed, over):
        picks, key = random.Random(seed), "key-0"
        while not over.wait(_REWRITE_SECONDS):
            new_key = f"key-{self.counts.total() + 1}"
            text, is_bad = self._text(new_key, picks), self.counts.total() % 2
            self.path.write_text(text + (picks.choice(_MISTAKES) if is_bad else ""))
            self.counts["bad" if is_bad else "good"] += 1
            key, revoked = (key, new_key) if is_bad else (new_key, key)
            listing, refusal = (
                server.http.get("/v1/models", headers={"Authorization": f"Bearer {each}"})
                for each in (key, revoked)
            )
            names = {card["id"] for card in listing.json().get("data", ())}
            if (names, refusal.status_code) != ({"base", *OWN[NOISY]}, 401):
                self.faults.append(f"{key} lists {names}, and {revoked} got {refusal.status_code}")

    def check(self, log):
        at_fault = f"line {len(self._text('', random.Random()).splitlines()) + 1}"
        num_logged = sum("--tenants" in line and at_fault in line for line in log.splitlines())
        good, bad = self.counts["good"], self.counts["bad"]
        text = (
            f"tenants' file: {good:,} good versions and {bad:,} bad, {num_logged:,} logged with "
            f"their line, {len(self.faults)} with the wrong keys or adapters"
        )
        is_sound = good and bad and num_logged == bad and not self.faults
        return "\n      ".join([text, *self.faults[:3]]), bool(is_sound)

    @staticmethod
    def _text(noisy_key, picks):
        tenants = {name: {"adapters": OWN[name], "weight": picks.randint(2, 4)} for name in GOOD}
        tenants[CARELESS] = {"adapters": ["*"]}
        tenants[ADMIN] = {"admin": True}
        tenants[NOISY] = {
            "keys": [NOISY, noisy_key],
            "adapters": OWN[NOISY],
            "max_concurrent_requests": picks.randint(2, 5),
        }
        lines = (
            f"  {name}: {json.dumps({'keys': [name]} | own)}\n" for name, own in tenants.items()
        )
        return "".join(["tenants:\n", *lines])


def check_bills(server, usages):
    """`usages` has the tenant, the model and the `usage` of each response that a client read."""
    seen = defaultdict(Counter)
    for tenant, model, usage in usages:
        counts = {
            "prompt": usage["prompt_tokens"],
            "cached": usage["prompt_tokens_details"]["cached_tokens"],
            "generation": usage["completion_tokens"],
        }
        for kind, count in counts.items():
            seen["tenant"][tenant, None, kind] += count
            seen["adapter"][tenant, model, kind] += count * (model != "base")
    for by, expected in seen.items():
        billed = Counter(
            {
                (sample.labels["tenant"], sample.labels.get("adapter"), kind): round(sample.value)
                for kind in ("prompt", "cached", "generation")
                for sample in server.samples(f"multigraft:{by}_{kind}_tokens_total")
                if sample.labels["tenant"] != CARELESS
            }
        )
        wrong = [
            f"{key}: billed {billed[key]}, seen {expected[key]}"
            for key in {*billed, *expected}
            if billed[key] != expected[key]
        ]
        text = f"bills by {by}: {billed.total():,} tokens, {len(wrong)} counters unlike the usage"
        yield "\n      ".join([text, *wrong[:3]]), billed.total() > 0 and not wrong
