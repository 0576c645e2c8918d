"""What the masked loop tells its programs about each frame. This layout is part of the bundle format."""

from typing import NamedTuple


class Controls(NamedTuple):
    """A frame's row of `controls`, in column order."""

    guidance: float = 0.0  # s in conditional + s * (conditional - unconditional)
    layer_penalty: float = 0.0
    position_temperature: float = 0.0
    class_temperature: float = 0.0


# A frame's row of `counters` is the two 32-bit words of its request's key, and then step * STEP + frame.
STEP = 2**20
MOST_STEPS = 2**10
MOST_CONTEXT = 2**13  # rows of one sequence
MOST_ROWS = 2 * MOST_CONTEXT  # of one pass
