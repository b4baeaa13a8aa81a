"""What a seed draws: an engine's limits, adapters' versions, and requests."""

import sys
from dataclasses import dataclass, replace
from functools import cache

from multigraft.api.sampling_params import SamplingParams
from multigraft.backends.cache_size import CacheSize, CacheSizer
from multigraft.backends.interface import Sampling
from multigraft.core.config import SchedulerConfig
from multigraft.core.request import NO_TENANT, Request, SamplingRules, Tenant
from multigraft.engine.inputs import ProcessedRequest, RawRequest
from multigraft.model.cache import CacheLayout
from tests.simulation.model import NAN, RAISES, VOCAB
from tests.simulation.rules import BadWords, Grammar, ThinkingBudget

MAX_LENGTH = 16
AMPLE_VALUES = 1000
STOPS = frozenset(range(3))
_TENANTS = Tenant("a", 3.0), Tenant("b", 1.0), Tenant("c", 1.0)
# Whatever makes one position's `SampleSpec` differ from the next one's.
_RULES = {
    "plain": {},
    "penalty": {"sampling": Sampling(temperature=1.0, frequency_penalty=1.0)},
    "min_tokens": {"min_tokens": 3, "early_banned": tuple(range(25))},
    "bad words": {"bad_words": BadWords()},
    "grammar": {"constraint": Grammar()},
    "thinking": {"thinking_budget": ThinkingBudget()},
}


@dataclass(frozen=True)
class Setup:
    config: SchedulerConfig
    adapter_values: int  # the adapter budget
    max_cpu_loras: int | None
    speculator: str | None  # "adversary", "lookup" or "model"
    # The scheduler's constants, shrunk so that a short run reaches them.
    max_overtakes: int
    lookahead: int
    max_refusals: int
    max_unseated: int
    expected_growth: int
    snapshot_interval: int
    prompt_tail: int
    # The traffic. A rate is a chance in each tick, which is a step or a pause.
    tenants: tuple[Tenant, ...]
    priorities: tuple[int, ...]
    num_ticks: int
    arrival_rate: float
    fault_rate: float
    load_rate: float
    adapter_share: float
    longest: int  # output


def draw_setup(rng):
    block_size = rng.choice([1, 2, 4, 4])
    max_rows = rng.choice([1, 3, 5, 5, 8, 16, 64, 64])
    windows = rng.choice(
        [(0,), (0,), (0,), (1,), (3,), (6,), (0, 3), (0, 6), (0, 2, 5), (2, 5), ()]
    )
    size = draw_cache_size(rng, windows, block_size, max_rows, rng.random() < 0.45 or not windows)
    config = SchedulerConfig(
        block_size=block_size,
        cache_size=size,
        windows=windows,
        max_rows=max_rows,
        max_num_seqs=rng.choice([1, 2, 3, 4, 6, 64, 64]),
        break_even_context=rng.choice([4, 100]),
        max_loras=rng.choice([None, None, 1, 2]),
        max_chunk=rng.choice([None, None, 1, 3]),
        shares_cache=rng.random() < 0.8,
        runs_ahead=rng.random() < 0.5 and not size.num_slots,
    )
    return Setup(
        config,
        adapter_values=rng.choice([3, 4, 6, AMPLE_VALUES]),
        max_cpu_loras=rng.choice([None, None, None, 1, 2]),
        speculator=rng.choice([None] * 3 + ["adversary"] * 4 + ["lookup"] * 2 + ["model"]),
        max_overtakes=rng.choice([1, 1, 2, 3, 64]),
        lookahead=rng.choice([3, 512, 512]),
        max_refusals=rng.choice([1, 2, 8]),
        max_unseated=rng.choice([2, 512, 512]),
        expected_growth=rng.choice([1, 4]),
        snapshot_interval=rng.choice([2, 4, 8]),
        prompt_tail=rng.choice([0, 1, 2]),
        tenants=rng.choice([(NO_TENANT,), _TENANTS[:2], _TENANTS]),
        priorities=rng.choice([(0,), (0,), (0, 0, 1), (-1, 0, 5)]),
        num_ticks=rng.randint(8, 28),
        arrival_rate=rng.choice([0.2, 0.35, 0.5]),
        fault_rate=rng.choice([0, 0.05, 0.1, 0.2]),
        load_rate=rng.choice([0.15, 0.5, 1]),
        adapter_share=rng.choice([0.3, 0.8, 1]),
        longest=rng.choice([2, 5, 9, 12]),
    )


def draw_cache_size(rng, windows, block_size, max_rows, has_state):
    num_blocks = tuple(
        _least_blocks(window, block_size, max_rows) + rng.choice([0, 0, 0, 8, 80]) // block_size
        for window in windows
    )
    return CacheSize(num_blocks, rng.choice([2, 3, 5, 5, 8, 8, 20]) if has_state else 0)


@cache
def _least_blocks(window, block_size, max_rows):
    """The smallest table with which the engine would accept `MAX_LENGTH`."""
    sizer = CacheSizer(CacheLayout((window,), (1,), 0), 1, block_size, max_rows)
    return sizer.least_bytes(MAX_LENGTH) // block_size


def draw_blend(rng, setup, refs):
    """Like the input processor, allow only a blend that fits an empty engine."""
    if rng.random() > setup.adapter_share:
        return ()
    # Only at this limit can blends be too many for a step, so it gets more of them.
    if rng.random() < (0.4 if setup.config.max_loras == 2 else 0.75):
        return ((rng.choice([refs[0], *refs]), rng.choice([1.0, 1.0, 1.0, 0.5])),)
    first, second = rng.sample(refs, 2)
    fits = first.num_values + second.num_values <= setup.adapter_values
    if fits and 1 not in (setup.config.max_loras, setup.max_cpu_loras):
        return ((first, rng.choice([1.0, 0.5])), (second, 1.0))
    return ((first, 1.0),)


def draw_processed(rng, setup, refs, name, earlier, tenant):
    """A request may repeat an `earlier` one, whose answer is then a draft if the scope is equal."""
    scope = {
        "adapters": draw_blend(rng, setup, refs),
        "cache_salt": "salt" if rng.random() < 0.1 else None,
        "tenant": tenant,
        "priority": rng.choice(setup.priorities),
    }
    if setup.speculator and earlier and rng.random() < 0.3:
        model = rng.choice(earlier)
        request, params = model.request, model.params
        weaker = tuple((ref, strength / 2) for ref, strength in request.adapters)
        scope["adapters"] = rng.choice([request.adapters] * 4 + [weaker, scope["adapters"]])
    else:
        request, params = _draw_request(rng, setup)
    prompt, request = list(request.prompt), replace(request, **scope)
    return ProcessedRequest(
        RawRequest(name, prompt, params, None), request, params, None, None, prompt, 0.0
    )


def draw_kind(rng, processed):
    """The same request, perhaps for hidden states, and perhaps with its adapters activated."""
    request, params = processed.request, processed.params
    prompt = request.prompt
    if rng.random() < 0.4:
        prompt = (prompt + (8,) * rng.choice([0, 0, 4, MAX_LENGTH]))[:MAX_LENGTH]
        first = rng.choice([0, 0, len(prompt) - 1, rng.randrange(len(prompt))])
        params, rules = _options(1, None, None, "plain")
        request = replace(request, prompt=prompt, rules=rules, max_tokens=0, first_hidden=first)
    if rng.random() < 0.7:
        places = [*range(len(prompt)), len(prompt) - 1, sys.maxsize]
        request = replace(request, activations=tuple(rng.choices(places, k=len(request.adapters))))
    return replace(processed, request=request, params=params, prompt_token_ids=list(prompt))


def draw_evaluated(rng, processed):
    """The same request, perhaps transient, and perhaps for the logprobs of targets."""
    request, params = replace(processed.request, is_transient=rng.random() < 0.7), processed.params
    if request.max_tokens and rng.random() < 0.5:
        prompt = (request.prompt + (8,) * rng.choice([0, 4, MAX_LENGTH]))[:MAX_LENGTH]
        count = rng.choice([1, len(prompt), rng.randint(1, len(prompt))])
        params, rules = _options(1, None, None, "plain")
        request = replace(
            request,
            prompt=prompt,
            rules=replace(rules, num_prompt_logprobs=0),
            max_tokens=0,
            targets=tuple(rng.choices(range(VOCAB), k=count)),
        )
    return replace(processed, request=request, params=params, prompt_token_ids=[*request.prompt])


def _draw_request(rng, setup):
    # Few distinct tokens, so that prompts share prefixes, and blocks differ only by what precedes.
    prompt = [7] * rng.randrange(min(setup.longest, 8)) + rng.choices(
        [7, 8, 9], k=rng.randint(1, 4)
    )
    if rng.random() < setup.fault_rate / 2:
        prompt[rng.randrange(len(prompt))] = rng.choice([NAN, RAISES])
    n = 12 if rng.random() < 0.03 else rng.choice([1, 1, 1, 1, 1, 2, 3])
    kind = rng.choice(list(_RULES)) if rng.random() < 0.6 else "plain"
    params, rules = _options(
        n, rng.choice([None, None, 0]), rng.choice([None, None, None, 0]), kind
    )
    max_tokens = min(rng.randint(1, setup.longest if n < 12 else 2), MAX_LENGTH - len(prompt))
    request = Request(
        prompt=tuple(prompt), rules=rules, max_tokens=max_tokens, seed=rng.randrange(2)
    )
    return request, params


@cache
def _options(n, logprobs, prompt_logprobs, kind):
    params = SamplingParams(
        n=n, logprobs=logprobs, prompt_logprobs=prompt_logprobs, detokenize=False
    )
    rules = SamplingRules(
        sampling=Sampling(temperature=1.0),
        vocab_size=VOCAB,
        num_samples=n,
        stop_token_ids=STOPS,
        num_logprobs=-1 if logprobs is None else logprobs,
        num_prompt_logprobs=-1 if prompt_logprobs is None else prompt_logprobs,
    )
    return params, replace(rules, **_RULES[kind])
