"""Lets neighbouring kernels of a captured graph overlap, by programmatic dependent launch.

AOTInductor launches kernels in the ordinary way, so the graph's edges are changed afterwards, through the CUDA driver.
Only an edge between two kernels that were written for it changes: such a kernel waits for the previous one itself.
"""

import ctypes
from collections.abc import Collection
from functools import cache

from ...artifacts.errors import Error

_KERNEL_NODE = 0
_PROGRAMMATIC = bytes([1, 0, 1, 0, 0, 0, 0, 0])  # CUgraphEdgeData: from the programmatic port, of programmatic type


@cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _call(name: str, *arguments: object) -> None:
    status = getattr(_driver(), name)(*arguments)
    if status:
        raise Error(f"The CUDA driver's {name} failed with code {status}. Update the driver.")


def _kernel_name(node: int) -> str | None:
    driver = _driver()
    handle = ctypes.c_void_p(node)
    kind = ctypes.c_int()
    name = ctypes.c_char_p()
    parameters = (ctypes.c_void_p * 16)()  # CUDA_KERNEL_NODE_PARAMS, whose first field is the function
    _call("cuGraphNodeGetType", handle, ctypes.byref(kind))
    if kind.value != _KERNEL_NODE or driver.cuGraphKernelNodeGetParams_v2(handle, parameters) or not parameters[0]:
        return None
    if driver.cuFuncGetName(ctypes.byref(name), ctypes.c_void_p(parameters[0])) or name.value is None:
        return None
    return name.value.decode()


def overlap_kernels(graph: int, kernels: Collection[str]) -> int:
    """Change the edges between these kernels in a graph that is not yet instantiated. Returns how many there were."""
    handle = ctypes.c_void_p(graph)
    count = ctypes.c_size_t()
    _call("cuGraphGetEdges_v2", handle, None, None, None, ctypes.byref(count))
    if not count.value:
        return 0
    sources = (ctypes.c_void_p * count.value)()
    targets = (ctypes.c_void_p * count.value)()
    details = (ctypes.c_uint64 * count.value)()
    _call("cuGraphGetEdges_v2", handle, sources, targets, details, ctypes.byref(count))
    ours = {node for node in {*sources, *targets} if _kernel_name(node) in kernels}
    edges = [edge for *edge, detail in zip(sources, targets, details, strict=True) if not detail and {*edge} <= ours]
    if edges:
        ends = [(ctypes.c_void_p * len(edges))(*nodes) for nodes in zip(*edges, strict=True)]
        size = ctypes.c_size_t(len(edges))
        _call("cuGraphRemoveDependencies_v2", handle, *ends, None, size)
        _call("cuGraphAddDependencies_v2", handle, *ends, _PROGRAMMATIC * len(edges), size)
    return len(edges)
