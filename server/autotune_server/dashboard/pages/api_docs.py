"""Serves /docs with the vendored Swagger UI, since FastAPI's loads from the internet."""

from fastapi import Request, Response

from autotune_server.dashboard.context import page_router
from autotune_server.dashboard.rendering import page

router = page_router()


@router.get("/docs")
def api_docs(request: Request) -> Response:
    """This page needs no login, like /openapi.json."""
    return page(request, "api_docs.html")
