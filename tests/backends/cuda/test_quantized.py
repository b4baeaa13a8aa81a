"""Matrices that stay quantized on the device, against their dequantized values."""

from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
import torch

from multigraft.backends.cuda.device import Device
from multigraft.backends.cuda.kernels import card, experts, fp8
from multigraft.backends.cuda.quantized import matrix as quantized_matrix
from multigraft.backends.cuda.quantized.packing import stored_bytes
from multigraft.backends.cuda.quantized.rounding import rounded
from multigraft.backends.cuda.tp.quantized_cut import SomeInputs
from multigraft.backends.cuda.weights import Weights
from multigraft.backends.formats import MADE_AT_LOAD
from multigraft.model import operands
from multigraft.model.operands import Buffer, Weight
from multigraft.model.ops import Embed, Routing
from multigraft.model.quantized.bitsandbytes_values import TABLES
from multigraft.model.quantized.values import Format
from tests.backends.cuda.targets import DTYPES, PLACE
from tests.backends.quantized_values import E2M1, FORMATS, InMemory, random_values
from tests.backends.rig import assert_close

KINDS = FORMATS | {
    "NF4": Format(4, 64, "float32", table=tuple(TABLES["nf4"].tolist())),
    "MXFP4": Format(4, 32, "bfloat16", table=tuple(2 * level for level in E2M1)),
}
W8A8 = replace(FORMATS["FP8 by row"], has_fp8_inputs=True)


@pytest.fixture(params=[name for name in DTYPES if name != "float32"])
def device(request):
    return Device(PLACE, getattr(torch, request.param))


@pytest.fixture
def turing(monkeypatch):
    """A T4's kernels, on any card. It comes before `device` in a test's arguments."""
    monkeypatch.setattr(card, "capability", lambda _: (7, 5))


def values_of(name, shape, seed=0, shuffled=False):
    return random_values(KINDS[name], shape, seed, shuffled)


def in_memory(values):
    return InMemory(None, "", values.codes.shape, values.format, values)


def dense(part):
    return part if isinstance(part, np.ndarray) else part.dequantize()


def load(device, *by_expert):
    """A part is `Quantized`, or floats."""
    parts = {
        (i, j): (Weight(f"{i}.{j}", dense(part).shape), part)
        for i, own in enumerate(by_expert)
        for j, part in enumerate(own)
    }
    given = dict(parts.values())
    tensors = {w: in_memory(p) for w, p in given.items() if not isinstance(p, np.ndarray)}
    formats = {weight: tensor.format for weight, tensor in tensors.items()}
    weights = Weights(device, lambda weight: dense(given[weight]), formats, tensors)
    return weights.matrix(
        [[parts[i, j][0] for j in range(len(e))] for i, e in enumerate(by_expert)]
    )


def noise(device, *shape, dtype=None):
    return device.tensor(np.random.default_rng(shape).normal(size=shape), dtype)


def host(tensor):
    return tensor.double().cpu().numpy()


def assert_product(device, found, expected):
    """Rounding to 16 bits moves each weight, and the result, by up to half of `eps`."""
    assert_close(host(found), expected, 2 * torch.finfo(device.dtype).eps)


def check_linear(device, parts, *row_counts):
    matrix, weight = load(device, parts), np.vstack([dense(part) for part in parts])
    bias = noise(device, len(weight))
    for count in row_counts:
        x, biases = noise(device, count, weight.shape[1]), matrix.split_biases(bias)
        assert_product(device, matrix.linear(x, biases), host(x) @ weight.T + host(bias))
    matrix.linear_float32(x, biases, y := device.empty(count, len(weight), dtype=torch.float32))
    assert_product(device, y, host(x) @ weight.T + host(bias))
    return matrix


@pytest.mark.parametrize("name", KINDS)
def test_each_format(device, name):
    values = values_of(name, (21, 545 if name == "Q5_K" else 290))
    matrix, x = load(device, [values]), noise(device, 3, values.codes.shape[1])
    assert_product(device, matrix.linear(x, [None]), host(x) @ values.dequantize().T)
    rows = matrix.segments[0][device.tensor(np.array([20, 0, 7]), torch.int32)]
    # NF4's levels are held in 16 bits.
    assert_close(host(rows), values.dequantize()[[20, 0, 7]], 2e-4 if name == "NF4" else 1e-6)


def test_splits_of_the_inputs_and_each_number_of_rows(device):
    check_linear(device, [values_of("AWQ", (19, 1100))], 1, 257, 65)


def test_parts_of_other_formats_and_orders_take_their_own_gemm(device):
    shuffled = values_of("Q4_0", (9, 100), shuffled=True)
    parts = [shuffled, shuffled.take(slice(3)), values_of("Q4_0", (5, 100), 1, shuffled=True)]
    parts += [values_of("Q6_K", (7, 100)), values_of("Q8_0", (4, 100)).dequantize()]
    matrix = check_linear(device, parts, 2, 257)
    assert [len(each) for each in matrix.segments] == [12, 5, 7, 4]
    rows = matrix.segments[0][device.tensor(np.arange(9), torch.int64)]
    np.testing.assert_array_equal(host(rows), shuffled.dequantize())


def test_a_large_matrix_is_read_and_dequantized_in_parts(device, monkeypatch):
    monkeypatch.setattr(operands, "_PART_VALUES", 1)
    monkeypatch.setattr(quantized_matrix, "_SCRATCH_VALUES", 1)
    check_linear(device, [values_of("Q4_K", (150, 40))], 2, 257)


def test_a_card_without_tensor_cores(turing, device):
    check_linear(device, [values_of("Q4_K", (19, 300))], 2, 9)
    for num_rows in (1, 5):
        check_experts(device, [[values_of("AWQ", (9, 40), i, True)] for i in range(2)], num_rows)


def check_experts(device, by_expert, num_rows):
    matrix, count = load(device, *by_expert), len(by_expert)
    stacked = np.stack([np.vstack([dense(part) for part in parts]) for parts in by_expert])
    logits = noise(device, num_rows, count, dtype=torch.float32)
    routes = experts.route(Routing(2), logits, None, None)
    chosen = logits.topk(2).indices.flatten().cpu().numpy()
    biases = noise(device, count, matrix.width, dtype=torch.float32)
    for repeats in (2, 1):  # The first GEMM has inputs for each row, and the second for each pair.
        x = noise(device, 2 * num_rows // repeats, stacked.shape[2])
        expected = np.einsum("pi,poi->po", host(x).repeat(repeats, 0), stacked[chosen])
        found = matrix.grouped_gemm(x, matrix.split_biases(biases.flatten()), routes)
        assert_product(device, found, expected + host(biases)[chosen])
    return matrix


def test_experts_have_their_own_factors_and_orders(device):
    def nvfp4(seed):
        table = tuple(0.3 * (seed + 1) * level for level in E2M1)
        return random_values(replace(FORMATS["NVFP4"], table=table), (10, 48), seed)

    by_expert = [[nvfp4(i), nvfp4(i + 3), values_of("AWQ", (7, 48), i, i > 0)] for i in range(3)]
    matrix = check_experts(device, by_expert, 2)
    assert not any(torch.is_tensor(each) for each in matrix.segments)
    check_experts(device, [[values_of("MXFP4", (9, 40), i)] for i in range(2)], 70)


def test_experts_that_differ_in_format_are_held_as_floats(device):
    check_experts(device, [[values_of(name, (9, 40))] for name in ("Q4_0", "Q8_0")], 1)


@pytest.mark.parametrize("name", ["Q4_K", "Q6_K", "AWQ", "4 bits by 96", "8 bits by row"])
@pytest.mark.parametrize("shuffled", [False, True])
def test_a_rank_keeps_the_values_of_its_inputs(name, shuffled):
    values = values_of(name, (3, 1000), shuffled=shuffled)
    for start, stop in [(0, 333), (333, 768), (768, 1000)]:
        cut = SomeInputs(None, "", (3, stop - start), values.format, in_memory(values), start)
        found = cut.read_quantized(range(3))
        padding = found.codes.shape[1] - (stop - start)
        assert padding < (16 * values.scales.shape[1] if shuffled else 128)
        np.testing.assert_array_equal(
            found.dequantize()[:, : stop - start], values.dequantize()[:, start:stop]
        )


@pytest.mark.parametrize(
    ("name", "file_bits"),
    [
        *{"Q4_K": 4.5, "Q5_K": 5.5, "Q6_K": 6.5625, "Q8_0": 8.5, "IQ4_XS": 4.25}.items(),
        *{"NF4": 4.127, "MXFP4": 4.25, "NVFP4": 4.5, "AWQ": 4.156, "FP8 by 128": 8}.items(),
    ],
)
def test_a_matrix_is_little_larger_than_in_its_file(device, name, file_bits):
    values, weight = values_of(name, (64, 2048)), Weight("tokens", (64, 2048))
    [segment] = load(device, [values]).segments
    held = sum(each.nbytes for each in segment._packed if torch.is_tensor(each))
    assert 1 <= 8 * held / values.codes.size / file_bits < 1.12
    planned = stored_bytes(
        (Embed(Buffer("x", 2048), weight),), None, 2, {weight: in_memory(values)}
    )
    assert held == pytest.approx(planned, rel=0.01)


def test_a_nan_among_fp8_weights_is_noticed(device):
    values = values_of("FP8 by 128", (4, 40))
    values.codes[3, 9] = 0xFF
    y = load(device, [values]).linear(noise(device, 1, 40), [None])
    assert y.isfinite().tolist() == [[True, True, True, False]]


def test_activations_round_to_fp8_as_in_pytorch(device):
    sizes = np.arange(127, dtype=np.uint8).view(ml_dtypes.float8_e4m3fn).astype(np.float32)
    ties = (sizes[1:] + sizes[:-1]) / 2
    row = np.hstack([sizes, -ties, ties * 1.02, ties * 0.98])
    x = device.tensor(np.stack([row, -8 * row, 0 * row]))
    codes, scales = fp8.quantize_rows(x, 512)
    np.testing.assert_allclose(host(scales[:2, 0]), [1, 8], rtol=1e-6)
    expected = (x.float() / scales).cpu().to(torch.float8_e4m3fn)
    np.testing.assert_array_equal(host(codes.cpu()), np.pad(host(expected), ((0, 0), (0, 7))))


def scaled_mm_on_cpu(a, b, *scales, out_dtype, real=torch._scaled_mm):
    """PyTorch 2.11 has no scales by row on a CPU. Meta tensors are checked by CUDA's rules."""
    real(*(each.to("meta") for each in (a, b, *scales)), out_dtype=out_dtype)
    return (a.float() @ b.float() * scales[0] * scales[1]).to(out_dtype)


def test_fp8_activations_are_used_where_the_checkpoint_and_the_card_have_them(device, monkeypatch):
    if not device.is_gpu:
        monkeypatch.setattr(torch, "_scaled_mm", scaled_mm_on_cpu)
    values = random_values(W8A8, (32, 200), 0)
    matrix, x, bias = load(device, [values]), noise(device, 4, 200), noise(device, 32)
    x[1, 5], x[3, 7] = 1000, torch.nan
    seen = x.float().cpu()
    if device.capability >= (8, 9):
        scales = seen.abs().amax(1, keepdim=True) / 448
        seen = (seen * (1 / scales)).to(torch.float8_e4m3fn).float() * scales
    y = matrix.linear(x, [bias])
    # Tensor cores add FP8 products in about 14 bits.
    assert_close(host(y[:3]), host(seen[:3]) @ values.dequantize().T + host(bias), 2**-7)
    assert not y[3].isfinite().any()
    check_linear(device, [values.take(slice(9))], 2)
    check_linear(device, [values_of("FP8 by row", (32, 200))], 2)


@pytest.mark.parametrize(("name", "error"), [("int8", 0.006), ("int4", 0.083)])
def test_rounding_at_load(name, error):
    """Scaling by the extreme alone, as Q4_0 does, has an error of 0.086."""
    values = np.random.default_rng(0).normal(size=(64, 1000)).astype(np.float32)
    values[0], values[-2, 40], values[-1, 40] = 0, np.inf, np.nan
    found = rounded(torch.tensor(values, device=PLACE), MADE_AT_LOAD[name]).dequantize()
    assert np.linalg.norm((found - values)[:-2]) < error * np.linalg.norm(values[:-2])
    assert np.isnan(found[-2:, 40]).all()
