"""What differs between two readings of the configuration, and what a running gateway can take."""

from collections.abc import Iterator
from typing import Any

from msgspec import Struct, structs

from onceward.config.settings import ServerSettings, Settings

# A running server cannot take a change of these: it is started anew.
LAUNCH = (
    *("command", "args", "env", "cwd", "url", "headers"),
    *("protocol", "transport", "revision", "isolate", "openapi", "key_header"),
)

# The top-level settings that a reload applies. Any other needs a restart, and the reload says so.
LIVE = {
    *("servers", "plans", "plan_tool", "operation_tool", "model_may_resolve", "caller_rate"),
    *("answer_within", "repeat_window", "retention", "max_ledger_size", "max_payload"),
    *("session_idle", "stream_retention", "max_stream_events", "max_stream_size"),
    *("allowed_origins", "allowed_hosts", "request_within", "stop_delay", "stop_within", "notify"),
}


def launch_of(server: ServerSettings) -> dict[str, Any]:
    return {name: getattr(server, name) for name in LAUNCH}


def reloadable(running: Settings, read: Settings) -> tuple[Settings, list[str]]:
    """The settings to go on with, and the names of those that keep their value until a restart."""
    live = set(LIVE)
    if read.auth:  # A file that was cut short must not open the gateway to everyone.
        live.add("auth")
    if running.tls and read.tls:
        live.add("tls")
    fixed = [name for name in _differing(running, read) if name not in live]
    return structs.replace(read, **{name: getattr(running, name) for name in fixed}), fixed


def changed_at_top(old: Settings, new: Settings) -> list[str]:
    return [name for name in _differing(old, new) if name not in ("servers", "plans")]


def changed_in_server(old: ServerSettings, new: ServerSettings) -> list[str]:
    """Names only, since a value may be a secret."""
    parts = ("limits", "defaults", "tools", "secrets")
    names = [name for name in _differing(old, new) if name not in parts]
    names += [*_differing(old.limits, new.limits), *_differing(old.defaults, new.defaults)]
    if old.tools != new.tools:
        odd = (t for t in (*old.tools, *new.tools) if (t in old.tools) != (t in new.tools))
        names += dict.fromkeys(f"tools.{glob}" for glob, _ in odd) or ["tools"]
    return names


def _differing(old: Struct, new: Struct) -> Iterator[str]:
    return (name for name in old.__struct_fields__ if getattr(old, name) != getattr(new, name))
