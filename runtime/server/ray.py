"""The same app as a Ray Serve deployment, with one replica a device."""

import os
import pkgutil
from dataclasses import fields
from typing import Any

from fastapi import FastAPI
from ray import serve

from ...artifacts.bundle import parse_digest
from ...artifacts.errors import Error, unknown
from ..model import load
from .app import create_app
from .limits import Limits
from .log import log_to_stderr

_LOAD_OPTIONS = ("device", "slots", "low_memory", "expect")
_APP_OPTIONS = ("voices", "normalize", "allow_origins", "log_text", "voice_objects")
_LIMITS = tuple(f"max_{limit.name}" for limit in fields(Limits))
_ARGUMENTS = ("bundle", "replicas", *_LOAD_OPTIONS, *_APP_OPTIONS, *_LIMITS)


class _Speech:
    def __init__(self, arguments: dict[str, Any]) -> None:
        model = load(arguments["bundle"], **{name: arguments[name] for name in _LOAD_OPTIONS if name in arguments})
        limits = Limits(**{name[4:]: value for name, value in arguments.items() if name.startswith("max_")})
        key = os.environ.get("FRAMEKILN_API_KEY")
        options = {name: arguments[name] for name in _APP_OPTIONS if name in arguments}
        if ":" in options.get("normalize", ""):
            options["normalize"] = pkgutil.resolve_name(options["normalize"])
        self._app = create_app(model, api_key=key, limits=limits, **options)
        log_to_stderr(requests=True)

    def __serve_build_asgi_app__(self) -> FastAPI:
        return self._app

    def check_health(self) -> None:
        """Ray replaces a replica that raises here."""
        failure = self._app.state.service.failure
        if failure:
            raise failure


def application(arguments: dict[str, Any]) -> serve.Application:
    """The `import_path` of a Serve config. Its deployment is called `speech`."""
    stray = [name for name in arguments if name not in _ARGUMENTS]
    if stray:
        raise unknown("argument", stray[0], _ARGUMENTS)
    if "bundle" not in arguments:
        raise Error("The application's args need a bundle: a folder that every node has, or a hub id.")
    if "expect" in arguments:  # YAML reads a key with no value as None, which would turn the check off
        parse_digest("" if arguments["expect"] is None else arguments["expect"])
    # Ray's own limit is kept out of the way, so that the app answers a full queue with 429.
    options = {"max_ongoing_requests": 4096, "ray_actor_options": {"num_gpus": int(arguments.get("device") != "cpu")}}
    return serve.deployment(name="speech", num_replicas=arguments.get("replicas", 1), **options)(
        serve.ingress()(_Speech)
    ).bind(arguments)  # type: ignore
