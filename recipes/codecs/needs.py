"""What a model asks of its codec."""

from collections.abc import Mapping
from dataclasses import dataclass

from ...artifacts.errors import Error
from ...artifacts.manifest import CodecKind
from ..checkpoint import Checkpoint


@dataclass(frozen=True)
class Needs:
    codebooks: int  # the codec may have more; the model uses the first
    codebook_size: int
    kind: CodecKind = "causal"
    frame_rate: float | None = None  # for a model that counts on one
    folder: str | None = None  # in which the model's checkpoint carries its codec
    encodes: bool = True  # whether the model takes clips; if not, a codec may leave its encoder out

    def check(self, codec: Checkpoint, codebooks: int, codebook_size: int, frame_rate: float) -> None:
        """Refuse a codec of these dimensions if it cannot decode the model's codes."""
        cure = "Give the model's own codec, the one that it was trained with."
        if codebooks < self.codebooks or codebook_size != self.codebook_size:
            raise Error(
                f"The codec {codec.name} has {codebooks} codebooks of {codebook_size}, and the model makes "
                f"{self.codebooks} of {self.codebook_size}. {cure}"
            )
        if self.frame_rate not in (None, frame_rate):
            raise Error(
                f"The codec {codec.name} has {frame_rate:g} frames a second, and the model {self.frame_rate:g}. {cure}"
            )


def check_rules(checkpoint: Checkpoint, rules: Mapping[str, bool]) -> None:
    """Refuse a config for the first rule that does not hold."""
    for rule, holds in rules.items():
        if not holds:
            raise checkpoint.unsupported(rule)
