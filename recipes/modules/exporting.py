"""A module traced with torch.export, and read into values. All that depends on no input is computed here, once."""

import inspect
import io
from collections.abc import Callable, Mapping
from contextlib import redirect_stderr
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn
from torch.export import Dim, ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx.traceback import preserve_node_meta

from ..programs.traced import PYTHON, pure_operator
from .lines import ModuleFaultError, NotingLines, cause_of, line_of, raised_at, traced_at
from .values import Value, mapped

Tensors = Mapping[str, Tensor]
Forward = Callable[[nn.Module, Tensors], dict[str, Tensor]]  # calls a module on a program's inputs, for its outputs
ATTENTION = "framekiln.attention.default"
SDPA = "aten.scaled_dot_product_attention.default"
_COPIES = ("alias", "clone", "contiguous", "detach", "lift_fresh_copy", "to", "_to_copy", "type_as")
_DROPOUTS = ("dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout")
# Rewrites change strides, on which a view depends.
_RESPELT = dict.fromkeys(("aten.view.default", "aten._unsafe_view.default"), "aten.reshape.default")
_ON_VALUES = (
    "what it does depends on a tensor's values, as `if tensor`, `.item()` and indexing by a mask do. A graph cannot "
    "wait for those. Use torch.where, or keep the number in a tensor."
)


class Exported(NamedTuple):
    outputs: dict[str, Any]  # each a value or a constant
    unused: list[str]  # the module's parameters that no output depends on
    read: list[Tensor]  # the parameters, buffers and other tensors that some output does


class _Called(nn.Module):
    def __init__(self, module: nn.Module, forward: Forward, names: list[str]) -> None:
        super().__init__()
        self.module = module
        self._forward = forward
        self._names = names

    def forward(self, inputs: list[Tensor]) -> dict[str, Tensor]:
        with preserve_node_meta(), NotingLines(inspect.currentframe()):
            return self._forward(self.module, dict(zip(self._names, inputs, strict=True)))


def export(module: nn.Module, forward: Forward, inputs: Tensors, most_rows: int | None) -> Exported:
    """The graph must hold for up to `most_rows` in the inputs' first dimension. With None, their shapes are fixed."""
    program = _trace(_Called(module, forward, list(inputs)), list(inputs.values()), dynamic=most_rows is not None)
    if most_rows:
        _check_guards(program, most_rows)
    signature = program.graph_signature
    nodes = {node.name: node for node in program.graph.nodes}
    results = program.graph.output_node().args[0]
    for spec, node in zip(signature.output_specs, results, strict=True):
        if spec.kind != OutputKind.USER_OUTPUT:
            name = str(spec.target).removeprefix("module.")
            raise ModuleFaultError(f"it changes {name}, and a module may keep nothing between calls.", traced_at(node))

    stored = {**program.state_dict, **program.constants}
    known: dict[fx.Node, Any] = {}
    names = iter(inputs)
    for given in signature.input_specs:
        node = nodes[given.arg.name]
        is_input = given.kind == InputKind.USER_INPUT
        known[node] = _value(node, "input", [next(names)], {}) if is_input else stored[given.target]
    needed = _ancestors(results)
    read = {id(known[node]): known[node] for node in needed if isinstance(known.get(node), Tensor)}
    for node in nodes.values():
        if node in needed and node not in known:
            known[node] = _convert(node, known)
    outputs = program.call_spec.out_spec.unflatten([known[node] for node in results])
    unused = [name for name, parameter in module.named_parameters() if id(parameter) not in read]
    return Exported(outputs, unused, list(read.values()))


def _trace(called: _Called, inputs: list[Tensor], *, dynamic: bool) -> ExportedProgram:
    from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

    shapes = ([{0: Dim.AUTO} for _ in inputs],) if dynamic else None
    try:
        with redirect_stderr(io.StringIO()):  # where a failed trace prints its graph
            program = torch.export.export(called, (inputs,), dynamic_shapes=shapes, strict=False)
            calls = (node.target for node in program.graph.nodes if node.op == "call_function")
            if all(_name(target) == ATTENTION or pure_operator(_name(target)) for target in calls):
                return program
            return program.run_decompositions({})  # which is slow, and rewrites changes in place and autocast
    except GuardOnDataDependentSymNode as error:
        raise ModuleFaultError(_ON_VALUES, raised_at(error)) from error
    except Exception as error:  # a user's code can fail in any way
        cause = f"torch.export cannot trace it ({cause_of(error)}). Write this with torch's own operators."
        raise ModuleFaultError(cause, raised_at(error)) from error


def _check_guards(program: ExportedProgram, most_rows: int) -> None:
    """Refuse a trace that assumed something of the number of rows which need not hold."""
    *_, last = program.graph.find_nodes(op="placeholder")
    for guard in last.meta["val"].fake_mode.shape_env.guards:
        symbols = guard.expr.free_symbols
        if not all(guard.expr.subs(dict.fromkeys(symbols, rows)) for rows in (2, min(3, most_rows), most_rows)):
            frame = guard.sloc.framework_loc
            raise ModuleFaultError(
                f"it needs the number of rows to satisfy `{guard.expr.subs(dict.fromkeys(symbols, 'rows'))}`, and a "
                f"call takes any number up to {most_rows}. Treat them all alike.",
                line_of([(frame.filename, frame.lineno)]) if hasattr(frame, "filename") else "",
            )


def _ancestors(results: list[fx.Node]) -> set[fx.Node]:
    found: set[fx.Node] = set()
    waiting = list(results)
    while waiting:
        node = waiting.pop()
        if node not in found:
            found.add(node)
            waiting += node.all_input_nodes
    return found


def _convert(node: fx.Node, known: Mapping[fx.Node, Any]) -> Any:
    """A node's value, or its result if that is a constant."""
    op = _name(node.target)
    op = _RESPELT.get(op, op)
    function = pure_operator(op)
    if node.op != "call_function" or (function is None and op != ATTENTION):
        what = op if node.op == "call_function" else "an operator that takes a function, such as torch.cond"
        cause = f"it calls {what}, which the compilers would need your code for. Use torch's own operators."
        raise ModuleFaultError(cause, traced_at(node))
    if node.meta.get("unbacked_bindings"):
        raise ModuleFaultError(_ON_VALUES, traced_at(node))

    def look_up(argument: object) -> Any:
        return known[argument] if isinstance(argument, fx.Node) else argument

    args = mapped(look_up, _with_defaults(node))
    kwargs = {name: mapped(look_up, argument) for name, argument in node.kwargs.items()}
    value = _value(node, op, args, kwargs)
    packet = op.split(".")[1] if "." in op else op
    if (packet in _COPIES and args[0].dtype == value.dtype) or (packet in _DROPOUTS and not (args[1] and args[2])):
        return args[0]
    if args[4] if op == SDPA else torch.Tag.nondeterministic_seeded in getattr(function, "tags", ()):
        cause = f"it draws random numbers ({op}), and a program must give the same result each time. Leave that out."
        raise ModuleFaultError(cause, value.line)
    return value if function is None or any(value.operands()) else function(*args, **kwargs)


def _with_defaults(node: fx.Node) -> list[Any]:
    """Every positional argument, so that rewrites can go by place."""
    schema = getattr(node.target, "_schema", None)
    rest = schema.arguments[len(node.args) :] if schema else []
    return [*node.args, *(item.default_value for item in rest if not item.kwarg_only and item.name not in node.kwargs)]


def _value(node: fx.Node, op: str, args: list[Any], kwargs: dict[str, Any]) -> Value:
    traced = node.meta.get("val")
    if not isinstance(traced, Tensor):
        return Value(op, args, kwargs, line=traced_at(node))
    shape = tuple(size if isinstance(size, int) else str(size) for size in traced.shape)
    return Value(op, args, kwargs, shape, traced.dtype, traced_at(node))


def _name(target: object) -> str:
    return next((name for name, function in PYTHON.items() if function is target), str(target))
