"""The least time in which a GPU can run a Llama, from its measured bandwidth and matrix peak."""

import statistics
import time
from dataclasses import dataclass

import torch

from harness.sparse_llama import Llama, num_values


def probe(device: torch.device, dtype: torch.dtype, size: int) -> tuple[float, float]:
    """Bytes/s, by the faster of a copy and a sum, and FLOP/s of a GEMM of this size."""

    def seconds(function, calls: int = 8) -> float:
        ends = []
        for _ in range(6):  # The first round is the warm-up.
            for _ in range(calls):
                result = function()
            result.ravel()[0].item()  # waits for the device
            ends.append(time.perf_counter())
        return statistics.median(map(float.__sub__, ends[1:], ends)) / calls

    source, copy = torch.randn(2, 4 * size**2, device=device)
    least = min(seconds(lambda: copy.copy_(source)) / 2, seconds(source.sum))
    a, b = torch.randn(2, size, size, dtype=dtype, device=device)
    return source.nbytes / least, 2 * size**3 / seconds(lambda: a @ b.T, calls=2)


@dataclass(frozen=True)
class Limit:
    llama: Llama
    bandwidth: float
    peak: float

    def step_seconds(self, streams: int, context: float, adapted: bool) -> float:
        """Of a decode step in which, if `adapted`, each stream has an adapter of its own."""
        llama = self.llama
        shared = num_values(llama.linears) + llama.vocab * llama.hidden
        own, cached = adapted * num_values(llama.adapter_weights), 2 * context * llama.layers
        num_bytes = 2 * (shared + streams * (own + cached * llama.kv_width))
        flops = 2 * streams * (shared + own + cached * llama.hidden)
        return max(num_bytes / self.bandwidth, flops / self.peak)

    def prompt_seconds(self, length: int, adapted: bool) -> float:
        """In the last layer, only a prompt's last token goes on past attention."""
        llama = self.llama
        body = num_values(llama.linears) + adapted * num_values(llama.adapter_weights)
        tail = llama.hidden * (llama.hidden + 3 * llama.inner)
        attention = llama.layers * llama.hidden * length**2
        products = length * (body - tail) + tail + llama.vocab * llama.hidden + attention
        return 2 * products / self.peak
