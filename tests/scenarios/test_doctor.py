"""Each finding of `doctor`, from the real fault. Most share one run, over a ward of servers."""

import asyncio
import contextlib
import json
import os
import socket
import sys
from datetime import datetime

import psutil
import pytest
import trustme
from broken import Site, always, proxy
from callers import Issuer, certify, grant
from rig import BESIDE_PYTHON, NEW, OLD, RECONCILE, Rig, free_port
from waiting import let_pass

from onceward.config import ServerSettings, Settings, load
from onceward.config.locations import anchored
from onceward.config.ready_made import preset
from onceward.core.contract import INDEX
from onceward.doctor import configuration, ledgers, ports, servers
from onceward.doctor.launches import from_settings
from onceward.upstream.logins import Grant, Login, LoginFile, Registration

SECRET = "hunter2-0123456789"
LONG = "a_tool_whose_name_goes_on_and_on_until_no_client_takes_it"


def doctor(cli, *flags):
    """The exit status, and the findings by their subject."""
    run = cli("doctor", "--json", *flags)
    assert run.stderr == "" and SECRET not in run.stdout
    found = {}
    for finding in map(json.loads, run.stdout.splitlines()):
        found.setdefault(finding["subject"], []).append(finding)
    return run.returncode, found


def troubles(findings):
    return [(f["level"], f["code"]) for f in findings if f["level"] in ("fault", "warning")]


def said(findings):
    return " ".join(f"{f['cause']} {f['fix']} {' '.join(f['tools'])}" for f in findings)


def command(program, *args, **more):
    return {"command": str(program), "args": list(args), **more}


def python(script, **more):
    return command(sys.executable, "-S", "-c", script, **more)


def write(path, text, mode=0o644):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text if isinstance(text, str) else json.dumps(text))
    path.chmod(mode)
    return path


def local_servers(rig, busy_port):
    def witness(*flags, **more):
        return command(*rig.witness(*flags), **more)

    lost_rule = {"tool": "reciept", "arguments": {}, "done": "true"}
    return {
        "missing": command("no-such-server"),
        "no-file": command(rig.home / "absent"),
        "no-right": command(write(rig.home / "plain", "")),
        "one-string": command(f"sh --token {SECRET}"),
        "no-folder": witness(cwd="absent"),
        "crash": witness("--crash", f"no licence for {SECRET}", env={"KEY": SECRET}),
        "silent": python("input(); input()", start_within="1s"),
        "noisy": witness("--noisy"),
        "port": python(f"import socket; socket.create_server(('127.0.0.1', {busy_port}))"),
        "serves-http": command(
            *("sh", "-c", "echo Listening on http://127.0.0.1:1 >&2; sleep 60"), start_within="4s"
        ),
        "no-list": witness("--first-list", "fail", "--name", "no-list"),
        "long": witness("--extra-tool", LONG),
        "typo": witness(tools={"pey": {"approve": True}}),
        "no-root": {"builtin": "shell", "root": "absent"},
        "lost-rule": witness("--name", "lost", tools={"pay": {"reconcile": lost_rule}}),
    }


def packet_service(request, body):
    pages = {"/healthz": {"mcp_compatible": True}, INDEX: {"endpoints": [{"name": "shop/order"}]}}
    return 200, {}, json.dumps(pages.get(request.path, {})).encode()


def remote_servers(rig, site):
    both, sse = rig.remote("--revisions", f"{OLD},{NEW}"), rig.remote(over="sse")
    page, buffered = site(always(200, "<h1>Hi</h1>", Content_Type="text/html")), site(proxy(both))
    locked, nowhere = site(always(401)), f"http://127.0.0.1:{free_port()}/mcp"
    scope = 'Bearer error="insufficient_scope", scope="admin"'
    refusal = {"jsonrpc": "2.0", "id": 1, "error": {"code": -32603, "message": "not today"}}
    urls = {
        "remote": both,
        "remote-sse": sse,
        "down": nowhere,
        "page": page,
        "no-tls": page.replace("http:", "https:"),
        "only-tls": site(always(200), tls=True).replace("https:", "http:"),
        "certificate": site(always(200), tls=True),
        "moved": site(always(301, Location=f"{both}?key={SECRET}")),
        "400": site(always(400, "X-Tenant is missing")),
        "401": locked,
        "403": site(always(403)),
        "scope": site(always(403, WWW_Authenticate=scope)),
        "404": buffered.removesuffix("/mcp"),
        "429": site(always(429)),
        "500": site(always(500, "\x1b[2Jdivision by zero")),
        "502": site(proxy(nowhere)),
        "unwilling": site(always(200, json.dumps(refusal), Content_Type="application/json")),
        "buffered": buffered,
    }
    return {name: {"url": url} for name, url in urls.items()} | {
        "remote-new": {"url": both, "revision": NEW},
        "bad-key": {"url": locked, "headers": {"Authorization": f"Bearer {SECRET}"}},
        "packets": {"url": site(packet_service).removesuffix("/mcp"), "protocol": "packet"},
        "no-packets": {"url": buffered, "protocol": "packet"},
        "locked-packets": {"url": locked, "protocol": "packet"},
        "buffered-new": {"url": buffered, "revision": NEW},
        "buffered-sse": {"url": site(proxy(sse)).replace("/mcp", "/sse"), "start_within": "4s"},
    }


def client_files(rig, remote):
    launcher = write(rig.home / "bin" / "my-npx", "#!/bin/sh\n", 0o755)
    script = write(rig.home / "script", "#!/usr/bin/env my-npx\n", 0o755)
    rig.env |= {"PATH": f"{launcher.parent}:{os.environ['PATH']}", "FROM_SHELL": "1"}

    def wrapped(*options, **more):
        return command(BESIDE_PYTHON, "wrap", *options, "--", *rig.witness(), **more)

    same = {"ONCEWARD_LEDGER": rig.ledger}
    inner = write(rig.home / "inner.toml", '[servers.in]\ncommand = "my-npx"\n')
    cursor = {
        "wrapped": wrapped(env=same),
        "off": command("no-such-server", disabled=True),
        "launcher": command("my-npx"),
        "wrapped-launcher": command(BESIDE_PYTHON, "wrap", "--", "my-npx", env=same),
        "served": command(BESIDE_PYTHON, "serve", "--config", str(inner), env=same),
        "interpreter": command(script),
        "variable": python("import os; os.environ['FROM_SHELL']"),
        "default-ledger": wrapped(),
        "named-ledger": wrapped("--ledger", "other.db"),
        "bad-flag": wrapped("--deadline", "soon"),
        "http-flag": wrapped("--http", "8000", env=same),
        "sandboxed": wrapped(env=same, sandboxEnabled=True),
        "asks": command("sh", env={"KEY": "${input:key}"}),
        "noisy": command(*rig.witness("--noisy")),
        "long": command(*rig.witness("--extra-tool", LONG)),
        "typed": {**remote["remote"], "type": "sse"},
        "own-login": remote["401"],
        "bad-url": {"url": "127.0.0.1/mcp"},
        "bad-args": {"command": "sh", "args": "-c"},
        "misspelt": {"comand": "sh", "args": []},
        "nul": command("sh", "\0"),
    }
    write(rig.home / ".cursor" / "mcp.json", {"mcpServers": cursor})
    desktop = "Library/Application Support" if sys.platform == "darwin" else ".config"
    claude = rig.home / desktop / "Claude" / "claude_desktop_config.json"
    write(claude, {"mcpServers": {"far": remote["remote"]}})
    write(rig.home / ".config" / "zed" / "settings.json", '{\n"context_servers": {\n"a" 1}}')
    rig.env["WHERE"], missing = remote["remote"]["url"], command("no-such-server")
    gemini = {"bare": {"httpUrl": "$WHERE"}, "off": missing}
    write(rig.home / ".gemini/settings.json", {"mcpServers": gemini, "mcp": {"excluded": ["off"]}})
    here = {"mcpServers": {"mine": remote["remote"], "off": missing}, "disabledMcpServers": ["off"]}
    projects = {str(rig.home): here, str(rig.home / "gone"): {"mcpServers": {"a": missing}}}
    write(rig.home / ".claude.json", {"projects": projects})


@pytest.fixture(scope="module")
def ward(tmp_path_factory):
    rig = Rig(tmp_path_factory.mktemp("ward"))
    with contextlib.ExitStack() as stack:
        stack.callback(rig.close)
        busy = stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1]
        remote = remote_servers(rig, lambda *a, **k: stack.enter_context(Site(*a, **k)).url)
        client_files(rig, remote)
        file = write(rig.home / "ward.json", {"servers": local_servers(rig, busy) | remote})
        status, found = doctor(rig.cli, "--config", str(file), "--http", str(busy))
        assert status == 1
        assert rig.events("call") == [] and len(rig.servers_alive()) == 2  # Those over HTTP.
    return found


FINDINGS = [
    ("missing", "fault", "command_missing", "Install `no-such-server`"),
    ("no-file", "fault", "command_missing", "There is no program"),
    ("no-right", "fault", "command_missing", "chmod +x"),
    ("one-string", "fault", "command_missing", "the rest as `args`"),
    ("no-folder", "fault", "folder_missing", "absent does not exist"),
    ("crash", "fault", "crash", "status 47. Its last words: no licence for [redacted]"),
    ("silent", "fault", "no_answer", "did not answer the handshake"),
    ("noisy", "warning", "stdout_noise", "log to stderr"),
    ("port", "fault", "port_in_use", f"(process {os.getpid()})"),
    ("serves-http", "fault", "wrong_transport", "seems to serve HTTP"),
    ("no-list", "fault", "tool_list", "cannot be listed"),
    ("long", "warning", "name_too_long", LONG),
    ("typo", "warning", "unknown_tool", "nearest is `pay`"),
    ("lost-rule", "fault", "unknown_tool", "nearest is `receipt`"),
    ("no-root", "fault", "crash", "correct its `root`"),
    ("no-packets", "fault", "wrong_url", "remove `protocol`"),
    ("locked-packets", "fault", "login_needed", "onceward login"),
    ("down", "fault", "unreachable", "nothing listens there"),
    ("page", "fault", "wrong_url", "text/html"),
    ("no-tls", "fault", "wrong_url", "Try http://"),
    ("only-tls", "fault", "wrong_url", "should be https://"),
    ("certificate", "fault", "certificate", "unable to get local issuer certificate"),
    ("moved", "fault", "wrong_url", "redirects to http://127.0.0.1"),
    ("400", "fault", "bad_request", "X-Tenant is missing"),
    ("401", "fault", "login_needed", "onceward login http://127.0.0.1"),
    ("bad-key", "fault", "refused", "Renew the credentials"),
    ("403", "fault", "refused", "HTTP 403"),
    ("scope", "fault", "login_needed", "--scope admin"),
    ("404", "fault", "wrong_url", "Change the URL's path to /mcp"),
    ("429", "fault", "rate_limited", "HTTP 429"),
    ("500", "fault", "server_error", "\\x1b[2Jdivision by zero"),
    ("502", "fault", "bad_gateway", "could not reach the server"),
    ("unwilling", "fault", "handshake", "not today"),
    ("buffered", "warning", "buffering", "proxy_buffering off"),
    ("buffered-new", "warning", "buffering", "proxy_buffering off"),
    ("buffered-sse", "fault", "buffering", "proxy_buffering off"),
    ("launcher in Cursor", "fault", "command_missing", "Your shell finds it at"),
    ("wrapped-launcher in Cursor", "fault", "command_missing", "PATH that it gets from Cursor"),
    ("served in Cursor, its server in", "fault", "command_missing", "Your shell finds it at"),
    ("interpreter in Cursor", "fault", "command_missing", "`my-npx` is not on the PATH"),
    ("variable in Cursor", "fault", "crash", "FROM_SHELL"),
    ("default-ledger in Cursor", "fault", "two_ledgers", "onceward/ledger.db"),
    ("named-ledger in Cursor", "warning", "two_ledgers", "other.db"),
    ("bad-flag in Cursor", "fault", "configuration", "--deadline"),
    ("http-flag in Cursor", "fault", "wrong_transport", "Remove --http"),
    ("sandboxed in Cursor", "warning", "sandbox", "ledger's folder"),
    ("asks in Cursor", "warning", "not_started", "${input:key}"),
    ("noisy in Cursor", "fault", "stdout_noise", "Some clients stop"),
    ("long in Cursor", "fault", "name_too_long", "by 2 characters"),
    ("typed in Cursor", "fault", "wrong_transport", "speaks Streamable HTTP"),
    ("bad-url in Cursor", "fault", "wrong_url", "Its URL is wrong"),
    ("bad-args in Cursor", "fault", "client_file", "arguments as a list"),
    ("misspelt in Cursor", "fault", "client_file", "Give `command`"),
    ("nul in Cursor", "fault", "client_file", "NUL"),
    ("far in Claude Desktop", "fault", "wrong_transport", "onceward wrap URL"),
]


# One test for all, since each process that runs a part of this file would build the ward anew.
def test_each_fault_is_found_with_its_cause_and_fix_and_nothing_else_is(ward):
    expected = {f"Server {name}": [(level, code)] for name, level, code, _ in FINDINGS}
    broken_file = next(subject for subject in ward if subject.startswith("Zed"))
    expected |= {"Port": [("fault", "port_in_use")], broken_file: [("fault", "client_file")]}
    for subject in {*ward, *expected}:
        assert troubles(ward[subject]) == expected.get(subject, []), (subject, said(ward[subject]))
    for name, _, _, words in FINDINGS:
        assert words in said(ward[f"Server {name}"]), name
    assert "settings.json:3" in said(ward[broken_file])
    assert f"(process {os.getpid()})" in said(ward["Port"])
    for name in ("remote", "remote-new", "remote-sse", "wrapped in Cursor"):
        assert "It answers" in said(ward[f"Server {name}"])
    assert "packets and 1 tool" in said(ward["Server packets"])
    assert "It answers" in said(ward["Server bare in Gemini CLI"])
    assert "It answers" in said(ward[next(s for s in ward if s.startswith("Server mine of /"))])
    assert "which the client keeps" in said(ward["Server own-login in Cursor"])
    assert "onceward install" in said(ward["Server noisy in Cursor"])


@pytest.mark.sqlite
def test_a_sound_set_up_passes_and_its_writes_are_listed(rig, quick_cli):
    rig.configure(f'[servers.bank.tools.bill]\nkey_argument = "ref"\n{RECONCILE}')
    status, found = doctor(quick_cli, "--http", str(free_port()))
    tools = {finding["code"]: set(finding["tools"]) for finding in found["Server bank"]}
    assert status == 0 and not troubles(f for findings in found.values() for f in findings)
    assert {"pay", "put", "bill", "edit"} < tools["writes"] and "echo" not in tools["writes"]
    assert tools["writes"] - tools["no_reconcile"] == {"pay", "put", "bill"}
    assert rig.ledger_files() == []

    run = rig.cli("doctor", "--trace")
    assert run.stdout.endswith("No faults and no warnings.\n") and "count as writes" in run.stdout
    assert 'bank <- {"jsonrpc":"2.0","id":2,"method":"tools/list"}' in run.stderr


def test_a_wrapped_official_server_is_pointed_to_its_preset_and_rules_alone_are_valid(
    rig, quick_cli
):
    rig.config.unlink()
    tools = [word for name in preset("git").keys() - {"*"} for word in ("--extra-tool", name)]
    servers = {
        name: command(BESIDE_PYTHON, "wrap", "--name", name, "--", *rig.witness(*tools))
        for name in ("plain", "ruled")
    }
    flags = "--name", "flagged", "--preset=git"
    servers["flagged"] = command(BESIDE_PYTHON, "wrap", *flags, "--", *rig.witness(*tools))
    write(rig.home / ".claude.json", {"mcpServers": servers})
    folder = "Library/Application Support" if sys.platform == "darwin" else ".config"
    rules = '[servers]\nplain.effect = "write"\nruled = { effect = "write", preset = "git" }'
    file = write(rig.home / folder / "onceward" / "onceward.toml", rules)
    _, found = doctor(quick_cli)
    assert troubles(found[f"Configuration {file}"]) == []
    advice = f'`preset = "git"` under [servers.plain] in {file}'
    assert advice in said(found["Server plain in Claude Code"])
    for name in ("ruled", "flagged"):
        assert "preset" not in said(found[f"Server {name} in Claude Code"])


def test_what_would_stop_serve_or_its_callers_is_found(rig):
    def examine(top):
        rig.configure(top=top)
        findings = asyncio.run(configuration.examine(anchored(load(rig.config), rig.config)))
        return [(each.code, each.cause) for each in findings]

    certify(rig.home)
    grant(rig, "ann")
    expired = trustme.CA().issue_cert("127.0.0.1", not_after=datetime(2020, 1, 2))
    expired.private_key_and_cert_chain_pem.write_to_path(rig.home / "old.pem")
    write(rig.home / "plan.yaml", "name: p\nsteps: 1\n")
    with contextlib.closing(Issuer()) as issuer, Site(always(503)) as down:
        sound = 'tokens = "tokens.json"\n[tls]\ncertificate = "chain.pem"\nkey = "key.pem"'
        assert examine(issuer.settings() + sound) == [("configuration", "It is valid")]
        issuer.keys.clear()
        for top, code, words in [
            (
                'tls = { certificate = "chain.pem", key = "other.pem" }',
                "certificate",
                "not the key",
            ),
            ('tls.certificate = "old.pem"', "certificate", "expired on 2020-01-02"),
            ('auth.tokens = "absent.json"', "auth", "onceward token create"),
            (f'{issuer.settings()}jwks_url = "{down.url}"', "auth", "HTTP 503"),
            (issuer.settings(), "auth", "no key"),
            ('plans.p.file = "plan.yaml"', "plan", "plan.yaml:2"),
        ]:
            ((found, cause),) = examine(top)
            assert found == code and words in cause, top


def test_a_projects_servers_start_only_when_its_file_is_named(rig, quick_cli):
    rig.config.unlink()
    file = write(rig.home / ".vscode" / "mcp.json", {"servers": {"a": command(*rig.witness())}})
    _, found = doctor(quick_cli)
    assert "--file" in said(found[f"VS Code: {file}"]) and rig.events("boot") == []
    _, found = doctor(quick_cli, "--file", str(file))
    assert "It answers" in said(found["Server a in VS Code"])


@pytest.mark.sqlite
def test_a_wrong_configuration_and_a_corrupt_ledger_are_both_named(rig, quick_cli):
    rig.configure("retrys = 1")
    ledger = write(rig.home / "ledger.db", "not a database, " * 100)
    run = quick_cli("doctor")
    assert run.returncode == 1 and run.stdout.endswith("2 faults and no warnings.\n")
    assert "onceward.toml:6" in run.stdout and "corrupt" in run.stdout
    assert ledger.read_text() == "not a database, " * 100
    refusal = quick_cli("doctor", "--client", "curser")
    assert refusal.returncode == 2 and "`cursor`" in refusal.stderr


@pytest.mark.sqlite
def test_a_running_gateway_owns_its_port_and_its_unknown_writes_are_named(rig, quick_cli):
    process, port = rig.gateway("serve")
    rig.cli("call", "pay", '{"ref": "rent", "fault": "die_after"}')
    status, found = doctor(quick_cli, "--http", str(port))
    assert status == 0 and f"as process {process.pid}" in said(found["Port"])
    assert troubles(found[f"Ledger {rig.ledger}"]) == [("warning", "unknown_outcomes")]
    assert rig.effects() == ["rent"]


def test_a_login_that_cannot_be_used_is_found(rig, quick_cli, monkeypatch):
    monkeypatch.setenv("HOME", str(rig.home))
    with Site(always(401)) as first, Site(always(503)) as second:
        write(LoginFile(first.url).path, "{")
        issuer = Registration(client_id="a", token_endpoint=second.url)
        expired = Login(registration=issuer, grant=Grant("a", "r", 60), granted_at=0)
        LoginFile(second.url).save(expired)
        rig.config.write_text(f'[servers]\na.url = "{first.url}"\nb.url = "{second.url}"')
        _, found = doctor(quick_cli)
    assert troubles(found["Server a"]) == [("fault", "login_needed")]
    assert troubles(found["Server b"]) == [("fault", "unreachable")]
    assert "is damaged" in said(found["Server a"]) and "issuer" in said(found["Server b"])


def test_a_postgres_ledger_is_tried_and_its_password_is_not_shown(database):
    assert examine_ledger(database) == [("ok", "ledger")]
    nowhere = f"postgresql://ann:{SECRET}@127.0.0.1:{free_port()}/x"
    (finding,) = asyncio.run(ledgers.examine(nowhere))
    assert finding.level == "fault" and SECRET not in finding.cause


def test_an_address_that_cannot_be_listened_on_is_found():
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    port = str(free_port())
    resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))  # No socket can be made.
    try:
        finding = ports.check(port)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert (finding.level, finding.code) == ("fault", "cannot_listen")


def examine_ledger(path):
    return [(each.level, each.code) for each in asyncio.run(ledgers.examine(str(path)))]


def test_a_ledger_in_a_bad_place_is_found(tmp_path):
    assert examine_ledger(write(tmp_path / "file", "") / "ledger.db") == [("fault", "ledger")]
    assert ("warning", "synced_folder") in examine_ledger(tmp_path / "Dropbox" / "ledger.db")
    assert ledgers.shown(f"postgresql://ann:{SECRET}@db/x?password={SECRET}") == "postgresql://db/x"


@pytest.mark.skipif(sys.platform != "linux", reason="the table of mounts is Linux's")
def test_a_ledger_on_a_network_drive_is_found(tmp_path, monkeypatch):
    """Mounting takes rights that a test lacks, so the kernel's table is written for it."""
    mounts = [("/", "ext4"), (r"/my\040nas", "nfs4"), (r"/my\040nas/disk", "ext4")]
    table = "".join(f"source {place} {kind} rw 0 0\n" for place, kind in mounts)
    write(tmp_path / "self" / "mounts", table)
    monkeypatch.setattr(psutil, "PROCFS_PATH", str(tmp_path))
    assert examine_ledger("/my nas/ledger.db") == [("fault", "network_drive")]
    for local in ("/my nas/disk/ledger.db", "/my nasty/ledger.db"):
        assert ("fault", "network_drive") not in examine_ledger(local)


def test_a_crash_keeps_its_cause_when_it_comes_before_the_first_request():
    server = ServerSettings(name="a", prefix="", command="sh", args=("-c", "echo no >&2; exit 47"))

    async def examine_on_a_busy_loop():
        work = asyncio.create_task(servers.examine(from_settings(Settings(servers=(server,)))[0]))
        while not work.done():
            let_pass(0.03)
            await asyncio.sleep(0)
        return work.result()

    (finding,) = asyncio.run(examine_on_a_busy_loop())
    assert "status 47. Its last words: no" in finding.cause
