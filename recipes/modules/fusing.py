"""Linear layers rewritten as our product, `residual + activation(norm(x) @ weight.T + bias)`, with what it can take in.

At a batch of one, a step's time goes into reading weights and into the gaps between kernels. Our product reads half
precision or int8 with float32 activations, and overlaps with its neighbours only if they are ours too.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from .values import Value, in_order, made_by, reads

_ADD = "aten.add.Tensor"
_MUL = "aten.mul.Tensor"
_RMS_NORM = "aten.rms_norm.default"
_SILU = "aten.silu.default"
_BARE = {"bias": None, "norm": None, "norm_bias": None, "residual": None, "eps": 0.0, "activation": "none"}
Reads = Counter[Value]


def fuse(outputs: Collection[object]) -> None:
    """Each rule changes a value in place, and sees what the rules before it made."""
    rules: tuple[Callable[[Value, Reads], None], ...] = (_product, _rms_norm, _affine, _swiglu, _activation, _residual)
    for rule in rules:
        counts = reads(outputs)
        for value in in_order(outputs):
            if value.dtype == torch.float32:
                rule(value, counts)
    _join(in_order(outputs))
    for value in in_order(outputs):
        _norm(value)


def _product(value: Value, counts: Reads) -> None:
    match value.op, value.args:
        case "aten.linear.default", [Value() as x, Tensor(ndim=2) as weight, Tensor(ndim=1) | None as bias]:
            pass
        case "aten.matmul.default" | "aten.mm.default", [Value() as x, Tensor(ndim=2) as columns]:
            weight = columns.T
            bias = None
        case "aten.addmm.default", [Tensor(ndim=1) as bias, Value() as x, Tensor(ndim=2) as columns]:
            if value.kwargs:
                return
            weight = columns.T
        case "aten.embedding.default", [Tensor() as table, Value() as ids, *_]:
            value.become("lookup", table, ids)
            return
        case _:
            return
    value.become("product", x, **_BARE | {"weight": weight, "bias": None if bias is None else bias.expand(len(weight))})


def _rms_norm(value: Value, counts: Reads) -> None:
    """`x * rsqrt(mean(x ** 2) + eps)` as most models spell it out, and then its gain."""
    for x, other in _either_way(value, _MUL):
        match other:
            case Value("aten.rsqrt.default", [Value("aten.add.Tensor", [mean, float(eps)]) as total]):
                if not total.kwargs and _is_mean_square(mean, x):
                    value.become(_RMS_NORM, x, [x.shape[-1]], None, eps)
        if made_by(x, _RMS_NORM) and x.args[2] is None and len(x.args[1]) == 1:
            gain = _per_column(other, x)
            if gain is not None:
                value.become(_RMS_NORM, *x.args[:2], gain, x.args[3])


def _is_mean_square(mean: object, x: Any) -> bool:
    match mean:
        case Value("aten.mean.dim", [Value(op, [base, *rest]), [axis], True]) if base is x:
            squares = op == "aten.square.default" or (op == "aten.pow.Tensor_Scalar" and rest == [2])
            return squares and axis in (-1, len(x.shape) - 1) and isinstance(x.shape[-1], int)
    return False


def _affine(value: Value, counts: Reads) -> None:
    """A scale or a shift after a product, such as a layer scale, goes into its weight and its bias."""
    for product, other in _either_way(value, _MUL, _ADD):
        term = _per_column(other, product) if _is_bare(product, counts) else None
        if term is None:
            continue
        bias = product.kwargs["bias"]
        if value.op == _ADD:
            _absorb(value, product, bias=term if bias is None else bias + term)
        else:
            weight = product.kwargs["weight"] * term[:, None]
            _absorb(value, product, weight=weight, bias=None if bias is None else bias * term)


def _swiglu(value: Value, counts: Reads) -> None:
    """Of two products of one input, or of the two halves of one product."""
    for activated, up in _either_way(value, _MUL):
        if not (made_by(activated, _SILU) and counts[activated] == 1):
            continue
        gate = activated.args[0]
        if _is_bare(gate, counts) and _is_bare(up, counts):
            if gate.args[0] is up.args[0] and gate.shape == up.shape:
                _absorb(value, gate, **_stacked([gate, up]), activation="swiglu")
            continue
        match gate, up:
            case Value("getitem", [Value("aten.chunk.default", [whole, 2, axis]) as halves, 0]), Value(
                "getitem", [_, 1]
            ):
                alone = up.args[0] is halves and (counts[gate], counts[up], counts[halves]) == (1, 1, 2)
                if alone and _is_bare(whole, counts) and axis in (-1, len(whole.shape) - 1) and gate.shape == up.shape:
                    _absorb(value, whole, activation="swiglu")


def _activation(value: Value, counts: Reads) -> None:
    if value.op in (_SILU, "aten.gelu.default") and _is_bare(value.args[0], counts):
        gelu = "gelu_tanh" if value.kwargs.get("approximate") == "tanh" else "gelu"
        _absorb(value, value.args[0], activation="silu" if value.op == _SILU else gelu)


def _residual(value: Value, counts: Reads) -> None:
    """Not after an activation, whose result a kernel may round to half precision."""
    for other, product in _either_way(value, _ADD):
        alike = isinstance(other, Value) and (other.shape, other.dtype) == (value.shape, value.dtype)
        if alike and _is_bare(product, counts) and product.shape == value.shape:
            _absorb(value, product, residual=other)


def _join(values: list[Value]) -> None:
    """Products of one input, such as q, k and v, become slices of one."""
    siblings: dict[Value, list[Value]] = defaultdict(list)
    for value in values:
        if _is_bare(value):
            siblings[value.args[0]].append(value)
    for x, products in siblings.items():
        if len(products) > 1:
            joined = Value("product", [x], _BARE | _stacked(products), line=products[0].line)
            start = 0
            for product in products:
                stop = start + len(product.kwargs["weight"])
                product.become("aten.slice.Tensor", joined, -1, start, stop)
                start = stop


def _norm(value: Value) -> None:
    if value.op != "product":
        return
    match value.args[0]:
        case Value("aten.rms_norm.default", [Value() as x, [size], Tensor() | None as gain, eps]):
            shift = None
        case Value("aten.layer_norm.default", [Value() as x, [size], Tensor() | None as gain, shift, eps, _]):
            if isinstance(shift, Value):
                return
            shift = torch.zeros(size) if shift is None else shift
        case _:
            return
    value.args = [x]
    value.kwargs["norm"] = torch.ones(size) if gain is None else gain
    value.kwargs["norm_bias"] = shift
    value.kwargs["eps"] = torch.finfo(torch.float32).eps if eps is None else eps


def _either_way(value: Value, *ops: str) -> Iterator[tuple[Any, Any]]:
    """The two operands of a sum or a product in both orders, for as long as the value is one."""
    for order in (1, -1):
        if value.op in ops and not value.kwargs:
            first, second = value.args[::order]
            yield first, second


def _is_bare(value: Any, counts: Reads | None = None) -> bool:
    """Whether it is a product with nothing after its bias, and with `counts`, one that is read only once."""
    if not made_by(value, "product") or (counts is not None and counts[value] != 1):
        return False
    return value.kwargs["activation"] == "none" and value.kwargs["residual"] is None


def _per_column(constant: object, value: Value) -> Tensor | None:
    """As float32 [columns], if it is a constant that is the same for all of the value's rows."""
    assert value.shape is not None
    if isinstance(constant, int | float):
        constant = torch.tensor(constant, dtype=torch.float32)
    if not isinstance(constant, Tensor) or constant.dim() > len(value.shape) or constant.shape[:-1].numel() != 1:
        return None
    columns = int(value.shape[-1])
    return constant.float().flatten().expand(columns) if constant.numel() in (1, columns) else None


def _absorb(value: Value, product: Value, **changes: Any) -> None:
    value.become("product", *product.args, **product.kwargs | changes)


def _stacked(products: Sequence[Value]) -> dict[str, Tensor | None]:
    """The weight and the bias that give these products' results side by side."""
    weights = [product.kwargs["weight"] for product in products]
    biases = [product.kwargs["bias"] for product in products]
    if all(bias is None for bias in biases):
        return {"weight": torch.cat(weights), "bias": None}
    filled = [torch.zeros(len(own)) if bias is None else bias for own, bias in zip(weights, biases, strict=True)]
    return {"weight": torch.cat(weights), "bias": torch.cat(filled)}
