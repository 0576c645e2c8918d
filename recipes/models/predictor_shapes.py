"""The dimensions of the released Qwen3-TTS and CSM models, for `--random-weights`."""

from typing import Any

_LANGUAGES = {"english": 2050, "german": 2053, "spanish": 2054, "chinese": 2055, "japanese": 2058, "french": 2061}
_LANGUAGES |= {"korean": 2064, "russian": 2069, "italian": 2070, "portuguese": 2071}
_SPEAKERS = {"serena": 3066, "vivian": 3065, "uncle_fu": 3010, "ryan": 3061, "aiden": 2861, "ono_anna": 2873}
_SPEAKERS |= {"sohee": 2864, "eric": 2875, "dylan": 2878}


def _transformer(width: int, inner: int, layers: int, heads: int, kv_heads: int, ids: int) -> dict[str, Any]:
    sizes = {"hidden_size": width, "intermediate_size": inner, "num_hidden_layers": layers, "vocab_size": ids}
    return sizes | {"num_attention_heads": heads, "num_key_value_heads": kv_heads}


def _qwen3_tts(size: str, width: int, kind: str) -> dict[str, Any]:
    markers = {"pad": 2148, "bos": 2149, "eos_token": 2150, "think": 2154, "nothink": 2155}
    markers |= {"think_bos": 2156, "think_eos": 2157}
    talker = _transformer(width, 3 * width, 28, 16, 8, 3072) | {
        "code_predictor_config": _transformer(1024, 3072, 5, 16, 8, 2048) | {"rope_theta": 1e6},
        "rope_theta": 1e6,
        "max_position_embeddings": 32768,
        "num_code_groups": 16,
        "text_vocab_size": 151936,
        "text_hidden_size": 2048,
        "codec_language_id": _LANGUAGES,
        "spk_id": _SPEAKERS if kind == "custom_voice" else {},
        **{f"codec_{name}_id": token for name, token in markers.items()},
    }
    return {"model_type": "qwen3_tts", "tts_model_type": kind, "tts_model_size": size, "talker_config": talker}


RELEASED: dict[str, dict[str, Any]] = {
    "Qwen/Qwen3-TTS-12Hz-0.6B-Base": _qwen3_tts("0b6", 1024, "base"),
    "Qwen/Qwen3-TTS-12Hz-0.6B-CustomVoice": _qwen3_tts("0b6", 1024, "custom_voice"),
    "Qwen/Qwen3-TTS-12Hz-1.7B-Base": _qwen3_tts("1b7", 2048, "base"),
    "Qwen/Qwen3-TTS-12Hz-1.7B-CustomVoice": _qwen3_tts("1b7", 2048, "custom_voice"),
    "Qwen/Qwen3-TTS-12Hz-1.7B-VoiceDesign": _qwen3_tts("1b7", 2048, "voice_design"),
    "sesame/csm-1b": _transformer(2048, 8192, 16, 32, 8, 2051)
    | {"model_type": "csm", "depth_decoder_config": _transformer(1024, 8192, 4, 8, 2, 2051)},
}
