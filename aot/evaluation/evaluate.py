"""`framekiln.evaluate`: refuse what can be refused, then speak, score and report."""

from importlib.util import find_spec
from typing import TYPE_CHECKING

import torch

from ...artifacts.errors import Error, check_number
from ...runtime.audio import Clip
from ...runtime.voice import Voice
from .report import check_report_folder, write_report
from .results import Evaluation
from .scoring import score
from .speaking import Location, Normalize, Progress, Speaker, check_seeds, record
from .texts import Texts, read_texts

if TYPE_CHECKING:
    from .recogniser import Whisper

DEFAULT_ASR = "openai/whisper-base"


def evaluate(
    bundle: Location,
    texts: Texts = None,
    *,
    voice: Voice | Clip | None = None,
    transcript: str | None = None,
    baseline: Location | None = None,
    asr: Location | None = None,
    language: str | None = None,
    normalize: Normalize = None,
    report: Location | None = None,
    max_wer: float | None = None,
    seed: int = 0,
    baseline_seed: int | None = None,
    device: str | torch.device | None = None,
    expect: str | None = None,
    expect_baseline: str | None = None,
    progress: Progress | None = None,
) -> Evaluation:
    """Speak some texts, transcribe them with Whisper, and measure what went wrong. A bad result raises nothing.

    `texts` is a list, or a file with one on each line. Text i is spoken with `seed + i`, and by the baseline with
    `baseline_seed + i`, which by default is the same. `max_wer` is a fraction. `report` is a folder for the page.
    `normalize` is the setting; what is heard is compared with the texts as they were given. `expect` and
    `expect_baseline` are the digests that the two bundles must have.
    """
    lines = read_texts(texts)
    if language is None:
        _require_latin_script(lines)
    if max_wer is not None:
        check_number("The bound on the word error rate, a fraction,", max_wer, 0, 1)
    check_seeds(seed, baseline_seed, baseline is not None)
    if expect_baseline is not None and baseline is None:
        raise Error("A baseline's digest needs a baseline. Give both, or neither.")
    if report is not None:
        check_report_folder(report)
    place = Speaker.open(bundle, device, expect).device
    if baseline is not None:
        Speaker.open(baseline, device, expect_baseline)
    whisper = open_whisper(DEFAULT_ASR if asr is None else asr, "en" if language is None else language, place)
    for text in lines:
        if not whisper.normaliser.words(text):
            raise Error(f"The text {text[:60]!r} has no words to score, only tags or fillers. Remove it.")

    recording = record(
        bundle,
        lines,
        baseline=baseline,
        voice=voice,
        transcript=transcript,
        language=None if language is None else whisper.language_name,
        normalize=normalize,
        seed=seed,
        baseline_seed=baseline_seed,
        device=device,
        expect=expect,
        expect_baseline=expect_baseline,
        progress=progress,
    )
    evaluation = score(recording, whisper, max_wer=max_wer, progress=progress)
    if report is not None:
        page = write_report(report, evaluation, recording)
        if progress is not None:
            progress(f"Wrote {page}")
    return evaluation


def open_whisper(name: Location = DEFAULT_ASR, language: str = "en", device: str | torch.device = "cpu") -> "Whisper":
    """Load the recogniser. Only this brings in the libraries of the `eval` extra."""
    missing = [library for library in ("jiwer", "transformers") if find_spec(library) is None]
    if missing:
        raise Error(
            f"eval needs {' and '.join(missing)}. Install the eval extra: pip install '.[eval]' in framekiln's source."
        )
    from .recogniser import Whisper

    return Whisper(name, language, device)


def _require_latin_script(texts: list[str]) -> None:
    """Told that speech is English when it is not, Whisper translates it."""
    letters = [character for text in texts for character in text if character.isalpha()]
    if sum(not letter.isascii() for letter in letters) > len(letters) / 2:
        raise Error("These texts are not English, which is the default. Name their language, as in --language zh.")
