"""The OpenAPI description of bodies that the routes read themselves, to keep them within limits."""

from typing import Any

from ..validation import Record

AUDIO: dict[int | str, dict[str, Any]] = {
    200: {"description": "The audio, as it is made.", "content": {"audio/*": {}}},
    "4XX": {"description": "`error` has a `message` that names the cure, and the `param` at fault."},
}


def body(schema: dict[str, Any], media_type: str) -> dict[str, Any]:
    """A route's `openapi_extra`."""
    return {"requestBody": {"required": True, "content": {media_type: {"schema": schema}}}}


def json_body(kind: type[Record]) -> dict[str, Any]:
    schema = kind.model_json_schema(ref_template="{model}")
    return body(_inlined(schema, schema.pop("$defs", {})), "application/json")


def _inlined(node: Any, definitions: dict[str, Any]) -> Any:
    """References would be looked for in the whole document, which has only the records that FastAPI reads."""
    if isinstance(node, list):
        return [_inlined(item, definitions) for item in node]
    if not isinstance(node, dict):
        return node
    if "$ref" in node:
        return _inlined(definitions[node["$ref"]], definitions)
    return {name: _inlined(value, definitions) for name, value in node.items()}
