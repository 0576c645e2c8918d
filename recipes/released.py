"""The dimensions of released models, so that `--random-weights` needs no download."""

from pathlib import Path
from typing import Any

from ..artifacts.errors import unknown
from .checkpoint import Checkpoint, RandomCheckpoint, StoredCheckpoint
from .source import Source

NANO = "OpenMOSS-Team/MOSS-TTS-Nano-100M"
NANO_CODEC = "OpenMOSS-Team/MOSS-Audio-Tokenizer-Nano"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


def _nano() -> dict[str, Any]:
    special = ("im_start", "im_end", "audio_start", "audio_end", "audio_user_slot", "audio_assistant_slot")
    blocks = {"n_embd": 768, "n_layer": 12, "n_head": 12, "position_embedding_type": "rope"}
    return {
        "model_type": "moss_tts_nano",
        "gpt2_config": blocks | {"vocab_size": 16384, "n_positions": 32768},
        "n_vq": 16,
        "local_transformer_layers": 1,
        "audio_pad_token_id": 1024,
        "audio_tokenizer_pretrained_name_or_path": NANO_CODEC,
    } | {f"{name}_token_id": token for token, name in enumerate(special, start=4)}


def _nano_codec() -> dict[str, Any]:
    def patch(size: int) -> dict[str, Any]:
        return {"module_type": "PatchedPretransform", "patch_size": size}

    def stage(widths: tuple[int, int], layers: int, seconds: int) -> dict[str, Any]:
        kind = {"causal": True, "norm": "layer_norm", "positional_embedding": "rope", "gating": "none"}
        sizes = {"d_model": 256, "num_heads": 4, "dim_feedforward": 1024, "num_layers": layers, "layer_scale": 0.01}
        ends = {"input_dimension": widths[0], "output_dimension": widths[1], "context_duration": seconds}
        return {"module_type": "Transformer", **kind, **sizes, **ends}

    # Each encoder stage: widths, layers, seconds of context, and the patch after it. The decoder is the mirror image.
    stages = (((240, 384), 4, 4, 2), ((768, 384), 2, 6, 2), ((768, 384), 2, 8, 2), ((768, 192), 4, 10, 4))
    encoder, decoder = [patch(240)], [patch(240)]
    for (before, after), layers, seconds, size in stages:
        encoder += [stage((before, after), layers, seconds), patch(size)]
        decoder[:0] = [patch(size), stage((after, before), layers, seconds)]
    widths = {"input_dim": 768, "rvq_dim": 512, "output_dim": 768, "codebook_dim": 8}
    return {
        "model_type": "moss-audio-tokenizer",
        "sampling_rate": 48000,
        "downsample_rate": 3840,
        "number_channels": 2,
        "encoder_kwargs": encoder,
        "decoder_kwargs": decoder,
        "quantizer_kwargs": widths | {"codebook_size": 1024, "num_quantizers": 16},
    }


def _text(model_type: str, sizes: tuple[int, ...], **rest: float) -> dict[str, Any]:
    names = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
    return {"model_type": model_type, "tie_word_embeddings": True, **dict(zip(names, sizes, strict=True)), **rest}


CONFIGS: dict[str, dict[str, Any]] = {
    NANO: _nano(),
    "OpenMOSS-Team/MOSS-TTS-Nano": _nano(),
    NANO_CODEC: _nano_codec(),
    SMOLLM2: _text(
        "llama",
        (576, 1536, 30, 9, 3),
        vocab_size=49152,
        max_position_embeddings=8192,
        rope_theta=1e5,
        rms_norm_eps=1e-5,
    ),
    "Qwen/Qwen3-1.7B": _text(
        "qwen3", (2048, 6144, 28, 16, 8), vocab_size=151936, max_position_embeddings=40960, rope_theta=1e6
    ),
}


def open_checkpoint(name: str, *, random_weights: bool) -> Checkpoint:
    """With random weights, `name` is a released model (its owner and case do not matter) or a folder with a config."""
    if not random_weights:
        return StoredCheckpoint(name)
    if (Path(name) / "config.json").is_file():
        source = Source(name)
        return RandomCheckpoint(source.label, source.json("config.json"))
    for released, config in CONFIGS.items():
        if name.lower() in (released.lower(), released.lower().partition("/")[2]):
            return RandomCheckpoint(released, config)
    raise unknown("released model for --random-weights:", name, CONFIGS)
