"""Conditioning for each request: a vector or a named speaker, which a recipe's program turns into backbone rows."""

from collections.abc import Sequence

from msgspec import structs
from torch import nn

from ..artifacts.decoder import Conditioning
from ..artifacts.errors import Error, check_count
from ..artifacts.manifest import Call, Dimension, Plan, TensorSpec
from .draft import COUNT, SLOTS, Draft, floats, ids
from .modules.roles import conditioner
from .programs.conditioning import Condition

MOST_SIZE = 4096  # of a vector
_SEQUENCES = {"sequences": Dimension(typical=2, most=4096)}


def with_conditioning(
    draft: Draft,
    plan: Plan,
    call: Call | nn.Module,
    *,
    size: int = 0,
    speakers: Sequence[str] = (),
    of_voice: bool = False,
) -> Plan:
    """A speech model's plan, whose requests take a vector of `size` numbers, one of `speakers`, or both.

    `call`, or a module in its place, runs once a request. It takes `conditioning` float32 [1, size] and `speaker` int64
    [1], an index into `speakers`. It gives `added` [1, width], which is added to every row of the backbone, and
    `prefix` [rows, width], which goes before the prompt. It may leave out one of each pair. If the vector is
    `of_voice`, it is a voice's embedding, and a request that has none is not conditioned.
    """
    decoder = plan.decoder
    if decoder.frames is None or decoder.masked or not decoder.backbone or decoder.conditioning:
        raise Error("Conditioning needs a whole speech model that draws frame after frame, and has none yet.")
    check_count("The size of the conditioning vector", size, 0, MOST_SIZE)
    _check_speakers(speakers)
    if not isinstance(call, Call):
        call = conditioner(draft, call, size, speakers)
    program = draft.programs[call.program]
    taken = {name: spec for name, spec in program.inputs.items() if name not in call.weights}
    wanted = ({"conditioning": floats(1, size)} if size else {}) | ({"speaker": ids(1)} if speakers else {})
    if not wanted or taken != wanted:
        raise Error(
            f"The conditioner takes {_spelt(taken)}, and with these `size` and `speakers` it is given "
            f"{_spelt(wanted)}. Make them agree."
        )
    given = dict(zip(program.outputs, program.results, strict=True))
    rows = int(given["prefix"].shape[0]) if "prefix" in given and given["prefix"].shape else 0
    allowed = {"added": floats(1, decoder.width), "prefix": floats(rows, decoder.width)}
    if any(allowed.get(name) != spec for name, spec in given.items()) or rows >= decoder.context:
        raise Error(
            f"The conditioner gives {_spelt(given)}. It must give float32 added [1, {decoder.width}], "
            f"prefix [rows, {decoder.width}] with fewer rows than the context, or both."
        )

    condition = _condition(draft, decoder.width, rows, adds="added" in given)
    for name in ("prefill", "backbone"):
        draft.routines[name].insert(1, condition)  # after the embedding
    draft.routines["conditioning"] = [call]
    record = Conditioning(size, bool(speakers), "added" in given, rows, of_voice)
    decoder = structs.replace(decoder, conditioning=record, speakers=tuple(speakers) or decoder.speakers)
    return structs.replace(plan, decoder=decoder)


def _condition(draft: Draft, width: int, rows: int, *, adds: bool) -> Call:
    inputs = {"x": floats("count", width), "slots": ids("sequences")}
    if rows:
        inputs |= {"positions": ids("sequences"), "prefix": floats("slots", rows, width), "prefix_start": ids("slots")}
    if adds:
        inputs["added"] = floats("slots", width)
    return draft.call("condition", Condition(), inputs, {}, dimensions=COUNT | _SEQUENCES | SLOTS)


def _check_speakers(speakers: Sequence[str]) -> None:
    named = not isinstance(speakers, str) and all(isinstance(name, str) and name.strip() for name in speakers)
    if not named or len({name.strip().casefold() for name in speakers}) < len(speakers):
        raise Error("speakers must be a list of names that differ in more than their case. Correct the recipe.")


def _spelt(specs: dict[str, TensorSpec]) -> str:
    return ", ".join(f"{spec.dtype} {name} {list(spec.shape)}" for name, spec in specs.items()) or "nothing"
