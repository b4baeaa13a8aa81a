"""One stream in process: the memory that loading takes, and decoding as a share of bandwidth."""

import argparse
import json
import statistics
import time
from itertools import pairwise

import roofline
from load import MODEL
from servers import resident_mb
from shape import model_folder

from multigraft import LLM, SamplingParams


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL, help="with 16-bit weights and a tied head")
    model = parser.parse_args().model
    weight_bytes = sum(path.stat().st_size for path in model_folder(model).glob("*.safetensors"))
    probes, start = roofline.probe(), time.perf_counter()
    with LLM(model) as llm:
        figures = {"load_s": round(time.perf_counter() - start, 1)}
        figures |= {"weights_mb": weight_bytes // 10**6, "peak_mb": resident_mb("self", "VmHWM")}
        params = SamplingParams(temperature=0, max_tokens=64, ignore_eos=True)
        times = [time.perf_counter() for _ in llm.stream([*range(1000, 1032)], params)]
    seconds = statistics.median(later - earlier for earlier, later in pairwise(times))
    bandwidth = roofline.Machine.best_of(probes + roofline.probe()).bandwidth
    figures |= {"tok_s": round(1 / seconds, 1), "GB_s": round(bandwidth / 1e9, 1)}
    print(json.dumps(figures | {"share": round(weight_bytes / seconds / bandwidth, 2)}))


if __name__ == "__main__":
    main()
