"""MOSS-TTS-Local: a Qwen3 backbone once a frame, then a narrower local transformer between adapters."""

from collections.abc import Callable, Iterator
from functools import partial

import msgspec
from torch import Tensor

from ...artifacts.manifest import Call, Decoder, Frames, Index, Plan, Prompt
from ...kernels.ops import DEFINITIONS
from .. import frames, llama, modules
from ..checkpoint import Checkpoint
from ..draft import Draft
from ..layers import Depth, Size, swiglu
from ..programs import Adapter
from ..released import CODEC_V1
from ..stacks import embedding, seen_width
from ..tokenizer_files import add_tokenizer

FAMILY = "moss-tts-local"
DEFAULTS: dict[str, int | float | list[int]] = {
    "temperature": 1.0,
    "top_k": 50,
    "top_p": 0.95,
    "repetition_penalty": 1.1,
    "stop_temperature": 1.5,
    "stop_top_k": 50,
    "stop_top_p": 1.0,
    "max_frames": 4096,
    "max_text_tokens": 0,
}


class _Config(msgspec.Struct):
    language_config: llama.Config
    n_vq: frames.Codebooks = 32
    audio_vocab_size: frames.Codes = 1024
    audio_pad_code: frames.Codes = 1024
    local_hidden_size: Size = 1536
    local_ffn_hidden_size: Size = 8960
    local_num_layers: Depth = 4
    additional_mlp_ffn_hidden_size: Size = 2048
    im_start_token_id: Index = 151644
    im_end_token_id: Index = 151645
    audio_start_token_id: Index = 151652
    audio_end_token_id: Index = 151653
    audio_user_slot_token_id: Index = 151654
    audio_assistant_gen_slot_token_id: Index = 151656


def recipe(checkpoint: Checkpoint, draft: Draft) -> Plan:
    # The unrelated delay-pattern model has the same model type.
    if "local_num_layers" not in checkpoint.config and not checkpoint.has("local_transformer.norm.weight"):
        raise checkpoint.unsupported("this is the delay-pattern MOSS-TTS, which has no local transformer")
    config = checkpoint.read_config(_Config)
    whole = not draft.options.only_frame
    language = config.language_config
    count = config.n_vq
    pad = config.audio_pad_code
    width = language.hidden_size
    context = draft.options.context_within(language.max_position_embeddings, 4096)
    frames.codebook_sizes(checkpoint, [config.audio_vocab_size] * count, count, pad)
    go = config.audio_assistant_gen_slot_token_id
    special = frames.special_ids(checkpoint, config, go, language.vocab_size)
    prompt = Prompt(FAMILY, *add_tokenizer(checkpoint, draft, "tokenizers"), special) if whole else None

    # A pad code has an embedding like any other, so leaving a codebook out takes one more row, of zeros.
    text = checkpoint.take("model.embedding_list.0.weight", language.vocab_size, width)
    audio = [checkpoint.take(f"model.embedding_list.{c}.weight", pad + 1, width) for c in range(1, count + 1)]
    fed_back = [text[[go, go]], *audio]  # a stopped frame's codes are thrown away, so both decisions feed the slot id
    if whole:
        embed, _ = embedding(
            draft, "embed", [text, *(frames.with_zeros(table, pad + 2) for table in audio)], draft.dtype
        )
        frames.add_backbone(
            draft, embed, llama.stack(checkpoint, draft, "model.language_model", "backbone", language, context)
        )
    del text

    blocks = msgspec.structs.replace(
        language,
        hidden_size=config.local_hidden_size,
        intermediate_size=config.local_ffn_hidden_size,
        num_hidden_layers=config.local_num_layers,
    )
    local = llama.stack(checkpoint, draft, "local_transformer", "local", blocks, count + 1, rope=False)
    entry, inward = _inward_adapter(checkpoint, draft, config)
    channels = frames.add_channels(draft, local, [entry], _draws(checkpoint, draft, config, inward, fed_back), pad + 1)
    frames.finish(checkpoint, draft, r"model\.language_model\.embed_tokens\.weight")

    decoder = Decoder(
        context=context,
        columns=(language.vocab_size, *[pad + 1] * count),
        channels=channels,
        seen_width=seen_width(pad + 1),
        width=width,
        frames=Frames(slot_id=go, pad_code=pad, unused_code=pad + 1, truncates=True),
        penalise_prompt=True,
        suppress_stop=checkpoint.source is None,
        backbone=whole,
    )
    return draft.plan(FAMILY, decoder, prompt, DEFAULTS, frames.add_codec(checkpoint, draft, CODEC_V1, count, pad))


def _inward_adapter(checkpoint: Checkpoint, draft: Draft, config: _Config) -> tuple[Call, Callable[[Tensor], Tensor]]:
    """The call that takes a hidden state to the local width, and the same as a function of a table's rows."""
    width = config.language_config.hidden_size
    out = config.local_hidden_size
    module = draft.replacement("local.adapter")
    if module is not None:
        return modules.adapter(draft, "local.adapter", module, width, out), partial(modules.tabulate, module)
    tensors = swiglu(checkpoint, "speech_embedding_to_local_mlp", width, config.additional_mlp_ffn_hidden_size, out)
    exact = {name: tensor.float() for name, tensor in tensors.items()}

    def tabulate(table: Tensor) -> Tensor:
        return Adapter()(DEFINITIONS, {"x": table.float(), **exact})[0]

    return frames.adapter(draft, "local.adapter", tensors, width), tabulate


def _draws(
    checkpoint: Checkpoint, draft: Draft, config: _Config, inward: Callable[[Tensor], Tensor], embeddings: list[Tensor]
) -> Iterator[frames.Draw]:
    """Each channel's own adapter, norm and head, and its embeddings tabulated through the inward adapter."""
    width = config.language_config.hidden_size
    pad = config.audio_pad_code
    for c, table in enumerate(embeddings):
        if draft.replacements("code.head" if c else "decision.head") is not None:  # the module has all of its own
            tables = draft.add_weights(f"channel.{c}", {"feedback": inward(table)}, draft.dtype)
            yield frames.Draw({}, pad if c else 2, tables["feedback"])
            continue
        # Within a clip the control token is only ever one of two ids, and a pad code is never drawn.
        if c == 0:
            head = checkpoint.take("lm_heads.0.weight", config.language_config.vocab_size, width)
            head = head[[config.audio_assistant_gen_slot_token_id, config.audio_end_token_id]]
        else:
            head = checkpoint.take(f"lm_heads.{c}.weight", pad + 1, width)[:pad]
        prefix = f"local_to_speech_embedding_mlps.{c}"
        inner = config.additional_mlp_ffn_hidden_size
        outward = swiglu(checkpoint, prefix, config.local_hidden_size, inner, width)
        outward["head_norm"] = checkpoint.take(f"layer_norm_before_lm_heads.{c}.weight", width)
        tables = draft.add_weights(f"channel.{c}", {"head": head, "feedback": inward(table)}, draft.dtype)
        yield frames.Draw(
            draft.add_layer(f"channel.{c}", outward) | {"head": tables["head"]}, len(head), tables["feedback"]
        )
