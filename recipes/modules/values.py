"""A module's graph while it is being rewritten: values that refer to one another, and to constant tensors."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

Shape = tuple[int | str, ...]  # a size that follows from the number of rows is its formula


@dataclass(eq=False, repr=False)
class Value:
    """The result of a call. An argument is a `Value`, a constant tensor, a plain constant, or a list of these."""

    op: str  # as a stored node's, or "input"
    args: list[Any]
    kwargs: dict[str, Any] = field(default_factory=dict)
    shape: Shape | None = None  # None where it is no tensor, or no rewrite needs to know
    dtype: torch.dtype | None = None
    line: str = ""  # of the user's code

    def become(self, op: str, *args: Any, **kwargs: Any) -> None:
        """Compute the same result in another way, for all its readers."""
        self.op = op
        self.args = list(args)
        self.kwargs = kwargs

    def operands(self) -> Iterator["Value"]:
        for argument in (*self.args, *self.kwargs.values()):
            items = argument if isinstance(argument, list) else [argument]
            yield from (item for item in items if isinstance(item, Value))


def mapped(change: Callable[[Any], Any], argument: Any) -> Any:
    """Change an argument, or each item of one that is a list."""
    return [mapped(change, item) for item in argument] if isinstance(argument, list | tuple) else change(argument)


def in_order(outputs: Iterable[object]) -> list[Value]:
    """The values that the outputs need, each after its operands. The order depends on the graph's structure alone."""
    done: dict[Value, None] = {}
    waiting = [output for output in outputs if isinstance(output, Value)][::-1]
    while waiting:
        missing = [operand for operand in waiting[-1].operands() if operand not in done]
        if missing:
            waiting += reversed(missing)
        else:
            done[waiting.pop()] = None
    return list(done)


def reads(outputs: Iterable[object]) -> Counter[Value]:
    """How often each value is read. Being an output counts."""
    results = [output for output in outputs if isinstance(output, Value)]
    return Counter(results + [operand for value in in_order(results) for operand in value.operands()])


def made_by(argument: object, *ops: str) -> bool:
    return isinstance(argument, Value) and argument.op in ops
