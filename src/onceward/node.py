"""A node: one process's ledger connection, engine, plans and MCP server, and their reloading.

The commands, the library and the simulation all start theirs with `open_node`.
"""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Callable, Iterator
from typing import TYPE_CHECKING

from onceward.concurrency import Background
from onceward.config import ConfigError, ServerSettings, Settings, changes
from onceward.core.operation import PLAN_SERVER
from onceward.engine import Backend, Engine
from onceward.engine.recovery import TICK
from onceward.engine.servers import folder_of
from onceward.front.mcp.merged import Merged
from onceward.front.mcp.server import McpServer
from onceward.front.reloads import Prepare
from onceward.ledger import Ledger, LedgerError, nodes, open_ledger
from onceward.upstream import trace
from onceward.upstream.handshake import Dialer

if TYPE_CHECKING:
    from onceward.notify.notifier import Notifier
    from onceward.plans import Plans

log = logging.getLogger(__name__)

Servers = dict[str, tuple[Backend, ServerSettings]]


@contextlib.asynccontextmanager
async def open_node(
    settings: Settings,
    ledger: Ledger | str,
    role: str,
    *,
    merges: bool = True,
    dialer: Callable[[ServerSettings, int], Dialer] = Dialer,
) -> AsyncIterator["Node"]:
    """Joins a ledger, given open or by its location, and closes it afterwards.

    `role` is what `onceward status` shows. Without `merges` the node stands in for one server, as
    `wrap` does. It then runs no plans, because it may lack the rules that their steps are under.

    The parts close in the reverse of the order in which they opened. So the plans stop while the
    engine can still finish their calls, and the engine while the ledger can still store outcomes.
    """
    ledger = await open_ledger(ledger) if isinstance(ledger, str) else ledger
    async with (
        contextlib.aclosing(ledger),
        contextlib.aclosing(Notifications(ledger)) as notifications,
        Engine(settings, ledger, role, dialer).running() as engine,
        contextlib.aclosing(Node(engine, notifications, merges=merges)) as node,
    ):
        yield node


class Notifications:
    """Loads the notifier only once a hook is configured."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._notifier: Notifier | None = None
        self.console: str | None = None  # Set by a node that serves one.
        self._public_console: str | None = None

    def configure(self, settings: Settings) -> None:
        self._public_console = settings.public_console
        if settings.notify and self._notifier is None:
            from onceward.notify.notifier import Notifier

            self._notifier = Notifier(self._ledger, lambda: self._public_console or self.console)
        if self._notifier:
            self._notifier.configure(settings.notify)

    async def aclose(self) -> None:
        if self._notifier:
            await self._notifier.aclose()


class Node:
    def __init__(self, engine: Engine, notifications: Notifications, *, merges: bool) -> None:
        """Raises ConfigError if a plan that is to be served is faulty."""
        self.engine, self.ledger, self._chores = engine, engine.ledger, Background()
        # What a plan's steps may call: the configured servers, but not the served plans.
        self._step_router = Merged(list(engine.backends.values()), self._chores)
        self._plans: Plans | None = None
        self._reload_parts: list[Prepare] = [self._prepare]
        if merges:
            self._prepare_plans(engine.settings)()
        self.mcp_server = McpServer(engine, list(engine.backends.values()), merges=merges)
        self.notifications = notifications
        notifications.configure(engine.settings)

    @property
    def plans(self) -> "Plans":
        """Made on first use, so that a gateway without plans never loads their code."""
        from onceward.plans import Plans

        self._plans = self._plans or Plans(self.engine, self._step_router)
        return self._plans

    def put_functions(self, settings: ServerSettings, dialer: Dialer) -> None:
        """Adds the server of a program's own tools, or gives it more of them."""
        engine = self.engine
        engine.put_server(settings, dialer)
        engine.backends[settings.name].server.forget_tools()
        self._step_router.retarget(
            [it for it in engine.backends.values() if it.name != PLAN_SERVER]
        )
        self.mcp_server.reconfigure(list(engine.backends.values()))

    def keep_house(self) -> None:
        """For a node that stays up: it takes over orphaned calls and plan runs, and prunes."""
        self.engine.keep_house()
        if self.mcp_server.merges:
            self._chores.start(self._pick_up_runs())

    async def _pick_up_runs(self) -> None:
        """Resumes the runs of dead nodes, and paused runs whose unknown write has been settled."""
        while not self.engine.is_draining:
            await asyncio.sleep(TICK)
            with contextlib.suppress(LedgerError):
                for run_id in await self.ledger.read(nodes.orphaned_runs):
                    await self.plans.pick_up(run_id)

    async def aclose(self) -> None:
        await self._chores.cancel()
        if self._plans:
            await self._plans.aclose()

    def on_reload(self, part: Prepare) -> None:
        self._reload_parts.append(part)

    def reload(self, read: Callable[[], Settings]) -> None:
        """Goes on under the settings that `read` gives, and logs what changed.

        Every part checks the new settings before any applies them, so a bad file changes nothing.
        Nothing here awaits, so no call sees half of a reload.
        """
        engine = self.engine
        if engine.is_draining:
            return
        old, had = engine.settings, _servers(engine)
        try:
            new, fixed = changes.reloadable(old, read())
            steps = [prepare(new) for prepare in self._reload_parts]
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
            folder_of(server)  # Raises if it is unusable.
        serve_plans = self._prepare_plans(settings)

        def apply() -> None:
            trace.masker.learn(settings)  # For the trace and the JSON log.
            with self.engine.reconfiguring(settings):
                serve_plans()
            self.notifications.configure(settings)
            self.mcp_server.reconfigure(list(self.engine.backends.values()))

        return apply

    def _prepare_plans(self, settings: Settings) -> Callable[[], None]:
        """Reads the configured plans, and returns what adds them to the engine's servers."""
        if settings.plans:
            from onceward.plans import served

            files = served.read(settings.plans)

        def apply() -> None:
            backends = self.engine.backends
            self._step_router.retarget([backends[server.name] for server in settings.servers])
            if settings.plans:
                served.add_to(self.engine, self.plans, settings.plans, files)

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
