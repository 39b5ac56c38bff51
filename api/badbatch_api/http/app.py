"""Creates the FastAPI application, and defines `/healthz` and `/metrics`."""

from fastapi import APIRouter, FastAPI, Response
from prometheus_client import CONTENT_TYPE_LATEST

from badbatch import __version__
from badbatch_api.http import (
    explain_route,
    page,
    piece_routes,
    shared_routes,
    user_routes,
    worker_routes,
)
from badbatch_api.http.auth import CurrentService, TokenGate
from badbatch_api.http.body_limit import BodyLimit
from badbatch_api.http.errors import handle_errors
from badbatch_api.http.openapi import DescribedApp
from badbatch_api.service import Service

monitoring = APIRouter(tags=["monitoring"])


@monitoring.get("/healthz")
def health(response: Response, service: CurrentService) -> dict[str, str]:
    """Answers while the API is up, and with 503 while its disk is full."""
    is_full = service.is_disk_full()
    response.status_code = 503 if is_full else 200
    return {"status": "disk_full" if is_full else "ok", "version": __version__}


@monitoring.get("/metrics", response_class=Response)
def metrics(service: CurrentService) -> Response:
    """Jobs, workers and waiting times, for Prometheus."""
    text = service.metrics.render(service.store, service.worker_registry, service.reserve)
    return Response(text, media_type=CONTENT_TYPE_LATEST)


def create_app(service: Service) -> FastAPI:
    app = DescribedApp(
        title="badbatch",
        summary="Upload a failing PyTorch batch, and get the smallest input that still fails.",
        description="Every `/v1` route needs `Authorization: Bearer TOKEN`.",
        version=__version__,
        generate_unique_id_function=lambda route: route.name,
        docs_url=None,  # FastAPI's own pages load their scripts from another host
        redoc_url=None,
    )
    app.state.service = service
    app.add_middleware(BodyLimit, limits=service.config.limits)
    app.add_middleware(TokenGate, service=service)  # the last added is the first to run
    handle_errors(app)
    for module in (user_routes, piece_routes, explain_route, shared_routes, worker_routes, page):
        app.include_router(module.router)
    app.include_router(monitoring)
    return app
