"""Intervals and the paired test. The utterance is the unit: words of one utterance go wrong together.

Every draw is seeded, so the same counts always give the same answer.
"""

import math
from collections.abc import Iterator

import numpy as np
from numpy.typing import ArrayLike, NDArray

FALSE_ALARMS = 0.01  # the chance that an equally good bundle fails, over all measures together
FEWEST_PAIRS = 10  # n pairs give no p-value below 2^-n, so a handful could never fail

_Z = 1.959964  # of a 95% interval
_BLOCK = 1024  # resamples at a time
_BLOCKS = 16
_MOST_ENUMERATED = 14  # pairs, whose sign patterns are as many as the resamples
_ROUNDING = 1e-9

Floats = NDArray[np.float64]


def rate_interval(counts: ArrayLike, totals: ArrayLike) -> tuple[float, float]:
    """A 95% interval of sum(counts) / sum(totals), given one of each for every utterance.

    It is the bootstrap's, widened to Wilson's where that is wider: with few errors or none, resampling finds no spread.
    """
    low, high = bootstrap_interval(counts, totals)
    count = float(np.sum(counts))
    total = float(np.sum(totals))
    if count > total:  # insertions; this is no proportion
        return low, high
    wilson_low, wilson_high = _wilson_interval(count, total)
    return min(low, wilson_low), max(high, wilson_high)


def bootstrap_interval(counts: ArrayLike, totals: ArrayLike) -> tuple[float, float]:
    """The percentile bootstrap's 95% interval of sum(counts) / sum(totals). The counts may be paired differences."""
    table = np.array([counts, totals], dtype=np.float64)
    utterances = table.shape[1]
    generator = np.random.default_rng(0)
    ratios = []
    for _ in range(_BLOCKS):
        chosen = generator.integers(utterances, size=(_BLOCK, utterances))
        count, total = table[:, chosen].sum(-1)
        ratios.append(count / total)
    low, high = np.quantile(np.concatenate(ratios), [0.025, 0.975])
    return float(low), float(high)


def _wilson_interval(count: float, total: float) -> tuple[float, float]:
    centre = count + _Z**2 / 2
    spread = _Z * math.sqrt(count * (total - count) / total + _Z**2 / 4)
    scale = total + _Z**2
    return max(0.0, (centre - spread) / scale), min(1.0, (centre + spread) / scale)


def worse_p_values(differences: ArrayLike) -> list[float]:
    """For each measure, the chance that equally good bundles would look this much worse on any of the measures.

    `differences` is [pairs, measures], bundle minus baseline, where more is worse. This is a one-sided permutation
    test: if the bundles are alike, swapping the two sides of a pair changes nothing. Each measure is held against the
    largest statistic of all (Westfall and Young's max-T), so the p-values need no further correction.
    """
    table = np.asarray(differences, dtype=np.float64)
    norms = np.linalg.norm(table, axis=0)
    varying = norms > 0
    p_values = np.ones(len(norms))
    if varying.any():
        scaled = table[:, varying] / norms[varying]
        largest = np.concatenate([(signs @ scaled).max(1) for signs in _sign_patterns(len(table))])
        p_values[varying] = (largest[:, None] >= scaled.sum(0) - _ROUNDING).mean(0)
    return [float(value) for value in p_values]


def _sign_patterns(pairs: int) -> Iterator[Floats]:
    """Blocks [patterns, pairs] of 1 and -1: every pattern if they are few, or else the observed one and a sample."""
    if pairs <= _MOST_ENUMERATED:
        bits = (np.arange(2**pairs)[:, None] >> np.arange(pairs)) & 1
        yield 1.0 - 2.0 * bits
        return
    yield np.ones((1, pairs))
    generator = np.random.default_rng(0)
    for _ in range(_BLOCKS):
        yield generator.choice([1.0, -1.0], size=(_BLOCK, pairs))
