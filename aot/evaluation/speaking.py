"""The first half of an evaluation: the bundles speak. It needs no recogniser and nothing of the `eval` extra."""

import gc
import math
import os
from collections.abc import Callable
from dataclasses import dataclass

import torch

from ...artifacts.bundle import Bundle
from ...artifacts.errors import Error, UnknownError, check_count
from ...runtime.audio import Audio, Clip
from ...runtime.execution.loader import choose_build
from ...runtime.model import Model, load
from ...runtime.voice import Voice, is_saved_voice
from . import divergence
from .recording import Divergence, Recording, Speech
from .statistics import FEWEST_PAIRS
from .texts import Texts, read_texts

Location = str | os.PathLike[str]
Normalize = str | Callable[[str], str] | None
Progress = Callable[[str], None]

_LAST_SEED = 2**63  # leaves room for one more a text


@dataclass(frozen=True)
class Speaker:
    """A bundle that is known to make audio on this machine, not yet loaded."""

    bundle: Bundle
    device: torch.device
    location: Location

    @classmethod
    def open(cls, location: Location, device: str | torch.device | None, expect: str | None = None) -> "Speaker":
        bundle = Bundle.open(location, expect)
        plan = bundle.manifest.plan
        if plan.decoder.frames is None:
            raise Error(f"{location} is a text model ({plan.family}), and eval judges speech. Use `framekiln diff`.")
        if plan.codec is None or plan.prompt is None:
            raise Error(
                f"{location} has no codec, so it makes no audio to judge. "
                "Rebuild it without --codec none or --only frame, or name a codec."
            )
        _, place = choose_build(bundle, device)
        bundle.check_intact()
        return cls(bundle, place, location)


def record(
    bundle: Location,
    texts: Texts = None,
    *,
    baseline: Location | None = None,
    voice: Voice | Clip | None = None,
    transcript: str | None = None,
    language: str | None = None,
    normalize: Normalize = None,
    seed: int = 0,
    baseline_seed: int | None = None,
    device: str | torch.device | None = None,
    expect: str | None = None,
    expect_baseline: str | None = None,
    progress: Progress | None = None,
) -> Recording:
    """Speak the texts with a bundle, and with its baseline, loading one at a time. Text i gets `seed + i`.

    `language` is an English name, and goes to a model that takes one. A comparison of too few texts to tell anything
    repeats them under further seeds.
    """
    tell = progress or (lambda _: None)
    lines = read_texts(texts)
    seed, baseline_seed = check_seeds(seed, baseline_seed, baseline is not None)
    speaker = Speaker.open(bundle, device, expect)
    prompting = _Prompting(voice, transcript, language, normalize)
    if baseline is None:
        speech, _ = _speak(speaker, lines, seed, prompting, tell)
        return Recording(lines, speech)

    teacher = Speaker.open(baseline, device, expect_baseline)
    lines = lines * math.ceil(FEWEST_PAIRS / len(lines))
    speech, settings = _speak(speaker, lines, seed, prompting, tell)
    _free_memory()
    baseline_speech, baseline_settings = _speak(teacher, lines, baseline_seed, prompting, tell)
    _free_memory()
    reason = divergence.incomparable(teacher.bundle.manifest.plan, speaker.bundle.manifest.plan)
    if reason is not None:
        return Recording(lines, speech, baseline_speech, Divergence(reason=reason))

    tell("Forcing both bundles through the baseline's utterances")
    lessons = divergence.teach(teacher.bundle, teacher.device, lines, baseline_seed, baseline_settings)
    _free_memory()
    settings["voice"] = baseline_settings["voice"]  # a near tie in the encoder would give the two different prompts
    measured = divergence.follow(speaker.bundle, speaker.device, lines, lessons, settings)
    _free_memory()
    return Recording(lines, speech, baseline_speech, measured)


def check_seeds(seed: int, baseline_seed: int | None, compared: bool) -> tuple[int, int]:
    """The first seed of the bundle and of the baseline, which by default are the same."""
    seed = check_count("seed", seed, 0, _LAST_SEED)
    if baseline_seed is None:
        return seed, seed
    if not compared:
        raise Error("A baseline seed needs a baseline. Give both, or neither.")
    return seed, check_count("The baseline's seed", baseline_seed, 0, _LAST_SEED)


@dataclass(frozen=True)
class _Prompting:
    """What every text is spoken with."""

    voice: Voice | Clip | None
    transcript: str | None
    language: str | None
    normalize: Normalize

    def settings(self, model: Model) -> dict[str, object]:
        """As this model takes them, with the voice encoded."""
        voice = self.voice
        if isinstance(voice, str | os.PathLike) and is_saved_voice(voice):
            voice = Voice.load(voice)
        if voice is not None and not isinstance(voice, Voice):
            voice = model.encode_voice(voice)
        settings: dict[str, object] = {"voice": voice, "transcript": self.transcript, "normalize": self.normalize}
        model.check_settings(audio=True, **settings)
        if self.language is None:
            return settings
        try:
            model.check_settings(audio=True, language=self.language, **settings)
        except UnknownError:  # this family goes by the text alone
            return settings
        return settings | {"language": self.language}


def _speak(
    speaker: Speaker, texts: list[str], seed: int, prompting: _Prompting, tell: Progress
) -> tuple[Speech, dict[str, object]]:
    """A bundle's utterances, and the settings that it made them with."""
    tell(f"Speaking {len(texts)} texts with {speaker.location}")
    if speaker.bundle.manifest.random_weights:
        tell("warning: this bundle has random weights, so its output is noise.")
    model = load(speaker.location, speaker.device, expect=speaker.bundle.expected)
    settings = prompting.settings(model)
    audio = speak_all(model, texts, seed, settings)
    return Speech(os.fspath(speaker.location), seed, audio), settings


def speak_all(model: Model, texts: list[str], seed: int, settings: dict[str, object]) -> list[Audio]:
    """Each text's audio, batched. One whose logits or samples were not finite is empty, and ends with `error`."""
    for text in texts:  # refusals come first, so that any later error is the model's own failure
        try:
            model.spoken_text(text, **settings)
        except Error as error:
            raise Error(f"Cannot speak {text[:60]!r}. {error}") from error
    codec = model.manifest.plan.codec
    assert codec is not None
    failed = Audio(torch.zeros((codec.channels, 0)), codec.sample_rate, "error")
    items = [{"prompt": text, "seed": seed + index, **settings} for index, text in enumerate(texts)]
    spoken = [failed] * len(texts)
    for index, result in model.as_completed(items, audio=True):
        if isinstance(result, Audio) and result.waveform.isfinite().all():
            spoken[index] = result
    return spoken


def _free_memory() -> None:
    """A model's parts refer to one another, so its weights stay until a collection."""
    gc.collect()
    torch.cuda.empty_cache()
