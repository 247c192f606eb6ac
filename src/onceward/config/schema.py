"""Every setting, as data. The defaults are on the types in `settings.py` and `core/policy.py`."""

from typing import Any

from onceward.config import values
from onceward.config.kinds import Either, ListOf, MapOf, Setting, Table
from onceward.config.settings import Auth, Hook, Tls
from onceward.core.approvers import Approver
from onceward.core.budgets import Budget
from onceward.core.expressions import Template
from onceward.core.needs import Need
from onceward.core.policy import CallerRate, Check, Read, Rule, UndoRule
from onceward.protocol.mcp import REVISIONS


def _check(**fields: Any) -> Check:
    fields.setdefault("arguments", Template({}))
    return Check(**fields)


def _approver(**fields: Any) -> Approver:
    if not fields:
        raise ValueError("it needs `principal` or `scope`")
    return Approver(**fields)


_NAMES = ListOf(values.NAME, or_one=True)

_SCOPES = ListOf(values.SCOPE, or_one=True)
_WHO = {
    "principal": Setting(values.NAME, "A glob for the caller's principal."),
    "scope": Setting(values.SCOPE, "A scope that the caller's token has."),
}

CALLER_RATE = Table(
    {**_WHO, "rate": Setting(values.RATE, "The rate of each such principal.", required=True)},
    CallerRate,
)
APPROVERS = ListOf(Either(values.APPROVER, Table(_WHO, _approver)), or_one=True)

BUDGET = Table(
    {
        "amount": Setting(values.AMOUNT, "What one call spends. By default 1."),
        "limit": Setting(values.NUMBER, "The most that may be spent in the span.", required=True),
        "per": Setting(values.TIME_LIMIT, "The sliding span.", required=True),
        "by": Setting(values.OF_CALL, "Each value of this has a budget of its own."),
    },
    Budget,
)

HOOK = Table(
    {
        "url": Setting(values.URL, "Is sent each event, in a POST."),
        "command": Setting(ListOf(values.WORD), "Is run for each event, which it gets on stdin."),
        "secret": Setting(values.HOOK_SECRET, "Signs each request, as Standard Webhooks does."),
        "format": Setting(values.choice("json", "slack"), "What the receiver takes."),
        "on": Setting(ListOf(values.choice(*Need, build=Need), or_one=True), "The types of event."),
        "payloads": Setting(values.BOOLEAN, "Adds a call's arguments and result."),
        "console": Setting(values.URL, "The console's address, for links."),
    },
    Hook,
)

RULE = Table(
    {
        "tool": Setting(values.NAME, "A glob for the tool's name."),
        "effect": Setting(values.EFFECT, "The tool's effect."),
        "when": Setting(values.CONDITION, "A condition on `args`."),
        **_WHO,
    },
    Rule,
)
READ = Table(
    {
        "tool": Setting(values.NAME, "The read tool to call.", required=True),
        "arguments": Setting(values.ARGUMENTS, "Its arguments, which may hold `{{ … }}`."),
    },
    Read,
)
REQUIRE = Table(
    {
        **READ.settings,
        "done": Setting(values.RESULT_CONDITION, "A condition on its `result`.", required=True),
    },
    _check,
)
RECONCILE = Table(
    {
        **REQUIRE.settings,
        "settle": Setting(values.DURATION, "How long a lost write may still land."),
        "result": Setting(values.RESULT, "Gives the lost write's result, from the read's."),
    },
    _check,
)
UNDO_REQUIRE = Table(
    {
        **READ.settings,
        "arguments": Setting(values.UNDO_CHECK_ARGUMENTS, READ.settings["arguments"].about),
        "done": Setting(values.UNDO_CHECK, "A condition on its `result`.", required=True),
    },
    _check,
)
UNDO = Table(
    {
        "before": Setting(READ, "Is read under the write's locks, and stored with it."),
        "when": Setting(values.UNDO_CONDITION, "Whether this rule applies to a write."),
        "tool": Setting(values.NAME, "Takes the write back. Without it, there is nothing to undo."),
        "arguments": Setting(values.UNDO_ARGUMENTS, "They may read `args`, `result` and `before`."),
        "require": Setting(UNDO_REQUIRE, "Shows that nothing has changed since the write."),
    },
    UndoRule,
)


def _permission(*, glob: bool) -> dict[str, Setting]:
    rules = Either(values.one_rule(glob=glob), ListOf(Either(values.RULE, RULE), or_one=True))
    return {
        "allow": Setting(rules, "A call must match one of these rules."),
        "deny": Setting(rules, "A call that matches one of these rules is refused."),
    }


PERMISSION = {
    **_permission(glob=True),
    "read_only": Setting(values.BOOLEAN, "Allows only tools whose effect is read."),
}
LIMITS = {
    "max_running": Setting(values.count(1), "How many calls may run at once."),
    "max_queued": Setting(values.count(0), "How many calls may wait for their turn."),
    "rate": Setting(values.RATE, "How many calls may start in a span of time."),
    "caller_rate": Setting(
        Either(values.EVERY_CALLERS_RATE, ListOf(CALLER_RATE, or_one=True)),
        "The rate of each principal. In a list, the first entry that matches applies.",
    ),
}
POLICY = {
    "effect": Setting(values.EFFECT, "Overrides the tool's hints."),
    "retries": Setting(values.count(0), "Further attempts for a call that is safe to repeat."),
    "deadline": Setting(values.TIME_LIMIT, "When a call ends, counted from its arrival."),
    "on_abandon": Setting(
        values.choice("finish", "cancel"), "What becomes of a sent write whose caller timed out."
    ),
    "on_stuck": Setting(
        values.choice("leave", "restart"), "What becomes of a server whose write hit its deadline."
    ),
    "identity": Setting(_NAMES, "The arguments that make two calls the same."),
    "guard": Setting(values.GUARD, "Whether a write is held until its caller has heard the last."),
    "repeats": Setting(
        values.choice("run", "confirm"), "Whether a write that equals an answered one is held once."
    ),
    "require_key": Setting(values.BOOLEAN, "Refuses a write that has no key."),
    "key_argument": Setting(values.NAME, "The argument by which the server deduplicates."),
    "not_done_when": Setting(values.ERROR_CONDITION, "Which errors show that nothing was done."),
    "unknown_when": Setting(values.ERROR_CONDITION, "Which errors leave a write's outcome open."),
    "validate": Setting(values.BOOLEAN, "Checks arguments and results against the schemas."),
    "redact": Setting(_NAMES, "Names of arguments to mask in the ledger, at any depth."),
    "locks": Setting(ListOf(values.LOCK, or_one=True), "The locks that a call takes."),
    "reconcile": Setting(RECONCILE, "How to learn whether a lost write happened."),
    "require": Setting(REQUIRE, "What must hold before the call is sent."),
    "undo": Setting(ListOf(UNDO, or_one=True), "How to take a write back."),
    "approve": Setting(values.APPROVAL, "Makes the call wait for a person."),
    "approvers": Setting(APPROVERS, "Who may decide its calls. Nobody decides their own."),
    "budget": Setting(ListOf(BUDGET, or_one=True), "Caps what its calls spend in a span of time."),
}
TOOL = Table({**POLICY, **LIMITS, **_permission(glob=False)})
CONNECTION = {
    "command": Setting(values.PATH, "The program of a stdio server."),
    "args": Setting(ListOf(values.WORD), "The program's arguments."),
    "env": Setting(MapOf(values.VARIABLE_NAME, values.WORD), "Variables for the program."),
    "cwd": Setting(values.PATH, "The program's working folder, relative to this file."),
    "url": Setting(values.URL, "The address of an HTTP server."),
    "headers": Setting(MapOf(values.HEADER_NAME, values.HEADER_VALUE), "Sent with each request."),
    "protocol": Setting(values.choice("mcp", "packet"), "What the server at `url` speaks."),
    "openapi": Setting(values.DOCUMENT, "A REST API's document: a URL, or a file beside this one."),
    "key_header": Setting(values.HEADER_NAME, "The header by which a REST API deduplicates."),
    "transport": Setting(values.TRANSPORT, "How the MCP server at `url` is reached."),
    "prefix": Setting(values.PREFIX, "Stands before the server's tool names."),
    "trust_hints": Setting(values.BOOLEAN, "Takes each tool's effect from its hints."),
    "trust_refusals": Setting(values.BOOLEAN, "Believes that an HTTP refusal had no effect."),
    "send_cancels": Setting(values.BOOLEAN, "Passes cancels on to the server."),
    "send_meta": Setting(values.BOOLEAN, "Adds Onceward's own keys to a call's `_meta`."),
    "start_within": Setting(values.TIME_LIMIT, "How long the server may take to start."),
    "revision": Setting(
        values.choice("auto", *REVISIONS, build=lambda name: None if name == "auto" else name),
        "The protocol revision to speak to the server.",
    ),
    "isolate": Setting(
        values.choice("none", "principal", "session"), "Who gets a process of their own."
    ),
}
READY_MADE = {
    "builtin": Setting(values.choice("shell", "code", "docs"), "One of the bundled servers."),
    "root": Setting(values.PATH, "A bundled server's folder, relative to this file."),
    "preset": Setting(values.PRESET, "Ready-made rules for a well-known server."),
}
SERVER = Table(
    {
        **CONNECTION,
        **READY_MADE,
        **POLICY,
        **LIMITS,
        **PERMISSION,
        "tools": Setting(MapOf(values.NAME, TOOL), "Settings by tool name or glob."),
    }
)
AUTH = Table(
    {
        "tokens": Setting(values.FILE_PATH, "The file of static tokens, relative to this file."),
        "issuer": Setting(values.CONFIDENTIAL_URL, "The OAuth issuer whose tokens are taken."),
        "public_url": Setting(values.PUBLIC_URL, "The address at which clients reach the gateway."),
        "audience": Setting(_NAMES, "What a token may be meant for, beside `public_url`."),
        "jwks_url": Setting(values.CONFIDENTIAL_URL, "The issuer's keys, if not in its metadata."),
        "principal_claim": Setting(values.NAME, "The claim that names the principal."),
        "scopes": Setting(_SCOPES, "Scopes that clients are told to ask for."),
        "required_scopes": Setting(_SCOPES, "Scopes that every token must have."),
        "operators": Setting(
            ListOf(values.PRINCIPAL, or_one=True), "Principals who see and settle everyone's work."
        ),
        "operator_scope": Setting(values.SCOPE, "A scope that makes its holder an operator."),
    },
    Auth,
)
TLS = Table(
    {
        "certificate": Setting(values.FILE_PATH, "The certificate chain, as PEM.", required=True),
        "key": Setting(values.FILE_PATH, "Its private key, unless that is in the same file."),
    },
    Tls,
)
GATEWAY = {
    "answer_within": Setting(values.ANSWER_WITHIN, "When a slow call gets a receipt."),
    "repeat_window": Setting(values.DURATION, "How long an undelivered answer awaits a retry."),
    "retention": Setting(values.TIME_LIMIT, "How long settled operations and keys are kept."),
    "max_ledger_size": Setting(values.SIZE, "Past this, old payloads are dropped."),
    "lease": Setting(values.TIME_LIMIT, "How long a silent node keeps its work on PostgreSQL."),
    "max_message": Setting(values.SIZE, "The largest message."),
    "max_payload": Setting(values.SIZE, "The largest payload of a packet."),
    "stop_delay": Setting(values.DURATION, "How long `/readyz` fails before a stop begins."),
    "stop_within": Setting(values.DURATION, "How long running writes get at a stop."),
    "model_may_resolve": Setting(values.BOOLEAN, "Lets the model settle an unknown outcome."),
    "operation_tool": Setting(values.OPERATION_TOOL, "Offers `onceward_operation`, or names it."),
    "plan_tool": Setting(values.BOOLEAN, "Offers the `onceward_plan` tool."),
    "session_idle": Setting(values.TIME_LIMIT, "When an idle HTTP session ends."),
    "stream_retention": Setting(values.TIME_LIMIT, "How long a stream can be resumed."),
    "max_stream_events": Setting(values.count(1), "The most events kept of one stream."),
    "max_stream_size": Setting(values.SIZE, "The most bytes kept of one stream."),
    "allowed_origins": Setting(ListOf(values.ORIGIN, or_one=True), "Origins beside loopback."),
    "allowed_hosts": Setting(ListOf(values.HOST, or_one=True), "Host names beside loopback."),
    "request_within": Setting(values.TIME_LIMIT, "When a slow HTTP client is cut off."),
    "caller_rate": LIMITS["caller_rate"],
    "notify": Setting(ListOf(HOOK, or_one=True), "Where people are told what needs them."),
    "auth": Setting(AUTH, "Who may call over HTTP."),
    "tls": Setting(TLS, "Serves HTTPS."),
}
_OF_PLANS = ("deadline", "approve", "approvers", "budget", "allow", "deny")

PLAN = Table(
    {
        "file": Setting(values.PATH, "The plan, relative to this file.", required=True),
        **{name: TOOL.settings[name] for name in (*_OF_PLANS, *LIMITS)},
    }
)
# What the top level says for every server.
SHARED = {**PERMISSION, "guard": POLICY["guard"]}
FILE = Table(
    {
        **GATEWAY,
        **SHARED,
        "servers": Setting(MapOf(values.NAME, SERVER), "The servers, by name."),
        "plans": Setting(MapOf(values.TOOL_NAME, PLAN), "Plans to serve as tools, by name."),
    }
)
