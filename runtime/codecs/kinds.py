"""Which class runs which kind of codec."""

from ...artifacts.manifest import Codec
from ..execution.executor import Executor
from ..execution.graphs import Graphs
from ..execution.state import State
from .bidirectional import BidirectionalCodec
from .causal import CausalCodec
from .protocol import AudioCodec


def open_codec(executor: Executor, spec: Codec, slots: int, graphs: Graphs) -> AudioCodec:
    """Captures its graphs, so call it within `executor.active()`."""
    if spec.kind == "bidirectional":
        return BidirectionalCodec(executor, spec, graphs)
    return CausalCodec(executor, spec, State(executor.plan, slots, executor.device), graphs.apart())
