"""The manifest's records of the decode loop and of its prompts."""

from typing import Literal

from .program import Count, DType, Index, Record


class Channel(Record, frozen=True):
    """One draw of a step. Its routine takes the previous channel's values, or `x` at first, and gives `code`."""

    routine: str
    size: Count  # logits
    limit: Count  # valid ids among them
    position: Index = 0  # in the local transformer


class Column(Record, frozen=True):
    """Where one column of a generated row comes from.

    A `drawn` one is the draw of the channel `value`, and a `constant` one is the id `value`. A `tape` column takes the
    next id of those that the request brought, and `value` once they have run out.
    """

    source: Literal["drawn", "constant", "tape"]
    value: Index


class Stop(Record, frozen=True):
    """An utterance ends at the step in which each of the first `channels` draws `id`. That step gives no frame."""

    id: Index = 1
    channels: Count = 1


class Tokens(Record, frozen=True):
    """The rule of a decoder whose steps are text: each draw is the next row, and a request has its own stop ids."""


class Frames(Record, frozen=True):
    """The rule of a decoder whose steps are audio frames. The defaults are those of the MOSS models."""

    slot_id: Index  # the text column of a generated row
    pad_code: Index  # the code columns of a text row; real codes are below it
    unused_code: Index  # embeds to nothing, and so leaves a codebook out
    truncates: bool  # whether the model may be run with fewer codebooks
    decides: bool = True  # whether channel 0 is no codebook, and only decides: 0 continues
    stop: Stop = Stop()
    row: tuple[Column, ...] = ()  # of a generated row; by default `slot_id`, and then each codebook
    predictor: bool = False  # whether the backbone draws the first codebook, and the others have settings of their own


class Masked(Record, frozen=True):
    """What makes a decoder fill in masked frames, by the routines `masked.pass`, `masked.fill` and `masked.redraw`."""

    mask_id: Count  # real codes are below it
    frame_rate: Count


class Conditioning(Record, frozen=True):
    """What the routine `conditioning` takes from a request, and what it gives to the backbone."""

    size: Index  # of the vector `conditioning`
    by_speaker: bool  # whether it takes `speaker`, an index into the decoder's speakers
    adds: bool  # whether it gives `added`, for every row
    rows: Index  # of the `prefix` that it gives
    of_voice: bool = False  # whether the vector is a voice's embedding. A request with none is then not conditioned.


class Decoder(Record, frozen=True):
    """The decode loop. Unless it is `masked`, it runs the routines `prefill`, `backbone` and one for each channel."""

    context: Count
    columns: tuple[Count, ...]  # for each column of a prompt row, the number of valid ids
    channels: tuple[Channel, ...]
    seen_width: Count
    width: Count  # of the hidden state
    frames: Frames | None = None  # None: the steps are text tokens
    penalise_prompt: bool = False
    suppress_stop: bool = False
    backbone: bool = True  # False: the channels alone, for a caller that has its own
    masked: Masked | None = None  # such a decoder has no channels
    recurrent: DType | None = None  # if steps overwrite their state, the dtype of its recurrence
    window: Index = 0  # rows after which a state of fixed size has begun to drop some
    ranks: bool = False  # whether `controls` has the column RANKED
    most_context: Index = 0  # the largest context that the model can be built with; 0 if its recipe did not say
    speakers: tuple[str, ...] = ()  # that a request can name; the first is the default
    conditioning: Conditioning | None = None

    @property
    def rule(self) -> Tokens | Frames | Masked:
        """What this decoder generates, and so which loop runs it."""
        return self.masked or self.frames or Tokens()

    @property
    def conditioned_by_speaker(self) -> bool:
        """Whether a speaker's name goes to the conditioning, and not into the prompt."""
        return self.conditioning is not None and self.conditioning.by_speaker

    @property
    def generated_row(self) -> tuple[Column, ...]:
        """The source of each column of the row that a step leads to."""
        if self.frames is None:
            return (Column("drawn", 0),)
        codes = (Column("drawn", channel) for channel in range(self.frames.decides, len(self.channels)))
        return self.frames.row or (Column("constant", self.frames.slot_id), *codes)

    @property
    def text_ids(self) -> int:
        """The ids that the text column takes. Among frames' columns, it is the first that is not drawn."""
        sources = [column.source for column in self.generated_row]
        return self.columns[next((place for place, source in enumerate(sources) if source != "drawn"), 0)]

    @property
    def stop_is_extra_id(self) -> bool:
        """Whether the stop is an id of the first codebook's channel that is no code, as an end-of-speech token is."""
        return self.frames is not None and not self.frames.decides and self.frames.stop.id >= self.frames.pad_code


class Prompt(Record, frozen=True):
    """How text becomes prompt rows.

    A speech model's `cloning` is by a voice's `codes`, which a transcript makes it continue; by `turns`, each a voice
    with its own transcript; or `none`.
    """

    builder: str
    tokenizer: Literal["sentencepiece", "tokenizers", "stand-in"]
    tokenizer_file: str | None = None
    ids: dict[str, Index] = {}
    chat_template: str | None = None
    special_tokens: dict[str, str] = {}
    cloning: Literal["codes", "turns", "none"] = "codes"
