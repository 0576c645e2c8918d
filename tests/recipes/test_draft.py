"""What a draft records of its programs and state, and the mistakes of a recipe that it refuses."""

from dataclasses import dataclass

import pytest
import torch
from msgspec import structs
from support import FIXTURES, NANO

import framekiln
from framekiln.artifacts.consistency import recipe_faults
from framekiln.artifacts.manifest import StateSpec
from framekiln.recipes.draft import Draft, Options, floats
from framekiln.recipes.families import prepare
from framekiln.recipes.layers import Shape
from framekiln.recipes.programs import Definition
from framekiln.recipes.stacks import Stack

SIZES = {"norm1": (8,), "qkv": (24, 8), "out": (8, 8), "norm2": (8,), "up": (24, 8), "down": (8, 12)}


def stack_of(sizes, **options):
    draft = Draft(Options(**options))
    layer = {name: torch.ones(size) for name, size in sizes.items()}
    shape = Shape(8, 12, 2, 2, 4, "swiglu", 1e-6)
    return draft, Stack(draft, "backbone", shape, [layer, layer], {"norm": torch.ones(8)}, None, 32)


def plan_of(checkpoint, **options):
    return prepare(str(checkpoint), Options(**options), outline=True).plan


@pytest.mark.parametrize(("name", "size"), [("post_norm1", 8), ("qkv_bais", 24), ("q_norm", 4), ("qkv_scale", 24)])
def test_an_unread_tensor_is_refused_by_name(name, size):
    with pytest.raises(framekiln.Error, match=f"never reads {name},"):
        stack_of(SIZES | {name: (size,)})[1].step()


def test_a_missing_or_misshapen_tensor_is_refused():
    with pytest.raises(framekiln.Error, match="needs 'down'"):
        stack_of({name: size for name, size in SIZES.items() if name != "down"})[1].step()
    with pytest.raises(framekiln.Error, match="fails on the shapes"):
        stack_of(SIZES | {"down": (8, 13)})[1].step()


def test_layers_share_a_program_whose_results_are_recorded():
    draft, stack = stack_of(SIZES, quantize="int8")
    assert [call.program for call in stack.prefill()] == ["backbone.prefill"] * 2
    assert draft.programs["backbone.prefill"].results == (floats(31, 8),)


@dataclass(frozen=True)
class Overwrites(Definition):
    def __call__(self, ops, t):
        return (t["x"].add_(1),)


@dataclass(frozen=True)
class Bare(Definition):
    sizes: object = None

    def __call__(self, ops, t):
        return t["x"] + 1


@pytest.mark.parametrize(
    ("definition", "message"),
    [
        (Overwrites(), "changes its input 'x'"),
        (Bare(), "must return a tuple"),
        (Bare((1, 2)), "fields must be numbers"),
        (type("Local", (Bare,), {"__qualname__": "f.<locals>.Local"})(), "top level"),
    ],
)
def test_a_faulty_definition_is_refused(definition, message):
    with pytest.raises(framekiln.Error, match=message):
        Draft(Options()).call("faulty", definition, {"x": floats(1, 8)}, {})


@pytest.mark.parametrize(
    ("family", "kinds"),
    [
        ("qwen3.5", {"keys": "growing", "recent": "ring", "state": "recurrent"}),
        ("edgerock", {"keys": "ring", "recent": "ring", "bank_keys": "recurrent", "scores": "recurrent"}),
    ],
)
def test_each_state_has_its_kind(family, kinds):
    state = plan_of(FIXTURES / family / "checkpoint").state_of("prefill")
    assert {name.rpartition(".")[2]: spec.kind for name, spec in state.items()}.items() >= kinds.items()


def test_a_plan_that_would_fail_later_is_refused():
    plan = plan_of(NANO / "checkpoint", codec="none", context=256)

    def faults(**changes):
        return "; ".join(recipe_faults(structs.replace(plan, **changes)))

    assert not faults()
    assert "defaults lack stop_temperature, stop_top_k, stop_top_p, max_frames" in faults(defaults={})
    embed, *blocks = plan.routines["prefill"]
    assert "the input 'x' of backbone.prefill is bound to no" in faults(routines=plan.routines | {"prefill": blocks})
    unbound = [structs.replace(embed, weights={}), *blocks]
    assert "the input 'table' of embed is bound to no" in faults(routines=plan.routines | {"prefill": unbound})
    rings = {name: StateSpec(spec.dtype, spec.shape, "ring") for name, spec in plan.state.items()}
    assert "must be `recurrent`" in faults(state=rings)
