"""Runs `onceward`. At its first HTTP request, it writes its table of routes into routes.json."""

import json
import runpy
from pathlib import Path

from onceward.front.http.routes import Routes

FIND = Routes.find


def tell_and_find(routes, path):
    Path("routes.json").write_text(json.dumps({at: route.is_public for at, route in routes}))
    Routes.find = FIND
    return FIND(routes, path)


Routes.find = tell_and_find
runpy.run_module("onceward", run_name="__main__")
