"""A block's attention over a whole sequence, rewritten as ours over the caches of slots."""

import math
from typing import Any, NamedTuple

from .exporting import ATTENTION, SDPA
from .lines import ModuleFaultError
from .values import Value

_LARGEST_HEAD = 512


class Cache(NamedTuple):
    kv_heads: int
    head_size: int


def use_caches(values: list[Value]) -> Cache | None:
    """Rewrite the one attention among the rows, if there is one. Attention to a fixed number of keys stays as it is."""
    found = [value for value in values if value.op == ATTENTION or (value.op == SDPA and _has_rows(value.args[1]))]
    if not found:
        return None
    value, *others = found
    if others:
        raise ModuleFaultError("it attends a second time, and a block has one KV cache. Make it two.", others[0].line)
    if value.op == SDPA:
        cache = _from_sdpa(value)
    else:
        *terms, kv_heads, head_size = value.args
        value.become("attention", *terms)
        cache = Cache(kv_heads, head_size)
    if cache.head_size > _LARGEST_HEAD:
        raise ModuleFaultError(f"a head has {cache.head_size} elements, and may have {_LARGEST_HEAD}.", value.line)
    return cache


def _has_rows(keys: object) -> bool:
    return isinstance(keys, Value) and keys.shape is not None and isinstance(keys.shape[-2], str)


def _from_sdpa(value: Value) -> Cache:
    """Its q, k and v are [..., heads, rows, size], and ours takes them side by side in each row."""
    q, k, v, mask, _, is_causal = value.args
    if mask is not None or not is_causal:
        raise ModuleFaultError("a block's attention must have is_causal=True and no attn_mask.", value.line)
    *heads, rows, size = q.shape
    if k.shape != v.shape or k.shape[-2:] != (rows, size) or math.prod(k.shape[:-3]) != math.prod(heads[:-1]):
        raise ModuleFaultError("q, k and v must have the same rows and the same head size.", value.line)

    def call(op: str, *args: Any) -> Value:
        return Value(op, list(args), line=value.line)

    scale = value.kwargs.get("scale")
    if scale is not None and not math.isclose(scale, size**-0.5):
        q = call("aten.mul.Tensor", q, scale * size**0.5)
    parts = [call("aten.flatten.using_ints", call("aten.movedim.int", part, -2, 0), 1, -1) for part in (q, k, v)]
    mixed = call("attention", call("aten.cat.default", parts, 1), None, None, None, 0.0)
    value.become("aten.movedim.int", call("aten.unflatten.int", mixed, 1, [*heads, size]), 0, -2)
    return Cache(math.prod(k.shape[:-2]), size)
