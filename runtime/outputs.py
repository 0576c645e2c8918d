"""What a request gives, other than `Audio`."""

from dataclasses import dataclass

from torch import Tensor

from .audio import Audio


@dataclass(frozen=True, eq=False)
class Output:
    """A speech model gives `codes` [frames, n_vq]. A text model gives `tokens`, with any stop id, and `text`."""

    finish_reason: str
    codes: Tensor | None = None
    tokens: Tensor | None = None
    text: str | None = None


@dataclass(frozen=True, eq=False)
class TextPiece:
    """Part of a text model's answer. The `tokens` and the `text` of a candidate's pieces join to its `Output`'s."""

    tokens: Tensor
    text: str
    finish_reason: str | None  # of the last piece, which may have no text
    candidate: int


Result = Audio | Output
Piece = Audio | TextPiece | Output
