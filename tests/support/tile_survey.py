"""Compiles our kernels for an architecture, as the released shapes launch them, and prints what each needs.

    python tests/support/tile_survey.py quick|all ARCHITECTURE...

It runs apart from the tests, whose kernels are interpreted. `quick` takes only the matrix products of Nano and v1.5 in
float16, since those come nearest to the limit. Each distinct tile is compiled once.
"""

import json
import re
import sys
from contextlib import ExitStack
from functools import cache
from itertools import product
from typing import NamedTuple
from unittest import mock

import msgspec
import torch
import triton
from triton.compiler import ASTSource
from triton.runtime.jit import mangle_type

from framekiln.aot.backends.absent_gpu import absent_gpu, fake_inputs
from framekiln.aot.codec_dtype import presumed
from framekiln.kernels.gpus import ARCHITECTURES
from framekiln.kernels.ops import cuda_ops
from framekiln.recipes import released
from framekiln.recipes.draft import Options
from framekiln.recipes.families import prepare
from framekiln.recipes.programs import function

BUCKETS = (1, 2, 16, 32, 64, 128, 256, 512)  # a tile's rule changes only past a power of two
QUICK_MODELS = ("MOSS-TTS-Nano-100M", "MOSS-TTS-Local-Transformer-v1.5")
PRODUCTS = (
    "_matmul_kernel", "_half_kernel", "_invariant_kernel", "_rows_kernel", "_rows_attend_kernel", "_packed_kernel",
    "_gated_kernel", "_bank_read_kernel", "_solve_kernel", "_carry_kernel", "_convolution_kernel",
)  # fmt: skip
LAUNCH_OPTIONS = ("num_warps", "num_stages")
# Constants that say which elements a tile holds or what is done to its sums, and not how large it is.
NOT_OF_THE_TILE = {
    "ACTIVATION", "BATCH", "BIAS", "CAPACITY", "CENTRE", "COLUMNS", "EPS", "FEW", "FIRST_WIDTH", "GROUPS", "HEADS", "K",
    "KEPT", "LINES", "N", "NORM", "PERIOD", "RESIDUAL", "RING", "ROPE", "SCALE", "SECOND_WIDTH", "SEEN_WIDTH", "SIZE",
    "SPLITS", "TABLE_ROWS", "WIDTH",
}  # fmt: skip
SWIGLU = 4


class Launch(NamedTuple):
    source: ASTSource
    options: dict
    depth: int


class Recorder:
    """Stands for `wrap_triton`, and keeps one launch of each distinct tile."""

    def __init__(self):
        self.kernel = None
        self.launches = {}

    def __call__(self, kernel):
        self.kernel = kernel
        return self

    def __getitem__(self, grid):
        return self.note

    def note(self, *given, **named):
        kernel = self.kernel
        options = {name: named.pop(name) for name in LAUNCH_OPTIONS if name in named}
        values = dict(zip(kernel.arg_names, given, strict=False)) | named
        constants = {param.name: values[param.name] for param in kernel.params if param.is_constexpr}
        types = {name: "constexpr" if name in constants else mangle_type(values[name]) for name in kernel.arg_names}
        tile = {name: value for name, value in constants.items() if name not in NOT_OF_THE_TILE}
        factors = [kind for kind in types.values() if kind.startswith("*")][:2]
        key = (kernel.fn.__name__, *factors, constants.get("ACTIVATION") == SWIGLU, str(tile | options))
        # Knowing that pointers and sizes are aligned, as Inductor does, Triton pipelines the loads.
        aligned = {
            (index,): [["tt.divisibility", 16]]
            for index, (name, kind) in enumerate(types.items())
            if kind[0] == "*" or (kind == "i32" and values[name] % 16 == 0)
        }
        depth = constants.get("K", 0)  # a short loop is not pipelined
        if key not in self.launches or depth > self.launches[key].depth:
            self.launches[key] = Launch(ASTSource(kernel, types, constants, aligned), options, depth)


def programs_of(models, formats):
    found = {}
    for model, (dtype, quantize) in product(models, formats):
        options = Options(dtype=dtype, quantize=quantize)
        prepared = prepare(model, options, random_weights=True, outline=True)
        for program in presumed(prepared, "float32" if dtype == "float32" else "auto").plan.programs.values():
            found[msgspec.json.encode(program)] = program
    return found.values()


def launches_of(programs):
    ops = cuda_ops()
    recorder = Recorder()
    modules = [module for name, module in sys.modules.items() if name.startswith("framekiln.kernels")]
    with ExitStack() as patches:
        for module in modules:
            if hasattr(module, "wrap_triton"):
                patches.enter_context(mock.patch.object(module, "wrap_triton", recorder))
        for program in programs:
            for batch in BUCKETS if program.batched else [None]:
                inputs = fake_inputs(program, batch, torch.device("cuda", 0))
                with inputs[0].fake_mode:
                    function(program, ops)(inputs)
    return recorder.launches


def survey(architecture, programs, *, every):
    with absent_gpu(ARCHITECTURES[architecture]):
        for key, launch in launches_of(programs).items():
            if every or key[0] in PRODUCTS:
                kernel = triton.compile(launch.source, options=launch.options)
                found = {"shared": kernel.metadata.shared, "waits": "griddepcontrol" in kernel.asm["ptx"]}
                print(json.dumps({"architecture": architecture, "tile": key, **found}), flush=True)


@cache
def released_programs(half):
    models = [name for name in released.CONFIGS if not re.search("(?i)tokenizer|mimi", name)]
    return programs_of(models, [(half, None), (half, "int8"), ("float32", None)])


def main(extent, *architectures):
    quick = programs_of(QUICK_MODELS, [("float16", None)]) if extent == "quick" else None
    for architecture in architectures:
        half = "bfloat16" if ARCHITECTURES[architecture].has_bfloat16 else "float16"
        survey(architecture, quick or released_programs(half), every=not quick)


if __name__ == "__main__":
    main(*sys.argv[1:])
