"""Time SmolVLM's first token about a picture against transformers, its caches, and towers alone.

The part `first-token` needs torch.
"""

import argparse
import base64
import io
import json
import statistics
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
from harness import load
from harness.make_adapters import ensure_adapters
from harness.pauses import longest_pause
from harness.real_shapes import TOWERS
from harness.roofline import Machine, probe
from harness.servers import SERVE, counters, server
from harness.shape import Shape
from harness.towers import TimedTower
from PIL import Image

from multigraft.api.engine_config import EngineConfig
from multigraft.backends.choose import make_backend
from multigraft.model.configured import open_configured
from multigraft.model.files.hub import Hub

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
PATCHES_A_SIDE = 32
PHOTO_SIZE = 1280, 960  # which the processor cuts into 13 crops by default
SETTINGS = {"one crop": {"do_image_splitting": False}, "default": {}}
QUESTION = "What is in this picture?"
ADAPTERS = replace(load.WORKLOADS["mixed"], adapters=20)  # on the language model alone
MAX_GAP = 0.25  # in the best logprob, between two engines that both round to bf16
SETTLE_SECONDS = 0.3  # for the other engine's threads to stop spinning


def new_photo() -> bytes:
    """A JPEG of smooth random colours, which no cache has seen."""
    colours = np.random.default_rng().integers(0, 256, (24, 32, 3), np.uint8)
    Image.fromarray(colours).resize(PHOTO_SIZE).save(file := io.BytesIO(), "JPEG")
    return file.getvalue()


def ask(
    port: int, photo: bytes, question: str, options: dict, model: str = "base"
) -> tuple[int, float]:
    """Ask for one token. Return the prompt's length, and the best logprob."""
    url = f"data:image/jpeg;base64,{base64.b64encode(photo).decode()}"
    content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": question}]
    body = {"model": model, "messages": [{"role": "user", "content": content}]}
    body |= {"max_tokens": 1, "temperature": 0, "logprobs": True, "mm_processor_kwargs": options}
    with load.post(port, body, "chat/completions") as response:
        answer = json.load(response)
    [token] = answer["choices"][0]["logprobs"]["content"]
    return answer["usage"]["prompt_tokens"], token["logprob"]


def timed(call: Callable, *arguments: object) -> tuple[float, object]:
    time.sleep(SETTLE_SECONDS)
    start = time.perf_counter()
    result = call(*arguments)
    return time.perf_counter() - start, result


def time_first_token(port: int, options: dict, rounds: int) -> dict:
    from harness.vision_peer import ATTENTIONS, VisionPeer

    peer, tuned = VisionPeer(MODEL), {}
    peer.first_token(new_photo(), QUESTION, SETTINGS["one crop"])
    for attention in ATTENTIONS:
        peer.model.set_attn_implementation(attention)
        tuned[attention], _ = timed(peer.first_token, new_photo(), QUESTION, options)
    peer.model.set_attn_implementation(best := min(tuned, key=tuned.__getitem__))
    runs = {"multigraft": partial(ask, port), "transformers": peer.first_token}
    seconds, gap = {name: [] for name in runs}, 0.0
    for number in range(rounds):
        photo, answers = new_photo(), []
        # The order turns, because the machine's speed drifts.
        for name in [*runs][:: -1 if number % 2 else 1]:
            took, answer = timed(runs[name], photo, QUESTION, options)
            seconds[name].append(took)
            answers.append(answer)
        lengths, logprobs = zip(*answers, strict=True)
        if len({*lengths}) > 1 or not (gap := max(np.ptp(logprobs), gap)) <= MAX_GAP:
            raise SystemExit(f"the prompts' lengths or the best logprobs differ: {answers}")
    ratios = np.divide(seconds["transformers"], seconds["multigraft"]).round(2).tolist()
    return {
        "prompt_tokens": lengths[0],
        "seconds": {name: round(statistics.median(each), 3) for name, each in seconds.items()},
        "ratio": statistics.median(ratios),
        "ratios": ratios,
        "logprob_gap": round(float(gap), 3),
        "transformers_best": best,
        "transformers_s": {name: round(each, 3) for name, each in tuned.items()},
    }


def time_caches(port: int, options: dict) -> dict:
    """One picture's first question, its second, and one from each adapter in turn."""

    def cost(photo: bytes, question: str, models: list[str]) -> dict:
        before = counters(port)["multigraft:encoded_crops"]
        seconds = [timed(ask, port, photo, question, options, model)[0] for model in models]
        crops = counters(port)["multigraft:encoded_crops"] - before
        return {"seconds": round(sum(seconds), 3), "crops_encoded": int(crops)}

    photo = new_photo()
    adapters = [f"{ADAPTERS.adapter_prefix}{index}" for index in range(ADAPTERS.adapters)]
    return {
        "first_question": cost(photo, QUESTION, ["base"]),
        "second_question": cost(photo, "Which colour is the commonest?", ["base"]),
        "twenty_adapters": cost(new_photo(), QUESTION, adapters),
        "longest_pause_s": longest_pause(port, partial(ask, port, new_photo(), QUESTION, options)),
    }


def time_towers(rounds: int) -> list[dict]:
    """SmolVLM's own tower, and the other families' shapes with random weights."""
    config = EngineConfig(MODEL, device="cpu")
    model = open_configured(config, Hub())
    backend, probes, speeds = make_backend(model, config, 256), probe(), {}
    for name in "smolvlm", *TOWERS:
        if name in TOWERS:
            tower = TimedTower.of_shape(backend, name)
        else:
            tower = TimedTower(backend, model.vision.tower, model.read, PATCHES_A_SIDE)
        tower.speed(False)
        pairs = [(tower.speed(False), tower.speed(True)) for _ in range(rounds)]
        speeds[name] = dict(zip(("base", "adapted"), np.median(pairs, axis=0), strict=True))
    peak = Machine.best_of(probes + probe()).float_peak
    return [
        {
            "tower": name,
            "gflop_s": {kind: round(speed / 1e9) for kind, speed in each.items()},
            "share_of_peak": {kind: round(speed / peak, 3) for kind, speed in each.items()},
            "peak_gflop_s": round(peak / 1e9),
        }
        for name, each in speeds.items()
    ]


def main() -> None:
    parts = ["towers", "first-token", "caches"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeat", type=int, default=5, help="rounds to take the median of")
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--settings", nargs="+", choices=SETTINGS, default=[*SETTINGS])
    args = parser.parse_args()
    for row in time_towers(args.repeat) if "towers" in args.parts else ():
        print(json.dumps(row), flush=True)
    measures = {"first-token": partial(time_first_token, rounds=args.repeat), "caches": time_caches}
    if not (chosen := [part for part in args.parts if part in measures]):
        return
    folder = ensure_adapters(Shape.of(MODEL), ADAPTERS)
    with server([*SERVE, MODEL, "--adapter-dir", folder]) as (port, _):
        first = partial(ask, port, new_photo(), QUESTION, SETTINGS["one crop"])
        start, pause = time.perf_counter(), longest_pause(port, first)
        row = {"seconds": round(time.perf_counter() - start, 2), "longest_pause_s": pause}
        print(json.dumps({"part": "loading the tower"} | row), flush=True)
        for part in chosen:
            for name in args.settings:
                row = measures[part](port, SETTINGS[name])
                print(json.dumps({"part": part, "setting": name} | row), flush=True)


if __name__ == "__main__":
    main()
