"""The API's viewer at `/docs`: Swagger UI from an installed package, so the browser needs no internet."""

from fastapi import APIRouter, Request, Response
from fastapi.openapi.docs import get_swagger_ui_html
from starlette.staticfiles import StaticFiles

router = APIRouter(include_in_schema=False)

_VIEWER = StaticFiles(packages=[("fastapi_offline", "static")])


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
