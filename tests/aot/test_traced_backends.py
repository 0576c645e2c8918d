"""Which back ends take a user's module."""

import pytest
import torch
from torch import nn

from framekiln.aot.backends.registry import BACKENDS
from framekiln.recipes import modules
from framekiln.recipes.draft import Draft, Options


class Bessel(nn.Module):
    def forward(self, x):
        return torch.special.bessel_j0(x)


@pytest.mark.parametrize(("backend", "dtype"), [("onnx", "float32"), ("tensorrt", "bfloat16")])
def test_a_back_end_takes_the_modules_that_convert(backend, dtype):
    draft = Draft(Options(dtype=dtype))
    for name, activation in (("usual", nn.ReLU()), ("rare", Bessel())):
        modules.adapter(draft, name, nn.Sequential(nn.Linear(8, 8), activation), 8)
    assert [name for name, program in draft.programs.items() if BACKENDS[backend].takes(program)] == ["usual"]
