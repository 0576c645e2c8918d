"""A bundle with no int8 heads, or no tables of q, k and v, as release 0.1.0 built them, still takes a fine-tune."""

import pytest
from support import LOCAL

from framekiln.aot.assembly import new_manifest
from framekiln.aot.matching import read_like
from framekiln.artifacts.bundle import Bundle
from framekiln.recipes.draft import Options
from framekiln.recipes.families import prepare


@pytest.mark.parametrize("heads", [True, False], ids=["int8 heads", "float heads"])
def test_a_rebind_quantises_the_heads_only_if_its_bundle_did(tmp_path, heads):
    options = Options(codec="none", quantize="int8", quantize_heads=heads)
    prepared = prepare(str(LOCAL / "checkpoint"), options)
    again = read_like(Bundle(tmp_path, new_manifest(prepared, [])), LOCAL / "checkpoint")
    kinds = {program.inputs["head"].dtype for program in again.plan.programs.values() if "head" in program.inputs}
    assert kinds == ({"float32", "int8"} if heads else {"float32"})  # the decision's head is never quantised
    assert again.weights.keys() == again.plan.weights_of(again.plan.routines)


@pytest.mark.parametrize("tables", [True, False], ids=["tables", "no tables"])
def test_a_rebind_tabulates_the_first_local_layer_only_if_its_bundle_did(tmp_path, tables):
    prepared = prepare(str(LOCAL / "checkpoint"), Options(codec="none", tabulate_qkv=tables))
    again = read_like(Bundle(tmp_path, new_manifest(prepared, [])), LOCAL / "checkpoint")
    first, *later, _ = (call.program for call in again.plan.routines["channel.2"])
    assert first == ("local.table_step" if tables else "local.step")
    assert set(later) == {"local.step"}
    assert again.plan.routines == prepared.plan.routines
