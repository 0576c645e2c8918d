"""The manifest's records of the decode loop and of its prompts."""

from typing import Any, Literal

from .program import Count, DType, Index, Record


class Channel(Record, frozen=True):
    """One draw of a step. Its routine takes the previous channel's values, or `x` at first, and gives `code`."""

    routine: str
    size: Count  # logits
    limit: Count  # valid ids among them
    position: Index = 0  # in the local transformer


class Frames(Record, frozen=True):
    """What makes a decoder's steps audio frames. Channel 0 decides (0 continues, 1 stops); the others are codes."""

    slot_id: Index  # the text column of a generated row
    pad_code: Index  # the code columns of a text row; real codes are below it
    unused_code: Index  # embeds to nothing, and so leaves a codebook out
    truncates: bool  # whether the model may be run with fewer codebooks


class Masked(Record, frozen=True):
    """What makes a decoder fill in masked frames, by the routines `masked.pass`, `masked.fill` and `masked.redraw`."""

    mask_id: Count  # real codes are below it
    frame_rate: Count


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


class Prompt(Record, frozen=True):
    """How text becomes prompt rows."""

    builder: str
    tokenizer: Literal["sentencepiece", "tokenizers", "stand-in"]
    tokenizer_file: str | None = None
    ids: dict[str, Index] = {}
    chat_template: str | None = None
    special_tokens: dict[str, str] = {}


def from_format_1(plan: dict[str, Any]) -> None:
    """Bring the decoder and the prompt of a format 1 plan up to date, in place."""
