"""The routes behind the page. Only those of stable.py are an interface for programs."""

import asyncio
import contextlib
import re
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from onceward.console import calls, conversations, health, runs, stable
from onceward.console.access import Request
from onceward.console.jobs import Jobs
from onceward.core.callers import Caller
from onceward.core.operation import Effect, State
from onceward.ledger import LedgerError, nodes
from onceward.ledger.database import Tx
from onceward.ledger.reports import attention, overview
from onceward.plans import queries
from onceward.protocol.rawjson import Fields

PAGE = 50
SEARCH_TIME = 0.15  # After this, a search gives what it has, and the page asks for the rest.

_ID = re.compile(r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_Text = Annotated[str, Meta(max_length=500, pattern=r"^[^\x00]*$")]


class _Query(Struct, frozen=True, forbid_unknown_fields=True):
    q: _Text = ""
    state: State | None = None
    server: _Text | None = None
    effect: Effect | None = None
    before: Annotated[int, Meta(ge=0, le=2**62)] | None = None
    limit: Annotated[int, Meta(ge=1, le=PAGE)] = PAGE


async def _pulse(request: Request) -> Fields:
    """What every view shows. It also takes over from dead nodes, whose calls would look alive."""
    ledger, viewer = request.ledger, request.viewer
    with contextlib.suppress(LedgerError):  # A ledger that takes no writes can still be read.
        await nodes.reap(ledger)
    counts = await ledger.read(_counts, viewer)
    shown = {"name": viewer.principal, "is_operator": viewer.is_operator, "flags": request.flags}
    return {"viewer": shown, "counts": counts, "now": ledger.world.now()}


def _counts(tx: Tx, viewer: Caller) -> dict[str, int]:
    counts = overview.unsettled(tx, viewer.confined_to)
    for operation in [] if viewer.is_operator else attention.undecided(tx, viewer, attention.MOST):
        if operation.principal != viewer.principal:  # It is seen as its approver.
            counts["unknown" if operation.state is State.UNKNOWN else "approval"] += 1
    return counts | {"others": len(attention.others(tx, viewer))}


async def _approvals(request: Request) -> Fields:
    return {"calls": await request.ledger.read(calls.approvals, request.viewer)}


async def _budgets(request: Request) -> Fields:
    return {"budgets": await request.ledger.read(health.budgets, request.viewer)}


async def _conversations(request: Request) -> Fields:
    ledger, viewer = request.ledger, request.viewer
    if (name := request.query.get("name")) is None:
        return {"conversations": await ledger.read(conversations.latest, viewer)}
    return await ledger.read(conversations.one, viewer, msgspec.convert(name, _Text))


async def _attention(request: Request) -> Fields:
    ledger, viewer = request.ledger, request.viewer
    return {
        "calls": await ledger.read(calls.undecided, viewer),
        "others": list(map(calls.need, (await ledger.read(attention.others, viewer))[:PAGE])),
    }


async def _calls(request: Request) -> Fields:
    ledger, loop = request.ledger, asyncio.get_running_loop()
    query = msgspec.convert(request.query, _Query, strict=False)
    text = query.q.strip()
    sought = ("", text) if _ID.fullmatch(text) else (text, None)  # An id has an index.
    search = overview.Search(
        request.viewer.confined_to, query.state, query.server, query.effect, *sought
    )
    first, last = await ledger.read(overview.extent)
    found: list[str] = []
    before: int | None = last + 1 if query.before is None else query.before
    stop_at = loop.time() + SEARCH_TIME
    while before is not None and len(found) < query.limit and loop.time() < stop_at:
        more, before = await ledger.read(
            overview.search_step, search, before, query.limit - len(found)
        )
        found += more
        await asyncio.sleep(0)  # A gateway's calls may be waiting for this loop.
    left = 0 if before is None or before <= first else (before - first) / (last + 1 - first)
    return {
        "calls": await ledger.read(calls.rows, found),
        "before": before if left else None,
        "searched": 1 - left,
    }


async def _call(request: Request) -> Fields:
    return await request.ledger.read(calls.story, request.viewer, request.subject)


async def _health(request: Request) -> Fields:
    return await request.ledger.read(health.report, request.viewer)


async def _servers(request: Request) -> Fields:
    return {"servers": await request.ledger.read(overview.servers, request.viewer.confined_to)}


async def _plans(request: Request) -> Fields:
    return {"plans": await request.ledger.read(runs.latest_plans, request.viewer)}


async def _plan(request: Request) -> Fields:
    ledger = request.ledger
    run = await ledger.read(runs.visible_plan, request.viewer, request.subject)
    return await ledger.read(runs.plan, run, await queries.report(ledger, run.id))


async def _agents(request: Request) -> Fields:
    return {"agents": await request.ledger.read(runs.latest_agents, request.viewer)}


async def _agent(request: Request) -> Fields:
    return await request.ledger.read(runs.agent, request.viewer, request.subject)


Handler = Callable[[Request], Awaitable[Fields]]

Routes = dict[tuple[str, str], Handler]

_ROUTES: Routes = {
    ("GET", "/api/approvals"): _approvals,
    ("GET", "/api/budgets"): _budgets,
    ("GET", "/api/conversations"): _conversations,
    ("GET", "/api/pulse"): _pulse,
    ("GET", "/api/attention"): _attention,
    ("GET", "/api/health"): _health,
    ("GET", "/api/servers"): _servers,
    ("GET", "/api/calls"): _calls,
    ("GET", "/api/calls/*"): _call,
    ("GET", "/api/plans"): _plans,
    ("GET", "/api/plans/*"): _plan,
    ("GET", "/api/agents"): _agents,
    ("GET", "/api/agents/*"): _agent,
    ("GET", "/api/v1/operations"): stable.listing,
    ("GET", "/api/v1/operations/*"): stable.show,
    **{("POST", f"/api/v1/operations/*/{it}"): partial(stable.decide, it) for it in stable.ACTIONS},
}


def routes(jobs: Jobs) -> Routes:
    return _ROUTES | {
        ("GET", "/api/undo"): jobs.preview,
        ("POST", "/api/undo"): jobs.undo,
        ("POST", "/api/plans/*/resume"): jobs.resume,
        ("POST", "/api/plans/*/cancel"): jobs.cancel,
    }


def find_route(known: Routes, verb: str, path: str) -> tuple[Handler, str] | None:
    """The handler, and the id in the path. A malformed id is passed on as ""."""
    parts = path.split("/")
    for place, part in enumerate(parts):
        if handle := known.get((verb, "/".join([*parts[:place], "*", *parts[place + 1 :]]))):
            return handle, part if _ID.fullmatch(part) else ""
    return (handle, "") if (handle := known.get((verb, path))) else None
