"""The codec's Triton kernels against their definitions: on a GPU if there is one, and otherwise interpreted."""

import math

import pytest
import torch
from support import assert_within

from framekiln.kernels.attention import causal
from framekiln.kernels.linear import matvec
from framekiln.kernels.linear.operands import Operands, Weight

pytest.importorskip("triton")
from framekiln.kernels.attention import window_triton
from framekiln.kernels.linear import matmul_invariant_triton

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::DeprecationWarning")


@pytest.fixture(autouse=True)
def seeded_and_interpreted(monkeypatch):
    torch.manual_seed(0)
    if DEVICE == "cpu":  # torch 2.11 refuses to wrap an interpreted kernel
        for module in (matmul_invariant_triton, window_triton):
            monkeypatch.setattr(module, "wrap_triton", lambda kernel: kernel)
        monkeypatch.setattr(matmul_invariant_triton, "_PROGRAMS", 3)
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
    ("heads", "size", "rows", "window", "places"),
    [
        (2, 8, 1, 5, [(1, 0)]),
        (3, 12, 2, 9, [(2, 20), (2, 22), (0, 4), (2, 24), (2, 24)]),
        (1, 64, 37, 150, [(1, 500), (0, 0)]),
        (1, 16, 90, 3, [(0, 7)]),
    ],
)
def test_attention(heads, size, rows, window, places):
    capacity, (slots, positions) = window - 1 + 3 * rows, torch.tensor(places, device=DEVICE).T.contiguous()
    caches = [torch.full((3, heads, capacity, size), math.nan, device=DEVICE) for _ in "kv"]
    for cache in caches:  # whatever has not been written is poison
        for slot, position in dict(reversed(places)).items():
            cache[slot, :, :position] = random(heads, min(position, capacity), size)
    new = {place: random(rows, 3 * heads * size) for place in places}
    qkv, copies = torch.cat([new[place] for place in places]), [cache.clone() for cache in caches]
    rest = (slots.clone(), positions.clone(), random(size // 2).abs() / 10, None, None, 0.0)
    reach = {"span": capacity, "window": torch.tensor(window, device=DEVICE)}

    wanted = causal.attend(qkv, *copies, *rest, **reach)
    assert_within(window_triton.attend_window(qkv, *caches, *rest, **reach), wanted, 2e-5)
    torch.testing.assert_close(caches, copies, atol=2e-5, rtol=0, equal_nan=True)
