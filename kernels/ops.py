"""The operators that programs are written in, and which implementation each target uses."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from torch import Tensor

from . import cpu
from .attention import Forms, attend
from .matvec import matvec
from .sampling import sample


class Ops(NamedTuple):
    matvec: Callable[..., Tensor]  # one row a sequence
    matmul: Callable[..., Tensor]  # the same function, for many rows
    attend_one: Callable[..., Tensor]  # `attend` for one new row a sequence, with no window
    attend: Callable[..., Tensor]
    sample: Callable[..., tuple[Tensor, ...]]
    steady_matmul: Callable[..., Tensor] = matvec  # for float32 weights, and rows of any mix of streams
    attend_window: Callable[..., Tensor] | None = None  # `attend` with a window, if that has a form of its own


DEFINITIONS = Ops(matvec, matvec, attend, attend, sample)


def for_inductor(device_type: str) -> Ops:
    """The forms that compile to the fastest code."""
    if device_type == "cuda":
        from . import attention_triton, matvec_triton, sampling_triton, steady_triton, window_triton

        return Ops(
            matvec_triton.matvec,
            matvec,
            attention_triton.attend_one,
            attend,
            sampling_triton.sample,
            steady_matmul=steady_triton.matmul,
            attend_window=window_triton.attend_window,
        )
    return Ops(
        partial(matvec, product=cpu.few_rows),
        partial(matvec, product=cpu.many_rows),
        partial(attend, forms=Forms(cpu.gather, cpu.mix_few, cpu.stored)),
        partial(attend, forms=Forms(cpu.gather, cpu.mix_many, cpu.stored)),
        sample,
        steady_matmul=partial(matvec, product=cpu.many_rows),
    )
