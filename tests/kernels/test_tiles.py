"""Our kernels fit each architecture's shared memory at the released shapes. Nothing here runs on a GPU.

FRAMEKILN_TEST_TILES=all compiles every kernel of every released model for every architecture, which takes long.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

pytest.importorskip("triton")
pytestmark = pytest.mark.skipif(torch.version.cuda is None, reason="needs a torch that was built for CUDA")

SURVEY = Path(__file__).parents[1] / "support" / "tile_survey.py"
EXTENT = os.environ.get("FRAMEKILN_TEST_TILES", "quick")
# KiB for a thread block, by the CUDA programming guide's table of compute capabilities.
SHARED_MEMORY = {"sm_75": 64, "sm_80": 163, "sm_86": 99, "sm_89": 99, "sm_90": 227, "sm_100": 227, "sm_120": 99}

# A T4 has the least shared memory, and an L4 the least of those whose products are pipelined.
SURVEYED = list(SHARED_MEMORY) if EXTENT == "all" else ["sm_75", "sm_89"]


@pytest.fixture(scope="module")
def compiled(store):
    variables = {"TRITON_INTERPRET": "0", "CUDA_VISIBLE_DEVICES": "", "FRAMEKILN_TILES": ""}
    environment = os.environ | variables | {"TRITON_CACHE_DIR": str(Path(store, "triton"))}
    done = subprocess.run([sys.executable, "-P", SURVEY, EXTENT, *SURVEYED], env=environment, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    return list(map(json.loads, done.stdout.splitlines()))


@pytest.mark.slow
@pytest.mark.parametrize("architecture", SURVEYED)
def test_every_tile_fits_and_only_hopper_and_later_overlap(compiled, architecture):
    kernels = [kernel for kernel in compiled if kernel["architecture"] == architecture]
    assert {"_matmul_kernel", "_half_kernel", "_rows_attend_kernel"} <= {kernel["tile"][0] for kernel in kernels}
    assert [kernel for kernel in kernels if kernel["shared"] > 1024 * SHARED_MEMORY[architecture]] == []
    assert any(kernel["waits"] for kernel in kernels) == (int(architecture[3:]) >= 90)
