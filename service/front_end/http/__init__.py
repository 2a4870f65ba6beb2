"""The HTTP adapter: routes, wire formats and the page."""
