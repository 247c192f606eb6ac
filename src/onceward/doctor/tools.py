"""What a server's tool list means: which tools write, and which rules and names will not work."""

from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase

from onceward import system
from onceward.config.errors import dotted, nearest
from onceward.config.ready_made import preset, preset_for
from onceward.core.operation import Effect
from onceward.doctor import rules
from onceward.doctor.findings import Finding, Level, warning
from onceward.doctor.launches import Launch
from onceward.engine.servers import Backend
from onceward.front.mcp.names import MAX_LENGTH, public_name
from onceward.upstream.catalog import Tool


def judge(launch: Launch, backend: Backend, tools: Mapping[str, Tool]) -> Iterator[Finding]:
    yield from _long_names(launch, tools)
    yield from _idle_rules(backend, tools)
    yield from rules.judge(backend, tools)
    effects = {name: backend.effect(name, tool) for name, tool in tools.items()}
    writes = tuple(name for name, effect in effects.items() if effect is not Effect.READ)
    if not writes:
        return
    if not launch.is_protected:
        cause = "It is not behind Onceward, so a retry may repeat these writes"
        yield Finding(Level.NOTE, "unprotected", cause, "Run `onceward install`", writes)
        return
    yield Finding(Level.NOTE, "writes", "These count as writes", None, writes)
    yield from _rules_without_settle(backend, writes)
    blind = tuple(
        name
        for name in writes
        if effects[name] is Effect.WRITE
        and not (backend.policy(name).reconcile or backend.policy(name).key_argument)
        and not backend.settings.key_header
    )
    if blind:
        cause = "These have no way to reconcile, so a lost answer leaves them unknown"
        yield Finding(Level.NOTE, "no_reconcile", cause, _remedy(launch, tools), blind)


def _rules_without_settle(backend: Backend, writes: tuple[str, ...]) -> Iterator[Finding]:
    server = backend.settings
    if server.is_remote:
        reason = "It is remote"
    elif system.launches_elsewhere([server.command or "", *server.args]):
        reason = "Its command only launches or reaches a server elsewhere"
    else:
        return
    rules = {name: backend.policy(name).reconcile for name in writes}
    if names := tuple(name for name, rule in rules.items() if rule and not rule.settle):
        cause = f"{reason}, so the rules of these can never show that a lost write did not happen"
        fix = "Give each `reconcile` rule a `settle`: how long a lost write may still land"
        yield Finding(Level.WARNING, "no_settle", cause, fix, names)


def _remedy(launch: Launch, tools: Mapping[str, Tool]) -> str:
    name = preset_for(tools)
    # A server that already has its preset has every table of it.
    if name and launch.rules_file and preset(name).keys() - dict(launch.server.tools).keys():
        table = dotted(("servers", launch.server.name))
        return f'Set `preset = "{name}"` under [{table}] in {launch.rules_file}'
    return "Give each a `reconcile` rule or a `key_argument`, or its true `effect`"


def _long_names(launch: Launch, tools: Mapping[str, Tool]) -> Iterator[Finding]:
    server, entry, offered = launch.server, launch.entry, list(tools)
    if launch.is_merged:
        offered = [public_name(server.name, server.prefix, name, ()) for name in tools]
        if cut := tuple(name for name in tools if len(server.prefix + name) > MAX_LENGTH):
            cause = f"With the prefix these pass {MAX_LENGTH} characters, so `serve` shortens them"
            yield Finding(Level.WARNING, "name_too_long", cause, "Set a shorter `prefix`", cut)
    if entry is None:
        return
    for client in entry.file.clients:
        limit, spell = client.name_limit, client.tool_name.format
        lengths = {name: len(spell(server=entry.name, tool=name)) for name in offered}
        if limit and (long := tuple(name for name in offered if lengths[name] > limit)):
            cause = f"{client.title} may cut or drop these, as their names pass {limit} characters"
            excess = max(lengths.values()) - limit
            fix = f"Shorten the entry's name, or the tools' names, by {excess} characters"
            yield Finding(Level.FAULT, "name_too_long", cause, fix, long)


def _idle_rules(backend: Backend, tools: Mapping[str, Tool]) -> Iterator[Finding]:
    def correction(name: str) -> str:
        return f"The nearest is `{nearest(name, tools)}`" if tools else "It lists no tools at all"

    for glob in dict(backend.settings.tools):
        if not any(name == glob or fnmatchcase(name, glob) for name in tools):
            cause = f"The settings for `{glob}` match none of its tools, so they protect nothing"
            yield warning("unknown_tool", cause, f"Correct the name. {correction(glob)}")
