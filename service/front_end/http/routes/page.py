"""The pages for browsers: ours at `/`, and Swagger UI at `/docs`. Neither needs the internet."""

from pathlib import Path

from fastapi import APIRouter, Request, Response
from fastapi.openapi.docs import get_swagger_ui_html
from starlette.staticfiles import StaticFiles

router = APIRouter(include_in_schema=False)

_FILES = StaticFiles(directory=Path(__file__).parents[1] / "page", check_dir=False)
_VIEWER = StaticFiles(packages=[("fastapi_offline", "static")])
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' blob: data:; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",  # revalidate, so that an upgrade never mixes old scripts with a new page
}


@router.api_route("/docs", methods=["GET", "HEAD"])
async def docs() -> Response:
    """Its links are relative, so they hold under any prefix."""
    return get_swagger_ui_html(
        title="convserve",
        openapi_url="openapi.json",
        swagger_js_url="static/docs/swagger-ui-bundle.js",
        swagger_css_url="static/docs/swagger-ui.css",
        swagger_favicon_url="static/icon.svg",
    )


@router.api_route("/static/docs/{file}", methods=["GET", "HEAD"], name="static")
async def viewer(request: Request, file: str) -> Response:
    return await _VIEWER.get_response(file, request.scope)


@router.api_route("/", methods=["GET", "HEAD"])
async def page(request: Request) -> Response:
    return await static(request, "index.html")


@router.api_route("/static/{path:path}", methods=["GET", "HEAD"])
async def static(request: Request, path: str) -> Response:
    response = await _FILES.get_response(path, request.scope)
    response.headers.update(_HEADERS)
    return response
