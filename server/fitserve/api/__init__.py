"""Wire protocols over one generation path, with guards, metrics and the page."""

from fitserve.api.application import build_application

__all__ = ["build_application"]
