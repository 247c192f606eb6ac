"""`builtin` and `preset` stand for settings that a user would otherwise write."""

import json
import sys

import pytest

from onceward.config import ConfigError, load, load_wrapped
from onceward.config.ready_made import preset_for_command
from onceward.config.values import PRESET_NAMES

SHELL = '[servers.sh]\nbuiltin = "shell"\nroot = "work"\n'


@pytest.fixture
def file(tmp_path):
    def write(text):
        (tmp_path / "onceward.toml").write_text(text)
        return tmp_path / "onceward.toml"

    return write


def wrapped(path, *target, name=None, preset=None):
    flags = {"headers": [], "answer_within": None, "deadline": None}
    return load_wrapped(path, target=target, name=name, preset=preset, **flags).servers[0]


def test_a_bundled_server_runs_in_this_interpreter_with_its_root_beside_the_file(file, tmp_path):
    (server,) = load(file(SHELL + 'args = ["--allow", "git"]')).servers
    assert server.command == sys.executable
    assert server.args[3:] == ("server", "shell", "--root", f"{tmp_path}/work", "--allow", "git")
    assert server.policy("run").key_argument == "request_id"
    assert server.policy("other").key_argument is None


@pytest.mark.parametrize("start", ["onceward", "/opt/bin/onceward", "uvx onceward@1.0"])
def test_the_shell_server_is_known_by_its_command_line(file, start):
    server = wrapped(file(""), *start.split(), "server", "shell", "--root", ".")
    assert (server.name, server.policy("run").key_argument) == ("shell", "request_id")


@pytest.mark.parametrize("line", ["onceward server code", "other server shell"])
def test_no_other_server_is_taken_to_deduplicate(file, line):
    assert wrapped(file(""), *line.split()).policy("run").key_argument is None


@pytest.mark.parametrize("table", ["", '[servers.sh.tools."*"]', "[servers.sh.tools.run]"])
def test_the_users_key_argument_wins(file, table):
    (server,) = load(file(f'{SHELL}{table}\nkey_argument = "mine"')).servers
    assert server.policy("run").key_argument == "mine"


def test_a_command_given_to_wrap_replaces_the_bundled_server(file):
    server = wrapped(file(SHELL), "other", name="sh")
    assert (server.command, server.policy("run").key_argument) == ("other", None)


@pytest.mark.parametrize(
    ("table", "cause"),
    [
        ('builtin = "code"', "needs its folder"),
        ('builtin = "code"\nroot = "."\ncommand = "x"', "cannot have `command`"),
        ('builtin = "code"\nroot = "."\nurl = "http://localhost"', "cannot have `url`"),
        ('command = "x"\nroot = "."', "only a server with `builtin`"),
    ],
)
def test_a_wrong_bundled_server_is_explained(file, table, cause):
    with pytest.raises(ConfigError, match=cause):
        load(file(f"[servers.x]\n{table}"))


def test_the_users_settings_win_over_a_presets(file):
    git = '[servers.git]\ncommand = "git"\npreset = "git"\n'
    mine = '[servers.git.tools."git_c*"]\nreconcile = { tool = "mine", done = "result.ok" }'
    (plain,) = load(file(git)).servers
    (server,) = load(file(f"{git}locks = []\n{mine}")).servers
    assert [lock.source for lock in plain.policy("git_commit").locks] == ["git"]
    assert plain.policy("git_commit").reconcile.tool == "git_log"
    assert server.policy("git_commit").locks == ()
    assert server.policy("git_commit").reconcile.tool == "mine"
    assert server.policy("git_reset").reconcile.tool == "git_diff_staged"


def test_a_wrapped_server_takes_its_preset_by_name(file):
    server = wrapped(file('[servers.notes]\npreset = "memory"'), "npx", "any", name="notes")
    assert server.policy("create_entities").reconcile.tool == "open_nodes"


def test_a_preset_on_the_command_line_needs_no_file_and_yields_to_the_users_rules(file):
    assert wrapped(file(""), "any", preset="sqlite").policy("read_query").effect == "read"
    mine = file('[servers.db.tools.read_query]\neffect = "write"')
    assert wrapped(mine, "any", name="db", preset="sqlite").policy("read_query").effect == "write"
    with pytest.raises(ConfigError, match=r"--preset: .*sqlite"):
        wrapped(mine, "any", preset="sqlit")


def test_an_installed_entry_keeps_its_preset_when_its_clients_file_is_served(tmp_path):
    entry = {"command": "onceward", "args": ["wrap", "--preset", "sqlite", "--", "any"]}
    (path := tmp_path / "mcp.json").write_text(json.dumps({"mcpServers": {"db": entry}}))
    server = load(path).servers[0]
    assert (server.command, server.policy("read_query").effect) == ("any", "read")


@pytest.mark.parametrize("name", PRESET_NAMES)
def test_no_error_of_a_server_with_a_preset_leaves_doubt(file, name):
    rule = wrapped(file(""), "any", preset=name).policy("any").unknown_when
    assert not rule.holds({"text": "No match for: Read timed out"})


@pytest.mark.parametrize(
    ("line", "name"),
    [
        ("npx -y @modelcontextprotocol/server-filesystem /srv/mcp-server-git", "filesystem"),
        ("cmd /c npx -y @modelcontextprotocol/server-memory@2026.8.31", "memory"),
        (r"node C:\node_modules\@modelcontextprotocol\server-memory\dist\index.js", "memory"),
        ("/usr/local/bin/mcp-server-filesystem .", "filesystem"),
        ("uvx mcp-server-git==2026.10.19 --repository .", "git"),
        ("python3 -m mcp_server_git", "git"),
        ("uv --directory servers/src/sqlite run mcp-server-sqlite --db-path a.db", "sqlite"),
        ("npx @playwright/mcp@latest --headless", "playwright"),
        ("npx -y chrome-devtools-mcp@latest", "chrome-devtools"),
        ("npx -y @other/server-filesystem", None),
        ("npx -y @other/mcp", None),
        ("uvx mcp-server-github", None),
        ("uvx other-server --root /srv/mcp-server-git", None),
        ("npx -y @executeautomation/playwright-mcp-server", None),
        ("docker run -i --rm mcp/git", None),
    ],
)
def test_a_server_is_recognised_by_the_package_that_its_command_starts(line, name):
    assert preset_for_command(line.split()) == name


@pytest.mark.parametrize("name", ["shell", "code", "docs"])
def test_no_error_of_a_bundled_server_leaves_doubt(file, name):
    rule = wrapped(file(""), "onceward", "server", name).policy("any").unknown_when
    assert not rule.holds({"text": "3 tests timed out"})
