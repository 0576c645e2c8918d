"""Each Triton kernel against its definition: on a GPU if there is one, and otherwise in Triton's interpreter."""

import math

import pytest
import torch
from support import NANO_CASES, NANO_DATA, assert_within, controls_for, name_of

from framekiln.artifacts import controls as layout
from framekiln.kernels.attention import causal
from framekiln.kernels.linear import matvec
from framekiln.kernels.linear.operands import Operands, Weight, quantise
from framekiln.kernels.sampling import sampler

pytest.importorskip("triton")
from framekiln.kernels.attention import causal_triton
from framekiln.kernels.linear import matmul_invariant_triton, matvec_batch_triton, matvec_triton
from framekiln.kernels.sampling import sampler_triton

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SAMPLERS = pytest.mark.parametrize("sample", [sampler.sample, sampler_triton.sample], ids=["definition", "triton"])
pytestmark = pytest.mark.filterwarnings(
    "ignore::RuntimeWarning", "ignore::DeprecationWarning"
)  # the interpreter's numpy


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def interpreted(monkeypatch):
    if DEVICE == "cpu":  # torch 2.11 refuses to wrap an interpreted kernel
        for module in (causal_triton, matvec_batch_triton, matvec_triton, sampler_triton, matmul_invariant_triton):
            monkeypatch.setattr(module, "wrap_triton", lambda kernel: kernel)


def random(*shape, dtype=torch.float32, scale=1.0):
    return (scale * torch.randn(shape)).to(DEVICE, dtype)


@pytest.mark.parametrize("quantised", [False, True], ids=["float", "int8"])
@pytest.mark.parametrize(
    ("rows", "n", "k", "norm", "bias", "residual", "activation", "dtype"),
    [
        (1, 2, 64, "layer", False, False, "none", torch.float32),
        (3, 63, 100, "layer", True, False, "gelu_tanh", torch.float32),
        (1, 40, 768, "layer", True, False, "gelu", torch.bfloat16),
        (1, 21, 2500, "rms", False, False, "swiglu", torch.bfloat16),
        (1, 21, 4500, "layer", True, True, "swiglu", torch.float32),
        (1, 30, 3072, None, True, True, "none", torch.float16),
        (2, 17, 48, "rms", True, False, "silu", torch.float32),
        (2, 21, 1100, "layer", True, True, "swiglu", torch.bfloat16),
        (4, 9, 600, "rms", False, True, "none", torch.float32),
        # These take the tensor cores. The interpreter has no bfloat16 arithmetic.
        (3, 2, 64, "layer", False, False, "none", torch.float16),
        (5, 63, 1100, "rms", True, False, "swiglu", torch.float16),
        (33, 100, 600, None, True, True, "none", torch.float16),
        (64, 70, 1536, "layer", True, False, "gelu_tanh", torch.float16),
        (200, 70, 100, "rms", False, True, "swiglu", torch.float16),
        # These split K.
        (33, 2050, 2100, None, True, True, "none", torch.float16),
        (130, 2048, 2048, "rms", True, False, "gelu_tanh", torch.float16),
    ],
)
def test_matvec(rows, n, k, norm, bias, residual, activation, dtype, quantised):
    stored = 2 * n if activation == "swiglu" else n
    values = random(stored, k, dtype=dtype, scale=k**-0.5)
    weight = quantise(values, dtype) if quantised else Weight(values)
    operands = Operands(
        random(rows, k) + 0.5,
        weight,
        random(stored, dtype=dtype) if bias else None,
        random(k, dtype=dtype) if norm else None,
        random(k, dtype=dtype) if norm == "layer" else None,
        random(rows, n) if residual else None,
        1e-5,
        activation,
        n * k if residual else None,  # advice, which must change nothing
    )
    wanted = matvec.matvec(operands, product=lambda x, weight, _: (x.double() @ weight.double().T).float())
    found = matvec_triton.matvec(operands).float()
    if rows > 2 and dtype != torch.float32:  # the input rounds to 11 bits, and so may the output
        torch.testing.assert_close(found, wanted, atol=5e-3, rtol=1e-3)
    else:
        assert_within(found, wanted, 2e-5)


def test_quantising_rounds_to_the_nearest_step():
    weight = torch.cat((torch.randn(7, 50), torch.zeros(1, 50))) * torch.logspace(-3, 1, 8)[:, None]
    steps, _, scale = quantise(weight, torch.float32)
    assert ((steps * scale[:, None] - weight).abs() <= 0.5001 * scale[:, None]).all()
    assert steps.abs().amax(1).tolist() == [127] * 7 + [0]


@pytest.mark.parametrize(
    ("heads", "groups", "size", "capacity", "positions", "norm", "rope", "dtype"),
    [
        (4, 4, 16, 7, [0, 6], False, True, torch.float32),
        (6, 2, 12, 500, [63, 64, 499], True, True, torch.float32),
        (4, 2, 16, 34, [32, 5], True, False, torch.float32),
        (2, 1, 80, 33, [17], False, True, torch.float16),
        (2, 1, 64, 2500, [0, 2499], True, True, torch.float32),
    ],
)
def test_attention(heads, groups, size, capacity, positions, norm, rope, dtype):
    slots = torch.arange(len(positions), 0, -1, device=DEVICE)
    caches = [
        torch.full((len(positions) + 1, groups, capacity, size), math.nan, device=DEVICE, dtype=dtype) for _ in "kv"
    ]
    for cache in caches:  # whatever has not been written is poison
        for slot, position in zip(slots, positions, strict=True):
            cache[slot, :, :position] = random(groups, position, size)
    qkv = random(len(positions), (heads + 2 * groups) * size)
    rest = (slots, torch.tensor(positions, device=DEVICE), random(size // 2).abs() / 10 if rope else None)
    norms = (random(size), random(size), 1e-6) if norm else (None, None, 0.0)
    copies = [cache.clone() for cache in caches]

    wanted = causal.attend(qkv, *copies, *rest, *norms, span=capacity)
    found = causal_triton.attend_one(qkv, *caches, *rest, *norms, span=capacity)

    bound = 2e-5 if dtype == torch.float32 else 2e-3  # a key may round the other way
    assert_within(found, wanted, bound)
    torch.testing.assert_close(caches, copies, atol=bound, rtol=0, equal_nan=True)


def draw(sample, logits, draws, seen=None, limit=None, pinned=None, **settings):
    """The ids drawn from one row of logits, once for each of `draws`."""
    logits = torch.as_tensor(logits, dtype=torch.float32, device=DEVICE).repeat(len(draws), 1)
    seen = torch.zeros(logits.shape[1]) if seen is None else torch.as_tensor(seen)
    controls = controls_for(draws, limit or logits.shape[1], **settings).to(DEVICE)
    slots = torch.zeros(len(draws), dtype=torch.int64, device=DEVICE)
    pairs = torch.arange(len(draws), device=DEVICE).repeat_interleave(2).view(-1, 2)
    return sample(logits, controls, seen[None].to(DEVICE, torch.uint8), slots, pairs, (), pinned)[0].tolist()


def grid(count):
    return (torch.arange(count) + 0.5) / count


def fixture_rows(case):
    """Logits, marks, settings and upstream's probabilities for each row of a sampler case."""
    settings = {name: case[name] for name in ("temperature", "top_k", "top_p", "repetition_penalty")}
    for logits, history, wanted in zip(
        *(NANO_DATA[case[key]] for key in ("logits", "history", "expected")), strict=True
    ):
        seen = torch.zeros(len(logits) + 1, dtype=torch.uint8).index_fill(0, history, layout.GENERATED)
        yield logits, seen[:-1], settings, wanted


@pytest.mark.parametrize("case", NANO_CASES["sampler"], ids=name_of)
def test_probabilities_match_upstream(case):
    for logits, seen, settings, wanted in fixture_rows(case):
        controls = controls_for([0], len(logits), **settings)
        weights = sampler.weigh(sampler.penalise(logits[None], controls, seen[None], {}), controls, {})[0]
        assert_within(weights / weights.sum(), wanted, NANO_CASES["tolerance"]["probs_abs"])


@SAMPLERS
@pytest.mark.parametrize("case", NANO_CASES["sampler"], ids=name_of)
def test_frequencies_match_upstream(sample, case):
    # Evenly spaced draws give each id its probability to within one draw.
    count = 24 if sample is sampler_triton.sample and DEVICE == "cpu" else 20_000
    for logits, seen, settings, wanted in fixture_rows(case):
        counts = torch.tensor(draw(sample, logits, grid(count), seen, **settings)).bincount(minlength=len(logits))
        assert_within(counts / count, wanted, 1 / count + NANO_CASES["tolerance"]["probs_abs"])
        assert not counts[wanted == 0].any()


@pytest.mark.parametrize(("size", "rows"), [(2, 12), (100, 30), (1024, 12), (20_000, 6)])
def test_every_row_has_its_own_settings(size, rows):
    choices = (
        [0, 0.3, 1, 1.7],
        [0, 1, 5, 50, 10**6],
        [0.05, 0.8, 1],
        [1, 0.7, 1.5],
        [0, 1.5, -0.5],
        [size, size * 3 // 4 + 1],
    )
    columns = [torch.tensor(values, dtype=torch.float32)[torch.randint(len(values), (rows,))] for values in choices]
    controls = torch.stack([*columns, torch.rand(rows), 1 + torch.randint(3, (rows,)) / 2], dim=1).to(DEVICE)
    seen = torch.randint(3, (5, size + 7), dtype=torch.uint8).to(DEVICE)
    slots, pairs = torch.randint(5, (rows,)).to(DEVICE), torch.randint(rows, (rows, 2)).to(DEVICE)
    arguments = (
        random(rows, size, scale=3),
        controls,
        seen,
        slots,
        pairs,
        [random(size + 1, 20), random(size + 1, 70)],
    )
    found, wanted = sampler_triton.sample(*arguments), sampler.sample(*arguments)
    torch.testing.assert_close(found, wanted, atol=0, rtol=0)


@SAMPLERS
def test_ties(sample):
    logits = [1, 3, 3, 0, 3, 3, 2, 2]
    assert draw(sample, logits, [0.9], temperature=0) == [1]
    assert draw(sample, logits, grid(4), top_k=2) == [1, 2, 4, 5]  # all that equal the k-th stay
    assert draw(sample, logits, grid(4), top_k=2, top_p=0.4) == [1, 1, 2, 2]  # the lower ids rank first
    assert draw(sample, [0] * 8, grid(4), top_p=0.01) == [0] * 4


@SAMPLERS
def test_penalties_apply_to_argmax(sample):
    logits, seen = [4, 3.5, 3, -1, 9, 9, 9, 9], [layout.GENERATED, layout.IN_PROMPT, 0, 0, 0, 0, 0, 0]
    assert draw(sample, logits, [0], seen, 4, temperature=0) == [0]
    assert draw(sample, logits, [0], seen, 4, temperature=0, presence_penalty=1) == [1]  # the prompt is not penalised
    assert draw(sample, logits, [0], seen, 4, temperature=0, repetition_penalty=1.5) == [2]


@SAMPLERS
def test_extreme_draws_and_temperatures(sample):
    logits = [-50, 1, 2, 1.5, -50, 0, 0, 0]
    assert draw(sample, logits, [0, 1 - 2**-24], limit=5, top_k=3) == [1, 3]
    assert draw(sample, logits, [0, 1 - 2**-24], temperature=1e-37) == [2, 2]
    assert draw(sample, logits, [layout.forced(0), layout.forced(8)]) == [0, 8]


@SAMPLERS
@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
def test_logits_that_are_not_finite_are_reported(sample, bad):
    logits = [0, 1, 0, 0, 0, 0, 0, bad]
    assert draw(sample, logits, [0.5, layout.forced(1)], top_k=2, top_p=0.5) == [layout.NOT_FINITE] * 2
    assert draw(sample, logits, [0.5], limit=7, temperature=0) == [1]


@SAMPLERS
def test_pinned_settings_override_the_controls(sample):
    logits = [1, 3, 2.9, 0, 0, 0, 0, 0]
    assert draw(sample, logits, grid(4), pinned={"temperature": 0.0}) == [1] * 4
    assert draw(sample, logits, grid(4), pinned={"top_k": 2.0, "temperature": 9.0}, temperature=0) == [1, 1, 2, 2]
