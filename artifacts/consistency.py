"""What a manifest's types cannot say: that its parts refer to one another, and agree."""

from collections.abc import Iterator
from pathlib import PurePosixPath

from .controls import SETTINGS, STOP_SETTINGS, Controls
from .manifest import BATCH, Build, Decoder, Frames, Manifest, Masked, Plan, Tokens, form_name

_STEP = ("slots", "positions", "span")
_CHANNEL = ("x", "hidden", *_STEP, "controls", "seen", "pairs")
_CELLS = ("x", "codes", "sources", "owners", "quota", "controls", "counters")
_MASKED_DEFAULTS = ("steps", "t_shift", *Controls._fields, "chunk_threshold", "chunk_duration")
_FRAME_DEFAULTS = ("max_frames", "max_text_tokens")
_TOKEN_DEFAULTS = ("max_tokens", "stop_ids")


def is_inside(name: str) -> bool:
    """Whether a relative path stays within the folder that it is joined to."""
    path = PurePosixPath(name)
    return bool(path.parts) and not path.is_absolute() and ".." not in path.parts and name.isprintable()


def manifest_faults(manifest: Manifest) -> Iterator[str]:
    yield from plan_faults(manifest.plan)
    if not manifest.builds:
        yield "it has no builds"
    for build in manifest.builds:
        yield from _build_faults(manifest.plan, build)
    prompt = manifest.plan.prompt
    named = sorted(manifest.program_files)
    named += [prompt.tokenizer_file] if prompt and prompt.tokenizer_file is not None else []
    for name in (*named, *manifest.files):
        if name not in manifest.files or not is_inside(name):
            yield f"it names {name!r}, which is not a file of the bundle"


def recipe_faults(plan: Plan) -> Iterator[str]:
    """Why a recipe's plan may not be built. Only those of `plan_faults` keep a bundle that exists from opening."""
    yield from plan_faults(plan)
    yield from _flow_faults(plan)
    missing = [name for name in _needed_defaults(plan.decoder) if name not in plan.defaults]
    if missing:
        yield f"its defaults lack {', '.join(missing)}"
    for name, spec in plan.state_of("backbone").items():
        if spec.kind != "growing" and not plan.decoder.recurrent:
            yield f"steps overwrite the {spec.kind} state {name}, so the decoder must be `recurrent`"


def _needed_defaults(decoder: Decoder) -> tuple[str, ...]:
    match decoder.rule:
        case Masked():
            return _MASKED_DEFAULTS
        case Frames(decides=decides):
            return (*STOP_SETTINGS, *_FRAME_DEFAULTS) if decides else _FRAME_DEFAULTS
        case Tokens():
            return _TOKEN_DEFAULTS


def plan_faults(plan: Plan) -> Iterator[str]:
    for name, program in plan.programs.items():
        sizes = {size for spec in program.inputs.values() for size in spec.shape if isinstance(size, str)}
        stray = sorted(sizes - {BATCH, *program.dimensions})
        if stray:
            yield f"the program {name} does not declare its dimension {stray[0]!r}"
    for name, spec in plan.state.items():
        if not spec.shape or any(isinstance(size, str) for size in spec.shape[1:]):
            yield f"the state {name} has no fixed shape"
    for name, calls in plan.routines.items():
        for call in calls:
            if call.program not in plan.programs:
                yield f"the routine {name} calls {call.program!r}, which is no program"
            elif stray := [
                key for key in (*call.weights, *call.state) if key not in plan.programs[call.program].inputs
            ]:
                yield f"the routine {name} binds {stray[0]!r}, which is no input of {call.program}"
            elif stray := [tensor for tensor in call.state.values() if tensor not in plan.state]:
                yield f"the routine {name} uses {stray[0]!r}, which is no state"
    needed = [channel.routine for channel in plan.decoder.channels]
    if plan.decoder.backbone:
        needed += ["prefill", "backbone"]
    if plan.decoder.masked:
        needed = ["masked.pass", "masked.fill", "masked.redraw"]
        if plan.codec:
            needed.append("codec.decode")
        if not (plan.decoder.frames and plan.prompt):
            yield "a masked decoder needs frames and a prompt"
        if plan.codec and not (plan.codec.encoder and 2 * plan.codec.reach < plan.codec.max_chunk):
            yield "a masked decoder's codec needs an encoder, and a max_chunk of more than two windows"
    elif plan.codec:
        needed += ["codec.lookup", "codec.decode"]
        if plan.codec.encodes:
            rounds = range(min(plan.codec.codebooks, len(plan.routines)))
            needed += ["codec.encode", *(f"codec.quantize.{k}" for k in rounds)]
    if plan.decoder.conditioning:
        needed.append("conditioning")
    yield from (f"it lacks the routine {name}" for name in needed if not plan.routines.get(name))
    yield from _decoder_faults(plan.decoder)


def _arguments(plan: Plan) -> dict[str, set[str]]:
    """The values that the runtime passes to each routine that it runs."""

    def outputs(routine: str) -> set[str]:
        return {name for call in plan.routines.get(routine, ()) for name in plan.programs[call.program].outputs}

    conditions = ("added", "prefix", "prefix_start") if plan.decoder.conditioning else ()
    arguments = {
        "conditioning": {"conditioning", "speaker"},
        "prefill": {"rows", *_STEP, *conditions},
        "backbone": {"rows", *_STEP, *conditions},
        "masked.pass": {"rows", "sequences", "starts"},
        "masked.fill": set(_CELLS),
        "masked.redraw": {*_CELLS, *outputs("masked.fill")},
        "codec.lookup": {"rows"},
        "codec.encode": {"x", "slots", "positions", "length"},
        "codec.decode": {"x", "slots", "positions"},
    }
    if plan.codec and plan.codec.kind == "bidirectional":
        arguments["codec.decode"] = {"rows", "length"}
    arguments |= {name: {"x"} for name in plan.routines if name.startswith("codec.quantize.")}
    fed: set[str] = set()
    for channel in plan.decoder.channels:
        arguments[channel.routine] = {*_CHANNEL, *fed}
        fed |= outputs(channel.routine) & {"projected"}
    return arguments


def _flow_faults(plan: Plan) -> Iterator[str]:
    """Each input that would have no value when its call runs."""
    for routine, known in _arguments(plan).items():
        for call in plan.routines.get(routine, ()):
            program = plan.programs[call.program]
            for name in program.inputs:
                if name not in known and name not in call.weights and name not in call.state:
                    yield (
                        f"in the routine {routine}, the input {name!r} of {call.program} is bound to no weight or "
                        f"state, and is none of the values at hand ({', '.join(sorted(known))})"
                    )
            known.update(program.outputs)


def _decoder_faults(decoder: Decoder) -> Iterator[str]:
    if not decoder.masked:
        yield from _rule_faults(decoder)
    if any(not channel.limit <= channel.size <= decoder.seen_width for channel in decoder.channels):
        yield "a channel's limit, size and seen_width must not decrease"


def _rule_faults(decoder: Decoder) -> Iterator[str]:
    row = decoder.generated_row
    channels = decoder.channels
    if not channels or len(row) != len(decoder.columns) or (decoder.frames is None and len(channels) > 1):
        yield "the decoder needs one channel, constant or tape for each column of a row"
        return
    for place, (column, ids) in enumerate(zip(row, decoder.columns, strict=True)):
        if column.value >= (len(channels) if column.source == "drawn" else ids):
            yield f"the {column.source} column {place} has no {column.value} to take"
    if decoder.frames is None:
        return
    stop = decoder.frames.stop
    fed_back = [
        (column.value, ids) for column, ids in zip(row, decoder.columns, strict=True) if column.source == "drawn"
    ]
    if all(channel < decoder.frames.decides for channel, _ in fed_back):
        yield "the decoder feeds no codebook back"
    if decoder.stop_is_extra_id and any(channel == 0 and ids <= stop.id for channel, ids in fed_back):
        yield "the column of channel 0 must take the stop too, since steps may run on past it"
    if stop.channels > len(channels) or any(stop.id >= channel.limit for channel in channels[: stop.channels]):
        yield "the decoder can never draw its stop"
    elif decoder.frames.decides and (stop.channels > 1 or not stop.id):
        yield "a decision must stop by itself, and continue at 0"
    elif decoder.stop_is_extra_id and (stop.channels > 1 or stop.id != channels[0].limit - 1):
        yield "a stop that is no code must be the last id of channel 0"


def _build_faults(plan: Plan, build: Build) -> Iterator[str]:
    if not build.batches or not build.sampling:
        yield "a build has no variants"
    stray = [name for pins in build.sampling for name in pins if name not in (*SETTINGS, *STOP_SETTINGS)]
    if stray:
        yield f"a build pins {stray[0]!r}, which is no sampling setting"
    wanted = {form_name(*form) for form in plan.forms(build.batches, build.sampling)}
    for name in sorted(wanted ^ {artifact.name for artifact in build.artifacts}):
        yield f"a build {'lacks' if name in wanted else 'has no use for'} the artifact {name}"
    for artifact in build.artifacts:
        if artifact.program not in plan.programs:
            yield f"an artifact is of {artifact.program!r}, which is no program"
        if artifact.backend not in build.backends or artifact.backend not in build.toolchains:
            yield f"a build does not describe its back end {artifact.backend!r}"
