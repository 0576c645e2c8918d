"""The Triton kernels of the codec and of prefill against their definitions: on a GPU, or else interpreted."""

import math

import pytest
import torch
from support import assert_within

from framekiln.kernels import convolution
from framekiln.kernels.attention import causal
from framekiln.kernels.gpus import ARCHITECTURES, TILES
from framekiln.kernels.linear import matvec
from framekiln.kernels.linear.operands import Operands, Weight, quantise

pytest.importorskip("triton")

from framekiln.kernels.attention import rows_triton
from framekiln.kernels.linear import (
    convolution_triton,
    matmul_half_triton,
    matmul_invariant_triton,
    matvec_batch_triton,
)

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
BFLOAT16 = {"atol": 2**-5, "rtol": 2**-5}  # the definition rounds a gate, its up projection and their product
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::DeprecationWarning")


@pytest.fixture(autouse=True)
def seeded_and_interpreted(monkeypatch):
    torch.manual_seed(0)
    if DEVICE == "cpu":  # torch 2.11 refuses to wrap an interpreted kernel
        for module in (
            convolution_triton,
            matmul_invariant_triton,
            matmul_half_triton,
            matvec_batch_triton,
            rows_triton,
        ):
            monkeypatch.setattr(module, "wrap_triton", lambda kernel: kernel)
        for name, gpu in ARCHITECTURES.items():  # so that a few rows take several turns, and reach each size of tile
            monkeypatch.setitem(ARCHITECTURES, name, gpu._replace(multiprocessors=2))
        monkeypatch.setattr(matmul_invariant_triton, "_FEW", 4096)


def random(*shape):
    return torch.randn(shape).to(DEVICE)


@pytest.mark.parametrize(
    ("rows", "n", "k", "norm", "rest", "activation"),
    [
        (1, 5, 7, False, False, "none"),
        (35, 70, 130, True, False, "gelu"),
        (3, 65, 1100, False, True, "none"),
        (70, 70, 700, True, True, "gelu"),
        (300, 900, 50, False, True, "none"),
    ],
)
def test_matmul(rows, n, k, norm, rest, activation):
    norms, bias = (random(k), random(k)) if norm else (None, None), random(n) if rest else None
    x = random(rows, k)
    weight = Weight(random(n, k) / k**0.5)
    operands = Operands(x, weight, bias, *norms, random(rows, n) if rest else None, 1e-5, activation)
    wanted = matvec.matvec(operands, product=lambda x, w, _: (x.double() @ w.double().T).float())
    assert_within(matmul_invariant_triton.matmul(operands), wanted, 1e-5)


@pytest.mark.gpu
def test_a_row_is_exact_and_the_same_among_any_number_of_others():
    x, weight = random(2048, 3072), random(768, 3072) / 3072**0.5
    assert_within(
        matmul_invariant_triton.matmul(Operands(x, Weight(weight))), (x.double() @ weight.double().T).float(), 1e-5
    )
    whole = matmul_invariant_triton.matmul(Operands(x, Weight(weight), activation="gelu"))
    for rows in (1, 2, 16, 40, 100, 300, 1000):
        some = Operands(x[-rows:], Weight(weight), activation="gelu")
        assert torch.equal(matmul_invariant_triton.matmul(some), whole[-rows:])


@pytest.mark.parametrize(
    ("n", "k", "norm", "rest", "activation", "int8"),
    [
        (5, 7, None, False, "none", False),
        (70, 130, "layer", False, "gelu", False),
        (130, 72, "rms", False, "swiglu", False),
        (65, 200, None, True, "none", False),
        (40, 96, "rms", True, "swiglu", True),
    ],
)
@pytest.mark.parametrize(
    ("elements", "tiles"), [(0, None), (2**30, None), (0, "sm_75")], ids=["small programs", "large programs", "Turing"]
)
def test_half_precision_matmul(monkeypatch, n, k, norm, rest, activation, int8, elements, tiles):
    if tiles:
        monkeypatch.setenv(TILES, tiles)
    tile = matmul_half_triton.tiling(elements, torch.device(DEVICE))
    monkeypatch.setattr(matmul_half_triton, "tiling", lambda *_: tile._replace(programs=3))
    rows = 128
    stored = 2 * n if activation == "swiglu" else n
    values = random(stored, k) / k**0.5
    weight = quantise(values, torch.float16) if int8 else Weight(values.half())
    norms = (random(k) if norm else None, random(k) if norm == "layer" else None)
    residual = random(rows, n) if rest and activation == "none" else None
    operands = Operands(random(rows, k), weight, random(stored) if rest else None, *norms, residual, 1e-5, activation)
    wanted = matvec.matvec(operands, product=lambda x, w, _: (x.half().double() @ w.double().T).float())
    for count in (3, 50, rows):
        some = operands._replace(x=operands.x[:count], residual=None if residual is None else residual[:count])
        torch.testing.assert_close(matmul_half_triton.matmul(some).float(), wanted[:count], atol=2e-3, rtol=2e-3)


@pytest.mark.parametrize("tiles", ["", "sm_75"], ids=["own", "Turing"])
@pytest.mark.parametrize(
    ("rows", "n", "width", "taps", "dilation"),
    [(1, 5, 3, 1, 1), (9, 1, 96, 7, 1), (4, 200, 72, 2, 1), (70, 96, 96, 7, 3), (32, 128, 128, 7, 9)],
)
def test_half_precision_convolution(monkeypatch, rows, n, width, taps, dilation, tiles):
    """Three sequences of `rows`, each after its history. On a GPU, the last gives the same bits alone."""
    monkeypatch.setenv(TILES, tiles)
    history = (taps - 1) * dilation
    signals = random(3, history + rows, width)
    weight = (random(n, taps, width) / (taps * width) ** 0.5).half()
    bias = random(n)
    places = torch.arange(3 * (history + rows), device=DEVICE).view(3, -1)[:, history:].flatten()
    lags = torch.arange(taps - 1, -1, -1, device=DEVICE) * dilation
    padded = convolution.Padded(signals.flatten(0, 1), places, lags)
    found = convolution_triton.half_or_taps(padded, weight, bias, None)
    factors = (signals.half().double().mT, weight.double().mT)
    wanted = torch.nn.functional.conv1d(*factors, bias.double(), dilation=dilation)
    assert_within(found, wanted.mT.flatten(0, 1).float(), 1e-4)
    if DEVICE == "cuda":  # the interpreter's products are numpy's, whose sums depend on a row's place
        alone = convolution_triton.half_or_taps(padded._replace(places=places[-rows:].clone()), weight, bias, None)
        assert torch.equal(alone, found[-rows:])


@pytest.mark.gpu
@pytest.mark.parametrize(("n", "k", "activation"), [(768, 3072, "gelu"), (6144, 2048, "swiglu")])
def test_a_half_precision_row_is_the_same_among_any_number_of_others(n, k, activation):
    x = random(2048, k).bfloat16()
    weight = Weight((random(n, k) / k**0.5).bfloat16())
    whole = matmul_half_triton.matmul(Operands(x, weight, activation=activation))
    torch.testing.assert_close(whole.float(), matvec.matvec(Operands(x, weight, activation=activation)), **BFLOAT16)
    for rows in (2, 16, 40, 100, 130, 300, 1000):
        assert torch.equal(matmul_half_triton.matmul(Operands(x[-rows:], weight, activation=activation)), whole[-rows:])


def poisoned_caches(places, groups, capacity, size, dtype):
    """Whatever has not been written is NaN."""
    caches = [torch.full((3, groups, capacity, size), math.nan, dtype=dtype, device=DEVICE) for _ in "kv"]
    for cache in caches:
        for slot, position in dict(reversed(places)).items():
            cache[slot, :, :position] = random(groups, min(position, capacity), size)
    return caches


BOUNDS = {torch.float32: 2e-5, torch.float16: 4e-3}


@pytest.mark.parametrize("dtype", BOUNDS, ids=str)
@pytest.mark.parametrize(
    ("heads", "size", "rate", "frames", "window", "places"),
    [
        (2, 8, 1, 1, 5, [(1, 0)]),
        (3, 12, 2, 1, 9, [(2, 10), (2, 11), (0, 2), (2, 12), (2, 12)]),
        (1, 64, 1, 37, 150, [(1, 500), (0, 0)]),
        (1, 16, 30, 3, 3, [(0, 7)]),
        (1, 16, 24, 1, 70, [(1, 4), (0, 5), (0, 6), (0, 7), (2, 8)]),
    ],
)
def test_attention_over_rings(heads, size, rate, frames, window, places, dtype):
    rows = rate * frames
    capacity = window - 1 + 3 * rows
    slots, positions = torch.tensor(places, device=DEVICE).T.contiguous()
    caches = poisoned_caches([(slot, rate * frame) for slot, frame in places], heads, capacity, size, dtype)
    copies = [cache.clone() for cache in caches]
    new = {place: random(rows, 3 * heads * size) for place in places}
    qkv = torch.cat([new[place] for place in places])
    rest = (slots.clone(), positions.clone(), random(size // 2).abs() / 10, None, None, 0.0)
    clock = torch.tensor([rate, window], device=DEVICE)

    wanted = causal.attend_ring(qkv, *copies, *rest, clock=clock)
    assert_within(rows_triton.attend_rows(qkv, *caches, *rest, clock=clock).float(), wanted, BOUNDS[dtype])
    torch.testing.assert_close(caches, copies, atol=BOUNDS[dtype], rtol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", BOUNDS, ids=str)
@pytest.mark.parametrize(
    ("heads", "groups", "size", "rows", "rope", "norm", "places"),
    [
        (4, 2, 16, 70, True, True, [(1, 30)]),
        (3, 3, 12, 1, False, False, [(2, 0)]),
        (2, 1, 32, 16, True, True, [(0, 48), *((1, at) for at in range(0, 96, 16)), (1, 80)]),
        (6, 2, 16, 16, True, False, [(1, 0), (1, 16), (1, 32)]),
    ],
)
def test_attention_of_packed_prompts(heads, groups, size, rows, rope, norm, places, dtype):
    slots, positions = torch.tensor(places, device=DEVICE).T.contiguous()
    caches = poisoned_caches(places, groups, 128, size, dtype)
    copies = [cache.clone() for cache in caches]
    new = {place: random(rows, (heads + 2 * groups) * size) for place in places}
    qkv = torch.cat([new[place] for place in places])
    gains = [1 + random(size) / 9 if norm else None for _ in "qk"]
    rest = (slots.clone(), positions.clone(), random(size // 2).abs() / 10 if rope else None, *gains, 1e-6)

    wanted = causal.attend(qkv, *copies, *rest, span=128)
    assert_within(rows_triton.attend_rows(qkv, *caches, *rest, span=128).float(), wanted, BOUNDS[dtype])
    torch.testing.assert_close(caches, copies, atol=BOUNDS[dtype], rtol=0, equal_nan=True)


def test_a_large_batch_steps_with_each_group_of_heads_together(monkeypatch):
    monkeypatch.setattr(rows_triton, "_GROUPED_FROM", 1)
    places = [(2, 70), (0, 0), (1, 127), (1, 127)]
    slots, positions = torch.tensor(places, device=DEVICE).T.contiguous()
    caches = poisoned_caches(places, 2, 128, 16, torch.float16)
    copies = [cache.clone() for cache in caches]
    qkv = random(3, 10 * 16)[[0, 1, 2, 2]]
    rest = (slots.clone(), positions.clone(), random(8).abs() / 10)
    wanted = causal.attend(qkv, *copies, *rest, span=128)
    assert_within(rows_triton.attend_step(qkv, *caches, *rest, span=128), wanted, BOUNDS[torch.float16])


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_a_frames_attention_is_the_same_among_any_others(dtype):
    rate, frames = 4, 48
    qkv = random(frames * rate, 3 * 2 * 64)
    frequencies = random(32).abs() / 10
    clock = torch.tensor([rate, 100], device=DEVICE)

    def in_calls_of(count):
        caches = poisoned_caches([], 2, 99 + 16 * rate, 64, dtype)
        parts = []
        for start in range(0, frames, count):
            positions = torch.arange(start, start + count, device=DEVICE)
            rest = (torch.ones_like(positions), positions, frequencies, None, None, 0.0)
            own = qkv[start * rate : (start + count) * rate]
            parts.append(rows_triton.attend_rows(own, *caches, *rest, clock=clock))
        return torch.cat(parts)

    assert torch.equal(in_calls_of(1), in_calls_of(16)) and torch.equal(in_calls_of(1), in_calls_of(3))
