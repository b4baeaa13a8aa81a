"""Mixed traffic at a steady load. Each check yields a figure, and whether it passes."""

import random
import statistics
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from pathlib import Path

from multigraft import LLM, SamplingParams
from tests.server.running import serving
from tests.soak.clients import MAX_MODEL_LEN, Clients
from tests.soak.folders import DELETED, MAX_LOADED, MAX_RANK, REWRITTEN
from tests.soak.noisy import NUM_NOISY_CLIENTS, Noisy
from tests.soak.tenants import ADMIN, TenantsFile, check_bills

NUM_CLIENTS = 64
CACHE_TOKENS = 1024
REPLAYS_A_MINUTE = 20
# How far the median of the last quarter may lie above that of the second.
GROWTH = {"memory (MB)": 16, "threads": 4, "file descriptors": 8}
_DRAIN_SECONDS = 30


def steady(folders, minutes, seed):
    shape = folders.shape
    token_bytes = shape.num_layers * 2 * shape.projections["k_proj"][1] * 2
    flags = ("--served-model-name", "base", "--device", "cpu", "--adapter-dir", folders.served)
    flags += (
        "--adapter-memory-bytes",
        MAX_LOADED * folders.adapter_bytes,
        "--max-lora-rank",
        MAX_RANK,
    )
    flags += ("--kv-cache-memory-bytes", CACHE_TOKENS * token_bytes)
    tenants = TenantsFile(folders.tenants_file)
    flags += ("--tenants", tenants.path)
    with serving(shape.model, *flags, "--max-model-len", MAX_MODEL_LEN) as server:
        server.http.headers["Authorization"] = f"Bearer {ADMIN}"
        clients, noisy = (kind(server, shape.config["vocab_size"]) for kind in (Clients, Noisy))
        jobs = [clients.run] * NUM_CLIENTS + [noisy.run] * NUM_NOISY_CLIENTS
        jobs += [folders.churn, partial(tenants.churn, server)]
        idle = _usage(server)
        usages = _drive(server, clients, jobs, minutes, seed)
        yield from _traffic(clients, folders)
        yield noisy.check()
        yield tenants.check(server.log.read_text())
        yield from check_bills(server, clients.usages + noisy.usages)
        yield from _flatness(usages)
        yield from _aftermath(server, idle)
    # The new engine reads copies of the adapters that were never touched.
    with LLM(shape.model, device="cpu", enable_prefix_caching=False) as llm:
        yield _freshness(llm, clients.completions, folders)
        yield _replay(llm, clients.completions, folders, round(REPLAYS_A_MINUTE * minutes), seed)


def _drive(server, clients, jobs, minutes, seed):
    over, usages, start = threading.Event(), [], time.monotonic()
    with ThreadPoolExecutor(len(jobs)) as pool:
        work = [pool.submit(job, f"{seed} {index}", over) for index, job in enumerate(jobs)]
        try:
            while (seconds := time.monotonic() - start) < 60 * minutes or len(usages) < 4:
                time.sleep(1)
                assert server.process.poll() is None, server.log.read_text()[-2000:]
                usages.append(_usage(server))
                if len(usages) % 60 == 0:
                    counts = f"{len(clients.kinds):,} requests, {len(clients.faults)} faults"
                    print(f"{seconds / 60:4.0f} min: {counts}, {usages[-1]}", flush=True)
        finally:
            over.set()
    for each in work:
        each.result()
    return usages


def _usage(server):
    home = Path(f"/proc/{server.process.pid}")
    kilobytes = int((home / "status").read_text().partition("VmRSS:")[2].split()[0])
    counts = (len([*(home / name).iterdir()]) for name in ("task", "fd"))
    return dict(zip(GROWTH, (round(kilobytes * 1.024e-3), *counts), strict=True))


def _traffic(clients, folders):
    kinds = Counter(clients.kinds)
    yield (
        f"requests: {len(clients.completions):,} served, {kinds['gone']:,} for a deleted folder, "
        f"{kinds['bad']:,} bad, {kinds['abandoned']:,} abandoned, "
        f"{kinds['foreign']:,} for another tenant's adapter",
        bool(clients.completions and kinds["bad"] and kinds["abandoned"] and kinds["foreign"]),
    )
    yield f"wrong outcomes: {len(clients.faults)}", not clients.faults
    num_used = len({completion.body["model"] for completion in clients.completions} - {"base"})
    yield (
        f"adapters: {num_used} used with room for {MAX_LOADED}, {folders.num_rewrites:,} rewrites, "
        f"{folders.num_deletions:,} deletions",
        num_used > MAX_LOADED and folders.num_rewrites > 0 and folders.num_deletions > 0,
    )


def _flatness(usages):
    quarter = len(usages) // 4
    for name, allowed in GROWTH.items():
        values = [usage[name] for usage in usages]
        early, late = map(statistics.median_low, (values[quarter : 2 * quarter], values[-quarter:]))
        text = f"{name}: {early} in the second quarter, {late} in the last, {max(values)} at most"
        yield text, late <= early + allowed


def _aftermath(server, idle):
    def left():
        gauges = ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc")
        held = {name: server.metric(f"vllm:{name}") for name in gauges}
        held["file descriptors"] = _usage(server)["file descriptors"] - idle["file descriptors"]
        return {name: value for name, value in held.items() if value > 0}

    deadline = time.monotonic() + _DRAIN_SECONDS
    while (held := left()) and time.monotonic() < deadline:
        time.sleep(0.5)
    yield f"held once the clients had gone: {held or 'nothing'}", not held
    preemptions = server.metric("vllm:num_preemptions_total")
    yield f"preemptions: {preemptions:,.0f}", preemptions > 0
    health = server.http.get("/health").status_code
    server.process.terminate()
    status, (_, *traces) = server.process.wait(60), server.log.read_text().split("Traceback")
    text = f"health {health}, exit status {status}, {len(traces)} tracebacks in the log"
    yield text + "".join(traces[:1])[:3000], (health, status, traces) == (200, 0, [])


def _freshness(llm, completions, folders):
    """Every request must get a version that was on disk while it ran, and never an older one."""

    @cache
    def digest(version):
        params = SamplingParams(max_tokens=1)
        return llm.generate([5], params, lora_request=version, use_tqdm=False)[0].adapter_digest

    def is_fresh(completion):
        versions = folders.versions(completion.body["model"], completion.start, completion.end)
        return completion.digest in map(digest, versions)

    fresh = [is_fresh(each) for each in completions if each.body["model"] in REWRITTEN + DELETED]
    text = f"completions from a changing folder's version on disk: {sum(fresh)} of {len(fresh)}"
    return text, bool(fresh) and all(fresh)


def _replay(llm, completions, folders, count, seed):
    """Run a sample of the requests again, one at a time."""
    chosen = random.Random(seed).sample(completions, min(count, len(completions)))
    wrong = [completion.body for completion in chosen if not _is_solo_run(llm, completion, folders)]
    text = f"completions with the tokens and logprobs of a solo run: {len(chosen) - len(wrong)}"
    text = "\n      ".join([f"{text} of {len(chosen)}", *map(str, wrong[:3])])
    return text, bool(chosen) and not wrong


def _is_solo_run(llm, completion, folders):
    body, name = completion.body, completion.body["model"]
    fields = {key: body[key] for key in body.keys() & SamplingParams.__annotations__}
    params = SamplingParams(**vars(llm.get_default_sampling_params()) | fields)
    for version in (
        [None] if name == "base" else folders.versions(name, completion.start, completion.end)
    ):
        [output] = llm.generate(body["prompt"], params, lora_request=version, use_tqdm=False)
        if output.adapter_digest == completion.digest:
            return completion.samples == {each.index: _scored(each) for each in output.outputs}
    return False


def _scored(sample):
    pairs = zip(sample.token_ids, sample.logprobs, strict=True)
    return [(token, position[token].logprob) for token, position in pairs]
