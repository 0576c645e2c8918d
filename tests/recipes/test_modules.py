"""A user's module as a program: what it is rewritten into, that it gives the module's results, and what is refused."""

import inspect
import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import assert_within
from torch import nn

import framekiln
from framekiln.kernels.ops import DEFINITIONS
from framekiln.recipes import modules
from framekiln.recipes.checkpoint import RandomCheckpoint
from framekiln.recipes.draft import Draft, Options
from framekiln.recipes.layers import Shape
from framekiln.recipes.modules import Attention, FusedLinear
from framekiln.recipes.programs import definition_of
from framekiln.recipes.programs.traced import Traced
from framekiln.recipes.stacks import Stack

WIDTH = 16
CAPACITY = 24


class Formula(nn.Module):
    """`compute(m, x)`, where `m` has a few layers and tensors to use."""

    def __init__(self, compute):
        super().__init__()
        torch.manual_seed(0)
        self.compute = compute
        self.a = nn.Linear(WIDTH, WIDTH)
        self.b = nn.Linear(WIDTH, WIDTH, bias=False)
        self.gain = nn.Parameter(torch.rand(WIDTH))
        self.table = nn.Buffer(torch.rand(CAPACITY // 2, WIDTH))

    def forward(self, x):
        return self.compute(self, x)


class Placed(Formula):
    def forward(self, x, positions):
        return self.compute(self, x, positions)


def attend(x, **options):
    heads = x.unflatten(2, (2, -1)).transpose(1, 2)
    mixed = F.scaled_dot_product_attention(heads, heads.flip(3), heads * 2, **{"is_causal": True} | options)
    return mixed.transpose(1, 2).flatten(2)


def stack_of(*blocks, **options):
    draft = Draft(Options(**options))
    shape = Shape(WIDTH, 1, 1, 1, 2, "none", 1e-6)
    return draft, Stack(draft, "local", shape, blocks, {"norm": torch.ones(WIDTH)}, None, CAPACITY)


def run(draft, call, **inputs):
    weights = {key: draft.weight(bound) for key, bound in call.weights.items()}
    return definition_of(draft.programs[call.program])(DEFINITIONS, weights | inputs)[0]


def operators(draft, call):
    nodes = json.loads(draft.programs[call.program].config["graph"])["nodes"]
    names = [op.split(".")[1] if "." in op else op for op, _, _ in nodes]
    return " ".join(name for name in names if name not in ("unsqueeze", "select"))


def swiglu(y):
    gate, up = y.chunk(2, -1)
    return F.silu(gate) * up


def in_place(m, x):
    x[..., :4] *= 2
    x += m.a(x)
    return x


def read_twice(m, x):
    y = m.a(x)
    return F.gelu(y) * y


FORMULAS = {
    "layer scale": (lambda m, x: x + 0.5 * (m.gain * m.a(F.layer_norm(x, [WIDTH]))), "product"),
    "spelt norm": (
        lambda m, x: F.gelu(m.a((1 + m.gain) * (x * (x.pow(2).mean(-1, True) + 0.1).rsqrt())), approximate="tanh"),
        "product",
    ),
    "gated": (lambda m, x: m.a(x) * F.silu(m.b(x)), "product"),
    "halves": (lambda m, x: swiglu(F.dropout(m.a(F.rms_norm(x, [WIDTH])), 0.5, m.training)), "product"),
    "transposed": (lambda m, x: x @ m.b.weight + m.gain, "product"),
    "joined": (lambda m, x: m.a(x).relu() * m.b(x), "product slice relu slice mul"),
    "read twice": (read_twice, "product gelu mul"),
    "residual after an activation": (lambda m, x: x + F.silu(m.a(x)), "product add"),
    "scaled sum": (lambda m, x: torch.add(x, m.a(x), alpha=3), "product add"),
    "norm of another axis": (
        lambda m, x: x * (x.pow(2).mean(0, True) + 0.1).rsqrt(),
        "pow mean add rsqrt mul",
    ),
    "pointwise": (lambda m, x: F.conv1d(x.mT, m.a.weight[..., None]).mT.roll(1, 2) + x.new_ones(WIDTH), None),
    "in place": (in_place, None),
    "constants": (lambda m, x: x.masked_fill(m.gain > 0.5, -torch.inf).softmax(-1) + torch.ones(x.shape), None),
    "complex": (lambda m, x: (x * torch.polar(m.gain, m.gain)).imag.double().cumsum(2), None),
}


@pytest.mark.parametrize("name", FORMULAS)
def test_an_adapter_is_rewritten_and_computes_the_same(name):
    compute, wanted = FORMULAS[name]
    module = Formula(compute)
    draft = Draft(Options())
    call = modules.adapter(draft, "adapter", module, WIDTH)
    x = torch.randn(3, WIDTH)
    assert_within(run(draft, call, x=x), module(x[None].clone())[0].float().detach(), 1e-5)
    assert wanted in (None, operators(draft, call))


def fused_block():
    torch.manual_seed(0)
    gains = {"q_norm": nn.Parameter(torch.rand(4)), "k_norm": nn.Parameter(torch.rand(4))}
    qkv = FusedLinear(nn.Linear(WIDTH, 16), nn.Linear(WIDTH, 16, bias=False), norm=nn.LayerNorm(WIDTH))
    attention = Attention(2, 4, frequencies=torch.rand(2), **gains)
    return nn.Sequential(qkv, attention, FusedLinear(nn.Linear(16, WIDTH), scale=nn.Parameter(torch.rand(WIDTH))))


BLOCKS = {
    "plain": lambda: Placed(lambda m, x, at: x + m.b(attend(m.a(x) * (at[..., None] * m.gain).cos(), scale=0.7))),
    "fused": fused_block,
}


@pytest.mark.parametrize("name", BLOCKS)
@pytest.mark.parametrize(
    ("options", "bound"), [({}, 1e-5), ({"dtype": "bfloat16", "quantize": "int8"}, 5e-2)], ids=["float32", "int8"]
)
def test_a_block_runs_in_chunks_and_steps_as_on_whole_sequences(name, options, bound):
    module = BLOCKS[name]()
    draft, stack = stack_of(module, **options)
    (prefill,) = stack.prefill()
    (step,) = stack.step()
    spec = draft.state["local.0.keys"]
    caches = {key: torch.full((3, *spec.shape[1:]), torch.nan, dtype=draft.dtype) for key in ("keys", "values")}
    x = torch.randn(2, 12, WIDTH)
    wanted = module(x, *[torch.arange(12)[None]] * isinstance(module, Placed)).detach()

    def call(which, rows, slots, positions):
        places = {"slots": torch.tensor(slots), "positions": torch.tensor(positions), "span": torch.empty(12)}
        return run(draft, which, x=rows, **caches, **places)

    assert_within(call(prefill, x[0, :4], [2], [0]), wanted[0, :4], bound)
    assert_within(call(prefill, x[1, :7], [0], [0]), wanted[1, :7], bound)
    assert_within(call(prefill, x[0, 4:11], [2], [4]), wanted[0, 4:11], bound)
    assert_within(call(step, x[[0, 1], [11, 7]], [2, 0], [11, 7]), wanted[[0, 1], [11, 7]], bound)
    assert draft.weights["local.0.matrix0"].dtype == (torch.int8 if options else torch.float32)


def test_layers_share_a_program_if_their_graphs_agree_whatever_their_names():
    renamed = Formula(lambda m, x: attend(m.other(x), scale=0.5))
    renamed.other = nn.Linear(WIDTH, WIDTH)
    draft, stack = stack_of(
        Formula(lambda m, x: attend(m.a(x), scale=0.5)), renamed, Formula(lambda m, x: attend(m.a(x), scale=0.6))
    )
    assert [call.program for call in stack.step()] == ["local.step", "local.step", "local.step2"]
    assert draft.unused[:2] == ["local.0.gain", "local.0.b.weight"]


def counts_calls(m, x):
    m.table += 1  # here
    return attend(x)


def attends_by_hand(m, x):
    scores = x @ x.transpose(1, 2)  # here
    return (scores + torch.full_like(scores, -torch.inf).triu(1)).softmax(-1) @ x


def counts_its_rows(m, x):
    positions = torch.arange(x.shape[1])  # here
    return attend(x * positions[:, None].cos())


def scales_late_rows(m, x):
    scales = torch.arange(CAPACITY).clamp(min=16) / 16
    return attend(x * scales[: x.shape[1], None])  # here


def fixes_its_rows(m, x):
    x *= 2
    return attend(x) * int(x.shape[1])  # here


def has_a_window(m, x):
    if x.shape[1] > 8:  # here
        x = x * 2
    return attend(x)


def branches_on_a_value(m, x):
    if x.sum() > 0:  # here
        x = x * 2
    return attend(x)


def reads_a_value(m, x):
    return attend(x) * m.gain.max().item()  # here


def uses_numpy(m, x):
    return attend(torch.from_numpy(np.tanh(x.numpy())))  # here


def draws(m, x):
    return attend(x + torch.randn_like(x))  # here


def has_a_bug(m, x):
    return attend(m.a(x[..., 1:]))  # here


def squeezes(m, x):
    return attend(x.squeeze().sum(1)[None, :, None] * x)  # here


def outruns_its_table(m, x, positions):
    return attend(x + m.table[positions])  # here


@torch.library.custom_op("a_user::twice", mutates_args=())
def twice(x: torch.Tensor) -> torch.Tensor:
    return 2 * x


twice.register_fake(torch.empty_like)


def has_its_own_operator(m, x):
    return attend(twice(x))  # here


@pytest.mark.parametrize(
    ("compute", "cause"),
    [
        (counts_calls, "it changes table"),
        (attends_by_hand, "depends on the other rows"),
        (counts_its_rows, "take `positions`"),
        (scales_late_rows, "numbers its rows from 0"),
        (fixes_its_rows, "`Eq(rows, 5)`"),
        (has_a_window, "`rows <= 8`"),
        (branches_on_a_value, "depends on a tensor's values"),
        (reads_a_value, "depends on a tensor's values"),
        (uses_numpy, "torch.export cannot trace it"),
        (draws, "random numbers"),
        (has_a_bug, "cannot be multiplied"),
        (squeezes, "another number of rows"),
        (outruns_its_table, "at the last of its 24 positions"),
        (has_its_own_operator, "a_user.twice"),
    ],
)
def test_what_cannot_be_built_gets_its_line_and_cause(compute, cause):
    lines, first = inspect.getsourcelines(compute)
    number = first + next(index for index, line in enumerate(lines) if line.endswith("# here\n"))
    with pytest.raises(framekiln.Error) as refused:
        stack_of((Placed if compute is outruns_its_table else Formula)(compute))
    assert f"as local.0: at {__file__}:{number} " in str(refused.value)
    assert cause in str(refused.value)


@pytest.mark.parametrize(
    ("compute", "message"),
    [
        (lambda m, x: attend(x, is_causal=False), "must have is_causal=True"),
        (lambda m, x: attend(attend(x)), "attends a second time"),
        (lambda m, x: m.a(x), "must call F.scaled_dot_product_attention"),
        (lambda m, x: (attend(x),), r"must give a tensor \[1, 5, 16\], and gives a tuple"),
        (lambda m, x: attend(x) / 0, "NaN or infinity"),
        (lambda m, x: attend(x) + np.random.default_rng().random(), "other results than it does itself"),
    ],
)
def test_an_unfit_block_is_refused(compute, message):
    with pytest.raises(framekiln.Error, match=message):
        stack_of(Formula(compute))


@pytest.mark.parametrize(
    "compute",
    [
        lambda m, x, at: x + F.pad(x, (0, 0, 8, 0))[:, :-8],
        lambda m, x, at: F.conv1d(x.mT, m.a.weight[..., None].expand(-1, -1, 3), dilation=8, padding=8).mT,
        lambda m, x, at: x + x.roll(5, 1),
        lambda m, x, at: x * torch.where(at.max() > 16, 0.5, 1.0),
    ],
    ids=["delay", "dilation", "roll", "longest position"],
)
def test_rows_may_not_meet_beyond_the_trials_reach(compute):
    with pytest.raises(framekiln.Error, match=r"test_modules\.py:.*depends on the other rows"):
        stack_of(Placed(lambda m, x, at: attend(compute(m, x, at))))


@pytest.mark.parametrize("register", ["register_forward_hook", "register_forward_pre_hook"])
def test_a_fused_linear_would_drop_a_layers_hook(register):
    linear = nn.Linear(WIDTH, WIDTH)
    getattr(linear, register)(lambda *arguments: None)
    with pytest.raises(framekiln.Error, match="no hooks"):
        FusedLinear(linear)


def test_only_a_block_may_attend():
    with pytest.raises(framekiln.Error, match="only a block has the caches"):
        modules.adapter(Draft(Options()), "adapter", fused_block(), WIDTH)
    with pytest.raises(framekiln.Error, match="depends on the other rows"):
        modules.adapter(Draft(Options()), "adapter", Formula(lambda m, x: attend(x)), WIDTH)


@pytest.mark.parametrize("op", ["aten.from_file.default", "aten.save.default", "aten.add_.Tensor", "os.system", "eval"])
def test_a_stored_graph_can_only_compute(op):
    graph = json.dumps({"nodes": [[op, [], {}]], "outputs": {"x": {"node": 0}}})
    with pytest.raises(framekiln.Error, match="cannot be run here"):
        Traced(graph, True)(DEFINITIONS, {"x": torch.ones(1)})


def test_loading_keeps_ties_and_fills_a_module_made_without_values():
    with torch.device("meta"):
        module = nn.Sequential(nn.Embedding(4, 6), nn.Linear(6, 4))
    module[1].weight = module[0].weight
    checkpoint = RandomCheckpoint("random", {})
    modules.load(module, checkpoint, "part")
    assert module[1].weight is module[0].weight
    assert torch.equal(module[0].weight, checkpoint.take("part.0.weight", 4, 6).float())
    assert torch.equal(module[1].bias, checkpoint.take("part.1.bias", 4).float())
