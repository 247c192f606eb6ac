"""What an entry's fields become when Onceward is put in front of its server, or taken away."""

import os
import re
import shutil
import sys
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from onceward.config.command_line import Wrapping
from onceward.config.locations import find_config, ledger_location
from onceward.config.ready_made import preset_for_command
from onceward.config.secrets import find_secrets
from onceward.core.hosts import is_loopback
from onceward.install.clients import Form
from onceward.install.entries import Entry
from onceward.install.source import dig

Fields = dict[str, Any]

OUTLIVE = "--outlive-client"

_CREDENTIAL = r"(?i)auth|token|key|secret|passw|cookie"
_VARIABLE = r"\$|\{(env|file):"
_HTTP_TYPES = r"(?i)(streamable[-_]?)?http|sse|remote"


def time_text(seconds: float | None) -> str | None:
    return f"{seconds:.12g}s" if seconds else None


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


def unwrap(entry: Entry, wrapping: Wrapping, former: Entry | None) -> Fields:
    """`former` is the entry before it was wrapped, if a backup has it. Raises LeftAlone."""
    if not is_installed(wrapping):
        raise LeftAlone("it was not wrapped by `onceward install`")
    if wrapping.is_remote:
        return _unwrap_remote(entry, wrapping, former)
    fields = with_argv(entry.fields, entry.form, words_of(entry)[-len(wrapping.target) :])
    if former and entry.form.args:
        _restore_if_empty(fields, entry.form.args, former.fields)
    return fields


def _gateway(entry: Entry) -> list[str]:
    name = [f"--name={entry.name}"] if entry.name.startswith("-") else ["--name", entry.name]
    options = {"--client-timeout": time_text(entry.timeout), "--preset": preset_of(entry)}
    # Each is one word, so that an earlier release's `uninstall` takes no value for the command.
    known = [f"{option}={value}" for option, value in options.items() if value]
    flags = [*name, "--answer-within", "auto", OUTLIVE, *known, *_location_flags(entry)]
    return [*_program(entry), "wrap", *flags]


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
    if not entry.file.clients[0].fills_env and re.search(_VARIABLE, texts):
        raise LeftAlone(f"{entry.file.title} would no longer fill in its variables")
    if not _needs_no_sign_in(entry.filled()):
        cause = "it has no token of its own, and the client's sign-in would be lost"
        raise LeftAlone(f"{cause}; by hand, use `onceward login URL` and `onceward wrap URL`")


def _needs_no_sign_in(entry: Entry) -> bool:
    try:
        parts = urlsplit(entry.url or "")
    except ValueError:
        raise LeftAlone("its URL is not valid") from None
    names = " ".join([*entry.headers, *re.findall(r"([^&=]+)=", parts.query)])
    return bool(
        is_loopback(parts.hostname or "") or parts.username or re.search(_CREDENTIAL, names)
    )


def _wrap_remote(entry: Entry, url: str) -> Fields:
    """Secrets go into the environment, because anyone can read a command line."""
    form, argv, env = entry.form, _gateway(entry), {}
    for number, (name, value) in enumerate(entry.headers.items(), 1):
        env[f"ONCEWARD_HEADER_{number}"] = f"{name}: {value}"
        argv += ["--header", f"@ONCEWARD_HEADER_{number}"]
    if find_secrets(url=url) or re.search(f"[?@]|{_VARIABLE}", url):
        env["ONCEWARD_URL"], url = url, "@ONCEWARD_URL"
    remote = (*form.urls, form.headers[0], "transport", *form.own_remote)
    fields = {key: value for key, value in entry.fields.items() if key not in remote}
    if "type" in fields:
        fields["type"] = form.local_type
    fields = with_argv(fields, form, [*argv, url])
    if env:
        fields[form.env] = {**(fields.get(form.env) or {}), **env}
    return fields


def _unwrap_remote(entry: Entry, wrapping: Wrapping, former: Entry | None) -> Fields:
    form = former.form if former else entry.form
    if not form.urls:
        raise LeftAlone(f"{entry.file.title} reads no `url` from this file")
    was = former.fields if former and former.url else {}
    fields = {k: v for k, v in entry.fields.items() if k not in (form.command, form.args)}
    env = fields.get(form.env) or {}
    fields[form.env] = {k: v for k, v in env.items() if k not in wrapping.variables}
    _restore_if_empty(fields, form.env, was)
    if kind := was.get("type") if was else form.remote_type:
        fields["type"] = kind
    else:
        fields.pop("type", None)
    fields[next((key for key in form.urls if was.get(key)), form.urls[0])] = wrapping.target[0]
    fields |= {key: was[key] for key in ("transport", *form.own_remote) if key in was}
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


class LeftAlone(Exception):
    """Why an entry is not changed, in words that follow its name."""


def _program(entry: Entry) -> list[str]:
    """The command line by which a client is to start this Onceward. Raises LeftAlone."""
    # These are meant for the server, but would reach the gateway's own Python first.
    clash = next((name for name in ("PYTHONHOME", "PYTHONPATH") if name in entry.env), None)
    if entry.file.project:
        if clash:
            raise LeftAlone(f"its {clash} would also apply to Onceward")
        if not shutil.which("onceward", path=entry.filled().env.get("PATH")):
            raise LeftAlone(
                "a shared file can name no path of this machine, and `onceward` is not on PATH"
            )
        return ["onceward"]
    if "archive-v0" in Path(sys.executable).parts:
        raise LeftAlone("this Onceward runs from uv's cache; give it to `uv tool install` first")
    script = shutil.which("onceward", path=Path(sys.executable).parent)
    return [script] if script and not clash else [sys.executable, "-E", "-P", "-m", "onceward"]


def _location_flags(entry: Entry) -> list[str]:
    """`--ledger` and `--config` for this shell's variables, which a client may not pass on."""
    if entry.file.project:
        return []
    flags = []
    if _chosen_by_shell(entry, "ONCEWARD_LEDGER", "XDG_STATE_HOME"):
        ledger = ledger_location(None)
        if "://" not in ledger:
            flags += ["--ledger", str(Path(ledger).absolute())]
        elif "password=" in ledger or _has_password(ledger):
            raise LeftAlone("the ledger's URL holds a password; set ONCEWARD_LEDGER in its `env`")
        else:
            flags += ["--ledger", ledger]
    if _chosen_by_shell(entry, "ONCEWARD_CONFIG", "XDG_CONFIG_HOME"):
        config = find_config(None, search_cwd=False)
        flags += ["--config", str(config.absolute())] if config and config.exists() else []
    return flags


def _chosen_by_shell(entry: Entry, *variables: str) -> bool:
    return any(map(os.environ.get, variables)) and not entry.env.keys() & set(variables)


def _has_password(url: str) -> bool:
    return ":" in url.partition("://")[2].rpartition("@")[0]
