"""The dimensions of released models, so that `--random-weights` needs no download."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..artifacts.errors import Error, unknown
from .checkpoint import Checkpoint, RandomCheckpoint
from .models import edgerock, predictor_shapes, qwen3_5
from .reading.layouts import open_stored
from .source import Source

NANO = "OpenMOSS-Team/MOSS-TTS-Nano-100M"
NANO_CODEC = "OpenMOSS-Team/MOSS-Audio-Tokenizer-Nano"
CODEC_V1 = "OpenMOSS-Team/MOSS-Audio-Tokenizer"
CODEC_V2 = "OpenMOSS-Team/MOSS-Audio-Tokenizer-v2"
HIGGS_CODEC = "eustlb/higgs-audio-v2-tokenizer"
MIMI = "kyutai/mimi"
SMALL = "laion/Humaneness-Voice-Small"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
_QWEN3 = {"max_position_embeddings": 40960, "rope_theta": 1e6}
_LAST_STAGES = ((768, 768, 640, 12, 10, 2), (1280, 1280, 768, 32, 10, 1))  # of both large codecs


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


def _local() -> dict[str, Any]:
    backbone = _text("qwen3", (2048, 6144, 28, 16, 8), vocab_size=155648, **_QWEN3)
    return {"model_type": "moss_tts_delay", "local_num_layers": 4, "language_config": backbone}


def _local_v15(*backbone: int) -> dict[str, Any]:
    sizes = {"n_embd": 2560, "n_inner": 9728, "n_head": 32, "layer_norm_epsilon": 1e-6, "rope_base": 1e6}
    return {
        "model_type": "moss_tts_local",
        "qwen3_config": _text("qwen3", backbone, vocab_size=151936, **_QWEN3),
        "gpt2_config": sizes | {"activation_function": "silu", "position_embedding_type": "rope"},
    }


def _codec(rate: int, channels: int, codebooks: int, *stages: tuple[int, ...]) -> dict[str, Any]:
    """An encoder stage is (width in, width, width out, layers, seconds, patch after). The decoder mirrors them."""

    def patch(size: int) -> list[dict[str, Any]]:
        return [{"module_type": "PatchedPretransform", "patch_size": size}] if size > 1 else []

    encoder = patch(240)
    decoder = patch(240)
    for before, width, after, layers, seconds, size in stages:
        kind = {"causal": True, "norm": "layer_norm", "positional_embedding": "rope", "gating": "none"}
        sizes = {"d_model": width, "num_heads": width // 64, "dim_feedforward": 4 * width, "num_layers": layers}
        stage = {"module_type": "Transformer", "context_duration": seconds, "layer_scale": 0.01, **kind, **sizes}
        encoder += [stage | {"input_dimension": before, "output_dimension": after}, *patch(size)]
        decoder[:0] = [*patch(size), stage | {"input_dimension": after, "output_dimension": before}]
    widths = {"input_dim": 768, "rvq_dim": 512, "output_dim": 768, "codebook_dim": 8}
    return {
        "model_type": "moss-audio-tokenizer",
        "sampling_rate": rate,
        "downsample_rate": rate * 2 // 25,
        "number_channels": channels,
        "encoder_kwargs": encoder,
        "decoder_kwargs": decoder,
        "quantizer_kwargs": widths | {"codebook_size": 1024, "num_quantizers": codebooks},
    }


def _text(model_type: str, sizes: tuple[int, ...], **rest: float) -> dict[str, Any]:
    names = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
    return {"model_type": model_type, "tie_word_embeddings": True, **dict(zip(names, sizes, strict=True)), **rest}


CONFIGS: dict[str, dict[str, Any]] = {
    NANO: _nano(),
    "OpenMOSS-Team/MOSS-TTS-Nano": _nano(),
    "OpenMOSS-Team/MOSS-TTS-Local-Transformer": _local(),
    "OpenMOSS-Team/MOSS-TTS-Local-Transformer-v1.5": _local_v15(2560, 9728, 36, 32, 8),
    SMALL: _local_v15(1024, 3072, 28, 16, 8),
    "k2-fsa/OmniVoice": {
        "model_type": "omnivoice",
        "llm_config": _text("qwen3", (1024, 3072, 28, 16, 8), vocab_size=151676, **_QWEN3),
    },
    HIGGS_CODEC: {"model_type": "higgs_audio_v2_tokenizer"},
    MIMI: {"model_type": "mimi"},
    "Qwen/Qwen3-TTS-Tokenizer-12Hz": {"model_type": "qwen3_tts_tokenizer_12hz"},
    NANO_CODEC: _codec(
        48000,
        2,
        16,
        (240, 256, 384, 4, 4, 2),
        (768, 256, 384, 2, 6, 2),
        (768, 256, 384, 2, 8, 2),
        (768, 256, 192, 4, 10, 4),
    ),
    CODEC_V1: _codec(24000, 1, 32, (240, 768, 384, 12, 10, 2), (768, 768, 384, 12, 10, 2), *_LAST_STAGES),
    CODEC_V2: _codec(
        48000,
        2,
        32,
        (240, 768, 384, 12, 1, 2),
        *((768, 768, 384, 12, seconds, 2) for seconds in (2, 4, 8)),
        *_LAST_STAGES,
    ),
    SMOLLM2: _text(
        "llama",
        (576, 1536, 30, 9, 3),
        vocab_size=49152,
        max_position_embeddings=8192,
        rope_theta=1e5,
        rms_norm_eps=1e-5,
    ),
    "Qwen/Qwen3-1.7B": _text("qwen3", (2048, 6144, 28, 16, 8), vocab_size=151936, **_QWEN3),
    **qwen3_5.RELEASED,
    **edgerock.RELEASED,
    **predictor_shapes.RELEASED,
}


def open_checkpoint(
    name: str, *, random_weights: bool, weights: str | None = None, adapters: Sequence[tuple[str, float]] = ()
) -> Checkpoint:
    """With random weights, `name` is a released model (its owner and case do not matter) or a folder with a config."""
    if not random_weights:
        return open_stored(name, weights, adapters)
    if weights or adapters:
        option = "--weights" if weights else "--adapter"
        raise Error(f"--random-weights reads no tensors, so it has no use for {option}. Leave one of them out.")
    if (Path(name) / "config.json").is_file():
        source = Source(name)
        return RandomCheckpoint(source.label, source.json("config.json"))
    for released, config in CONFIGS.items():
        if name.lower() in (released.lower(), released.lower().partition("/")[2]):
            return RandomCheckpoint(released, config)
    raise unknown("released model for --random-weights:", name, CONFIGS)
