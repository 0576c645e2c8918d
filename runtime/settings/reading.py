"""From the declarations in `kinds` to lists of names and to checked values."""

from collections.abc import Collection, Iterable, Mapping
from functools import cache
from typing import TypeVar, get_args, get_type_hints

from ...artifacts.errors import unknown
from .kinds import KINDS, Values
from .rules import Rule

Kind = TypeVar("Kind", bound=Values)


@cache
def rules_of(kind: type[Values]) -> Mapping[str, Rule]:
    """Each setting's rule, in the order of declaration."""
    hints = get_type_hints(kind, include_extras=True)
    return {name: get_args(hints[name])[1] for name in kind.__struct_fields__}


def names_of(kind: type[Values], *, text_only: bool) -> tuple[str, ...]:
    """The settings that go with a text prompt alone, or else those that go with any."""
    return tuple(name for name, rule in rules_of(kind).items() if rule.text_only == text_only)


def merged_rules(kinds: Iterable[type[Values]]) -> dict[str, Rule]:
    """The settings of several kinds, for an interface that is made before the model is known."""
    merged: dict[str, Rule] = {}
    for kind in kinds:
        for name, rule in rules_of(kind).items():
            merged.setdefault(name, rule)
    return merged


def asked_for(family: str, settings: Mapping[str, object], valid: Collection[str]) -> dict[str, object]:
    """Refuse a name that is not `valid`, and drop each None, which means the default."""
    for name in settings:
        if name not in valid:
            # Another model's `speed` is no slip for `seed`, nor transformers' `max_new_tokens` for `max_text_tokens`.
            misspelt = name not in merged_rules(KINDS) and (name != "max_new_tokens" or "max_tokens" in valid)
            raise unknown(f"setting for {family}:", name, valid, suggest=misspelt)
    return {name: value for name, value in settings.items() if value is not None}


def read(kind: type[Kind], given: Mapping[str, object]) -> Kind:
    """Check those of the values that `kind` declares. Its defaults stand for any that are absent or None."""
    rules = rules_of(kind)
    checked = {
        name: rules[name].check(name, value) for name, value in given.items() if name in rules and value is not None
    }
    return kind(**checked)
