"""All of the dashboard's routes."""

from litestar import Router

from gangrun.server.web import events, log_text, pages, ranks, signing_in, timeline

_API = [*signing_in.ROUTES, *events.ROUTES, *timeline.ROUTES, *ranks.ROUTES, *log_text.ROUTES]
DASHBOARD = Router("/", route_handlers=[Router("/v1", route_handlers=_API), *pages.ROUTES])
