"""The kernels of recurrent and fixed-size state against their definitions, and the counter generator's vectors."""

import math

import pytest
import torch
import torch.nn.functional as F
from support import assert_within, controls_for
from support.hybrid_models import EDGEROCK, eager, read_json

from framekiln.artifacts import controls as layout
from framekiln.kernels.attention import gated, memory
from framekiln.kernels.ops import DEFINITIONS
from framekiln.kernels.recurrent import delta
from framekiln.kernels.sampling import sampler
from framekiln.runtime.stepwise import counter

pytest.importorskip("triton")
from framekiln.kernels.attention import gated_triton, memory_triton
from framekiln.kernels.recurrent import delta_rows_triton, delta_triton
from framekiln.kernels.sampling import sampler_triton

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
COUNTER = read_json("counter-sampler/cases.json")
SAMPLERS = pytest.mark.parametrize("sample", [sampler.sample, sampler_triton.sample], ids=["definition", "triton"])
BOUNDS = {torch.float32: 3e-5, torch.float16: 3e-3, torch.bfloat16: 3e-2}
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::DeprecationWarning")


def on_gpu(*case):
    """A released shape, which the interpreter would take too long over."""
    return pytest.param(*case, marks=pytest.mark.gpu)


@pytest.fixture(autouse=True)
def seeded_and_interpreted(monkeypatch):
    torch.manual_seed(0)
    if DEVICE == "cpu":  # torch 2.11 refuses to wrap an interpreted kernel
        for module in (delta_rows_triton, delta_triton, gated_triton, memory_triton, sampler_triton):
            monkeypatch.setattr(module, "wrap_triton", lambda kernel: kernel)


def random(*shape, dtype=torch.float32):
    return torch.randn(shape, device=DEVICE).to(dtype)


def seats(positions):
    """Slots and positions: one slot goes unused, and the last row is repeated, as a batch's spare rows do."""
    slots = [*range(len(positions), 0, -1), 1]
    return torch.tensor(slots, device=DEVICE), torch.tensor([*positions, positions[-1]], device=DEVICE)


def rows(count, width):
    x = random(count, width)
    return torch.cat((x, x[-1:]))


def poisoned(lengths, groups, *shape, dtype=torch.float32):
    """A state whose entries beyond each row's length are NaN."""
    state = torch.full((len(lengths) + 1, groups, *shape), math.nan, device=DEVICE, dtype=dtype)
    for slot, length in zip(range(len(lengths), 0, -1), lengths, strict=True):
        state[slot, :, :length].normal_()
    return state


@pytest.mark.parametrize(
    ("key_heads", "heads", "key_size", "value_size", "taps", "dtype", "state_dtype"),
    [
        (2, 4, 16, 32, 4, torch.float32, torch.float32),
        (1, 3, 12, 140, 3, torch.float16, torch.float16),
        on_gpu(16, 32, 128, 128, 4, torch.bfloat16, torch.float32),
        on_gpu(16, 16, 128, 128, 4, torch.float32, torch.bfloat16),
    ],
)
def test_delta(key_heads, heads, key_size, value_size, taps, dtype, state_dtype):
    positions, channels = [0, 1, 2, 77], 2 * key_heads * key_size + heads * value_size
    recent = poisoned(positions, 1, taps, channels, dtype=dtype)
    state = poisoned([key_size * (at > 0) for at in positions], heads, key_size, value_size, dtype=state_dtype)
    projected, copies = rows(4, channels + heads * (value_size + 2)), (recent.clone(), state.clone())
    weights = (random(taps, channels), random(heads).exp(), 4 * random(heads) - 3, random(value_size), 1e-6)

    wanted = delta.delta(projected, *copies, *seats(positions), *weights)
    found = delta_triton.delta_one(projected, recent, state, *seats(positions), *weights)

    torch.testing.assert_close(found[:-1].float(), wanted[:-1], atol=3e-5, rtol=BOUNDS[dtype])
    torch.testing.assert_close(recent, copies[0], atol=0, rtol=0, equal_nan=True)
    torch.testing.assert_close(state, copies[1], atol=3e-5, rtol=BOUNDS[state_dtype], equal_nan=True)


@pytest.mark.parametrize(
    ("heads", "count", "key_size", "value_size"), [(2, 1, 16, 32), (3, 70, 12, 40), on_gpu(32, 512, 128, 128)]
)
def test_delta_rows(heads, count, key_size, value_size):
    q, k = (F.normalize(random(1, heads, count, key_size) + 0.5, dim=-1) for _ in "qk")
    g = -torch.logspace(-3, 2, heads, device=DEVICE)[:, None, None] * random(1, heads, count, 1).abs()
    arguments = (q, k, random(1, heads, count, value_size), g, g.new_empty(g.shape).uniform_())
    state = random(1, heads, key_size, value_size)
    for found, wanted in zip(
        delta_rows_triton.many_rows(*arguments, state), delta.many_rows(*arguments, state), strict=True
    ):
        assert (found - wanted).norm() < (1e-5 if DEVICE == "cpu" else 4e-3) * wanted.norm()  # TF32 keeps 10 bits


def test_the_delta_rule_for_many_rows_equals_its_steps():
    """With decays from next to none up to e^-100 a row, whose sums would swamp float32."""
    projected, (slots, _) = random(300, 2 * 8 + 3 * (4 + 2) + 3 * 4), seats([0])
    weights = (random(4, 28), torch.tensor([1e-3, 1, 100], device=DEVICE), random(3), random(4), 1e-6)
    together, apart = ([poisoned([0], 1, 4, 28), poisoned([0], 3, 8, 4)] for _ in range(2))
    positions = torch.arange(300, device=DEVICE)[:, None]
    found = delta.delta(projected, *together, slots[:1], positions[0], *weights)
    steps = [
        delta.delta(row[None], *apart, slots[:1], at, *weights) for row, at in zip(projected, positions, strict=True)
    ]
    assert_within(found, torch.cat(steps), 2e-4)
    torch.testing.assert_close(together, apart, atol=1e-5, rtol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("heads", "groups", "size", "capacity", "positions", "ring", "dtype"),
    [
        (4, 2, 32, 16, [0, 15, 16, 41], True, torch.float32),
        (6, 2, 12, 70, [69, 3, 1000], True, torch.float16),
        (3, 1, 24, 100, [0, 64, 99], False, torch.float32),
        on_gpu(16, 4, 256, 1024, [4500], True, torch.bfloat16),
        on_gpu(16, 4, 256, 1024, list(range(0, 3500, 50)), True, torch.bfloat16),
        on_gpu(8, 2, 256, 4096, [4095, 7], False, torch.float32),
    ],
)
def test_gated_attention(heads, groups, size, capacity, positions, ring, dtype):
    caches = [poisoned(positions, groups, capacity, size, dtype=dtype) for _ in "kv"]
    projected, copies = rows(len(positions), 2 * (heads + groups) * size), [cache.clone() for cache in caches]
    rest = (*seats(positions), random(size // 2).abs() / 10, random(size), random(size), 1e-6)
    span = None if ring else capacity

    wanted = gated.attend_gated(projected, *copies, *rest, span=span)
    found = gated_triton.gated_one(projected, *caches, *rest, span=span)

    assert_within(found[:-1].float(), wanted[:-1], BOUNDS[dtype])
    torch.testing.assert_close(caches, copies, atol=3e-5, rtol=BOUNDS[dtype], equal_nan=True)


@pytest.mark.parametrize("tied", [False, True], ids=["distinct", "tied"])
@pytest.mark.parametrize(
    ("heads", "groups", "size", "capacity", "block", "positions", "dtype"),
    [
        (4, 2, 32, 12, 8, [0, 7, 8, 15, 20, 39], torch.float32),
        (3, 1, 12, 50, 30, [59, 60, 89], torch.float16),
        (2, 1, 16, 3, 8, [7, 15], torch.float32),
        on_gpu(16, 4, 256, 1024, 256, [4351], torch.bfloat16),
        on_gpu(16, 4, 256, 1024, 256, list(range(63, 4500, 64)), torch.bfloat16),
    ],
)
def test_memory(heads, groups, size, capacity, block, positions, dtype, tied):
    def held(at):
        return min(at // block * block, capacity) + at % block

    lengths, rank = list(map(held, positions)), 10
    state = [poisoned(lengths, groups, capacity + block, size, dtype=dtype) for _ in "kv"]
    state.append(poisoned(lengths, groups, capacity + block))
    if tied:
        state[2].round_()
    copies, count = [tensor.clone() for tensor in state], len(positions)
    inputs = (rows(count, (heads + 2 * groups) * size + rank), rows(count, 2 * groups * size))
    gates = (random(heads, size) / size, random(heads), random(heads).tanh(), random(groups, rank) * (not tied))
    rest = (*seats(positions), random(size // 2).abs() / 10, random(size), random(size), *gates, 1e-6, capacity)

    wanted = memory.recall(*inputs, *copies, *rest)
    found = memory_triton.recall_one(*inputs, *state, *rest)

    assert_within(found[:-1].float(), wanted[:-1], BOUNDS[dtype])
    for ours, theirs in zip(state, copies, strict=True):
        assert ours[0].isnan().all()
        for slot, at in zip(range(count, 0, -1), positions, strict=True):
            records = (tensor[slot, :, : held(at + 1)] for tensor in (ours, theirs))
            torch.testing.assert_close(*records, atol=3e-5, rtol=BOUNDS[ours.dtype])


@pytest.mark.skipif(DEVICE == "cuda", reason="the bundles' own tests cover this there")
def test_the_kernels_serve_a_bucket_with_a_spare_row(tmp_path):
    """They skip it, so only the pairing of logits keeps its draws from spoiling the last row's."""
    kernels = {"delta_one": delta_triton.delta_one, "gated_one": gated_triton.gated_one}
    ops = DEFINITIONS._replace(**kernels, recall_one=memory_triton.recall_one)
    case = EDGEROCK.cases["greedy"][0]
    found = eager(EDGEROCK.checkpoint, tmp_path, ops=ops).generate(
        EDGEROCK.data[case["input"]], temperature=0, max_tokens=2
    )
    assert found.tokens.tolist() == EDGEROCK.expected(case)[0][:2]


def uniform(attempt_id, step, seed, stream, count=1):
    return counter.uniforms(attempt_id, seed, range(step, step + count), stream)


def test_the_counter_generator():
    for case in COUNTER["uniform"]:
        found = uniform(*(case[name] for name in ("attempt_id", "step", "seed", "stream")))
        assert found.view(torch.int32).item() == case["u_float32_bits"]
    for case in COUNTER["collisions"]:
        assert torch.equal(uniform(**case["a"], count=1000), uniform(**case["b"], count=1000))


def draw_ranked(sample, logits, draws, seen=(), ranked=1.0, **settings):
    logits = torch.as_tensor(logits, dtype=torch.float32)
    marks = torch.zeros((1, len(logits)), dtype=torch.uint8)
    marks[0, list(seen)] = layout.GENERATED
    controls = torch.cat((controls_for(draws, len(logits), **settings), torch.full((len(draws), 1), ranked)), dim=1)
    pairs = torch.zeros((len(draws), 2), dtype=torch.int64)
    arguments = (logits.repeat(len(draws), 1), controls, marks, pairs[:, 0].contiguous(), pairs)
    return sample(*(tensor.to(DEVICE) for tensor in arguments))[0].tolist()


@SAMPLERS
def test_the_counter_samplers_draws(sample):
    count, stride = (2, 3) if sample is sampler_triton.sample and DEVICE == "cpu" else (None, 1)  # it is slow there
    for case in COUNTER["sampling"][::stride] + COUNTER["extremes"]:
        counters = list(zip(case["attempt_ids"], case["steps"], strict=True))[:count]
        draws = torch.cat([uniform(*own, case["seed"], case["stream"]) for own in counters])
        settings = {name: case[name] for name in ("temperature", "top_k", "top_p", "presence_penalty", "seen")}
        assert draw_ranked(sample, COUNTER["scores"][case["scores"]], draws, **settings) == case["tokens"][:count]


@SAMPLERS
def test_ranked_ties_go_to_the_lower_id(sample):
    logits, draws = [1, 3, 3, 0, 3, 3, 3.01, 2], [0.1, 0.4, 0.6, 0.9]
    assert draw_ranked(sample, logits, draws, top_k=3) == [6, 1, 1, 2]
    assert draw_ranked(sample, logits, draws, top_k=3, top_p=0.5) == [6, 6, 1, 1]
    assert draw_ranked(sample, [0] * 8, draws, top_k=2, top_p=0.5) == [0] * 4


@pytest.mark.parametrize("size", [9_000, on_gpu(248_320)])
@pytest.mark.parametrize("coarse", [False, True], ids=["distinct", "tied"])
def test_a_large_vocabulary(size, coarse):
    """A small top-k reads a few runs of ids. None, a large one, or many ties, read them all."""
    logits = 3 * torch.randn(size)
    logits = logits.round().clamp(max=3) if coarse else logits
    seen, draws = logits.topk(5).indices.tolist(), [0.13, 0.87]
    for top_k, top_p, ranked in ((20, 0.93, 1.0), (20, 0.93, 0.0), (1, 1, 1.0), (0, 0.31, 1.0), (2000, 1, 1.0)):
        settings = {"top_k": top_k, "top_p": top_p, "presence_penalty": 1.5, "temperature": 0.6, "ranked": ranked}
        found, wanted = (
            draw_ranked(sample, logits, draws, seen, **settings) for sample in (sampler_triton.sample, sampler.sample)
        )
        assert found == wanted, settings
    assert draw_ranked(sampler_triton.sample, logits, [0], temperature=0) == [logits.argmax()]
    logits[-1] = math.nan
    assert draw_ranked(sampler_triton.sample, logits, [0.5], top_k=20) == [layout.NOT_FINITE]
