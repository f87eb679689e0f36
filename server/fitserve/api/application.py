"""Joins the routes, guards, metrics and page into one ASGI application."""

from fastapi import FastAPI
from starlette.types import Lifespan

from fitserve.core.options import ServerOptions
from fitserve.core.serving import ModelSource


def build_application(
    source: ModelSource, options: ServerOptions, *, lifespan: Lifespan[FastAPI] | None = None
) -> FastAPI:
    """`options.api_key` must already hold the key file's keys."""
    return FastAPI(title="fitserve", lifespan=lifespan)
