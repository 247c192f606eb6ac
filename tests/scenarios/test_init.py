"""`init` writes a configuration that works, and the published schema agrees with the loader."""

import json
import re
import tomllib
from pathlib import Path

import jsonschema_rs
import pytest
from rig import words

from onceward.config import ServerSettings, load
from onceward.config.clients.entries import read_entries
from onceward.config.clients.files import identify
from onceward.config.json_schema import json_schema
from onceward.config.ready_made import preset
from onceward.install import drafts
from onceward.library.results import Tool

ROOT = Path(__file__).parents[2]
SCHEMA = jsonschema_rs.validator_for(json.loads(json.dumps(json_schema())))


@pytest.fixture(autouse=True)
def no_configuration(rig):
    rig.config.unlink()


def uncommented(text):
    return re.sub(r"(?m)^# (\w+ = |\[)", r"\1", text)


def write_drafts(rig, path):
    taken = {}
    found = [drafts.from_entry(entry, taken) for entry in read_entries(identify(path))]
    rig.config.write_text("".join(drafts.server_text(draft, None) for draft in found))


@pytest.mark.sqlite
def test_init_from_a_server_calls_nothing_and_writes_a_file_that_serves_it(rig):
    run = rig.cli("init", "--name", "bank", "--", *rig.witness())
    assert run.returncode == 0, run.stderr
    text = rig.config.read_text()
    assert "[servers.bank.tools.pay]" in text and "tools.receipt]" not in text
    assert not rig.events("call") and not rig.ledger_files()
    assert words(rig.stdio().call("bank__pay", {"ref": "rent"})) == "paid rent"
    rig.config.write_text(uncommented(text))
    assert load(rig.config).servers[0].policy("pay").approve is True
    SCHEMA.validate(tomllib.loads(uncommented(text)))


def test_init_from_a_clients_file_unwraps_and_keeps_a_server_that_does_not_start(rig):
    command, *args = rig.witness()
    servers = {
        "my bank": {"command": "onceward", "args": ["wrap", "--", command, *args]},
        "gone": {"command": str(rig.home / "missing")},
        "off": {"command": "x", "disabled": True},
    }
    (rig.home / "mcp.json").write_text(json.dumps({"mcpServers": servers}))
    run = rig.cli("init", "--file", "mcp.json")
    assert run.returncode == 0 and "gone: it did not list" in run.stdout
    assert "onceward/onceward.toml instead" in run.stdout
    assert "off is left out" in run.stderr and "missing" in run.stderr
    bank, gone = load(rig.config).servers
    assert (bank.name, bank.command, list(bank.args), gone.name) == (
        "my bank",
        command,
        args,
        "gone",
    )


def test_init_overwrites_nothing_and_writes_nothing_for_a_server_that_fails(rig, quick_cli):
    run = rig.cli("init", "--", *rig.witness("--crash", "no database"))
    assert run.returncode == 1 and "no database" in run.stderr and not rig.config.exists()
    rig.config.write_text("# mine")
    assert quick_cli("init").returncode == 2 and rig.config.read_text() == "# mine"


def test_secrets_and_a_clients_own_variables_become_variables(rig, monkeypatch):
    local = {"command": "x", "args": ["--token", "hunter2-a", "${input:db-name}", "${env:HOME}"]}
    local["env"] = {"API_KEY": "hunter2-b", "MODE": "production"}
    json_config = {"command": "x", "args": ['{"apiKey": "hunter2-e"}']}
    remote = {"url": "https://example.com/?key=hunter2-c"}
    remote["headers"] = {"Authorization": "Bearer hunter2-d", "X-Key": "Bearer ${API_KEY}"}
    (rig.home / "mcp.json").write_text(
        json.dumps({"servers": {"a": local, "b": remote, "c": json_config}})
    )
    write_drafts(rig, rig.home / "mcp.json")
    assert "hunter2" not in rig.config.read_text()
    values = {"A_SECRET_1": "1", "API_KEY": "2", "B_SECRET_1": "3", "B_AUTHORIZATION": "4"}
    for name, value in {**values, "DB_NAME": "5", "HOME": "6", "C_SECRET_1": "7"}.items():
        monkeypatch.setenv(name, value)
    a, b, c = load(rig.config).servers
    assert c.args == ('{"apiKey": "7"}',)
    assert (a.args, a.env) == (("--token", "1", "5", "6"), {"API_KEY": "2", "MODE": "production"})
    assert b.url == "https://example.com/?key=3"
    assert b.headers == {"Authorization": "Bearer 4", "X-Key": "Bearer 2"}


def test_each_secret_gets_a_variable_of_its_own_even_beside_another_variable(rig, monkeypatch):
    monkeypatch.setenv("HOME", str(rig.home))
    servers = {
        "a": {"command": "x", "env": {"API_KEY": "hunter2-a"}},
        "b": {"command": "x", "env": {"API_KEY": "hunter2-b", "TOKEN": "$MY_TOKEN"}},
        "c": {"url": "https://${HOST}/?key=hunter2-c"},
    }
    (path := rig.home / ".gemini" / "settings.json").parent.mkdir()
    path.write_text(json.dumps({"mcpServers": servers}))
    write_drafts(rig, path)
    a, b, c = tomllib.loads(rig.config.read_text())["servers"].values()
    assert a["env"] == {"API_KEY": "${API_KEY}"}
    assert b["env"] == {"API_KEY": "${API_KEY_2}", "TOKEN": "${MY_TOKEN}"}
    assert c["url"] == "https://${HOST}/?key=${C_SECRET_1}"


def test_init_starts_nothing_from_a_projects_file_that_was_not_named(rig, quick_cli):
    command, *args = rig.witness()
    servers = {"a": {"command": command, "args": args}}
    (rig.home / ".mcp.json").write_text(json.dumps({"mcpServers": servers}))
    run = quick_cli("init", "--client", "claude-code")
    assert run.returncode == 1 and "unless --file names it" in run.stderr
    assert not rig.events("boot") and not rig.config.exists()


def test_a_servers_text_stays_text_in_the_file(rig):
    args = ("${NOT_A_VARIABLE}", 'C:\\"x"\x7f')
    draft = drafts.from_server(ServerSettings(name="a.b", prefix="", command="x", args=args))
    odd = Tool(name='t"]', description="Hi\ncommand = 1\x00", input_schema={"properties": 1})
    rig.config.write_text(drafts.server_text(draft, [odd]))
    (server,) = load(rig.config).servers
    assert (server.name, server.args, server.tools[0][0]) == ("a.b", args, 't"]')


def test_an_official_server_gets_its_preset_and_the_bare_example_loads(rig):
    draft = drafts.from_server(ServerSettings(name="a", prefix="", command="x"))
    tools = [Tool(name=name, description="", input_schema={}) for name in preset("git")]
    assert tomllib.loads(drafts.server_text(draft, tools))["servers"]["a"]["preset"] == "git"
    rig.config.write_text(uncommented(drafts.HEAD + drafts.EXAMPLE))
    assert load(rig.config).servers[0].policy("move_file").reconcile


def test_the_published_schema_is_the_one_that_init_prints(quick_cli):
    published = (ROOT / "docs" / "onceward.schema.json").read_text(encoding="utf-8")
    is_current = quick_cli("init", "--schema").stdout == published
    assert is_current, "Run: onceward init --schema > docs/onceward.schema.json"


def test_the_schema_takes_the_examples():
    page = (ROOT / "docs" / "configuration.md").read_text(encoding="utf-8")
    examples = re.findall(r"(?s)```toml\n(.*?)```", page)
    examples += [path.read_text() for path in ROOT.glob("examples/*/onceward.toml")]
    assert len(examples) > 2
    for text in [*examples, 'read_only = "${SAFE}"']:
        SCHEMA.validate(tomllib.loads(text))


@pytest.mark.parametrize(
    "text",
    [
        "answer_withn = 5",
        "read_only = 1",
        'servers.a.preset = "svn"',
        'servers.a.args = "-y"',
        'servers.a.tools.pay.reconcile.tool = "receipt"',
    ],
)
def test_the_schema_refuses_a_wrong_name_or_type(text):
    assert not SCHEMA.is_valid(tomllib.loads(text))
