"""The masked loop's Triton kernels against their definitions, and the definitions' own edge cases."""

import pytest
import torch

from framekiln.artifacts.controls import NOT_FINITE
from framekiln.kernels.attention import packed
from framekiln.kernels.linear import matvec
from framekiln.kernels.linear.operands import Operands, Weight, quantise
from framekiln.kernels.sampling import unmasking

pytest.importorskip("triton")
from framekiln.kernels.attention import packed_triton
from framekiln.kernels.linear import matmul_packed_triton

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
DTYPES = [torch.float32, torch.float16, pytest.param(torch.bfloat16, marks=pytest.mark.gpu)]
BOUNDS = {torch.float32: 1e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}  # relative to the largest value
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::DeprecationWarning")


@pytest.fixture(autouse=True)
def prepared(monkeypatch):
    torch.manual_seed(0)
    if DEVICE == "cpu":  # torch 2.11 refuses to wrap an interpreted kernel
        for module in (packed_triton, matmul_packed_triton):
            monkeypatch.setattr(module, "wrap_triton", lambda kernel: kernel)


def assert_close(found, wanted, dtype):
    torch.testing.assert_close(found.float(), wanted, rtol=0, atol=BOUNDS[dtype] * float(wanted.abs().max()))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    ("rows", "n", "k", "activation", "parts"),
    [
        (70, 130, 64, "none", ""),
        (1, 72, 40, "none", "norm bias"),
        (67, 72, 96, "swiglu", "norm bias int8"),
        (5, 1088, 64, "swiglu", "norm"),
        (33, 64, 128, "none", "residual int8"),
    ],
)
def test_the_product_of_many_rows(rows, n, k, activation, parts, dtype):
    x, outputs = torch.randn(rows, k, device=DEVICE), n * (1 + (activation == "swiglu"))
    values = (torch.randn(outputs, k, device=DEVICE) * k**-0.5).to(dtype)
    weight = quantise(values, dtype) if "int8" in parts else Weight(values)
    bias, norm = (
        torch.randn(size, device=DEVICE).to(dtype) if name in parts else None
        for name, size in (("bias", outputs), ("norm", k))
    )
    residual = torch.randn(rows, n, device=DEVICE) if "residual" in parts else None
    operands = Operands(x, weight, bias, norm, None, residual, 1e-6, activation)
    assert_close(matmul_packed_triton.matmul(operands), matvec.matvec(operands), dtype)


def attention_arguments(lengths, heads, groups, size, dtype):
    lengths = torch.tensor(lengths, device=DEVICE)
    qkv = torch.randn(int(lengths.sum()), (heads + 2 * groups) * size, device=DEVICE).to(dtype)
    layout = (torch.repeat_interleave(lengths), torch.nn.functional.pad(lengths.cumsum(0), (1, 0)))
    norms = ((1 + 0.1 * torch.randn(size, device=DEVICE)).to(dtype) for _ in range(2))
    return qkv, *layout, torch.rand(size // 2, device=DEVICE), *norms, 1e-6, groups


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("lengths", "heads", "groups", "size"), [([70, 1, 9], 2, 1, 32), ([3, 30], 3, 3, 24)])
def test_packed_attention(lengths, heads, groups, size, dtype):
    arguments = attention_arguments(lengths, heads, groups, size, dtype)
    assert_close(packed_triton.attend_packed(*arguments), packed.attend_packed(*arguments), dtype)


@pytest.mark.parametrize("attend", [packed.attend_packed, packed_triton.attend_packed], ids=["definition", "triton"])
def test_a_nan_stays_within_its_sequence(attend):
    qkv, *rest = attention_arguments([5, 6, 4], 2, 1, 16, torch.float32)
    sound = attend(qkv, *rest)
    qkv[7, -1] = qkv[8, 33] = torch.nan  # a value and a key
    found, others = attend(qkv, *rest), [*range(5), *range(11, 15)]
    assert torch.equal(found[others], sound[others]) and found[5:11].isnan().all()


@pytest.mark.parametrize(
    ("key", "counter", "word"),
    [
        ((0, 0), (0, 0), 0x6B200159),
        ((0xFFFFFFFF, 0xFFFFFFFF), (0xFFFFFFFF, 0xFFFFFFFF), 0x1CB996FC),
        ((0x13198A2E, 0x03707344), (0x243F6A88, 0x85A308D3), 0xC4923A9C),
    ],
)
def test_threefry_gives_its_published_answers(key, counter, word):
    assert unmasking.threefry(tuple(map(torch.tensor, key)), *map(torch.tensor, counter)) == word


def test_ties_go_to_the_first_cells_of_each_request_and_a_nan_marks_its_cell():
    logits, codes = torch.zeros(4, 2, 3), torch.tensor([[1, 2], [2, 2], [2, 2], [2, 2]])
    logits[:, :, 2], logits[3, 1, 0] = 9, torch.nan  # the mask itself is never chosen
    owners, quota = torch.tensor([0, 0, 1, 2]), torch.tensor([2, 2, 1, 0])
    filled = unmasking.unmask(logits, codes, owners, quota, torch.zeros(4, 4), torch.rand(4, 2))
    assert filled.tolist() == [[1, 0], [0, 2], [0, 2], [2, NOT_FINITE]]
