"""A checkpoint's config and tensors, read strictly: each tensor is taken at a stated shape, or skipped by name."""

import math
import re
import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from functools import cache, cached_property
from typing import Any, TypeVar

import msgspec
import torch
from torch import Tensor

from ..artifacts.errors import Error
from .reading.adapters import Adapter, sha256_of
from .reading.merging import Tensors
from .reading.tensors import NoHeadersError, Stored, WeightsFile, listed, open_weights, usual_file, weight_files
from .reading.unread import unread_files
from .source import Source

Config = TypeVar("Config")
_FACTOR = re.compile(r"\.lora_(embedding_)?[AB]\b|_proj\.[ab]$")


class Checkpoint(ABC):
    name: str
    label: str
    config: dict[str, Any]
    source: Source | None = None  # None where the weights are random and there are no files
    adapters: Sequence[Adapter] = ()  # that `take` merges in
    weights_file: str | None = None  # if it is not one of the usual names

    def read_config(self, kind: type[Config]) -> Config:
        try:
            return msgspec.convert(self.config, kind)
        except msgspec.ValidationError as error:
            raise self.unsupported(str(error)) from error

    def unsupported(self, what: str) -> Error:
        return Error(
            f"Cannot build {self.name} from its config.json: {what}. See docs/models.md for what is supported."
        )

    def first_of(self, *names: str) -> str:
        """Which of a tensor's spellings this checkpoint uses; the first if it has none."""
        return next((name for name in names if self.has(name)), names[0])

    def take_gain(self, name: str, size: int) -> Tensor:
        """A norm's gain that is stored as its difference from 1, in float32."""
        return 1 + self.take(name, size).float()

    def take_integers(self, name: str, *shape: int) -> Tensor:
        """A tensor of integers or booleans, such as a table of indices. Without stored values it is zeros."""
        return torch.zeros(shape, dtype=torch.int64)

    def part(self, prefix: str, config: dict[str, Any]) -> "Checkpoint":
        """The tensors under `prefix`, such as a codec's in its model's file, as a checkpoint with this config."""
        return _Part(self, f"{prefix.removesuffix('.')}.", config)

    @abstractmethod
    def has(self, name: str) -> bool: ...

    @abstractmethod
    def take(self, name: str, *shape: int) -> Tensor: ...

    @abstractmethod
    def untaken(self) -> list[str]: ...

    def shape_of(self, name: str) -> tuple[int, ...] | None:
        """A stored tensor's shape, for a recipe that must find one whose name it cannot know."""
        return None

    def tie(self, table: str, head: str) -> None:  # noqa: B027
        """Say that the model has one tensor under both names, before taking either. A file may store either, or both.

        A stored head that differs from its table stays a tensor of its own: see `is_copy`.
        """

    def is_copy(self, head: str) -> bool:
        """Whether a tied head equals its table, and so need not be taken."""
        return not self.has(head)

    def taken(self) -> list[str]:
        return []

    def account(self) -> list[str]:
        """After the recipe: lines that tell the user what was merged, and which files were passed over."""
        return []

    def drop_values(self) -> bool:
        """From now on, read only headers and give meta tensors. Returns whether there are headers to read."""
        return False

    def left_over(self, *skipped: str) -> list[str]:
        """The tensors that were not taken, and match none of these regular expressions."""
        return [name for name in self.untaken() if not any(re.fullmatch(pattern, name) for pattern in skipped)]

    def refusal(self, names: Sequence[str], advice: str = "") -> Error:
        """The error for tensors that a recipe has no use for."""
        return Error(
            f"{self.name} has tensors that its model type does not use: {listed(names)}. Leaving them out could "
            f"change the output. Check config.json, or read them with a recipe of your own (--recipe){advice}."
        )

    def finish(self, *skipped: str) -> None:
        """Refuse any tensor that was not taken, unless it matches one of these regular expressions.

        The build names to the user those of the model that do.
        """
        left = self.left_over(*skipped)
        if left:
            raise self.refusal(left)


class StoredCheckpoint(Checkpoint):
    """Tensors from files, with any adapters merged in. By default the files are those that transformers would load."""

    source: Source

    def __init__(
        self,
        name: str | Source,
        *,
        config: dict[str, Any] | None = None,
        weights: WeightsFile | None = None,
        adapters: Sequence[Adapter] = (),
        notes: Sequence[str] = (),
    ) -> None:
        self.source = Source(name) if isinstance(name, str) else name
        self.name = self.source.name
        self.config = self.source.json("config.json") if config is None else config
        self.label = self.source.label
        self.adapters = adapters
        self.weights_file = weights.label if weights else None
        self._named_weights = weights
        self._notes = list(notes)
        self._taken: set[str] = set()
        self._values = True

    def has(self, name: str) -> bool:
        return self.shape_of(name) is not None

    def shape_of(self, name: str) -> tuple[int, ...] | None:
        described = self._tensors.describe(self._tensors.key(name))
        return described.shape if described else None

    def tie(self, table: str, head: str) -> None:
        self._tensors.tie(self._tensors.key(table), self._tensors.key(head))

    def is_copy(self, head: str) -> bool:
        return self._tensors.is_copy(self._tensors.key(head))

    def take(self, name: str, *shape: int) -> Tensor:
        key = self._tensors.key(name)
        self._tensors.check(key)
        self._claim(name, shape).check_dtype()
        return self._tensors.read(key) if self._values else torch.empty(shape, device="meta")

    def take_integers(self, name: str, *shape: int) -> Tensor:
        stored = self._claim(name, shape)
        stored.check_integers()
        return stored.load() if self._values else super().take_integers(name, *shape)

    def _claim(self, name: str, shape: tuple[int, ...]) -> Stored:
        """Count a tensor as taken, if it is there with this shape."""
        key = self._tensors.key(name)
        described = self._tensors.describe(key)
        if described is None:
            raise Error(f"{self.name} lacks the tensor {name}. Give a complete checkpoint in its released layout.")
        if described.shape != shape:
            raise Error(
                f"The tensor {name} of {described.owner} has shape {list(described.shape)}, but config.json calls for "
                f"{list(shape)}. Use the config that belongs to these weights."
            )
        self._taken.add(key)
        return described

    def taken(self) -> list[str]:
        return sorted(self._taken)

    def untaken(self) -> list[str]:
        return sorted(name for name in self._tensors.names() - self._taken if not self._tensors.is_copy(name))

    def left_over(self, *skipped: str) -> list[str]:
        """A pattern may also spell a name as the file does."""
        spelt = {name: self._tensors.spelling(name) for name in super().left_over(*skipped)}
        return [name for name in spelt if not any(re.fullmatch(pattern, spelt[name]) for pattern in skipped)]

    def account(self) -> list[str]:
        changes = list(self._tensors.account(self._taken))
        merged = [f"Merging the adapter {adapter.name} at weight {adapter.weight:g}" for adapter in self.adapters]
        chosen = [f"Taking the weights of {self.weights_file}"] if self.weights_file else []
        unread = unread_files(self.source, self.config, self._weights, self.adapters)
        return [*chosen, *merged, *changes, *self._other_bases(), *self._notes, *unread]

    def drop_values(self) -> bool:
        self._values = False
        try:
            return self.source.is_listed and self._tensors is not None
        except NoHeadersError:
            return False

    @cached_property
    def _weights(self) -> WeightsFile:
        if self._named_weights:
            return self._named_weights
        file = usual_file(self.source)
        if file is None:
            others = listed(weight_files(self.source))
            raise Error(
                f"{self.name} has no weights. It needs model.safetensors, pytorch_model.bin, or an index of shards."
                + (f" To use another file, give --weights with one of: {others}." if others else "")
            )
        return WeightsFile(self.source, file, file)

    @cached_property
    def _tensors(self) -> Tensors:
        source, file, _ = self._weights
        stored = open_weights(source, file, self._notes, download=self._values)
        factor = next(filter(_FACTOR.search, stored), None)
        if factor and (any(".base_layer." in name for name in stored) or all(map(_FACTOR.search, stored))):
            raise Error(
                f"{file} of {self.name} holds an adapter that is not merged, as {factor} shows. Save the adapter alone "
                "and give it with --adapter, or save the model after merge_and_unload()."
            )
        return Tensors(self.name, stored, self.adapters, values=self._values)

    def _other_bases(self) -> Iterator[str]:
        """LAION's adapters give the checksum of the weights that they were trained on."""
        source, file, label = self._weights
        for adapter in self.adapters:
            wanted = adapter.config.get("base_weight_sha256")
            if wanted and self._values and wanted != sha256_of(source.need(file)):
                yield f"warning: by its base_weight_sha256, {adapter.name} was trained on another file than {label}."


class RandomCheckpoint(Checkpoint):
    """Seeded random tensors of whatever shape is asked for, scaled to keep activations near 1."""

    def __init__(self, name: str, config: dict[str, Any]) -> None:
        self.name = self.label = name
        self.config = config

    def has(self, name: str) -> bool:
        return False

    def take(self, name: str, *shape: int) -> Tensor:
        start = zlib.crc32(name.encode()) % len(_noise())
        count = math.prod(shape)
        noise = _noise().roll(start)[:count]
        if name.endswith((".bias", ".scale")):
            noise = noise * 0.1
        elif name.endswith(".dt_bias"):  # a recurrence that remembers some tens of tokens
            noise = noise - 5
        elif all(size == 1 for size in shape[1:]):  # a gain
            noise = 1 + noise * 0.1
        else:
            noise = noise * shape[1] ** -0.5
        return noise.bfloat16().repeat(-(-count // len(noise)))[:count].view(shape)

    def take_gain(self, name: str, size: int) -> Tensor:
        return self.take(name, size).float()

    def untaken(self) -> list[str]:
        return []


class Outline(Checkpoint):
    """A checkpoint's config with tensors that have shapes and no values. A recipe run on it gives the same programs.

    It is as strict as the checkpoint, as far as the files' headers tell. The checkpoint gives no values after this.
    """

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.name = checkpoint.name
        self.label = checkpoint.label
        self.config = checkpoint.config
        self.source = checkpoint.source
        self.adapters = checkpoint.adapters
        self.weights_file = checkpoint.weights_file
        self._checkpoint = checkpoint

    @cached_property
    def _headers(self) -> Checkpoint:
        """What knows the names and shapes; or where nothing does, a checkpoint that has none and gives any."""
        return self._checkpoint if self._checkpoint.drop_values() else RandomCheckpoint(self.name, self.config)

    def drop_values(self) -> bool:
        return self._headers is self._checkpoint

    def has(self, name: str) -> bool:
        return self._headers.has(name)

    def shape_of(self, name: str) -> tuple[int, ...] | None:
        return self._headers.shape_of(name)

    def tie(self, table: str, head: str) -> None:
        self._headers.tie(table, head)

    def is_copy(self, head: str) -> bool:
        return self._headers.is_copy(head)

    def take(self, name: str, *shape: int) -> Tensor:
        if math.prod(shape) > 2**34:
            raise self.unsupported(f"it calls for {name} with the shape {list(shape)}, which no model has")
        return self._headers.take(name, *shape) if self._headers.source else torch.empty(shape, device="meta")

    def take_integers(self, name: str, *shape: int) -> Tensor:
        return self._headers.take_integers(name, *shape).to("meta")

    def taken(self) -> list[str]:
        return self._headers.taken()

    def untaken(self) -> list[str]:
        return self._headers.untaken()

    def left_over(self, *skipped: str) -> list[str]:
        return self._headers.left_over(*skipped)

    def account(self) -> list[str]:
        if self.source and not self._headers.source:
            return [f"The tensors of {self.name} are not checked: the hub tells their names only by a download."]
        return self._headers.account()


class _Part(Checkpoint):
    """What it takes counts as taken from the whole."""

    def __init__(self, whole: Checkpoint, prefix: str, config: dict[str, Any]) -> None:
        self.name = whole.name
        self.label = whole.label
        self.config = config
        self.source = whole.source
        self._whole = whole
        self._prefix = prefix

    def has(self, name: str) -> bool:
        return self._whole.has(self._prefix + name)

    def shape_of(self, name: str) -> tuple[int, ...] | None:
        return self._whole.shape_of(self._prefix + name)

    def tie(self, table: str, head: str) -> None:
        self._whole.tie(self._prefix + table, self._prefix + head)

    def is_copy(self, head: str) -> bool:
        return self._whole.is_copy(self._prefix + head)

    def take(self, name: str, *shape: int) -> Tensor:
        return self._whole.take(self._prefix + name, *shape)

    def take_gain(self, name: str, size: int) -> Tensor:
        return self._whole.take_gain(self._prefix + name, size)

    def take_integers(self, name: str, *shape: int) -> Tensor:
        return self._whole.take_integers(self._prefix + name, *shape)

    def taken(self) -> list[str]:
        return self._own(self._whole.taken())

    def untaken(self) -> list[str]:
        return self._own(self._whole.untaken())

    def drop_values(self) -> bool:
        return self._whole.drop_values()

    def refusal(self, names: Sequence[str], advice: str = "") -> Error:
        return self._whole.refusal([self._prefix + name for name in names], advice)

    def _own(self, names: list[str]) -> list[str]:
        return [name.removeprefix(self._prefix) for name in names if name.startswith(self._prefix)]


@cache
def _noise() -> Tensor:
    """Drawing billions of numbers would take minutes, so large tensors repeat these. A prime count keeps rows apart."""
    return torch.randn(1_000_003, generator=torch.Generator().manual_seed(0))
