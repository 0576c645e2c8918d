"""What a model asks of its family: how a caller's text, settings and clips become requests."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Protocol

from torch import Tensor

from ...artifacts.manifest import Codec
from ..audio import Clip
from ..codecs.protocol import AudioCodec
from ..scheduling.protocols import R_co
from ..scheduling.requests import ScheduledRequest
from ..text.chunks import Chunk
from ..text.sentences import Passage
from ..voice import Encode


class Prompts(Protocol[R_co]):
    """A family's intake. Any thread may call it. Whatever can be refused is refused here, before any work."""

    def requests(
        self, prompt: object, given: Mapping[str, object], encode: Encode, codec: AudioCodec | None, *, streamed: bool
    ) -> Sequence[ScheduledRequest[R_co]]:
        """One for each of the `n` candidates. They give audio if there is a `codec`, and otherwise codes or text."""

    def check(self, given: Mapping[str, object], encode: Encode) -> int:
        """Refuse settings that no text could be spoken with. Returns the slots that a chunk would take."""

    def sentences(self, pieces: Iterable[str | None], given: Mapping[str, object]) -> Iterator[Passage | None]:
        """Cut a text where a stream may speak what has come so far, as `whole_sentences` does."""

    def chunks(self, text: str, given: Mapping[str, object], encode: Encode) -> Sequence[Chunk]:
        """The chunks that `requests` would make of a text. It keeps no prompts, so the text may be a whole book."""

    def live_room(self, given: Mapping[str, object], encode: Encode) -> int:
        """The bytes of text that one run can take word by word; 0 if it needs whole sentences."""

    def prepare_clip(self, clip: Clip, codec: Codec, preprocess: bool | None) -> tuple[Tensor, float | None]:
        """The samples [channels, samples] to encode, and the clip's level if the model speaks as loud as it."""
