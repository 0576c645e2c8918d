"""The operators that programs are written in, and which implementation each target uses."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from torch import Tensor

from . import cpu
from .attention import Forms, attend
from .delta import delta
from .gated import attend_gated
from .matvec import matvec
from .memory import recall
from .packed import attend_packed
from .sampling import sample


class Ops(NamedTuple):
    matvec: Callable[..., Tensor]  # one row a sequence
    matmul: Callable[..., Tensor]  # the same function, for many rows
    attend_one: Callable[..., Tensor]  # `attend` for one new row a sequence, with no window
    attend: Callable[..., Tensor]
    sample: Callable[..., tuple[Tensor, ...]]
    steady_matmul: Callable[..., Tensor] = matvec  # for float32 weights, and rows of any mix of streams
    attend_window: Callable[..., Tensor] | None = None  # `attend` with a window, if that has a form of its own
    matmul_packed: Callable[..., Tensor] = matvec  # for many rows, each of which must not depend on the others
    attend_packed: Callable[..., Tensor] = attend_packed
    stored: Callable[[Tensor], Tensor] = lambda x: x  # computed once, and not inlined into a loop that reads it often
    delta_rows: Callable[..., Tensor] = delta
    # `delta`, `attend_gated` and `recall`, for one new row a sequence
    delta_one: Callable[..., Tensor] = delta
    gated_one: Callable[..., Tensor] = attend_gated
    recall_one: Callable[..., Tensor] = recall


DEFINITIONS = Ops(matvec, matvec, attend, attend, sample)


def for_inductor(device_type: str) -> Ops:
    """The forms that compile to the fastest code."""
    if device_type == "cuda":
        from . import (
            attention_triton,
            delta_rows_triton,
            delta_triton,
            gated_triton,
            matvec_triton,
            memory_triton,
            packed_triton,
            rows_triton,
            sampling_triton,
            steady_triton,
            window_triton,
        )

        return Ops(
            matvec_triton.matvec,
            matvec,
            attention_triton.attend_one,
            attend,
            sampling_triton.sample,
            steady_matmul=steady_triton.matmul,
            attend_window=window_triton.attend_window,
            matmul_packed=rows_triton.matmul,
            attend_packed=packed_triton.attend_packed,
            stored=cpu.stored,
            delta_rows=delta_rows_triton.delta_rows,
            delta_one=delta_triton.delta_one,
            gated_one=gated_triton.gated_one,
            recall_one=memory_triton.recall_one,
        )
    attend_one = partial(attend, forms=Forms(cpu.gather, cpu.mix_few, cpu.stored))
    return Ops(
        partial(matvec, product=cpu.few_rows),
        partial(matvec, product=cpu.many_rows),
        attend_one,
        partial(attend, forms=Forms(cpu.gather, cpu.mix_many, cpu.stored)),
        sample,
        steady_matmul=partial(matvec, product=cpu.many_rows),
        matmul_packed=partial(matvec, product=cpu.many_rows),
        stored=cpu.stored,
        gated_one=partial(attend_gated, whole=attend_one),
    )
