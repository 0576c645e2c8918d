"""The operators that programs are written in, and which implementation each target uses.

Each table names every entry by keyword: a program's key then covers the entries that it calls, and no others.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from torch import Tensor

from . import cpu
from .attention.causal import Forms, attend, attend_ring, inlined
from .attention.gated import attend_gated
from .attention.memory import recall
from .attention.packed import attend_packed
from .convolution import convolve
from .linear.matvec import matvec
from .linear.operands import Operands
from .recurrent.delta import delta
from .sampling.sampler import sample

Matmul = Callable[[Operands], Tensor]


class Ops(NamedTuple):
    matvec: Matmul  # one row a sequence
    matmul: Matmul  # the same function, for many rows
    matmul_invariant: Matmul  # a row's result does not depend on the other rows
    matmul_rows: Matmul  # likewise in half precision, and `matmul` in float32
    matmul_packed: Matmul  # likewise, for hundreds of rows in the model's dtype
    attend: Callable[..., Tensor]
    attend_one: Callable[..., Tensor]  # `attend` for one new row a sequence, with no window
    attend_rows: Callable[..., Tensor]  # `attend` with no window; its result may be in the caches' dtype
    attend_ring: Callable[..., Tensor]  # and likewise with one
    attend_packed: Callable[..., Tensor]
    sample: Callable[..., tuple[Tensor, ...]]
    stored: Callable[[Tensor], Tensor]  # computed once, and not inlined into a loop that reads it often
    write: Callable[[Tensor, tuple[Tensor, Tensor, Tensor], Tensor], object]  # rows into a slot's state
    delta_rows: Callable[..., Tensor]
    # `delta`, `attend_gated` and `recall`, for one new row a sequence
    delta_one: Callable[..., Tensor]
    gated_one: Callable[..., Tensor]
    recall_one: Callable[..., Tensor]
    convolve: Callable[..., Tensor]  # batch-invariant if the product that it is given is


DEFINITIONS = Ops(
    matvec=matvec,
    matmul=matvec,
    matmul_invariant=matvec,
    matmul_rows=matvec,
    matmul_packed=matvec,
    attend=attend,
    attend_one=attend,
    attend_rows=attend,
    attend_ring=attend_ring,
    attend_packed=attend_packed,
    sample=sample,
    stored=inlined,
    write=Tensor.index_put_,
    delta_rows=delta,
    delta_one=delta,
    gated_one=attend_gated,
    recall_one=recall,
    convolve=convolve,
)


def for_inductor(device_type: str) -> Callable[[], Ops]:
    """The table of the forms that compile to the fastest code on this kind of device."""
    return cuda_ops if device_type == "cuda" else cpu_ops


def cuda_ops() -> Ops:
    from .attention import gated_triton, memory_triton, packed_triton, rows_triton
    from .linear import (
        convolution_triton,
        matmul_half_triton,
        matmul_invariant_triton,
        matmul_packed_triton,
        matvec_triton,
    )
    from .recurrent import delta_rows_triton, delta_triton
    from .sampling import sampler_triton

    return Ops(
        matvec=matvec_triton.matvec,
        matmul=matvec,
        matmul_invariant=partial(matmul_half_triton.half_or, matmul_invariant_triton.matmul),
        matmul_rows=partial(matmul_half_triton.half_or, matvec),
        matmul_packed=matmul_packed_triton.matmul,
        attend=attend,
        attend_one=rows_triton.attend_step,
        attend_rows=rows_triton.attend_rows,
        attend_ring=rows_triton.attend_rows,
        attend_packed=packed_triton.attend_packed,
        sample=sampler_triton.sample,
        stored=cpu.stored,
        write=Tensor.index_put_,
        delta_rows=delta_rows_triton.delta_rows,
        delta_one=delta_triton.delta_one,
        gated_one=gated_triton.gated_one,
        recall_one=memory_triton.recall_one,
        convolve=convolution_triton.half_or_taps,
    )


_cpu_matmul = partial(matvec, product=cpu.many_rows)
_cpu_attend = partial(attend, forms=Forms(cpu.gather, cpu.mix_many, cpu.stored))
_cpu_attend_one = partial(attend, forms=Forms(cpu.gather, cpu.mix_few, cpu.stored))


def cpu_ops() -> Ops:
    return Ops(
        matvec=partial(matvec, product=cpu.few_rows),
        matmul=_cpu_matmul,
        matmul_invariant=_cpu_matmul,
        matmul_rows=_cpu_matmul,
        matmul_packed=_cpu_matmul,
        attend=_cpu_attend,
        attend_one=_cpu_attend_one,
        attend_rows=_cpu_attend,
        attend_ring=partial(attend_ring, whole=_cpu_attend),
        attend_packed=attend_packed,
        sample=sample,
        stored=cpu.stored,
        write=Tensor.index_put_,
        delta_rows=delta,
        delta_one=delta,
        gated_one=partial(attend_gated, whole=_cpu_attend_one),
        recall_one=recall,
        convolve=convolve,
    )
