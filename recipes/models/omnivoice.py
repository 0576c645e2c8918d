"""OmniVoice: a Qwen3 stack whose rows all see one another, which fills in a block of masked frames step by step."""

import msgspec
import torch

from ...artifacts.controls import MOST_CONTEXT, MOST_ROWS, Controls
from ...artifacts.errors import Error
from ...artifacts.manifest import Call, Decoder, Dimension, Frames, Masked, Plan, Prompt
from .. import llama
from ..checkpoint import Checkpoint
from ..codecs.needs import Needs
from ..codecs.registry import add_codec
from ..draft import Draft, floats, ids
from ..frames import Codebooks, Codes, with_zeros
from ..programs.masked import Noise, Redraw, Unmask
from ..released import HIGGS_CODEC
from ..stacks import Stack, embedding
from ..tokenizer_files import add_tokenizer, token_ids

FAMILY = "omnivoice"
FRAME_RATE = 25
DEFAULTS: dict[str, int | float | list[int]] = {
    "steps": 32,
    "guidance": 2.0,
    "t_shift": 0.1,
    "layer_penalty": 5.0,
    "position_temperature": 5.0,
    "class_temperature": 0.0,
    "chunk_threshold": 30.0,
    "chunk_duration": 15.0,
}
_MARKERS = ("denoise", "lang_start", "lang_end", "instruct_start", "instruct_end", "text_start", "text_end")
_ROWS = {"count": Dimension(typical=1024, most=MOST_ROWS + 1)}
_FRAMES = {"frames": Dimension(typical=384, most=MOST_CONTEXT)}


class _Config(msgspec.Struct):
    llm_config: llama.Config
    num_audio_codebook: Codebooks = 8
    audio_vocab_size: Codes = 1025
    audio_mask_id: Codes = 1024


def recipe(checkpoint: Checkpoint, draft: Draft) -> Plan:
    """A row has a text id and a code of each codebook. One id past each table embeds to nothing."""
    config = checkpoint.read_config(_Config)
    language = config.llm_config
    count = config.num_audio_codebook
    size = config.audio_vocab_size
    if draft.options.only_frame:
        raise Error(f"{checkpoint.name} fills all frames at once and has no frame part. Leave out --only frame.")
    if language.model_type != "qwen3" or config.audio_mask_id != size - 1:
        raise checkpoint.unsupported("llm_config must be qwen3, and audio_mask_id the last of audio_vocab_size")
    context = draft.options.context_within(min(language.max_position_embeddings, MOST_CONTEXT))
    vocabulary = language.vocab_size
    width = language.hidden_size
    prompt = Prompt(FAMILY, *add_tokenizer(checkpoint, draft, "tokenizers"), _markers(checkpoint, vocabulary))

    text = checkpoint.take("llm.embed_tokens.weight", vocabulary, width)
    audio = checkpoint.take("audio_embeddings.weight", count * size, width).chunk(count)
    embed, _ = embedding(draft, "embed", [with_zeros(table, len(table) + 1) for table in (text, *audio)], draft.dtype)
    del text
    stack = llama.stack(checkpoint, draft, "llm", "backbone", language, context)
    draft.routines["masked.pass"] = [embed, *stack.packed(_ROWS["count"], Dimension(typical=18, most=MOST_ROWS + 2))]
    heads = draft.add_weights("code", {"head": checkpoint.take("audio_heads.weight", count * size, width)}, draft.dtype)
    _add_selection(draft, stack, heads, count, size)
    checkpoint.finish("codebook_layer_offsets", r".*\.rotary_emb\.inv_freq")

    decoder = Decoder(
        context=context,
        columns=(vocabulary + 1, *[size + 1] * count),
        channels=(),
        seen_width=1,
        width=width,
        frames=Frames(slot_id=vocabulary, pad_code=size, unused_code=size, truncates=False),
        masked=Masked(mask_id=size - 1, frame_rate=FRAME_RATE),
    )
    draft.batches = (1, 8)  # one set of programs serves any batch
    codec = add_codec(checkpoint, draft, HIGGS_CODEC, Needs(count, size - 1, "bidirectional", FRAME_RATE))
    return draft.plan(FAMILY, decoder, prompt, DEFAULTS, codec)


def _markers(checkpoint: Checkpoint, vocabulary: int) -> dict[str, int]:
    """The ids that divide a prompt. Only the tokenizer has them; in the released one they are the last."""
    if checkpoint.source is None:
        return {name: token % vocabulary for token, name in enumerate(_MARKERS, start=-len(_MARKERS))}
    found = {spelling: token for spelling, token in token_ids(checkpoint).items() if token < vocabulary}
    missing = [name for name in _MARKERS if f"<|{name}|>" not in found]
    if missing:
        raise Error(f"tokenizer.json in {checkpoint.name} lacks <|{missing[0]}|>. Use the model's own tokenizer.")
    return {name: found[f"<|{name}|>"] for name in _MARKERS}


def _add_selection(draft: Draft, stack: Stack, heads: dict[str, str], count: int, size: int) -> None:
    def noise(name: str, start: int, lanes: int) -> Call:
        weights = draft.add_weights(name, {"lanes": torch.arange(start, start + lanes)})
        inputs = {"counters": ids("frames", 3), "lanes": ids("lanes")}
        dimensions = _FRAMES | {"lanes": Dimension(typical=count * size, most=count * size + 1)}
        return draft.call("noise", Noise(), inputs, weights, dimensions=dimensions)

    cells = {"codes": ids("frames", count), "controls": floats("frames", len(Controls._fields))}
    inputs = cells | {
        "x": floats("count", stack.shape.width),
        "sources": ids("frames", 2),
        "owners": ids("frames"),
        "quota": ids("frames"),
        "uniform": floats("frames", count),
    }
    unmask = draft.call("unmask", Unmask(stack.shape.eps), inputs, stack.norm | heads, dimensions=_ROWS | _FRAMES)
    draft.routines["masked.fill"] = [noise("positions", 0, count), unmask]
    inputs = cells | {
        "logits": floats("frames", count, size),
        "filled": ids("frames", count),
        "uniform": floats("frames", count * size),
    }
    redraw = draft.call("redraw", Redraw(), inputs, {}, dimensions=_FRAMES)
    draft.routines["masked.redraw"] = [noise("classes", count, count * size), redraw]
