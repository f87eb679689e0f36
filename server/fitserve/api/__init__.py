"""Wire protocols over one generation path, with guards, metrics and the page."""
