"""Speech models that take no compiling: the stored ONNX bundle of Nano, and any fixture on its eager programs."""

from functools import cache

import torch

import framekiln
from framekiln.aot.assembly import Assembly, new_manifest
from framekiln.aot.eager import eager_executor
from framekiln.recipes.draft import Options
from framekiln.recipes.families import prepare
from framekiln.runtime.model import Model
from support import FIXTURES

BUNDLE = FIXTURES / "release-0.1.0" / "nano-onnx"


@cache
def stored_nano():
    return framekiln.load(BUNDLE)


def eager(checkpoint, folder, **options):
    prepared = prepare(str(checkpoint), Options(dtype="float32", **options))
    assembly = Assembly(folder, print)
    assembly.add_files(prepared)
    executor = eager_executor(prepared.plan, torch.device("cpu"), prepared.weights.get)
    return Model(assembly.bundle(new_manifest(prepared, [])), executor)


def frames(count, **settings):
    """Settings under which every chunk has that many frames."""
    return {"seed": 1, "min_frames": count, "max_frames": count, **settings}
