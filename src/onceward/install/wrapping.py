"""What an entry's fields become when Onceward is put in front of its server, or taken away."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from onceward.config.clients.entries import Entry
from onceward.config.clients.known import Form
from onceward.config.clients.source import dig
from onceward.config.command_line import Wrapping
from onceward.config.ready_made import preset_for_command
from onceward.config.secrets import find_secrets
from onceward.install import sign_in, starting
from onceward.install.starting import NETWORK_VARIABLES, LeftAlone

Fields = dict[str, Any]

OUTLIVE = "--outlive-client"

_VARIABLE = r"\$|\{(env|file):"
_HTTP_TYPES = r"(?i)(streamable[-_]?)?http|sse|remote"


def time_text(seconds: float | None) -> str | None:
    return f"{seconds:.12g}s" if seconds else None


def limits_of(entry: Entry) -> dict[str, str | None]:
    """The options that tell the gateway of the client's own time limits."""
    return {
        "--client-timeout": time_text(entry.timeout),
        "--start-within": time_text(entry.start_within),
    }


def is_installed(wrapping: Wrapping) -> bool:
    """Whether `install` wrote it, in this release or an earlier one."""
    return bool(wrapping.target) and wrapping.options.keys() >= {"--name", "--answer-within"}


def preset_of(entry: Entry) -> str | None:
    return preset_for_command(entry.argv) if entry.command else None


def wrap(entry: Entry) -> Fields:
    """Raises LeftAlone."""
    if not re.fullmatch(r"[^\x00-\x1f\x7f-\x9f$]+", entry.name):
        raise LeftAlone("its name cannot be passed on a command line")
    if entry.whole.get("sandboxEnabled"):
        raise LeftAlone("its sandbox would keep Onceward from writing to the ledger")
    if entry.command and entry.url:
        raise LeftAlone("it has both a command and a URL")
    if entry.command:
        _check_local(entry)
        return with_argv(entry.fields, entry.form, [*_gateway(entry), "--", *words_of(entry)])
    if entry.url:
        _check_remote(entry, entry.url)
        return _wrap_remote(entry, entry.url)
    if "url" in entry.fields and not entry.form.urls:
        raise LeftAlone(f"{entry.file.title} reads no `url` from this file")
    raise LeftAlone("it has no command with a list of arguments, and no URL")


def unwrap(entry: Entry, wrapping: Wrapping, formers: Sequence[Entry]) -> Fields:
    """`formers` are the entry before each install, the latest first. Raises LeftAlone."""
    former = original_among(formers)
    if not is_installed(wrapping):
        raise LeftAlone("it was not wrapped by `onceward install`")
    if wrapping.is_remote:
        fields = _unwrap_remote(entry, wrapping, former)
        # An upgrade may have removed such a field, and then only its own backup has it.
        for earlier in [former] if former else formers:
            fields |= {k: v for k, v in earlier.fields.items() if k in entry.form.remote_only}
        return fields
    fields = with_argv(entry.fields, entry.form, words_of(entry)[-len(wrapping.target) :])
    if former and entry.form.args:
        _restore_if_empty(fields, entry.form.args, former.fields)
    return fields


def original_among(formers: Sequence[Entry]) -> Entry | None:
    return next((former for former in formers if not former.is_wrapped), None)


def _gateway(entry: Entry) -> list[str]:
    name = [f"--name={entry.name}"] if entry.name.startswith("-") else ["--name", entry.name]
    options = limits_of(entry)
    options |= {"--transport": "sse" if entry.is_sse else None, "--preset": preset_of(entry)}
    # Each is one word, so that an earlier release's `uninstall` takes no value for the command.
    known = [f"{option}={value}" for option, value in options.items() if value]
    flags = [*name, "--answer-within", "auto", OUTLIVE, *known, *starting.location_flags(entry)]
    return [*starting.program(entry), "wrap", *flags]


def words_of(entry: Entry) -> list[Any]:
    """Its command line as the file has it, where a number is not yet text."""
    command, args = entry.fields[entry.form.command], entry.form.args
    return [command, *(entry.fields.get(args) or [])] if args else list(command)


def with_argv(fields: Fields, form: Form, argv: list[Any]) -> Fields:
    new = {form.command: argv[0], form.args: argv[1:]} if form.args else {form.command: argv}
    if form.command not in fields:
        return {**fields, **new}
    keys = list(fields)
    head = keys[: keys.index(form.command)]
    return {**dict.fromkeys([*head, *new]), **fields, **new}


def _check_local(entry: Entry) -> None:
    command = entry.filled().command or ""
    is_path = entry.args and re.search(r"[/\\]", command.partition(" ")[0])
    if " " in command and not is_path and not Path(command).is_file():
        raise LeftAlone("its command holds arguments, which only its client may know how to split")


def _check_remote(entry: Entry, url: str) -> None:
    form, fields = entry.form, entry.fields
    kind = fields.get("type") or fields.get("transport") or "http"
    if not re.fullmatch(_HTTP_TYPES, str(kind)) or not re.match(rf"(?i)https?://|{_VARIABLE}", url):
        raise LeftAlone("Onceward reaches a remote server only over HTTP")
    options = fields.get(form.headers[0]) if form.headers[1:] else None
    own = [key for key in form.own_remote if fields.get(key) or fields.get(key) == {}]
    own += [key for key in options if key != "headers"] if isinstance(options, dict) else []
    if own:
        raise LeftAlone(f"only {entry.file.title} can act on its `{own[0]}`")
    if not isinstance(fields.get(form.env) or {}, dict):
        raise LeftAlone(f"its `{form.env}` is not a table")
    texts = " ".join([url, *entry.headers.values()])
    if not entry.client.fills_env and re.search(_VARIABLE, texts):
        raise LeftAlone(f"{entry.file.title} would no longer fill in its variables")
    sign_in.check(entry.filled())


def _wrap_remote(entry: Entry, url: str) -> Fields:
    """Secrets go into the environment, because anyone can read a command line."""
    form, argv, env = entry.form, _gateway(entry), {}
    for number, (name, value) in enumerate(entry.headers.items(), 1):
        env[f"ONCEWARD_HEADER_{number}"] = f"{name}: {value}"
        argv += ["--header", f"@ONCEWARD_HEADER_{number}"]
    if find_secrets(url=url) or re.search(f"[?@]|{_VARIABLE}", url):
        env["ONCEWARD_URL"], url = url, "@ONCEWARD_URL"
    remote = (*form.urls, form.headers[0], *form.remote_only)
    fields = {key: value for key, value in entry.fields.items() if key not in remote}
    if "type" in fields:
        fields["type"] = form.local_type
    fields = with_argv(fields, form, [*argv, url])
    return with_network(_with_env(fields, form, env), entry, entry.filled().url or "")


def with_network(fields: Fields, entry: Entry, url: str) -> Fields:
    """Lets the gateway have the proxy and the authorities that the client used for `url`."""
    if key := entry.form.passed_on:
        had = fields[key] if isinstance(fields.get(key), list) else []
        return {**fields, key: [*had, *(name for name in NETWORK_VARIABLES if name not in had)]}
    return _with_env(fields, entry.form, starting.network_env(entry, url))


def _with_env(fields: Fields, form: Form, env: dict[str, str]) -> Fields:
    return {**fields, form.env: {**(fields.get(form.env) or {}), **env}} if env else fields


def _unwrap_remote(entry: Entry, wrapping: Wrapping, former: Entry | None) -> Fields:
    form = former.form if former else entry.form
    if not form.urls:
        raise LeftAlone(f"{entry.file.title} reads no `url` from this file")
    was = former.fields if former and former.url else {}
    local = (form.command, form.args, form.passed_on)
    fields = {k: v for k, v in entry.fields.items() if k not in local}
    had = former.env if former else {}
    added = [*wrapping.variables, *(name for name in NETWORK_VARIABLES if name not in had)]
    fields[form.env] = {k: v for k, v in (fields.get(form.env) or {}).items() if k not in added}
    _restore_if_empty(fields, form.env, was)
    is_sse = wrapping.options.get("--transport") == "sse"
    if kind := was.get("type") if was else "sse" if is_sse else form.remote_type:
        fields["type"] = kind
    else:
        fields.pop("type", None)
    usual = "url" if is_sse and "httpUrl" in form.urls else form.urls[0]
    fields[next((key for key in form.urls if was.get(key)), usual)] = wrapping.target[0]
    headers: Any = dict(wrapping.headers)
    if headers or dig(was, form.headers) == {}:
        for key in reversed(form.headers[1:]):
            headers = {key: headers}
        fields[form.headers[0]] = headers
    return fields


def _restore_if_empty(fields: Fields, key: str, was: Fields) -> None:
    """An empty field stays only if it was there before."""
    if fields[key]:
        return
    if key not in was:
        del fields[key]
    elif not was[key]:
        fields[key] = was[key]
