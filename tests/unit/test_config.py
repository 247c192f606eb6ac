"""Configuration files as people write them, and the one line that a wrong one gives."""

import contextlib
import json
import re
import subprocess
import sys
from fnmatch import fnmatchcase
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from onceward.config import (
    ConfigError,
    ServerSettings,
    Settings,
    ledger_location,
    load,
    load_wrapped,
    schema,
)
from onceward.core.operation import Effect
from onceward.core.policy import Limits, Policy, Rate

DOCS = (Path(__file__).parents[2] / "docs/configuration.md").read_text(encoding="utf-8")
EXAMPLE, PERMISSION_EXAMPLE = re.findall(r"(?s)```toml\n(.*?)```", DOCS)
BANK = '[servers.bank]\ncommand = "bank"\n'
PAY = BANK + "[servers.bank.tools.pay]\n"
CLIENT_FILE = """{
  // As an editor keeps it.
  "theme": "dark", /* "mcpServers": 1, */
  "mcpServers": {
    "my files": {"command": "npx", "args": ["a,]", "/*b*/",], "env": {"PORT": 80}, "timeout": 5},
    "off": {"command": "${NOT_SET}", "disabled": true},
    "a": {"type": "http", "url": "https://a.example//mcp", "tools": ["*"], "env": null},
    "b": {"serverUrl": "https://b.example", "deadline": "5s"},
    "c": {"httpUrl": "https://c.example", "headers": {"X-Key": "${env:TICKETS_TOKEN}"}},
  },
}"""
seeded = settings(
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=300,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)


@pytest.fixture(autouse=True)
def empty_home(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.setenv("TICKETS_TOKEN", "hunter2-token")
    for name in ("ONCEWARD_CONFIG", "ONCEWARD_LEDGER", "NOT_SET"):
        monkeypatch.delenv(name, raising=False)


def write(text, name="file"):
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return path


def read(text):
    return load(write(text))


def server(text):
    return read(text).servers[0]


def refusal(text):
    with pytest.raises(ConfigError) as caught:
        read(text)
    return str(caught.value)


def wrap(*target, text=None, name=None, headers=(), answer_within=None, deadline=None, **flags):
    return load_wrapped(
        None if text is None else write(text),
        target=target,
        name=name,
        headers=headers,
        answer_within=answer_within,
        deadline=deadline,
        **flags,
    )


def permits(server, tool, effect=Effect.WRITE, **args):
    def matches(rule):
        return (
            fnmatchcase(tool, rule.tool)
            and rule.effect in (None, effect)
            and (rule.when is None or rule.when.holds({"args": args}))
        )

    policy = server.policy(tool)
    allowed = all(any(map(matches, rules)) for rules in policy.allow)
    return allowed and not any(map(matches, policy.deny))


def test_the_documented_example_means_what_it_says(tmp_path):
    bank, tickets = load(write(EXAMPLE, "project/onceward.toml")).servers
    assert (bank.prefix, bank.command, bank.args) == ("bank__", "python", ("bank.py",))
    assert Path(bank.cwd).samefile(tmp_path / "project")
    pay = bank.policy("pay")
    call = {"args": {"to": "ann", "ref": 7, "amount": 101}}
    assert (pay.deadline, pay.identity, pay.redact) == (30, ("to", "amount"), ("card_number",))
    assert [lock.render(call) for lock in pay.locks] == ["account:ann"]
    assert pay.approve.holds(call)
    assert (pay.reconcile.tool, pay.reconcile.settle) == ("receipt", 30)
    assert pay.reconcile.arguments.render(call) == {"ref": 7}
    assert bank.policy("other").deadline == 3600
    assert tickets.headers == {"Authorization": "Bearer hunter2-token"}
    assert permits(tickets, "get", Effect.READ)
    assert not permits(tickets, "put", Effect.IDEMPOTENT)


def test_every_field_is_a_setting_and_every_setting_is_documented():
    internal = {
        "secrets",
        "defaults",
        "limits",
        "name",
        "knows_operations",
        "patience",
        "outlives_client",
        "functions",
    }
    tables = {Settings: schema.FILE, ServerSettings: schema.SERVER, Policy: schema.TOOL}
    for struct, table in tables.items():
        assert set(struct.__struct_fields__) - internal <= table.settings.keys()
    for table in (*tables.values(), schema.RECONCILE, schema.RULE):
        assert [name for name in table.settings if f"`{name}`" not in DOCS] == []


def test_the_first_file_found_is_used(monkeypatch):
    assert load(None) == Settings()
    write("lease = 1", "config/onceward/onceward.toml")
    assert load(None).lease == 1
    write("lease = 2", "onceward.toml")
    assert load(None).lease == 2
    assert load(None, search_cwd=False).lease == wrap("bank").lease == 1
    monkeypatch.setenv("ONCEWARD_CONFIG", str(write("lease = 3", "named.toml")))
    assert load(None).lease == 3
    assert read("lease = 4").lease == 4


@pytest.mark.parametrize("name", ["missing.toml", "."])
def test_a_named_file_must_be_readable(name):
    with pytest.raises(ConfigError, match="cannot be read"):
        load(Path(name))


def test_the_ledger_is_the_flag_then_the_variable_then_the_state_folder(tmp_path, monkeypatch):
    assert ledger_location(None) == str(tmp_path / "state/onceward/ledger.db")
    monkeypatch.setenv("ONCEWARD_LEDGER", "postgresql://db/ledger")
    assert ledger_location(None) == "postgresql://db/ledger"
    assert ledger_location("~/l.db") == f"{Path.home()}/l.db"


@pytest.mark.parametrize(
    ("setting", "text", "expected"),
    [
        *[("lease", text, 90) for text in ["90", '"90"', '"90 s"', '"1m30s"', '"1.5 Minutes"']],
        ("lease", '"500ms"', 0.5),
        ("retention", '"1w 1d"', 8 * 86400),
        ("repeat_window", "0", 0),
        ("answer_within", '"off"', None),
        ("max_message", "4096", 4096),
        ("max_message", '"500 MB"', 500_000_000),
        ("max_message", '"1.5GiB"', 3 * 2**29),
        ("max_stream_events", '"${NOT_SET:-5}"', 5),
        ("operation_tool", '"${NOT_SET:-false}"', False),
        ("allowed_origins", '["https://App.example/"]', ("https://app.example",)),
    ],
)
def test_values_are_read_as_people_write_them(setting, text, expected):
    assert getattr(read(f"{setting} = {text}"), setting) == expected


@pytest.mark.parametrize(
    "text", ["0", "-1", "true", "nan", "inf", '"1m30"', '"1,5s"', '"3 months"']
)
def test_an_unclear_duration_is_refused(text):
    assert "lease: expected a duration" in refusal(f"lease = {text}")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("newline", ["\r\n", "\r"])
@pytest.mark.parametrize("text", [EXAMPLE, CLIENT_FILE], ids=["toml", "json"])
def test_files_are_read_as_editors_save_them(text, newline, encoding):
    assert repr(read(text.replace("\n", newline).encode(encoding))) == repr(read(text))


def test_a_legacy_encoding_is_harmless_in_a_comment_and_refused_in_a_value():
    assert server(f"# café\n{BANK}".encode("cp1252")).command == "bank"
    assert "save the file as UTF-8" in refusal(f'{BANK}cwd = "café"'.encode("cp1252"))


def test_a_no_break_space_is_a_space_only_outside_text():
    assert server(f"{BANK}# it's\nargs\xa0=\xa0['a\xa0b']").args == ("a\xa0b",)


def test_variables_are_filled_in_once(monkeypatch):
    monkeypatch.setenv("EMPTY", "")
    monkeypatch.setenv("NESTED", "${EMPTY}")
    args = ["${EMPTY}", "${EMPTY:-x}", "${NESTED}", "$${NOT_SET}", "$HOME ${1}"]
    expected = ("", "x", "${EMPTY}", "${NOT_SET}", "$HOME ${1}")
    assert server(f"{BANK}args = {json.dumps(args)}").args == expected


def test_globs_apply_in_file_order_and_the_exact_name_last():
    bank = server(f"""{BANK}retries = 9
        redact = ["a"]
        max_running = 3
        rate = "10/s"
        tools.pay = {{ deadline = 1, max_running = 1, redact = "c" }}
        tools."p*" = {{ deadline = 2, on_stuck = "restart", rate = "5/30s", redact = ["b"] }}
        tools."*" = {{ deadline = 3, max_queued = 0 }}""")
    pay = bank.policy("pay")
    assert (pay.deadline, pay.on_stuck, pay.retries) == (1, "restart", 9)
    assert pay.redact == ("a", "b", "c")
    assert bank.policy("put").deadline == 3
    assert bank.limits == Limits(3, 1024, Rate(10, 1))
    assert pay.limits == Limits(1, 0, Rate(5, 30))
    assert bank.policy("get").limits == Limits(max_queued=0)


@pytest.mark.parametrize(("text", "revision"), [('"auto"', None), ("2025-06-18", "2025-06-18")])
def test_a_revision_is_detected_or_forced(text, revision):
    assert server(f"{BANK}revision = {text}").revision == revision


def test_permission_adds_up_over_all_levels():
    bank = server(PERMISSION_EXAMPLE)
    assert permits(bank, "pay", amount=1000)
    assert permits(bank, "balance", Effect.READ)
    assert not permits(bank, "pay", amount=1001)
    assert not permits(bank, "pay", amount=1, force=True)
    assert not permits(bank, "refund")
    assert not permits(bank, "delete_cache", Effect.READ)
    assert not permits(bank, "close", Effect.READ)


@pytest.mark.parametrize("top", ["read_only = true", 'deny = ["pay"]', 'allow = ["get"]'])
def test_a_lower_level_cannot_lift_a_rule(top):
    lifted = "read_only = false\ntools.pay = { allow = true, deny = false }"
    assert permits(server(BANK + lifted), "pay")
    assert not permits(server(f"{top}\n{BANK}{lifted}"), "pay")


@pytest.mark.parametrize(
    "rule",
    ["deny = true", "allow = false", "allow = []", 'allow = "args.n<1"', 'deny = ["args.n>0"]'],
)
def test_a_tool_table_refuses_only_its_tool(rule):
    bank = server(PAY + rule)
    assert not permits(bank, "pay", n=1)
    assert permits(bank, "other", n=1)


def test_a_prefixed_rule_at_the_top_picks_one_server_and_holds_under_wrap():
    text = f'deny = ["bank__pay"]\n{BANK}[servers.shop]\ncommand = "shop"'
    bank, shop = read(text).servers
    assert not permits(bank, "pay")
    assert permits(shop, "pay")
    assert not permits(wrap(text=text, name="bank").servers[0], "pay")


@pytest.mark.parametrize(
    ("text", "start", "cause"),
    [
        ("\nretension = 1", "2: retension", "`retention`"),
        (PAY + "\ndedline = 1", "5: servers.bank.tools.pay.dedline", "`deadline`"),
        (BANK + 'args = [\n"""\n[x]\n""",\n]\nrate = 3', "8: servers.bank.rate", '"10/s"'),
        (BANK + 'tools."a*".effect = "reed"', '3: servers.bank.tools."a*".effect', '"read"'),
        (BANK + 'args = ["a", 3.10]', "3: servers.bank.args[1]", "quotes"),
        (BANK + 'args = "a b"', "3: servers.bank.args", "a list"),
        (BANK + 'url = "http://a"', "2: servers.bank.command", "cannot have"),
        (BANK + 'env.A = "${NOT_SET}"', "3: servers.bank.env.A", "NOT_SET is not set"),
        (BANK + 'env.A = "${input:api-key}"', "3: servers.bank.env.A", "its own client"),
        (BANK + 'deny = [{ tol = "a" }]', "3: servers.bank.deny[0].tol", "`tool`"),
        (BANK + 'cwd = "C:\\Users"', "3: not valid TOML", "backslash"),
        ("\n[servers.bank]\nretries = 1", "2: servers.bank", "`command` or `url`"),
        ("[[servers]]\nname = 'a'", "1: servers", "not a list"),
        ("```toml\nlease = 1\n```", "1: remove", "```"),
        (BANK + 'cwd = " "', "3: servers.bank.cwd", "empty"),
        ("// nothing", " it is empty", "`mcpServers`"),
        ("lease = 30s", "1: not valid TOML", "quotes"),
        (PAY + 'locks = ["{{ arg.to }}"]', "4: servers.bank.tools.pay.locks[0]", "`arg`"),
        (PAY + 'approve = "args.n >"', "4: servers.bank.tools.pay.approve", "not valid CEL"),
        (PAY + 'deny = "result.a"', "4: servers.bank.tools.pay.deny", "`result`"),
        (PAY + 'require.tool = "a"', "4: servers.bank.tools.pay.require", "`done` is missing"),
        (PAY + "require.settle = 1", "4: servers.bank.tools.pay.require.settle", "unknown"),
        ('[servers.me]\ncommand = "onceward"\nargs = ["serve"]', "1: servers.me", "itself"),
        ('{/*\n*/"mcpServers": {"a": {\n"url": 1}}}', "3: mcpServers.a.url", "URL"),
        ('{"mcpServers": {"a": {"url": 1},\n"a": {}}}', "2: mcpServers.a", "twice"),
        ('{"mcpServers": {}\n"a": 1}', "2: not valid JSON", "delimiter"),
        ('{"theme": 1}', " it has no", "`mcpServers`"),
        pytest.param("a = " + "[" * 5000, " it is", "nested", id="deep"),
        pytest.param("lease = " + "9" * 5000, " a number", "too long", id="long"),
    ],
)
def test_a_wrong_file_gives_the_file_the_place_and_the_cause(text, start, cause):
    message = refusal(text)
    assert message.startswith(f"file:{start}")
    assert cause in message


@pytest.mark.parametrize(
    "line",
    [
        'url = "http://user:hunter2/x"',
        'url = "ftp://user:hunter2@host"',
        'headers.A = "hunter2\\nb"',
        'deadline = "${TICKETS_TOKEN}"',
        "approve = \"args.a == '${TICKETS_TOKEN}' +\"",
        "env.KEY = hunter2",
    ],
)
def test_an_error_never_shows_a_secret(line):
    assert "hunter2" not in refusal(f"[servers.a]\n{line}")


def test_secrets_are_found_longest_first():
    args = [
        *["--api-key", "after-flag", "--password=joined-on", "-e", "DB_TOKEN=assigned"],
        *["ghp_abcdefghijklmnop", "postgres://me:p%40ssword@db/x", "--dir=${TICKETS_TOKEN}"],
        *["--header", "Authorization: Bearer in-header", "--verbose", "/srv/projects"],
    ]
    local = server(f'{BANK}args = {json.dumps(args)}\nenv = {{ A = "in-env", DEBUG = 1 }}')
    assert set(local.secrets) >= {
        *("after-flag", "joined-on", "assigned", "ghp_abcdefghijklmnop", "in-header", "in-env"),
        *("p%40ssword", "p@ssword", "hunter2-token"),
    }
    assert not {"1", "--verbose", "/srv/projects"} & set(local.secrets)
    url = "https://me:userinfo@a.example/mcp?k=in-query&v=1"
    (remote,) = wrap(url, headers=["Authorization: Bearer abcdefg"]).servers
    assert remote.secrets == ("Bearer abcdefg", "me:userinfo", "in-query", "userinfo", "abcdefg")


def test_a_clients_file_is_read_as_it_is():
    files, a, b, c = read(CLIENT_FILE).servers
    assert (files.prefix, files.args, files.env) == ("my_files__", ("a,]", "/*b*/"), {"PORT": "80"})
    assert [a.url, b.url] == ["https://a.example//mcp", "https://b.example"]
    assert b.defaults.deadline == 5
    assert (c.url, c.headers) == ("https://c.example", {"X-Key": "hunter2-token"})
    assert server('{"servers": {"a": {"type": "stdio", "command": "x"}}}').command == "x"


def test_a_gateway_never_calls_itself():
    commands = {
        "all": "/opt/bin/onceward serve",
        "module": "python3 -m onceward serve --config file",
        "local": "uvx onceward@1.0 wrap --name x --deadline=5s -- bank --name y",
        "remote": "onceward.exe wrap https://a.example --header A:b",
        "elsewhere": "ssh host onceward serve",
    }
    entries = {
        name: {"command": line.split()[0], "args": line.split()[1:]}
        for name, line in commands.items()
    }
    text = json.dumps({"mcpServers": entries})
    local, remote, elsewhere = read(text).servers
    assert (local.command, local.args, local.defaults.deadline) == ("bank", ("--name", "y"), 5)
    assert (remote.command, remote.url, remote.headers) == (None, "https://a.example", {"A": "b"})
    assert elsewhere.command == "ssh"
    assert wrap(text=text, name="local").servers[0].command == "bank"


@pytest.mark.parametrize(
    ("target", "name"),
    [
        ("npx -y @modelcontextprotocol/server-filesystem /x", "server-filesystem"),
        ("cmd /c npx -y @scope/tool@1.2", "tool"),
        ("/usr/bin/python3.12 -u /srv/bank.py --token abc", "bank"),
        ("python -m mcp_server_git", "mcp_server_git"),
        ("uvx --from git+https://me:pw@host/x mcp-server-git==1.0", "mcp-server-git"),
        ("uv --directory /srv run bank.py", "bank"),
        ("node /srv/weather/dist/index.js", "weather"),
        ("docker run -i --rm -e TOKEN=abc ghcr.io/github/github-mcp:v1", "github-mcp"),
        ("env KEY=abc bank", "bank"),
        ("npx --token abc bank", "bank"),
        ("npx ghp_abcdefghijklmnop", "npx"),
        ("python -c print(1)", "python"),
        ("https://me:pw@mcp.example.com:8443/mcp?key=abc", "mcp.example.com"),
    ],
)
def test_wrap_derives_a_readable_name(target, name):
    (wrapped,) = wrap(*target.split()).servers
    assert (wrapped.name, wrapped.prefix) == (name, "")


def test_wrap_takes_its_table_and_the_command_line_wins():
    text = """answer_within = 9
        servers.bank = { env.A = "b", deadline = 9, retries = 5, args = ["${NOT_SET}"] }
        servers.web = { url = "http://a.example", headers = { a = "old", b = "kept" } }
        servers.other.command = "${NOT_SET}" """
    found = wrap("run", "${X}", text=text, name="bank", answer_within="off", deadline="1m")
    (bank,) = found.servers
    assert (bank.command, bank.args, bank.env) == ("run", ("${X}",), {"A": "b"})
    assert (found.answer_within, bank.defaults.deadline, bank.defaults.retries) == (None, 60, 5)
    (web,) = wrap(text=text, name="web", headers=["A: new"]).servers
    assert (web.url, web.headers) == ("http://a.example", {"b": "kept", "A": "new"})


@pytest.mark.parametrize(
    ("target", "options", "cause"),
    [
        ([], {}, "give a command"),
        ([], {"name": "bank"}, "no configuration file"),
        ([], {"name": "bnak", "text": BANK}, "the nearest is `bank`"),
        ([], {"name": "a", "text": "servers.a.retries = 1"}, "`command` or `url`"),
        (["http://a.example", "more"], {}, "no arguments"),
        (["ws://a.example"], {}, "http://"),
        (["bank"], {"headers": ["A: b"]}, "--header"),
        (["http://a.example"], {"headers": ["hunter2"]}, '^--header: expected "Name: value"$'),
        (["bank"], {"deadline": "soon"}, "--deadline: expected a duration"),
        (["bank"], {"start_within": "0s"}, "--start-within: expected a duration above zero"),
        (["bank"], {"transport": "sse"}, "--transport: only a server with a URL"),
        (["http://bank.test"], {"transport": "ws"}, '--transport: expected one of "auto", "sse"'),
    ],
)
def test_wrong_use_of_wrap_names_the_cause(target, options, cause):
    with pytest.raises(ConfigError, match=cause):
        wrap(*target, **options)


def test_wrap_with_no_file_imports_nothing_heavy():
    program = """if True:
        import sys
        from onceward.config import load_wrapped
        load_wrapped(None, target=["a"], name=None, headers=[], answer_within=None, deadline=None)
        assert not {"cel", "tomllib", "difflib", "asyncio"} & sys.modules.keys()
    """
    subprocess.run([sys.executable, "-c", program], check=True)


def read_or_refuse(text):
    for attempt in (lambda: read(text), lambda: wrap(text=text, name="bank")):
        try:
            attempt()
        except ConfigError as error:
            assert str(error).startswith("file:")
            assert str(error).isprintable()


@seeded
@given(
    st.sampled_from([EXAMPLE, PERMISSION_EXAMPLE, CLIENT_FILE]),
    st.integers(0, 600),
    st.integers(0, 12),
    st.binary(max_size=3) | st.text("[]{}\"'\\,.:=#/*$\n a1", max_size=4).map(str.encode),
)
def test_a_damaged_file_is_read_or_refused(text, start, length, inserted):
    raw = text.encode()
    read_or_refuse(raw[:start] + inserted + raw[start + length :])


names = st.sampled_from(sorted({*schema.SERVER.settings, *schema.RECONCILE.settings, "when", ""}))
anything = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.text(max_size=4)
    | st.sampled_from(["1s", "args.a", "{{ args", "${", "~\0", "\ud800", "http://[", 10**400]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(names, inner, max_size=2),
    max_leaves=4,
)


@seeded
@given(names, st.sampled_from(sorted(schema.FILE.settings)), anything)
def test_any_value_for_any_setting_is_read_or_refused(name, top_name, value):
    read_or_refuse(json.dumps({top_name: value}))
    for fields in ({name: value}, {"tools": {"pay": {name: value}}}):
        for key in ("servers", "mcpServers"):
            read_or_refuse(json.dumps({key: {"bank": {"command": "bank", **fields}}}))


@seeded
@given(st.lists(st.text(":/@[]-=.ah\udc80", max_size=6) | st.sampled_from(["npx", "http://["])))
def test_any_target_is_wrapped_or_refused(target):
    with contextlib.suppress(ConfigError):
        assert wrap(*target).servers[0].name
