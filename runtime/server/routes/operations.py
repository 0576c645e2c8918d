"""Probes, metrics, and the page for browsers."""

from importlib.resources import files

from fastapi import APIRouter, Request, Response
from fastapi.responses import HTMLResponse, JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST

from ..log import entry_of
from ..service import Service

_PAGE_POLICY = (
    "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; connect-src 'self'; "
    "media-src blob:; img-src data:; frame-ancestors 'none'"
)


def open_routes(service: Service) -> APIRouter:
    """Those that need no key."""
    router = APIRouter(tags=["Operations"])

    async def health(request: Request) -> Response:
        """200, or 503 from a failure of the model until a trial request works again."""
        entry_of(request.scope).is_probe = True
        return JSONResponse({"status": "ok"}) if service.failure is None else JSONResponse({"status": "failing"}, 503)

    async def root(request: Request) -> Response:
        """A page for a browser, and the health for anything else."""
        if "text/html" in request.headers.get("accept", ""):
            page = files(__package__).joinpath("page.html").read_bytes()
            response: Response = HTMLResponse(page, headers={"content-security-policy": _PAGE_POLICY})
        else:
            response = await health(request)
        response.headers["vary"] = "Accept"
        return response

    for path, answer in (("/health", health), ("/ready", health), ("/", root)):
        router.add_api_route(path, answer, methods=["GET"])
        router.add_api_route(path, answer, methods=["HEAD"], include_in_schema=False)
    return router


def routes(service: Service) -> APIRouter:
    router = APIRouter(tags=["Operations"])

    @router.get("/metrics", response_class=Response)
    async def metrics(request: Request) -> Response:
        """For Prometheus."""
        entry_of(request.scope).is_probe = True
        return Response(service.meters.text(), media_type=CONTENT_TYPE_LATEST)

    return router
