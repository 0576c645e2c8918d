"""The settings of each kind of model. A field added here reaches Python, the commands and HTTP.

A field with no default takes the plan's. What depends on the model or on another setting is checked by its loop.
"""

from typing import Annotated

from msgspec import Struct

from ...artifacts.controls import MOST_STEPS
from .rules import (
    Choice,
    Clips,
    Control,
    Count,
    Flag,
    Ids,
    Name,
    Normalizer,
    Number,
    PerCodebook,
    SecondPrompt,
    Text,
    Vector,
)

COUNTER_RNG = "counter_cdf_v2"
LONGEST = 86400  # seconds

CodebookValues = float | tuple[float, ...]

# These are the same in several kinds.
_Seed = Annotated[int | None, Count("Makes the draws repeatable. Default: a new one each time.", 0, 2**64 - 1)]
_Candidates = Annotated[int, Count("Make this many candidates.", 1, 1024, http=False)]  # a response holds one
_Voice = Annotated[object, Clips("A sound file or saved voice; one a speaker.", text_only=True)]
_Transcript = Annotated[
    str | None,
    Text(
        "What the clip says. MOSS continues it; OmniVoice and CSM need it.",
        text_only=True,
        http="ref_text",
    ),
]
_Normalize = Annotated[
    object, Normalizer("auto, the default, reads markdown, numbers and dates as a person would.", text_only=True)
]
# A stream would wait for the end of each chunk, which a server's clients do not expect.
_Loudness = Annotated[
    float | None,
    Number("The loudness to bring speech to, in LUFS.", -60, -5, text_only=True, audio_only=True, http=False),
]
_Language = Annotated[str | None, Text("The language to speak.", text_only=True)]
_Instruction = Annotated[str | None, Text("How to speak, or in what voice.", text_only=True, http="instructions")]
_Frames = Annotated[int | None, Count("The duration, in frames.", 1)]
_DURATION = "The seconds of speech to ask the model for."
_PREDICTOR = "For the codebooks after the first, where a predictor draws them."
_MAX_FRAMES = "The most frames for each chunk of text."
_MIN_FRAMES = "The fewest frames for each chunk of text."


class Values(Struct, frozen=True, kw_only=True):
    """Base of every kind. Each field is annotated with a `Rule`."""


class SamplingValues(Values, frozen=True, kw_only=True):
    """What every model that draws step by step takes."""

    seed: _Seed = None
    temperature: Annotated[CodebookValues, PerCodebook("0 is argmax.")]
    top_k: Annotated[CodebookValues, PerCodebook("0 is off.")]
    top_p: Annotated[CodebookValues, PerCodebook("1 is off.")]
    repetition_penalty: Annotated[CodebookValues, PerCodebook("1 is off.")]
    presence_penalty: Annotated[CodebookValues, PerCodebook("0 is off.")]


class TokenValues(SamplingValues, frozen=True, kw_only=True):
    """A text model's settings."""

    n: _Candidates = 1
    max_tokens: Annotated[int, Count("The most tokens to generate.", 1)]
    stop_ids: Annotated[frozenset[int], Ids("Tokens that end the text.")]
    rng: Annotated[str, Choice(f"philox, or {COUNTER_RNG} for EdgeRock's draws.", ("philox", COUNTER_RNG))] = "philox"
    attempt_id: Annotated[int | None, Count(f"The request's id in {COUNTER_RNG}.", -(2**63), 2**64 - 1)] = None
    system: Annotated[str | None, Text("A system message for the chat template.", text_only=True)] = None
    chat: Annotated[bool | None, Flag("Whether to use the chat template.", text_only=True, option=False)] = None
    thinking: Annotated[bool | None, Flag("Whether a model that can think first does so.", text_only=True)] = None


class FramePartValues(SamplingValues, frozen=True, kw_only=True):
    """What turns a hidden state into a frame, and so all that `frame_sampler` takes."""

    stop_temperature: Annotated[float, Control("For the decision to stop.")]
    stop_top_k: Annotated[float, Control("For the decision to stop.", whole=True)]
    stop_top_p: Annotated[float, Control("For the decision to stop.")]
    predictor_temperature: Annotated[float | None, Control(_PREDICTOR)] = None
    predictor_top_k: Annotated[float | None, Control(_PREDICTOR, whole=True)] = None
    predictor_top_p: Annotated[float | None, Control(_PREDICTOR)] = None
    min_frames: Annotated[int, Count(_MIN_FRAMES, 0)] = 0
    n_vq: Annotated[int | None, Count("Use only the first N codebooks.", 1)] = None
    guidance: Annotated[float | None, Number("How far to push from the neutral prompt; 1 is off.", 0, 100)] = None


class FrameValues(FramePartValues, frozen=True, kw_only=True):
    """The settings of a speech model that draws frame after frame."""

    n: _Candidates = 1
    max_frames: Annotated[int, Count(_MAX_FRAMES, 1)]
    neutral: Annotated[
        object, SecondPrompt("The instruction of guidance's neutral prompt.", option="--neutral-instruction")
    ] = None
    mono: Annotated[bool, Flag("Whether to mix the channels down.", audio_only=True, option="--mono/--stereo")] = False
    speaker: Annotated[str | None, Name("One of the model's own speakers. Default: the first.")] = None
    conditioning: Annotated[tuple[float, ...] | None, Vector("The vector of a bundle that takes one.")] = None
    voice: _Voice = None
    transcript: _Transcript = None
    normalize: _Normalize = None
    # OpenAI's request has a `speed` of its own.
    speed: Annotated[float, Number("Changes the tempo, and keeps the pitch.", 0.25, 4, text_only=True, http=False)] = (
        1.0
    )
    loudness: _Loudness = None
    # How text is cut is not a client's to say: with tiny chunks, a server's limit on text would not bound the work.
    max_text_tokens: Annotated[
        int, Count("Longer text is spoken in chunks. 0 never cuts it.", 0, text_only=True, http=False)
    ]


class PromptFields(Values, frozen=True, kw_only=True):
    """What the larger MOSS models are told in their prompt."""

    instruction: _Instruction = None
    language: _Language = None
    quality: Annotated[str | None, Text("The quality of the recording.", text_only=True)] = None
    sound_event: Annotated[str | None, Text("A sound to make.", text_only=True)] = None
    ambient_sound: Annotated[str | None, Text("The sound in the background.", text_only=True)] = None
    frames: _Frames = None
    duration: Annotated[float | None, Number(_DURATION, 0.08, LONGEST)] = None


class LayoutValues(Values, frozen=True, kw_only=True):
    """For a model that can take its text before its frames, or beside them."""

    streaming_text: Annotated[bool | None, Flag("Whether each frame takes a token of the text.", text_only=True)] = None


class MaskedValues(Values, frozen=True, kw_only=True):
    """The settings of a speech model that fills in masked frames."""

    seed: _Seed = None
    n: _Candidates = 1
    steps: Annotated[int, Count("Passes over the frames.", 1, MOST_STEPS)]
    t_shift: Annotated[float, Number("Below 1, early steps fill few cells and late ones many.", 0.001, 1000)]
    temperature: Annotated[float | None, Number("The class temperature; 0 turns all noise off.", 0, 1000)] = None
    guidance: Annotated[float, Number("How far to push from the unconditional logits; 0 is off.", 0, 1000)]
    layer_penalty: Annotated[float, Number("How strongly the first codebooks are filled first.", 0, 1000)]
    position_temperature: Annotated[float, Number("Noise in the order of filling.", 0, 1000)]
    class_temperature: Annotated[float, Number("Above 0, codes are drawn from the likeliest tenth.", 0, 1000)]
    frames: _Frames = None
    duration: Annotated[float | None, Number(_DURATION, 0.001, LONGEST)] = None
    denoise: Annotated[bool, Flag("Ask for clean speech from a noisy clip.")] = True
    postprocess: Annotated[bool, Flag("Shorten long silences.", audio_only=True)] = True
    text_rows: Annotated[int | None, Count("How many prompt rows are text.", 1, option=False, http=False)] = None
    voice: _Voice = None
    transcript: _Transcript = None
    language: _Language = None
    instruction: _Instruction = None
    normalize: _Normalize = None
    # OpenAI's request has a `speed` of its own, which the server passes on.
    speed: Annotated[float, Number("Divides the estimated duration.", 0.1, 10, text_only=True, http=False)] = 1.0
    loudness: _Loudness = None
    min_frames: Annotated[int, Count(_MIN_FRAMES, 0, text_only=True)] = 1
    max_frames: Annotated[int | None, Count(_MAX_FRAMES, 1, text_only=True)] = None
    chunk_threshold: Annotated[
        float, Number("Speech of more seconds than this is cut into chunks.", 0.1, LONGEST, text_only=True, http=False)
    ]
    chunk_duration: Annotated[float, Number("The seconds of such a chunk.", 0.1, LONGEST, text_only=True, http=False)]


# Where several kinds have a name, its option and its HTTP field take the form of the first.
SPEECH_KINDS: tuple[type[Values], ...] = (FrameValues, PromptFields, LayoutValues, MaskedValues)
KINDS: tuple[type[Values], ...] = (*SPEECH_KINDS, TokenValues)
