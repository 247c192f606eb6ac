"""Reads the configuration again, gives it to a running gateway, and says what came of that."""

import logging
from collections.abc import Callable, Iterator

from onceward.config import ConfigError, ServerSettings, Settings, changes
from onceward.config.loading import PLAN_SERVER
from onceward.engine import Backend, Engine
from onceward.engine.servers import folder_of
from onceward.front.mcp.server import McpServer
from onceward.front.planning import Planning
from onceward.front.reloads import Prepare
from onceward.upstream import trace

log = logging.getLogger(__name__)

Servers = dict[str, tuple[Backend, ServerSettings]]


class Reloader:
    """A reload never waits, so no call sees half of one."""

    def __init__(
        self, read: Callable[[], Settings], mcp_server: McpServer, planning: Planning
    ) -> None:
        self._read, self._mcp_server, self._planning = read, mcp_server, planning
        self._engine = mcp_server.engine
        self._parts: list[Prepare] = [self._prepare]

    def add(self, part: Prepare) -> None:
        self._parts.append(part)

    def reload(self) -> None:
        engine = self._engine
        if engine.is_draining:
            return
        old, had = engine.settings, _servers(engine)
        try:
            new, fixed = changes.reloadable(old, self._read())
            steps = [prepare(new) for prepare in self._parts]
        except (ConfigError, OSError) as fault:
            log.error("Not reloaded, so the earlier configuration stays: %s", fault)
            return
        for step in steps:
            step()
        if fixed:
            log.warning("Not applied, since only a restart can change: %s", ", ".join(fixed))
        applied = [*_describe_top(old, new), *_describe_servers(had, _servers(engine))]
        log.info("Reloaded: %s", "; ".join(applied) or "no setting changed")

    def _prepare(self, settings: Settings) -> Callable[[], None]:
        for server in settings.servers:
            folder_of(server)
        serve_plans = self._planning.prepare(settings)

        def apply() -> None:
            trace.masker.learn(settings)  # For the trace and the JSON log.
            with self._engine.reconfiguring(settings):
                serve_plans()
            self._mcp_server.reconfigure(list(self._engine.backends.values()))

        return apply


def _servers(engine: Engine) -> Servers:
    return {name: (backend, backend.settings) for name, backend in engine.backends.items()}


def _describe_top(old: Settings, new: Settings) -> Iterator[str]:
    if names := changes.changed_at_top(old, new):
        yield f"changed {', '.join(names)}"


def _describe_servers(had: Servers, has: Servers) -> Iterator[str]:
    yield from (f"removed {_title(name)}" for name in had if name not in has)
    for name, (backend, settings) in has.items():
        if name not in had:
            yield f"added {_title(name)}"
            continue
        is_same = backend is had[name][0]
        names = changes.changed_in_server(had[name][1], settings)
        if name == PLAN_SERVER:
            yield from ["changed the plans"] if names else []
        elif names or not is_same:
            verb = "changed" if is_same else "restarted"
            yield f"{verb} server {name} ({', '.join(names) or 'cwd leads elsewhere'})"


def _title(name: str) -> str:
    return "the plans" if name == PLAN_SERVER else f"server {name}"
