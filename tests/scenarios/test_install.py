"""`install` wraps the servers of every client in place, and `uninstall` takes it back."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from client_files import FILES, TOKEN, USUAL
from clients import Stdio
from rig import OLD, WITNESS, Rig, operation, words

from onceward.config import ConfigError, load
from onceward.config.clients.entries import read_entries
from onceward.config.clients.files import find_files, identify
from onceward.config.clients.known import CLIENTS
from onceward.config.clients.source import Source
from onceward.install import changes

APP = "Library/Application Support" if sys.platform == "darwin" else ".config"
SAVED = {
    "plain": lambda text: text.encode(),
    "bom-crlf": lambda text: ("\ufeff" + text.replace("\n", "\r\n")).encode(),
    "utf-16": lambda text: ("\ufeff" + text).encode("utf-16-be"),
}
WEB = "http://127.0.0.1:9/mcp"


@pytest.fixture(autouse=True)
def own_home(rig, monkeypatch):
    """No variable leads to a real client's file."""
    named = {p.partition("/")[0][1:] for client in CLIENTS.values() for p in client.user_files}
    for name in list(os.environ):
        if name in named or name.startswith(("ONCEWARD_", "XDG_")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(rig.home))


def put(rig, place, content):
    path = rig.home / place.replace("APP", APP)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def sample(rig, client, saved="plain", remote=WEB):
    place, _, text = FILES[client]
    fill = {"PYTHON": sys.executable, "WITNESS": WITNESS, "FOLDER": rig.home, "REMOTE": remote}
    fill |= {"TOKEN": TOKEN, "PREFIX": sys.base_prefix}
    text = re.sub(
        rf"\b({'|'.join(fill)})\b", lambda m: str(fill[m[0]]), text.replace("USUAL", USUAL)
    )
    return put(rig, place, SAVED[saved](text))


def cursor(rig, **servers):
    return put(rig, ".cursor/mcp.json", json.dumps({"mcpServers": servers}, indent=2))


def entries(path):
    return {entry.name: entry for entry in read_entries(identify(path))}


def change(planner, path):
    planned = planner(identify(path))
    if planned.changed:
        changes.apply(planned)
    return planned


def start(rig, entry, **leaked):
    """As a desktop app would: the entry as it is written, and hardly any variables."""
    env = {"HOME": str(rig.home), "PATH": "/usr/bin:/bin", **leaked, **entry.env}
    process = subprocess.Popen(entry.argv, env=env, cwd="/", stdin=-1, stdout=-1)
    rig.processes.append(process)
    return Stdio(process, OLD)


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """All twelve clients on one machine, after one `onceward install`."""
    rig = Rig(tmp_path_factory.mktemp("home"))
    remote = rig.remote()
    paths = {client: sample(rig, client, "bom-crlf", remote) for client in FILES}
    originals = {client: path.read_bytes() for client, path in paths.items()}
    rig.env = {name: "" for c in CLIENTS.values() for name in re.findall(r"\$(\w+)", str(c))}
    run = rig.cli("install", "--yes")
    assert (run.returncode, run.stderr) == (0, "")
    assert "hunter2" not in run.stdout
    yield rig, paths, originals
    rig.close()


@pytest.mark.parametrize("client", CLIENTS)
def test_a_wrapped_entry_works_as_written_and_uninstall_restores_every_byte(
    installed, client, monkeypatch
):
    rig, paths, originals = installed
    monkeypatch.setenv("HOME", str(rig.home))
    entry = entries(paths[client])["bänk"]
    assert entry.file.clients == (CLIENTS[client],)
    assert entry.wrapping.options["--answer-within"] == "auto" and "--outlive-client" in entry.args
    assert entry.wrapping.options.get("--client-timeout") == FILES[client][1]
    assert entry.ledger == rig.ledger
    session = start(rig, entry)
    result = session.call("pay", {"ref": client})
    session.kill()
    assert (words(result), operation(result)["state"]) == (f"paid {client}", "succeeded")
    assert rig.effects(client) == 1
    change(changes.uninstall, paths[client])
    assert paths[client].read_bytes() == originals[client]


def test_a_server_that_has_a_preset_gets_it_with_no_file_to_write(rig):
    path = cursor(rig, db={"command": "uvx", "args": ["mcp-server-sqlite"]}, other={"command": "x"})
    original, run = path.read_bytes(), rig.cli("install", "--yes", "--client", "cursor")
    assert "wrap db, with the preset `sqlite`\n" in run.stdout and "wrap other\n" in run.stdout
    presets = [entry.wrapping.options.get("--preset") for entry in entries(path).values()]
    assert presets == ["sqlite", None]
    path.write_text(path.read_text() + "\n")  # So that no backup is simply put back.
    change(changes.uninstall, path)
    assert json.loads(path.read_bytes()) == json.loads(original)


@pytest.mark.parametrize("secret_in_url", ["", "?key=hunter2-key"])
def test_a_remote_server_gets_its_headers_and_no_secret_is_on_the_command_line(rig, secret_in_url):
    url = rig.remote() + secret_in_url
    path = cursor(rig, web={"url": url, "headers": {"Authorization": TOKEN}})
    change(changes.install, path)
    entry = entries(path)["web"]
    assert "hunter2" not in " ".join(entry.argv)
    assert words(start(rig, entry).call("pay", {"ref": "rent"})) == "paid rent"
    assert rig.calls()[0]["headers"]["authorization"] == TOKEN
    (server,) = load(path).servers
    assert (server.url, server.headers) == (url, {"Authorization": TOKEN})


@pytest.mark.parametrize("saved", SAVED)
@pytest.mark.parametrize("client", CLIENTS)
def test_every_server_is_wrapped_once_and_comments_and_line_ends_stay(rig, client, saved):
    path = sample(rig, client, saved)
    before, original = entries(path), Source(path)
    change(changes.install, path)
    for name, entry in entries(path).items():
        was = before[name]
        if was.command or was.url:
            assert (entry.wrapping.target, entry.url) == (was.argv or [was.url], None)
            assert (entry.wrapping.headers, entry.wrapping.options["--name"]) == (was.headers, name)
    text = Source(path).text
    comments = r"(?m)(?:^|(?<=\s))(?://|#|/\*) [^\r\n]*"
    assert re.findall(comments, text) == re.findall(comments, original.text)
    assert not re.search(r"(?m)^\s*,", text)
    assert not re.search(r"(?<!\r)\n" if "crlf" in saved else r"\r", text)
    assert not change(changes.install, path).changed
    change(changes.uninstall, path)
    assert path.read_bytes() == original.raw


@pytest.mark.parametrize("client", CLIENTS)
def test_uninstall_keeps_later_edits(rig, client):
    path = sample(rig, client)
    original = path.read_text()

    def edited(text):
        note = "// later\n" if path.suffix == ".json" else "# later\n"
        return note + text.replace("hunter2", "rotated").replace("-S", "-I")

    change(changes.install, path)
    path.write_text(edited(path.read_text()))
    assert not change(changes.uninstall, path).left
    assert Source(path).data == Source(path, edited(original).encode()).data
    assert path.read_text().startswith(edited(""))
    if client == "claude-desktop":  # With no remote entry, even the layout comes back.
        assert path.read_text() == edited(original)


@pytest.mark.parametrize("client", CLIENTS)
def test_uninstall_needs_no_backup(rig, client):
    path = sample(rig, client)

    def servers():
        return [(e.name, e.argv, e.env, e.url, e.headers) for e in entries(path).values()]

    before = servers()
    change(changes.install, path)
    shutil.rmtree(next(rig.home.rglob("backups-v1")))
    change(changes.uninstall, path)
    assert servers() == before


def test_two_installs_are_undone_by_one_uninstall_and_a_wrap_by_hand_stays(rig):
    mine = {"command": "onceward", "args": ["wrap", "--", "mine"]}
    path = cursor(rig, one={"command": "one"}, mine=mine)
    change(changes.install, path)
    cursor(rig, **json.loads(path.read_text())["mcpServers"], two={"url": WEB})
    assert [entry.name for entry in change(changes.install, path).changed] == ["two"]
    change(changes.uninstall, path)
    expected = {"one": {"command": "one"}, "mine": mine, "two": {"url": WEB}}
    assert json.loads(path.read_text())["mcpServers"] == expected


@pytest.mark.parametrize(
    ("client", "fields", "reason"),
    [
        ("cursor", {"url": "https://mcp.example.com/mcp?project=example"}, "sign-in"),
        ("cursor", {"url": WEB, "auth": {"CLIENT_ID": "x"}}, "its `auth`"),
        ("cursor", {"url": WEB, "command": "x"}, "both"),
        ("cursor", {"url": "http://[::1"}, "not valid"),
        ("cursor", {"command": "npx -y server"}, "holds arguments"),
        ("cursor", {"command": "npx", "args": "-y server"}, "list of arguments"),
        ("claude-code", {"type": "ws", "url": "ws://localhost:9"}, "only over HTTP"),
        ("claude-desktop", {"url": WEB}, "reads no `url`"),
        ("vscode", {"command": "x", "sandboxEnabled": True}, "sandbox"),
        ("codex", {"url": WEB, "bearer_token_env_var": "KEY"}, "bearer_token_env_var"),
        ("goose", {"uri": WEB, "headers": {"Authorization": "${KEY}"}}, "variables"),
        ("continue", {"url": WEB, "requestOptions": {"proxy": WEB}}, "its `proxy`"),
    ],
)
def test_what_cannot_be_wrapped_safely_is_left_with_the_reason(rig, client, fields, reason):
    path = put(rig, "file.json", json.dumps({CLIENTS[client].tables[0][0]: {"odd": fields}}))
    planned = changes.install(identify(path, CLIENTS[client]))
    assert planned.after.raw == path.read_bytes()
    assert reason in planned.left[0][1]


def test_an_entry_that_shares_a_yaml_anchor_is_left_and_the_others_are_wrapped(rig):
    text = "extensions:\n  a: {cmd: a, args: &same [x]}\n  b: {cmd: b}\nother: *same\n"
    planned = change(changes.install, put(rig, "file.yaml", text))
    assert [entry.name for entry in planned.changed] == ["b"]
    assert (planned.left[0][0].name, planned.after.data["other"]) == ("a", ["x"])


def test_a_projects_file_names_no_path(rig, monkeypatch):
    servers = {"a": {"command": "a", "timeout": 600_000}}
    path = put(rig, "project/.mcp.json", json.dumps({"mcpServers": servers}))
    assert [file.title for file in find_files(path.parent)] == ["Claude Code and VS Code"]
    monkeypatch.setenv("PATH", str(rig.home))
    assert "not on PATH" in change(changes.install, path).left[0][1]
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent))
    monkeypatch.setenv("ONCEWARD_LEDGER", rig.ledger)
    change(changes.install, path)
    flags = "--name a --answer-within auto --outlive-client --client-timeout=600s"
    assert " ".join(entries(path)["a"].argv) == f"onceward wrap {flags} -- a"


def test_a_link_and_the_mode_stay_and_the_backup_is_the_owners_alone(rig):
    path = cursor(rig, a={"command": "a"})
    original = path.read_bytes()
    real = path.rename(rig.home / "dotfile")
    path.symlink_to(real)
    real.chmod(0o640)
    backup = changes.apply(changes.install(identify(path)))
    assert path.is_symlink() and b"wrap" in real.read_bytes()
    assert (real.stat().st_mode & 0o777, backup.stat().st_mode & 0o777) == (0o640, 0o600)
    assert backup.read_bytes() == original


def test_a_hard_link_is_not_broken(rig):
    path = cursor(rig, a={"command": "a"})
    (rig.home / "twin").hardlink_to(path)
    with pytest.raises(ConfigError, match="hard link"):
        change(changes.install, path)


@pytest.mark.parametrize(
    ("place", "text", "cause"),
    [
        (".gemini/settings.json", '{\n"mcpServers": {\n"a" 1}}', ":3: not valid JSON"),
        (".codex/config.toml", "\n[mcp_servers.a\n", ":2: not valid TOML"),
        (".continue/config.yaml", "a: 1\nb: c: d\n", ":2: not valid YAML"),
    ],
)
def test_a_file_that_does_not_parse_is_untouched_and_the_others_go_on(
    rig, quick_cli, place, text, cause
):
    broken, good = put(rig, place, text), cursor(rig, a={"command": "a"})
    run = quick_cli("install", "--yes")
    assert run.returncode == 2 and f"{broken}{cause}" in run.stderr
    assert broken.read_text() == text and entries(good)["a"].is_wrapped


def test_a_file_that_changes_while_the_user_decides_is_untouched(rig):
    path = cursor(rig, a={"command": "a"})
    process = rig.spawn("install", stdin=-1, stdout=-1, stderr=-1)
    shown = b""
    while not shown.endswith(b"[y/N] "):
        shown += process.stdout.read(1) or pytest.fail(f"it ended after {shown}")
    theirs = cursor(rig, a={"command": "b"}).read_bytes()
    _, complaint = process.communicate(b"y\n")
    assert process.returncode == 1 and f"{path}:4: it changed" in complaint.decode()
    assert path.read_bytes() == theirs and list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize(
    ("flags", "answer", "status"), [(["--dry-run"], "y\n", 0), ([], "n\n", 1), ([], "", 2)]
)
def test_nothing_is_written_without_a_yes(rig, quick_cli, flags, answer, status):
    path = cursor(rig, **{"a\x1b[2J": {"command": "a"}, "b": {"command": "b"}})
    original = path.read_bytes()
    run = quick_cli("install", *flags, answer=answer)
    assert run.returncode == status and path.read_bytes() == original
    assert '-      "command": "b"' in run.stdout and "\x1b[2J" not in run.stdout


def test_the_diff_masks_the_secrets_of_an_entrys_neighbours_too(rig, quick_cli):
    servers = {"a": {"command": "a", "args": ["--token", 'hunter2"one']}}
    put(rig, ".claude.json", json.dumps({"primaryApiKey": "hunter2-two", "mcpServers": servers}))
    put(rig, ".config/zed/settings.json", "// Nothing yet\n")
    run = quick_cli("install", "--dry-run")
    assert run.returncode == 0 and "primaryApiKey" in run.stdout and "hunter2" not in run.stdout


def test_client_and_file_narrow_the_work(rig, quick_cli):
    one, other = cursor(rig, a={"command": "a"}), sample(rig, "zed")
    originals = one.read_bytes(), other.read_bytes()
    assert quick_cli("install", "--client", "cursor", "--yes").returncode == 0
    assert entries(one)["a"].is_wrapped and other.read_bytes() == originals[1]
    assert quick_cli("uninstall", "--file", ".cursor/mcp.json", "--yes").returncode == 0
    assert one.read_bytes() == originals[0]
    assert "nearest is `cursor`" in quick_cli("install", "--client", "curser").stderr


def test_a_field_that_only_a_remote_entry_may_have_goes_and_comes_back(rig):
    web = {"type": "remote", "url": WEB, "oauth": False}
    path = put(rig, ".config/opencode/opencode.json", json.dumps({"mcp": {"web": web}}))
    change(changes.install, path)
    assert entries(path)["web"].fields.keys() == {"type", "command"}
    path.write_text(path.read_text() + "\n")
    change(changes.uninstall, path)
    assert entries(path)["web"].fields == web


@pytest.mark.parametrize(("timeout", "expected"), [("30", "30s"), ("900", None)])
def test_a_timeout_in_quotes_counts_if_it_is_the_shorter(rig, timeout, expected):
    text = f"extensions:\n  a: {{cmd: a, timeout: '{timeout}'}}\n"
    path = put(rig, ".config/goose/config.yaml", text)
    change(changes.install, path)
    options = entries(path)["a"].wrapping.options
    assert options.get("--client-timeout") == expected
    assert options.get("--start-within") == (None if expected else "900s")


def test_the_diff_masks_secrets_in_json_and_under_short_names(rig, quick_cli):
    env = {"HEADERS": json.dumps({"Authorization": TOKEN}), "DB_PASS": "hunter2-db"}
    entry = {"command": "a", "args": ["--config", json.dumps({"apiKey": "hunter2-key"})]}
    put(rig, ".cursor/mcp.json", json.dumps({"mcpServers": {"a": {**entry, "env": env}}}))
    shown = quick_cli("install", "--dry-run").stdout
    assert "DB_PASS" in shown and "hunter2" not in shown


def test_an_entry_of_the_first_release_is_upgraded_and_still_uninstalls(rig):
    def installed(name, time):
        flags = ["wrap", "--name", name, "--answer-within", time]
        return {"command": "/old/bin/onceward", "args": [*flags, "--", *rig.witness()]}

    path = cursor(rig, usual=installed("usual", "50s"), chosen=installed("chosen", "7s"))
    change(changes.install, path)
    usual, chosen = entries(path).values()
    assert [each.wrapping.options["--answer-within"] for each in (usual, chosen)] == ["auto", "7s"]
    assert "--outlive-client" in usual.args and "--outlive-client" in chosen.args
    assert words(start(rig, usual).call("pay", {"ref": "rent"})) == "paid rent"
    assert not change(changes.install, path).changed
    change(changes.uninstall, path)
    assert [entry.argv for entry in entries(path).values()] == [rig.witness()] * 2


def test_a_changed_timeout_is_followed_by_the_next_install(rig):
    path = put(rig, ".codex/config.toml", '[mcp_servers.a]\ncommand = "a"\ntool_timeout_sec = 20\n')
    change(changes.install, path)
    path.write_text(path.read_text().replace("tool_timeout_sec = 20", "tool_timeout_sec = 90"))
    change(changes.install, path)
    assert entries(path)["a"].wrapping.options["--client-timeout"] == "90s"


def test_a_python_home_that_the_client_leaks_does_not_stop_the_gateway(rig):
    command, *args = rig.witness()
    path = cursor(rig, bank={"command": command, "args": ["-E", *args]})
    change(changes.install, path)
    client = start(rig, entries(path)["bank"], PYTHONHOME=str(rig.home / "bundle"))
    assert words(client.call("pay", {"ref": "rent"})) == "paid rent"


def test_a_remote_entry_keeps_its_transport_proxy_and_authorities(rig, monkeypatch):
    network = {"HTTPS_PROXY": "http://proxy.test:3128", "NODE_EXTRA_CA_CERTS": "/etc/ours.pem"}
    for name, value in network.items():
        monkeypatch.setenv(name, value)
    web = {"type": "sse", "url": "https://bank.test/sse", "headers": {"Authorization": TOKEN}}
    path = cursor(rig, web=web)
    change(changes.install, path)
    entry = entries(path)["web"]
    assert entry.wrapping.options["--transport"] == "sse" and network.items() <= entry.env.items()
    path.write_text(path.read_text() + "\n")  # So that no backup is simply put back.
    change(changes.uninstall, path)
    assert entries(path)["web"].fields == web


def test_codex_gets_an_entry_that_it_accepts_with_its_start_limit(rig):
    text = f'url = "{WEB}"\noauth_resource = "{WEB}"\nstartup_timeout_sec = 200\n'
    path = put(rig, ".codex/config.toml", f"[mcp_servers.web]\n{text}")
    change(changes.install, path)
    entry = entries(path)["web"]
    assert "oauth_resource" not in entry.fields and "HTTPS_PROXY" in entry.fields["env_vars"]
    assert entry.wrapping.options["--start-within"] == "200s"


def test_the_second_version_of_opencode_is_understood(rig):
    server = {"type": "local", "command": ["x"], "timeout": {"startup": 90_000, "request": 20_000}}
    path = put(
        rig, ".config/opencode/opencode.json", json.dumps({"mcp": {"servers": {"a": server}}})
    )
    change(changes.install, path)
    options = entries(path)["a"].wrapping.options
    assert (options["--client-timeout"], options["--start-within"]) == ("20s", "90s")


def test_a_timeout_that_the_client_would_cut_down_is_cut_down(rig):
    servers = {"context_servers": {"a": {"command": "a", "timeout": 5000}}}
    change(changes.install, path := put(rig, ".config/zed/settings.json", json.dumps(servers)))
    assert entries(path)["a"].wrapping.options["--client-timeout"] == "600s"


def test_claude_desktops_windows_package_gets_a_ledger_that_a_shell_can_see(rig, monkeypatch):
    (rig.home / "Local/Packages/Claude_pzs8").mkdir(parents=True)
    monkeypatch.setenv("LOCALAPPDATA", str(rig.home / "Local"))
    monkeypatch.setenv("ONCEWARD_LEDGER", str(rig.home / "Local/onceward/ledger.db"))
    change(changes.install, path := sample(rig, "claude-desktop"))
    assert entries(path)["bänk"].ledger == str(rig.home / ".onceward/ledger.db")


@pytest.mark.parametrize("client", CLIENTS)
def test_config_takes_every_clients_own_file(rig, client, monkeypatch):
    path = sample(rig, client)
    if client == "claude-code":  # It keeps this server for one project.
        path.write_text(path.read_text().replace("/srv/app", str(rig.home)))
    monkeypatch.chdir(rig.home)
    (bank,) = [server for server in load(path).servers if server.name == "bänk"]
    assert [bank.command, *bank.args] == rig.witness()


def test_an_entry_with_an_unset_variable_does_not_stop_the_others(rig):
    command, *args = rig.witness()
    needy = {"command": "x", "env": {"KEY": "${env:NOT_SET_ANYWHERE}"}}
    path = cursor(rig, needy=needy, bank={"command": command, "args": args})
    client = rig.stdio(args=("serve", "--config", str(path)))
    assert words(client.call("bank__pay", {"ref": "rent"})) == "paid rent"
    assert "NOT_SET_ANYWHERE" in rig.stderr() and "left out" in rig.stderr()
