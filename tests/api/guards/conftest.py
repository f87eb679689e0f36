import pytest
from starlette.applications import Starlette
from starlette.responses import JSONResponse
from starlette.routing import Route
from starlette.testclient import TestClient

from fitserve.api.guards import Access, install_guards


def refuse(path, status, message, code):
    return JSONResponse({"message": message, "code": code}, status)


async def count_bytes(request):
    return JSONResponse({"bytes": len(await request.body())})


@pytest.fixture
def guarded():
    """Makes a client of the guards, with an application behind them that accepts anything."""

    def make(**access):
        app = Starlette(routes=[Route("/{path:path}", count_bytes, methods=["GET", "POST"])])
        install_guards(app, Access(**access), refuse)
        return TestClient(app, base_url="http://127.0.0.1:8080")

    return make
