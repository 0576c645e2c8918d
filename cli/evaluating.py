"""`framekiln eval`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ..artifacts.errors import VerificationError
from .shared import (
    AsJson,
    BundlePath,
    Device,
    Expect,
    ExpectBaseline,
    Normalize,
    normalizer,
    note,
    print_json,
    print_table,
    transcript_text,
)

if TYPE_CHECKING:
    from ..aot.evaluation.results import Evaluation

_WORST_SHOWN = 5
_LONGEST_SHOWN = 200  # characters of a text or a transcript


def evaluate(
    bundle: BundlePath,
    texts: Annotated[
        Path | None, typer.Option(metavar="FILE", help="One text on each line. Default: 40 English sentences.")
    ] = None,
    voice: Annotated[Path | None, typer.Option(metavar="CLIP", help="A sound file or saved voice to speak in.")] = None,
    transcript: Annotated[
        str | None, typer.Option(help="What the clip says. MOSS continues it; OmniVoice needs it.")
    ] = None,
    baseline: Annotated[
        str | None, typer.Option(metavar="BUNDLE", help="Compare with this bundle, text by text.")
    ] = None,
    asr: Annotated[
        str | None,
        typer.Option(metavar="MODEL", help="A Whisper model's hub id or folder. Default: openai/whisper-base."),
    ] = None,
    language: Annotated[str | None, typer.Option(help="Of the texts, as a code or a name. Default: English.")] = None,
    normalize: Normalize = "auto",
    report: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Write index.html here, with the audio and the misheard words.")
    ] = None,
    max_wer: Annotated[
        float | None, typer.Option(metavar="FRACTION", help="Fail if the word error rate is above this.")
    ] = None,
    seed: Annotated[int, typer.Option(help="Text number i, from 0, is spoken with this seed plus i.")] = 0,
    baseline_seed: Annotated[int | None, typer.Option(help="The same, for the baseline. Default: --seed.")] = None,
    device: Device = None,
    expect: Expect = None,
    expect_baseline: ExpectBaseline = None,
    as_json: AsJson = False,
) -> None:
    """Speak some texts and score what Whisper hears. Exits with 1 if that is worse than a baseline beyond chance."""
    from ..aot.evaluation import evaluate as evaluating

    evaluation = evaluating.evaluate(
        bundle,
        texts,
        voice=voice,
        transcript=transcript and transcript_text(transcript),
        baseline=baseline,
        asr=asr,
        language=language,
        normalize=normalizer(normalize),
        report=report,
        max_wer=max_wer,
        seed=seed,
        baseline_seed=baseline_seed,
        device=device,
        expect=expect,
        expect_baseline=expect_baseline,
        progress=note,
    )
    if as_json:
        print_json(evaluation)
    else:
        print_evaluation(evaluation)
    if evaluation.failures:
        raise VerificationError(f"{bundle} failed. {' '.join(evaluation.failures)}")


def print_evaluation(evaluation: "Evaluation") -> None:
    from ..aot.evaluation import summary

    print(f"{len(evaluation.utterances)} utterances, heard by {evaluation.asr} in the language {evaluation.language}.")
    _print_measures(evaluation)
    _print_worst(evaluation)
    closing = [f"Note: {line}" for line in evaluation.notes]
    if evaluation.divergence is not None:
        closing.insert(0, f"Teacher-forced divergence: {summary.spell_divergence(evaluation.divergence)}")
    if evaluation.passed:
        closing.append(f"Passed. {summary.verdict(evaluation)}.")
    if closing:
        print("", *closing, sep="\n")


def _print_measures(evaluation: "Evaluation") -> None:
    from ..aot.evaluation import summary
    from ..aot.evaluation.results import MEASURES

    header = ["Measure", "Bundle (95% interval)"]
    sides = [evaluation.measures]
    if evaluation.baseline is not None:
        header = ["Measure", "Baseline (95% interval)", "Bundle", "Change, points", "p", ""]
        sides.insert(0, evaluation.baseline.measures)
    rows = []
    for measure, title in MEASURES.items():
        row = [title]
        for rates in sides:
            row.append(f"{summary.spell_rate(measure, rates[measure])} ({summary.spell_interval(rates[measure])})")
        if evaluation.changes is not None:
            change = evaluation.changes[measure]
            row.append(f"{summary.spell_change(change)} ({summary.spell_change_interval(change)})")
            row.append(summary.spell_p_value(change))
            row.append("WORSE" if change.worse else "")
        rows.append(row)
    print_table(header, rows)


def _print_worst(evaluation: "Evaluation") -> None:
    from ..aot.evaluation import summary

    for number in summary.worst_first(evaluation)[:_WORST_SHOWN]:
        utterance = evaluation.utterances[number]
        if not utterance.word_errors and not utterance.flags:
            break
        flags = "".join(f", {flag.replace('_', ' ')}" for flag in utterance.flags)
        print(f"\nSeed {utterance.seed}: {utterance.word_errors} wrong for {utterance.words} words{flags}")
        print(f"  text:  {utterance.text[:_LONGEST_SHOWN]}")
        print(f"  heard: {' '.join(utterance.heard.split())[:_LONGEST_SHOWN]}")
