"""`builtin` and `preset` stand for settings that a user would otherwise write."""

import sys

import pytest

from onceward.config import ConfigError, load, load_wrapped

SHELL = '[servers.sh]\nbuiltin = "shell"\nroot = "work"\n'


@pytest.fixture
def file(tmp_path):
    def write(text):
        (tmp_path / "onceward.toml").write_text(text)
        return tmp_path / "onceward.toml"

    return write


def wrapped(path, *target, name=None):
    flags = {"headers": [], "answer_within": None, "deadline": None}
    return load_wrapped(path, target=target, name=name, **flags).servers[0]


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
