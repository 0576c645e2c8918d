"""An evaluation's figures in words, as both the terminal and the page give them."""

from .recording import Divergence
from .results import FLAGS, Change, Evaluation, Rate, Utterance


def spell_rate(measure: str, rate: Rate) -> str:
    return f"{rate.count} of {rate.total}" if measure in FLAGS else f"{rate.rate:.1%}"


def spell_interval(rate: Rate) -> str:
    return f"{rate.low:.1%} to {rate.high:.1%}"


def spell_change(change: Change) -> str:
    """In percentage points."""
    return f"{100 * change.difference:+.1f}" if change.difference else "0"


def spell_change_interval(change: Change) -> str:
    if change.low == change.high:
        return "in every pair"
    return f"{100 * change.low:+.1f} to {100 * change.high:+.1f}"


def spell_p_value(change: Change) -> str:
    return "< 0.001" if change.p_value < 0.001 else f"{change.p_value:.3f}"


def spell_divergence(divergence: Divergence) -> str:
    if divergence.nats is None:
        return f"not measured. {divergence.reason}"
    return (
        f"{divergence.nats:.3g} nats a draw, over {divergence.frames} frames of {divergence.utterances} utterances; "
        f"{divergence.worst_frame:.3g} in the worst frame."
    )


def verdict(evaluation: Evaluation) -> str | None:
    if evaluation.passed is None:
        return None
    if evaluation.changes is None:
        return "Within the bound on word errors" if evaluation.passed else "Above the bound on word errors"
    if any(change.worse for change in evaluation.changes.values()):
        return "Worse than the baseline, beyond chance"
    return "No worse than the baseline, allowing for chance" if evaluation.passed else "Above the bound on word errors"


def worst_first(evaluation: Evaluation) -> list[int]:
    """The utterances' numbers, by how badly the bundle spoke them, and then by how much the two differ."""

    def order(index: int) -> tuple[float, float]:
        baseline = _badness(evaluation.baseline.utterances[index]) if evaluation.baseline else 0.0
        own = _badness(evaluation.utterances[index])
        return -own, baseline if own else -baseline

    return sorted(range(len(evaluation.utterances)), key=order)


def _badness(utterance: Utterance) -> float:
    """A flag weighs as much as a text with every word wrong."""
    return len(utterance.flags) + utterance.word_errors / utterance.words
