"""The benchmark's request. Run as a module with a bundle and a device, this prints the seconds of a cold start."""

import sys
import time
from contextlib import closing
from typing import TYPE_CHECKING

import torch

if TYPE_CHECKING:  # importing the runtime is part of what a cold start times
    from ...artifacts.manifest import Plan
    from ...runtime.model import Model
    from ...runtime.voice import Voice

TEXT = "The kiln was lit before dawn, and by noon the whole valley could smell the clay."
VOICE_FRAMES = 50
VOICE_WORDS = "We had stacked the pots the night before, three shelves deep."


def sample_voice(plan: "Plan") -> "Voice | None":
    """Four seconds of seeded random codes, or less in a small context. Time does not depend on what they say.

    A model that cannot clone has none.
    """
    from ...runtime.voice import Voice

    cloning = plan.prompt.cloning if plan.prompt else "codes"
    if cloning == "none":
        return None
    decoder = plan.decoder
    masked = plan.decoder.masked
    frames, size = (4 * masked.frame_rate, masked.mask_id) if masked else (VOICE_FRAMES, decoder.columns[1] - 1)
    shape = (max(1, min(frames, decoder.context // 8)), len(decoder.columns) - 1)
    codes = torch.randint(size, shape, generator=torch.Generator().manual_seed(0))
    size = decoder.conditioning.size if decoder.conditioning and decoder.conditioning.of_voice else 0
    embedding = torch.full((size,), size**-0.5) if size else None
    return Voice(codes, VOICE_WORDS if masked or cloning == "turns" else None, embedding=embedding)


def first_output(model: "Model") -> None:
    """Return once the first audio, or without a codec the first step, has reached the host."""
    plan = model.manifest.plan
    if plan.decoder.frames is None:
        model.generate(TEXT, seed=0, max_tokens=1)
    elif plan.codec is None:
        model.generate(TEXT, voice=sample_voice(plan), seed=0, min_frames=1, max_frames=1)
    else:
        with closing(model.stream(TEXT, sample_voice(plan), seed=0, min_frames=1)) as pieces:
            next(pieces)


def main(bundle: str, device: str, expect: str | None = None) -> None:
    torch.zeros(1, device=device).item()
    started = time.perf_counter()
    from ...runtime.model import load

    first_output(load(bundle, device, expect=expect))
    print(time.perf_counter() - started)


if __name__ == "__main__":
    main(*sys.argv[1:])
