"""The page at /, and the figures that it polls."""

from dataclasses import dataclass
from pathlib import Path

from fastapi import FastAPI, HTTPException
from starlette.responses import FileResponse

from fitserve.core.serving import Health, ModelSource, ModelStatus

_STATIC = Path(__file__).with_name("static")
# Named here because Windows' registry may call JavaScript plain text, which browsers will not run.
_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_HEADERS = {
    # A second fence: should model output ever become markup, it can neither run nor call out.
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


@dataclass(frozen=True)
class Stats:
    health: Health
    models: list[ModelStatus]


def install_page(app: FastAPI, source: ModelSource) -> None:
    files = {path.name: path for path in _STATIC.iterdir() if path.suffix in _MEDIA_TYPES}

    @app.get("/page/{name}", include_in_schema=False)
    async def static_file(name: str) -> FileResponse:
        if name not in files:
            raise HTTPException(404)
        return FileResponse(files[name], media_type=_MEDIA_TYPES[files[name].suffix], headers=_HEADERS)

    @app.api_route("/", methods=["GET", "HEAD"], include_in_schema=False)
    async def page() -> FileResponse:
        return await static_file("index.html")

    @app.get("/stats", include_in_schema=False, response_model=Stats)
    async def stats() -> Stats:
        return Stats(source.health(), list(source.statuses()))
