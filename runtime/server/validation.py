"""JSON from a client, turned into a record. What would be slow to refuse is refused before it is parsed."""

from functools import cache
from typing import Annotated, Any, TypeVar

import msgspec
from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import ErrorDetails

from ...artifacts.errors import unknown
from .errors import RefusalError

Name = Annotated[str, Field(max_length=256)]
Prose = Annotated[str, Field(max_length=4096)]  # any text but the one to speak, whose limit is the server's
Numbers = Annotated[list[float], Field(fail_fast=True)]
_MOST_MEMBERS = 2  # of a union
_MOST_STRUCTURE = 2**14  # bytes that are not in a known string. Only these cost an object, and an error, for every few
_VECTORS = {"conditioning": 2**17}  # bytes that these fields may have besides: enough for 4,096 numbers


class Record(BaseModel):
    """A JSON object of a client's."""

    model_config = ConfigDict(strict=True)

    @model_validator(mode="before")
    @classmethod
    def _null_is_absent(cls, given: object) -> object:
        return {name: value for name, value in given.items() if value is not None} if isinstance(given, dict) else given


R = TypeVar("R", bound=Record)


def read_object(content: bytes, kind: type[Record] | None = None) -> dict[str, Any]:
    """With `kind`, its structure is checked first."""
    try:
        if kind is not None:
            check_structure(content, kind)
        return msgspec.json.decode(content, type=dict)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise RefusalError(400, f"Invalid JSON: {error}. Send one JSON object, in UTF-8.") from None


def validate(kind: type[R], fields: dict[str, Any]) -> R:
    try:
        return kind.model_validate(fields)
    except ValidationError as invalid:
        errors = invalid.errors(include_url=False, include_input=False)[:_MOST_MEMBERS]
    error = max(errors, key=lambda error: len(_path_in(fields, error)))  # of a union, the member that got furthest
    field = ".".join(_path_in(fields, error))[:80]
    if error["type"] == "extra_forbidden":
        raise RefusalError(400, str(unknown("field", field, kind.model_fields)), field)
    raise RefusalError(400, f"{field}: {error['msg']}.", field)


def _path_in(value: Any, error: ErrorDetails) -> list[str]:
    """An error's place, without the members of unions that pydantic names in it."""
    steps = []
    for step in error["loc"]:
        if (isinstance(value, dict) and step in value) or (isinstance(value, list) and isinstance(step, int)):
            value = value[step]  # type: ignore[index]
            steps.append(str(step))
    if error["type"] == "missing":
        steps.append(str(error["loc"][-1]))
    return steps


def check_structure(content: bytes, kind: type[Record]) -> None:
    """Refuse a JSON object unless all of it but the record's own strings is small."""
    if len(content) <= _MOST_STRUCTURE:
        return
    values = msgspec.structs.asdict(_outline(kind).decode(content))
    others = {
        name: len(raw)
        for name, raw in values.items()
        if memoryview(raw)[:1] != b'"' and len(raw) > _VECTORS.get(name, 0)
    }
    strings = sum(len(raw) for name, raw in values.items() if name not in others)
    if len(content) - strings <= _MOST_STRUCTURE:
        return
    for name, size in others.items():
        if size > _MOST_STRUCTURE // 2:
            raise RefusalError(400, f"{name} takes {size} bytes, which is more than any value of it. Check it.", name)
    raise RefusalError(400, f"The request has over {_MOST_STRUCTURE} bytes in fields that are unknown. Leave them out.")


@cache
def _outline(kind: type[Record]) -> msgspec.json.Decoder:
    """Finds where the record's fields lie in some JSON, and copies nothing."""
    fields = [(name, msgspec.Raw, msgspec.Raw()) for name in kind.model_fields]
    return msgspec.json.Decoder(msgspec.defstruct("Outline", fields))
