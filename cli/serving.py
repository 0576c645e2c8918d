"""`framekiln serve`."""

import gc
import signal
import socket
import sys
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from ..artifacts.errors import Error
from .shared import BundlePath, Device, Expect, LowMemory, Normalize, Slots, load_model, normalizer, note

# Every stream waits for the garbage collector. At Python's (700, 10, 10), it takes a fourteenth of a busy server's
# time, and each collection of the middle generation goes through nearly all that the streams hold.
_COLLECT_AFTER = (2500, 0, 250)


def serve(
    bundle: BundlePath,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(help="0 takes any free one.")] = 8000,
    api_key: Annotated[
        str | None, typer.Option(envvar="FRAMEKILN_API_KEY", help="The key that clients must send.")
    ] = None,
    voices: Annotated[
        Path | None, typer.Option(metavar="FOLDER", help="Clips to offer; uploads are kept there.")
    ] = None,
    normalize: Normalize = "auto",
    slots: Slots = None,
    max_text: Annotated[int, typer.Option(help="Characters of a request's text.")] = 4096,
    max_body: Annotated[int, typer.Option(help="Bytes of a request, with its clip.")] = 10 * 2**20,
    max_queue: Annotated[int, typer.Option(help="Requests that may wait for a slot.")] = 64,
    max_message: Annotated[int, typer.Option(help="Bytes of a message on a socket.")] = 2**17,
    max_contexts: Annotated[int, typer.Option(help="Contexts or responses under way on one socket.")] = 64,
    max_ahead: Annotated[
        float, typer.Option(metavar="SECONDS", help="How far a context's audio may run ahead of real time.")
    ] = 30,
    max_idle: Annotated[float, typer.Option(metavar="SECONDS", help="How long a socket may have no context.")] = 300,
    max_stall: Annotated[
        float, typer.Option(metavar="SECONDS", help="How long a client may take to send a request, or to read.")
    ] = 20,
    allow_origin: Annotated[
        list[str] | None, typer.Option(metavar="ORIGIN", help="Let its pages use the server. Repeatable; * for any.")
    ] = None,
    log_requests: Annotated[bool, typer.Option(help="Write a line for each request to standard error.")] = True,
    log_text: Annotated[bool, typer.Option("--log-text", help="Put what is spoken in that line too.")] = False,
    voice_objects: Annotated[
        bool, typer.Option("--voice-objects", help="List voices as {id, name}, as Open WebUI reads them.")
    ] = False,
    drain: Annotated[int, typer.Option(metavar="SECONDS", help="How long requests may go on after SIGTERM.")] = 30,
    low_memory: LowMemory = False,
    device: Device = None,
    expect: Expect = None,
) -> None:
    """Serve OpenAI's and Cartesia's speech APIs from a bundle, with a page to try them."""
    try:
        from ..runtime.server.app import create_app
        from ..runtime.server.limits import Limits
        from ..runtime.server.listener import Listener
        from ..runtime.server.log import log_to_stderr
    except ImportError as error:
        raise Error(f"Serving needs {error.name}. Install framekiln's `serve` extra.") from error

    limits = Limits(max_text, max_body, max_queue, max_message, max_contexts, max_ahead, max_idle, max_stall)
    rewrite = normalizer(normalize)
    _allow_many_connections()
    with _bound(host, port) as listener:
        model = load_model(bundle, device, slots, low_memory=low_memory, expect=expect)
        app = create_app(
            model,
            voices=voices,
            api_key=api_key,
            limits=limits,
            normalize=rewrite,
            allow_origins=allow_origin or (),
            log_text=log_text,
            voice_objects=voice_objects,
        )
        log_to_stderr(requests=log_requests)
        gc.freeze()  # a full collection of torch's objects and the model's would hold up every stream
        gc.set_threshold(*_COLLECT_AFTER)
        try:
            listener.listen(2048)
        except OSError as error:
            raise Error(f"Port {port} was taken while the model loaded. Choose another --port.") from error
        address = f"[{host}]" if ":" in host else host
        print(f"Serving {bundle} at http://{address}:{listener.getsockname()[1]}", flush=True)
        if api_key is None and listener.getsockname()[0] not in ("127.0.0.1", "::1"):
            note("warning: anyone who can reach this address may use the server. Set --api-key.")
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))  # uvicorn drains, and then raises the signal again
        Listener(app, drain).run([listener])


def _allow_many_connections() -> None:
    """The usual soft limit of 1,024 descriptors is there for old programs, and any process may lift it."""
    with suppress(ImportError, ValueError):  # Windows has no such limit, and macOS no such hard one
        import resource

        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def _bound(host: str, port: int) -> socket.socket:
    """A taken port is refused before the model loads. Nothing listens until it has."""
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind((host, port))
    except (OSError, OverflowError, TypeError) as error:
        listener.close()
        raise Error(f"Cannot listen on {host}, port {port}: {error}. Choose another --host or --port.") from error
    return listener
