"""What `diff` finds. The fields are the keys of its JSON."""

from dataclasses import dataclass
from typing import Literal

from ...artifacts.manifest import Check

CauseKind = Literal["broken", "int8", "precision", "fine-tune", "unrelated", "configuration"]


@dataclass(frozen=True)
class Side:
    name: str  # as the user gave it
    digest: str


@dataclass(frozen=True)
class Speed:
    name: str
    before_ms: float
    after_ms: float


@dataclass(frozen=True)
class Cause:
    """Why the second bundle's logits are not the first's."""

    kind: CauseKind
    explanation: str
    advice: str
    command: str | None = None  # that tells more; the advice leads up to it


@dataclass(frozen=True)
class Loss:
    """Something that the first bundle could do and the second cannot. `kind` is the name by which it is allowed."""

    kind: str
    what: str


@dataclass(frozen=True)
class Difference:
    """`failures` says what makes the second bundle a regression. Keys alone do so only if the diff was strict."""

    facts: list[str]
    keys: list[str]
    numerics: list[Check]
    speed: list[Speed]
    notes: list[str]  # what could not be compared, and why
    failures: list[str]
    details: dict[str, str]  # for each failure, its figures and its bound
    cause: Cause | None  # None if the logits agree and nothing that they depend on changed, or were not compared
    lost: list[Loss]  # allowed or not
    before: Side
    after: Side

    @property
    def passed(self) -> bool:
        return not self.failures
