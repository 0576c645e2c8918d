"""A checkpoint's tensors as the model has them: tied names share one tensor, and the adapters are merged in."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ...artifacts.errors import Error
from .adapters import Adapter
from .changes import Change, LowRank, Saved
from .tensors import Stored, is_finite, listed

_Applied = tuple[Adapter, Change]
_IN_A_LAYER = re.compile(r"\.\d+\.\w+\.")
_ROOTS = ("", "model.", "model.language_model.")  # what transformers' classes put before a stack's own names
_MIMI_HALF = re.compile(r"(?<=\.)(encoder|decoder)\.(?=\1_transformer\.)")


class Tensors:
    """Without `values` nothing is read, and a stored head that has its table's shape counts as its copy."""

    def __init__(self, name: str, stored: Mapping[str, Stored], adapters: Sequence[Adapter], *, values: bool) -> None:
        self._name = name
        self._stored = stored
        self._values = values
        self._tables: dict[str, str] = {}  # for each head that shares one
        self._changes: dict[str, list[_Applied]] = {}
        self._own_names = {tensor.name: short for short, tensor in stored.items()}
        for adapter in adapters:
            for change in _oriented(_as_stored(_rooted(adapter, name, stored), stored), stored):
                self._changes.setdefault(change.target, []).append((adapter, change))

    def key(self, name: str) -> str:
        """A recipe may also spell a name as the file does."""
        return self._own_names.get(name, name)

    def spelling(self, name: str) -> str:
        return self._stored[name].name if name in self._stored else name

    def names(self) -> set[str]:
        saved = {name for name in self._changes if self._saved(name)}
        return self._stored.keys() | saved

    def tie(self, table: str, head: str) -> None:
        first = self._stored.get(table)
        second = self._stored.get(head)
        if first is None or second is None or (first.shape == second.shape and self._equal(first, second)):
            self._tables[head] = table

    def is_copy(self, head: str) -> bool:
        table = self._tables.get(head)
        if table is None:
            return not self.describe(head)
        return (self._saved(head), self._added(head)) == (self._saved(table), self._added(table))

    def describe(self, name: str) -> Stored | None:
        """The stored tensor that has this one's shape."""
        saved = self._saved(name)
        return saved[0][1].tensor if saved else self._base(name)

    def check(self, name: str) -> None:
        """Refuse an adapter that does not fit this tensor."""
        described = self.describe(name)
        if described is None:
            return
        base = self._base(name) or described
        for adapter, change in (*self._saved(name), *self._added(name)):
            shape = change.tensor.shape if isinstance(change, Saved) else change.shape
            is_resized_table = len(shape) == 2 and shape[1:] == base.shape[1:]
            if shape != described.shape or (shape != base.shape and not is_resized_table):
                raise Error(
                    f"The adapter {adapter.name} is for a {change.target} of shape {list(shape)}, and that of "
                    f"{self._name} is {list(base.shape)}. Give the model that it was trained on."
                )

    def read(self, name: str) -> Tensor:
        """As it is stored; or if an adapter changes it, in float32."""
        saved = self._saved(name)
        added = self._added(name)
        base = self._base(name) or saved[0][1].tensor
        value = base.read()
        if not saved and not added:
            return value
        value = value.float()
        if saved and saved[0][1].tensor.shape != base.shape:  # the rows of new tokens have no other source
            table = saved[0][1].tensor.read().float()
            value = torch.cat((value[: len(table)], table[len(value) :]))
        origin = value
        module = None
        for adapter, change in (*saved, *added):
            if not isinstance(change, Saved) and change.target != module:
                module = change.target
                origin = value
            value = change.applied(value, origin, adapter.weight)
        if not is_finite(value):
            raise Error(f"With the adapters merged, {name} of {self._name} holds NaN or infinity. Check their weights.")
        return value

    def account(self, used: set[str]) -> Iterator[str]:
        """Refuse changes to tensors that do not exist, and name those that did nothing or reached a tied tensor."""
        for name, changes in self._changes.items():
            if self.describe(name) is None:
                adapter, change = changes[0]
                raise Error(
                    f"The adapter {adapter.name} has {change.tensor.name}, but {self._name} has no {name}. "
                    "Give the model that it was trained on."
                )
        idle = [name for name in self._changes if not used.intersection(self._sharing(name))]
        if idle:
            yield f"The adapters change tensors that this build leaves out: {listed(idle)}"
        spread = [head for head in self._tables if self._added(head) and self.is_copy(head)]
        if spread:
            pairs = listed(f"{self._tables[head]} and {head}" for head in spread)
            yield (
                f"warning: a LoRA on a tied tensor changes it under both names ({pairs}). "
                "PEFT's merge does the same, but in training each name had only its own."
            )

    def _equal(self, first: Stored, second: Stored) -> bool:
        if not self._values:
            return True
        tensors = (first.load(), second.load())
        common = torch.promote_types(tensors[0].dtype, tensors[1].dtype)
        return torch.equal(tensors[0].to(common), tensors[1].to(common))

    def _sharing(self, name: str) -> list[str]:
        """The names of one tensor of the base, its table's first."""
        table = self._tables.get(name, name)
        return [table, *(head for head, other in self._tables.items() if other == table)]

    def _base(self, name: str) -> Stored | None:
        return next((self._stored[other] for other in self._sharing(name) if other in self._stored), None)

    def _has_own(self, name: str) -> bool:
        return any(isinstance(change, Saved) and change.own for _, change in self._changes.get(name, ()))

    def _saved(self, name: str) -> list[tuple[Adapter, Saved]]:
        """One whole tensor of each adapter that has any: its own for this name, or else the shared one."""
        chosen: dict[Adapter, Saved] = {}
        for other in self._sharing(name):
            for adapter, change in self._changes.get(other, ()):
                if isinstance(change, Saved) and (other == name if change.own else adapter not in chosen):
                    chosen[adapter] = change
        return list(chosen.items())

    def _added(self, name: str) -> list[_Applied]:
        names = [name] if self._has_own(name) else [other for other in self._sharing(name) if not self._has_own(other)]
        changes = (applied for other in names for applied in self._changes.get(other, ()))
        return [(adapter, change) for adapter, change in changes if not isinstance(change, Saved)]


def _rooted(adapter: Adapter, model: str, stored: Mapping[str, Stored]) -> list[Change]:
    """An adapter that was trained on a part of the model, or through another class, names its layers from elsewhere."""
    layers = [change for change in adapter.changes if isinstance(change, LowRank) and _IN_A_LAYER.search(change.target)]
    if not layers or any(change.target in stored for change in layers):
        return adapter.changes
    moves: dict[str, tuple[str, str]] = {}  # by where the first layer then lies
    for old in _ROOTS:
        tail = layers[0].target.removeprefix(old)
        for new in (name.removesuffix(tail) for name in stored if f".{name}".endswith(f".{tail}")):
            found = (stored.get(new + change.target.removeprefix(old)) for change in layers)
            pairs = zip(found, layers, strict=True)
            if all(tensor and sorted(tensor.shape) == sorted(change.shape) for tensor, change in pairs):
                moves.setdefault(new + tail, (old, new))
    if len(moves) > 1:
        raise Error(
            f"{layers[0].target} of the adapter {adapter.name} could be any of {listed(moves)} in {model}. "
            "Save the adapter from the whole model."
        )
    if not moves:
        return adapter.changes
    ((old, new),) = moves.values()
    moved = {change: new + change.target.removeprefix(old) for change in adapter.changes}
    return [replace(change, target=name) if name in stored else change for change, name in moved.items()]


def _as_stored(changes: list[Change], stored: Mapping[str, Stored]) -> list[Change]:
    """transformers holds each of Mimi's transformers within its half, and saves it beside that."""
    names = {change: _MIMI_HALF.sub("", change.target) for change in changes}
    return [
        replace(change, target=name) if name in stored and change.target not in stored else change
        for change, name in names.items()
    ]


def _oriented(changes: list[Change], stored: Mapping[str, Stored]) -> list[Change]:
    """PEFT ignores `fan_in_fan_out` on linear layers. Any matrix that is not square shows whether these are such."""
    flagged = [
        change
        for change in changes
        if isinstance(change, LowRank) and change.transposed and "lora_embedding" not in change.tensor.name
    ]
    shapes = ((change.shape, stored[change.target].shape) for change in flagged if change.target in stored)
    if not any(ours != theirs and ours[::-1] == theirs for ours, theirs in shapes):
        return changes
    plain: dict[Change, Change] = {change: replace(change, transposed=False) for change in flagged}
    return [plain.get(change, change) for change in changes]
