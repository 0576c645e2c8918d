"""The second half of an evaluation: a recording is transcribed, measured and judged. It loads no bundle."""

from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Protocol

import msgspec
import numpy as np

from ...runtime.audio import Audio
from . import levels, statistics
from .recording import Recording, Speech
from .results import FLAGS, MEASURES, Change, Evaluation, Flag, Rate, Scores, Utterance

if TYPE_CHECKING:
    from .words import Edits, Normaliser

_SHORTEST_WORD = 0.1  # seconds, on average: nobody says ten words a second
_UNINTELLIGIBLE = 0.5  # a word error rate


class Recogniser(Protocol):
    name: str
    language: str
    normaliser: "Normaliser"

    def transcribe(self, audio: Audio, text: str) -> str: ...


def score(
    recording: Recording,
    recogniser: Recogniser,
    *,
    max_wer: float | None = None,
    progress: Callable[[str], None] | None = None,
) -> Evaluation:
    """It fails if the bundle is worse than its baseline beyond chance, or its word error rate is above `max_wer`."""
    tell = progress or (lambda _: None)
    scores = _score_speech(recording.texts, recording.speech, recogniser, tell)
    failures = []
    if max_wer is not None and scores.word_error_rate > max_wer:
        failures.append(f"The word error rate is {scores.word_error_rate:.1%}, above the bound of {max_wer:.1%}.")
    baseline = None
    changes = None
    if recording.baseline is not None:
        baseline = _score_speech(recording.texts, recording.baseline, recogniser, tell)
        changes = _compare(scores.utterances, baseline.utterances)
        failures.extend(_regressions(scores, baseline, changes))
    judged = baseline is not None or max_wer is not None
    return Evaluation(
        **msgspec.structs.asdict(scores),
        asr=recogniser.name,
        language=recogniser.language,
        notes=list(_notes(recording.texts, baseline or scores, recogniser)),
        failures=failures,
        passed=not failures if judged else None,
        baseline=baseline,
        changes=changes,
        divergence=recording.divergence,
    )


def _score_speech(texts: Sequence[str], speech: Speech, recogniser: Recogniser, tell: Callable[[str], None]) -> Scores:
    seconds = sum(audio.seconds for audio in speech.audio)
    tell(f"Transcribing {seconds:.0f} s from {speech.bundle} with {recogniser.name}")
    utterances = [
        _score_utterance(text, speech.seed + index, audio, recogniser)
        for index, (text, audio) in enumerate(zip(texts, speech.audio, strict=True))
    ]
    measures = {}
    for measure in MEASURES:
        counts, totals = np.array([utterance.tally(measure) for utterance in utterances]).T
        count = int(counts.sum())
        total = int(totals.sum())
        measures[measure] = Rate(count / total, *statistics.rate_interval(counts, totals), count, total)
    word_error_rate = measures["word_errors"].rate
    character_error_rate = measures["character_errors"].rate
    return Scores(speech.bundle, speech.seed, word_error_rate, character_error_rate, measures, utterances)


def _score_utterance(text: str, seed: int, audio: Audio, recogniser: Recogniser) -> Utterance:
    heard = "" if levels.is_silent(audio) else recogniser.transcribe(audio, text)
    edits = recogniser.normaliser.edits(text, heard)
    flags = _flags(audio, edits, recogniser.normaliser)
    return Utterance(text, seed, heard, audio.seconds, audio.finish_reason, flags=flags, **edits._asdict())


def _flags(audio: Audio, edits: "Edits", normaliser: "Normaliser") -> list[Flag]:
    if audio.finish_reason == "error":
        return ["not_finite"]
    flags: list[Flag] = []
    if audio.finish_reason != "stop":
        flags.append("runaway")
    elif audio.seconds < _SHORTEST_WORD * edits.words or _lacks_its_end(edits, normaliser):
        flags.append("early_stop")
    if levels.has_silence(audio):
        flags.append("silence")
    if levels.is_clipped(audio):
        flags.append("clipping")
    return flags


def _lacks_its_end(edits: "Edits", normaliser: "Normaliser") -> bool:
    """Whether, after the last word that was heard rightly, a quarter of the text and at least two words are missing."""
    missing = 0
    for span in reversed(edits.alignment):
        if span.kind == "equal":
            return missing >= max(2, edits.words / 4)
        missing += normaliser.count(span.written) - normaliser.count(span.heard)
    return False


def _compare(bundle: Sequence[Utterance], baseline: Sequence[Utterance]) -> dict[str, Change]:
    """In the test an utterance is at worst all wrong, so that one long babble cannot drown the other pairs."""
    found, totals = _tallies(bundle)
    wanted, _ = _tallies(baseline)
    p_values = statistics.worse_p_values(np.minimum(found, totals) - np.minimum(wanted, totals))
    changes = {}
    for measure, differences, own_totals, p_value in zip(MEASURES, (found - wanted).T, totals.T, p_values, strict=True):
        low, high = statistics.bootstrap_interval(differences, own_totals)
        difference = float(differences.sum() / own_totals.sum())
        changes[measure] = Change(difference, low, high, p_value, worse=p_value <= statistics.FALSE_ALARMS)
    if _only_one_breaks(bundle, baseline):
        changes["not_finite"] = msgspec.structs.replace(changes["not_finite"], worse=True)
    return changes


def _tallies(utterances: Sequence[Utterance]) -> tuple[statistics.Floats, statistics.Floats]:
    """The counts and the totals, each [utterances, measures]."""
    table = np.array([[own.tally(measure) for measure in MEASURES] for own in utterances], dtype=np.float64)
    return table[:, :, 0], table[:, :, 1]


def _only_one_breaks(bundle: Sequence[Utterance], baseline: Sequence[Utterance]) -> bool:
    """No seed makes a sound bundle's logits NaN, so one such utterance is beyond chance."""
    broken, baseline_broken = (any("not_finite" in own.flags for own in side) for side in (bundle, baseline))
    return broken and not baseline_broken


def _regressions(scores: Scores, baseline: Scores, changes: dict[str, Change]) -> Iterator[str]:
    for measure, change in changes.items():
        if not change.worse:
            continue
        before = baseline.measures[measure]
        after = scores.measures[measure]
        if measure == "not_finite":
            yield f"Logits or samples were not finite in {after.count} of {after.total} utterances."
        elif measure in FLAGS:
            yield f"{MEASURES[measure]} rose from {before.count} to {after.count} of {after.total} utterances."
        else:
            yield f"{MEASURES[measure]} rose from {before.rate:.1%} to {after.rate:.1%}."


def _notes(texts: Sequence[str], reference: Scores, recogniser: Recogniser) -> Iterator[str]:
    different = len(set(texts))
    if different < statistics.FEWEST_PAIRS:
        repeats = f", spoken as {len(texts)} utterances with a seed each" if len(texts) > different else ""
        yield f"The texts are few ({different}{repeats}), so the figures say little about others."
    if reference.word_error_rate > _UNINTELLIGIBLE:
        yield (
            f"Most words of {reference.bundle} were misheard. If it sounds right to you, check the language "
            f"({recogniser.language}), or name a larger recogniser."
        )
    if not recogniser.normaliser.spaced:
        yield "This language is written without spaces, so each character counts as a word."
