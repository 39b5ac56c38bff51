"""Creates the FastAPI application, and defines `/healthz` and `/metrics`."""

from fastapi import APIRouter, FastAPI, Response
from prometheus_client import CONTENT_TYPE_LATEST

from badbatch import __version__
from badbatch_api.http import page, user_routes, worker_routes
from badbatch_api.http.auth import CurrentService, TokenGate
from badbatch_api.http.body_limit import BodyLimit
from badbatch_api.http.errors import handle_errors
from badbatch_api.http.openapi import DescribedApp
from badbatch_api.service import Service

monitoring = APIRouter(tags=["monitoring"])


@monitoring.get("/healthz")
async def health() -> dict[str, str]:
    """Answers while the API is up."""
    return {"status": "ok", "version": __version__}


@monitoring.get("/metrics", response_class=Response)
def metrics(service: CurrentService) -> Response:
    """Jobs, workers and waiting times, for Prometheus."""
    text = service.metrics.render(service.store, service.worker_registry)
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
    for router in (user_routes.router, worker_routes.router, monitoring, page.router):
        app.include_router(router)
    return app
