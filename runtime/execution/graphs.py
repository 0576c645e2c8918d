"""The one CUDA graph wrapper."""

import gc
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import TypeVar

import torch

from .overlap import overlap_kernels

Result = TypeVar("Result")


@contextmanager
def _no_collection() -> Iterator[None]:
    """Collecting a dropped model would destroy its graphs, which spoils a capture that is under way."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def buckets(most: int, step: int, per_doubling: int) -> list[int]:
    """Sizes up to `most`, at least `step` apart, and `per_doubling` of them from one power of two to the next."""
    sizes = [0]
    while sizes[-1] < most:
        sizes.append(min(most, sizes[-1] + max(step, (1 << sizes[-1].bit_length()) // (2 * per_doubling))))
    return sizes[1:]


class Graphs:
    """Captures functions of no arguments into graphs that share one memory pool. Disabled, it returns them as is."""

    def __init__(self, device: torch.device, enabled: bool = True, overlapping: Collection[str] = ()) -> None:
        """`overlapping` names the kernels that may start before the previous one has ended."""
        self._device = device
        self._overlapping = overlapping
        self.enabled = enabled and device.type == "cuda"
        if self.enabled:
            self._stream = torch.cuda.Stream(device)
            self._branch = torch.cuda.Stream(device)
            self._pool = torch.cuda.graph_pool_handle()

    def apart(self) -> "Graphs":
        """Graphs like these with a pool of their own, which may therefore run at the same time."""
        return Graphs(self._device, self.enabled, self._overlapping)

    def beside(self, function: Callable[[], Result]) -> Callable[[], Result]:
        """Start `function` on a branch of the graph that is being captured. What this returns joins the branch.

        What it reads must stay alive and unchanged until then. With graphs disabled, it runs at once.
        """
        if not self.enabled:
            result = function()
            return lambda: result
        self._branch.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._branch):
            result = function()

        def join() -> Result:
            torch.cuda.current_stream().wait_stream(self._branch)
            return result

        return join

    def capture(self, function: Callable[[], Result]) -> Callable[[], Result]:
        """`function` must read its inputs from tensors that stay in place. It runs once, to warm up.

        A replay returns the same tensors every time, and the next replay of any of these graphs may overwrite them.
        """
        if not self.enabled:
            return function
        graph = torch.cuda.CUDAGraph(keep_graph=True)
        self._stream.wait_stream(torch.cuda.current_stream())
        # Not `torch.cuda.graph`, which also empties the allocator's cache at every capture.
        with torch.cuda.stream(self._stream), _no_collection():
            function()  # loads the kernels, which cannot happen during capture
            self._stream.synchronize()
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                result = function()
            finally:
                graph.capture_end()
        if self._overlapping:
            overlap_kernels(graph.raw_cuda_graph(), self._overlapping)
        graph.instantiate()

        def replay(_inputs: object = function) -> Result:  # the graph points into tensors that `function` keeps alive
            graph.replay()
            return result

        return replay
