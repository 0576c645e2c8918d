"""Whisper, which turns speech back into text. Needs the `eval` extra."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager

import soxr
import torch
import transformers
from transformers.models.whisper.tokenization_whisper import LANGUAGES, TO_LANGUAGE_CODE

from ...artifacts.errors import Error, unknown
from ...runtime.audio import Audio
from .words import Normaliser

_SPARE_TOKENS = 32
_PROMPT_TOKENS = 8  # room in the decoder for the language, the task and the like


def language_code(language: str) -> str:
    """Whisper's code for a code, a locale such as pt-BR, or an English name."""
    name = str(language).strip().lower()
    code = TO_LANGUAGE_CODE.get(name) or re.split("[-_]", name)[0]
    if code not in LANGUAGES:
        raise unknown("language for Whisper:", name, LANGUAGES.values())
    return code


class Whisper:
    """A Whisper checkpoint, from the hub or a folder, set to one language. It decodes greedily, in float32."""

    def __init__(self, name: str | os.PathLike[str], language: str = "en", device: str | torch.device = "cpu") -> None:
        self.name = os.fspath(name)
        self.language = language_code(language)
        self.language_name = LANGUAGES[self.language].title()
        with _loading(self.name):
            config, _ = transformers.PreTrainedConfig.get_config_dict(self.name)
        if config.get("model_type") != "whisper":
            kind = config.get("model_type", "unknown")
            raise Error(f"{self.name} is not a Whisper model (its type is {kind}). Name one like openai/whisper-base.")
        with _loading(self.name):
            self._processor = transformers.WhisperProcessor.from_pretrained(self.name)
            self._model = transformers.WhisperForConditionalGeneration.from_pretrained(self.name, dtype=torch.float32)
        torch.nn.Module.to(self._model, device)
        self._task = self._choose_task()
        self.normaliser = Normaliser(self.language, self._processor.tokenizer.english_spelling_normalizer)

    def _choose_task(self) -> dict[str, str]:
        """An English-only checkpoint takes neither a language nor a task."""
        known = getattr(self._model.generation_config, "lang_to_id", None) or {}
        if f"<|{self.language}|>" in known:
            return {"language": self.language, "task": "transcribe"}
        if self.language != "en":
            raise Error(f"{self.name} does not know {self.language_name}. Name one like openai/whisper-large-v3.")
        return {}

    def transcribe(self, audio: Audio, text: str) -> str:
        """What a listener hears in a clip of any length, clipped and mixed to mono.

        Whisper can repeat itself without end. So each 30 s may give about twice as many tokens as `text`, which the
        clip should say, has. Its words are not shown to Whisper.
        """
        extractor = self._processor.feature_extractor
        mono = audio.waveform.clamp(-1, 1).mean(0).numpy()
        samples = soxr.resample(mono, audio.sample_rate, extractor.sampling_rate)
        long = len(samples) > extractor.n_samples  # Whisper then moves its window on by its own timestamps
        inputs = extractor(
            samples,
            sampling_rate=extractor.sampling_rate,
            truncation=False,
            padding="longest" if long else "max_length",
            return_attention_mask=True,
            return_tensors="pt",
        )
        ample = 2 * len(self._processor.tokenizer.encode(text)) + _SPARE_TOKENS
        with _quietly(), torch.inference_mode():
            tokens = self._model.generate(
                **inputs.to(self._model.device),
                **self._task,
                return_timestamps=long,
                max_new_tokens=min(ample, self._model.config.max_target_positions - _PROMPT_TOKENS),
                do_sample=False,
                num_beams=1,
            )
            return self._processor.batch_decode(tokens, skip_special_tokens=True)[0].strip()


@contextmanager
def _loading(name: str) -> Iterator[None]:
    try:
        with _quietly():
            yield
    except Exception as error:  # the hub's client, its transport and each file's reader have their own
        reason = str(error).strip().partition("\n")[0].partition(". ")[0].rstrip(".")
        raise Error(
            f"Cannot load the recogniser {name} ({reason}). Give a Whisper model's hub id, like openai/whisper-base, "
            "or its folder."
        ) from error


@contextmanager
def _quietly() -> Iterator[None]:
    """Without transformers' advice on every call, or its progress bars. The application's own choices come back."""
    verbosity = transformers.logging.get_verbosity()
    bars = transformers.logging.is_progress_bar_enabled()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        yield
    finally:
        transformers.logging.set_verbosity(verbosity)
        if bars:
            transformers.logging.enable_progress_bar()
