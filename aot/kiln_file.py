"""kiln.toml: a list of bundles, each of which may stand for a matrix of them. Every refusal names its line."""

import os
import re
import tomllib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import product
from pathlib import Path
from typing import Any

import msgspec

from ..artifacts.controls import check_pins
from ..artifacts.errors import Error, unknown
from ..artifacts.manifest import Pins
from ..artifacts.paths import user_path
from ..recipes.source import Source
from .order import Location, Order, check_option

FORMAT = 1
DYNAMIC = "dynamic"  # the sampling variant that pins nothing
Place = tuple[str | int, ...]  # the keys and indices that lead to a value
_KEYS: dict[str, Any] = {
    "model": str | list[str],
    "output": str,
    "codec": str,
    "adapter": str | list[str],
    "weights": str,
    "recipe": str,
    "device": str | list[str],
    "target": str | list[str],
    "dtype": str | list[str],
    "state_dtype": str,
    "codec_dtype": str,
    "backend": str | list[str],
    "context": int | list[int],
    "batch": int | list[int],
    "sampling": str | list[str],
    "quantize": str,
    "only": str,
    "random_weights": bool,
}
_AXES = ("model", "dtype", "backend", "context")  # a bundle for each value; other lists go into one bundle
_LARGEST = 2**17


def read_kiln_file(path: Location) -> list[Order]:
    """Its relative paths start from its own folder."""
    try:
        with Path(path).open(encoding="utf-8-sig") as file:
            text = file.read(_LARGEST)
        if len(text) == _LARGEST:
            raise Error(f"{path} is too long for a kiln file. Check the path.")
        document = tomllib.loads(text)
    except OSError as error:
        raise Error(
            f"Cannot read {path}: {error.strerror}. Write that kiln file, or run `framekiln build MODEL -o BUNDLE`."
        ) from error
    except UnicodeDecodeError as error:
        raise Error(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    except (ValueError, RecursionError) as error:
        raise Error(f"{path} is not valid TOML: {error}. Correct it.") from error
    return _Reader(Path(path), text, document).orders()


class _Reader:
    def __init__(self, path: Path, text: str, document: dict[str, Any]) -> None:
        self._path = path
        self._text = text
        self._document = document
        self._presets: dict[str, Pins] = {DYNAMIC: {}}

    def orders(self) -> list[Order]:
        document = self._document
        with self._at("format"):
            version = _typed("format", document.get("format", FORMAT), int)
            if version != FORMAT:
                raise Error(f"This framekiln reads format {FORMAT}, not {version}. Correct it, or upgrade framekiln.")
        for key in document:
            with self._at(key):
                if key in _KEYS:
                    raise Error(f"{key} belongs in a table. Put a line [[bundle]] or [defaults] above it.")
                if key not in (valid := ("format", "defaults", "presets", "bundle")):
                    raise unknown("key", key, valid)
        self._read_presets()
        defaults = self._table(("defaults",), document.get("defaults", {}))
        orders: dict[Path, Order] = {}
        with self._at("bundle"):
            tables = document.get("bundle")
            if not isinstance(tables, list) or not tables:
                raise Error("No bundle is listed. Start each with a line [[bundle]], in double brackets.")
        for index, table in enumerate(tables):
            values = defaults | self._table(("bundle", index), table)
            with self._at("bundle", index):
                for order in self._expand(values):
                    _check_apart(order.output, orders)
                    orders[order.output] = order
        return list(orders.values())

    def _read_presets(self) -> None:
        with self._at("presets"):
            presets = _typed("presets", self._document.get("presets", {}), dict)
        for name, pins in presets.items():
            with self._at("presets", name):
                if name == DYNAMIC:
                    raise Error(f"{DYNAMIC!r} is the variant that pins nothing. Give this preset another name.")
                _typed(f"The preset {name}", pins, dict)
            for setting, value in pins.items():
                with self._at("presets", name, setting):
                    check_pins({setting: value})
            self._presets[name] = check_pins(pins)

    def _table(self, place: Place, table: object) -> dict[str, Any]:
        with self._at(*place):
            values = _typed(str(place[0]), table, dict)
        for key, value in values.items():
            with self._at(*place, key):
                if key not in _KEYS:
                    raise unknown("key", key, _KEYS)
                items = _listed(_typed(key, value, _KEYS[key]))
                if not items or any(isinstance(item, str) and not (item and item.isprintable()) for item in items):
                    raise Error(f"{key} is empty or holds a control character. Correct it, or leave it out.")
                if key == "sampling" and (stray := [name for name in items if name not in self._presets]):
                    raise unknown("preset", stray[0], self._presets)
                if key == "output" and (stray := [name for name in re.findall("{(.*?)}", value) if name not in _AXES]):
                    raise unknown("placeholder", stray[0], _AXES)
                for item in items:
                    check_option(key, item)
        return values

    def _expand(self, values: dict[str, Any]) -> Iterator[Order]:
        missing = [key for key in ("model", "output") if key not in values]
        if missing:
            raise Error(f"This bundle has no {missing[0]}. Add one.")
        shared = {key: value for key, value in values.items() if key not in (*_AXES, "output", "sampling")}
        shared["pin"] = [self._presets[name] for name in _listed(values.get("sampling", []))]
        if shared.get("codec", "none") != "none":
            shared["codec"] = self._located(shared["codec"])
        adapters = check_option("adapter", shared.get("adapter", []))
        shared["adapter"] = [(self._located(location), weight) for location, weight in adapters]
        if "recipe" in shared:
            shared["recipe"] = self._beside(shared["recipe"])
        axes = [axis for axis in _AXES if axis in values]
        for choice in product(*(_listed(values[axis]) for axis in axes)):
            own = dict(zip(axes, choice, strict=True))
            output = values["output"]
            for axis, value in own.items():
                output = output.replace(f"{{{axis}}}", Path(str(value)).name)
            unset = [axis for axis in _AXES if f"{{{axis}}}" in output]
            if unset:
                raise Error(f"The output names {{{unset[0]}}}, which this bundle does not set. Set it.")
            model = self._located(own.pop("model"))
            if "weights" in values:
                shared["weights"] = self._weights(values["weights"], model)
            yield Order.check(model, self._beside(output), **shared, **own)

    def _located(self, name: str) -> str:
        """A folder beside the file; failing that, a hub id or a released model's name."""
        folder = self._beside(name)
        if folder.exists():
            return str(folder)
        if user_path(name).exists() or name.startswith((".", "/", "~")):
            raise Error(f"There is no folder {folder}. A relative path starts from this file's folder.")
        return name

    def _weights(self, name: str, model: str) -> str | Path:
        """A path from the file's folder, or else one of the model's files."""
        beside = self._beside(name).absolute()
        if name.startswith((".", "/", "~")):
            return beside
        if not beside.exists() or self._path.parent.resolve() == user_path(model).resolve():
            return name
        if Source(model).has(name):
            raise Error(
                f"{name} is both beside this file and in {model}. Give a path from here: ./{name}, or the model's."
            )
        return beside

    def _beside(self, name: str) -> Path:
        return user_path(self._path.parent / user_path(name))

    @contextmanager
    def _at(self, *place: str | int) -> Iterator[None]:
        try:
            yield
        except Error as error:
            line = _line_of(self._text, place)
            raise Error(f"{self._path}{f', line {line}' if line else ''}: {error}") from error


def _typed(what: str, value: object, kind: Any) -> Any:
    try:
        return msgspec.convert(value, kind)
    except (msgspec.ValidationError, OverflowError) as error:
        reason = str(error).replace("`", "").replace("object", "table").partition(" - at")[0]
        raise Error(f"{what} has the wrong type. {reason}.") from error


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _check_apart(output: Path, others: Iterable[Path]) -> None:
    ours = Path(os.path.realpath(output))
    for theirs in (Path(os.path.realpath(other)) for other in others):
        if ours.is_relative_to(theirs) or theirs.is_relative_to(ours):
            placeholders = ", ".join(f"{{{axis}}}" for axis in _AXES)
            raise Error(f"Two bundles would be written to {output}. Tell their outputs apart, as with {placeholders}.")


def _line_of(text: str, place: Place) -> int | None:
    """tomllib keeps no positions. A value's statement ends the shortest run of first lines that parses and holds it."""
    lines = text.split("\n")
    start = 0
    for end in range(1, len(lines) + 1):
        try:
            value: Any = tomllib.loads("\n".join(lines[:end]))
        except ValueError:
            continue
        with suppress(LookupError, TypeError):
            for key in place:
                value = value[key]
            return next((n + 1 for n in range(start, end) if str(place[-1]) in lines[n]), start + 1)
        start = end
    return None
