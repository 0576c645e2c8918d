"""What an evaluation finds. `eval --json` prints these records as they are. Every rate is a fraction."""

from typing import Literal

import msgspec

from .recording import Divergence

Flag = Literal["runaway", "early_stop", "silence", "clipping", "not_finite"]

FLAGS: dict[Flag, str] = {
    "runaway": "Runaways",
    "early_stop": "Early stops",
    "silence": "Silence",
    "clipping": "Clipping",
    "not_finite": "Not finite",
}
MEASURES = {"word_errors": "Word errors", "character_errors": "Character errors"} | {
    str(flag): title for flag, title in FLAGS.items()
}


class Span(msgspec.Struct, frozen=True):
    """A run of normalised words that were all heard rightly, or none of them. One side may then be empty."""

    kind: Literal["equal", "misheard"]
    written: str
    heard: str


class Utterance(msgspec.Struct, frozen=True):
    text: str
    seed: int
    heard: str  # as the recogniser wrote it
    seconds: float
    finish_reason: str | None
    words: int
    word_errors: int
    characters: int
    character_errors: int
    flags: list[Flag]
    alignment: list[Span]

    def tally(self, measure: str) -> tuple[int, int]:
        """What it adds to a measure's count, and to the total that the count is a share of."""
        if measure == "word_errors":
            return self.word_errors, self.words
        if measure == "character_errors":
            return self.character_errors, self.characters
        return int(measure in self.flags), 1


class Rate(msgspec.Struct, frozen=True):
    """`count` in `total` words, characters or utterances, with a 95% interval."""

    rate: float
    low: float
    high: float
    count: int
    total: int


class Change(msgspec.Struct, frozen=True):
    """The bundle's rate minus the baseline's, with a 95% interval. `p_value` allows for all the measures tested."""

    difference: float
    low: float
    high: float
    p_value: float
    worse: bool


class Scores(msgspec.Struct, frozen=True):
    """How one bundle did. `measures` has the keys of `MEASURES`."""

    bundle: str
    seed: int
    word_error_rate: float
    character_error_rate: float
    measures: dict[str, Rate]
    utterances: list[Utterance]


class Evaluation(Scores, frozen=True, omit_defaults=True):
    """A bundle's scores and the verdict. `passed` is None with neither a baseline nor a bound to judge by."""

    asr: str
    language: str
    notes: list[str]  # what a reader must know to trust the figures
    failures: list[str]
    passed: bool | None = None
    baseline: Scores | None = None
    changes: dict[str, Change] | None = None
    divergence: Divergence | None = None
