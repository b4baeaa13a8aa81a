"""Print the seconds that a step of `examples/grpo.py` takes with multigraft and with TRL's sampler.

Each sampler runs beside a trainer in float32 and one in bfloat16, since the faster dtype depends on
the CPU. The four take turns, a step at a time, and the first round is a warm-up.
"""

import argparse
import json
import runpy
import statistics
import sys
import time
from contextlib import redirect_stdout
from functools import partial
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory

from transformers import TrainerCallback

from multigraft import LLM

EXAMPLE = runpy.run_path(str(Path(__file__).parents[1] / "examples/grpo.py"))


class Timer(TrainerCallback):
    """A step samples, scores, runs forward and backward, and updates the weights."""

    def __init__(self) -> None:
        self.seconds: list[float] = []

    def on_step_begin(self, *_: object, **__: object) -> None:
        self._start = time.perf_counter()

    def on_step_end(self, *_: object, **__: object) -> None:
        self.seconds.append(time.perf_counter() - self._start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=EXAMPLE["BASE_MODEL"])
    parser.add_argument("--samples", type=int, default=8, help="in a step; a multiple of 4")
    parser.add_argument("--tokens", type=int, default=48, help="the most in a sample")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()

    with LLM(arguments.model, seed=0) as llm, TemporaryDirectory() as folder:
        samplers, runs = {"multigraft": partial(EXAMPLE["rollout"], llm), "trl": None}, {}
        for dtype, sampler in product(("float32", "bfloat16"), samplers):
            trainer = EXAMPLE["make_trainer"](
                arguments.model,
                samplers[sampler],
                folder,
                model_init_kwargs={"dtype": dtype},
                per_device_train_batch_size=arguments.samples,
                max_completion_length=arguments.tokens,
                learning_rate=1e-6,  # so that the samples' lengths do not drift apart
                max_steps=1,
                disable_tqdm=True,
            )
            trainer.add_callback(timer := Timer())
            runs[sampler, dtype] = trainer, timer
        with redirect_stdout(sys.stderr):
            for _, (trainer, _) in product(range(1 + arguments.rounds), runs.values()):
                trainer.train()

    for (sampler, dtype), (trainer, timer) in runs.items():
        seconds = [round(each, 2) for each in timer.seconds[1:]]
        row = {"sampler": sampler, "trainer_dtype": dtype, "step_s": statistics.median(seconds)}
        length = trainer.state.log_history[-1]["completions/mean_length"]
        print(json.dumps(row | {"steps_s": seconds, "mean_tokens": length}))


if __name__ == "__main__":
    main()
