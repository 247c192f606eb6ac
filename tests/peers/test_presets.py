"""Each preset against the published server that it is for."""

import contextlib
import json
import sqlite3
import sys
from pathlib import Path

import pytest
from clients import HELLO
from installed import PEERS, browser_server, git_server, need, node, node_program, sqlite_server
from rig import code, operation, words
from waiting import until

from onceward.config import load
from onceward.config.ready_made import preset, preset_for
from onceward.core.error_wording import leaves_doubt
from onceward.core.expressions import ExpressionError

ADA = {"name": "Ada", "entityType": "person", "observations": []}
KNOWS = {"relations": [{"from": "Ada", "to": "Nobody", "relationType": "knows"}]}


class Served:
    """A gateway with a preset, in front of a server that can be made to lose a call."""

    def __init__(self, rig, name, command, env=""):
        lossy = [str(Path(__file__).with_name("lossy.py")), str(rig.home), *command]
        rig.config.write_text(
            f"[servers.it]\ncommand = {json.dumps(sys.executable)}\nargs = {json.dumps(lossy)}\n"
            f'prefix = ""\npreset = "{name}"\n{env}'
        )
        self.rig, self.name, self.client = rig, name, rig.stdio()
        self.settings, self.judged = load(rig.config).servers[0], set()
        assert preset_for(self.client.tools()) == name

    def call(self, tool, arguments):
        result = self.client.call(tool, arguments)
        assert not result.get("isError"), words(result)
        return result

    def verdict(self, tool, arguments):
        """What the tool's rule makes of the server's present state. None if it cannot tell."""
        check, variables = self.settings.policy(tool).reconcile, {"args": arguments}
        result = {
            "isError": False,
            **self.client.call(check.tool, check.arguments.render(variables)),
        }
        try:
            return check.done.holds({**variables, "result": result})
        except ExpressionError as fault:
            assert "cannot_tell" in str(fault)
            return None

    def judge(self, tool, arguments, verdicts=(False, True)):
        before = self.verdict(tool, arguments)
        self.call(tool, arguments)
        assert (before, self.verdict(tool, arguments)) == verdicts, (tool, arguments)
        self.judged.add(tool)

    def sent(self):
        """The tools that the server was called with, since the last loss began."""
        return (self.rig.home / "sent.txt").read_text().split()

    def call_and_lose(self, when, tool, arguments):
        (self.rig.home / "sent.txt").write_text("")
        (self.rig.home / f"{when}.mark").write_text(tool)
        return self.client.call(tool, arguments)

    def lose(self, when, tool, arguments):
        """The write succeeds, and the server has got the call once."""
        result = self.call_and_lose(when, tool, arguments)
        assert (operation(result)["state"], code(result)) == ("succeeded", None)
        reader = self.settings.policy(tool).reconcile.tool
        calls = self.sent()[len(self.settings.policy(tool).reads_before) :]
        assert calls.count(tool) == 1 and calls[0] == (tool if when == "after" else reader)
        assert reader in calls

    def refuses_for_certain(self, tool, arguments):
        """Its error quotes a timeout, and a model can make the same call again at once."""
        agent = self.rig.stdio(handshake=False)
        agent.request("initialize", {**HELLO, "clientInfo": {"name": "opencode", "version": "1"}})
        agent.notify("notifications/initialized", {})
        for _ in range(2):
            result = agent.call(tool, arguments)
            assert (operation(result)["state"], code(result)) == ("failed", None), words(result)
            assert leaves_doubt(words(result)) and "may have" not in words(result)

    def has_judged_every_rule(self):
        return self.judged == preset(self.name).keys() - {"*"}


@pytest.fixture
def folder(rig):
    (rig.home / "work").mkdir()
    return (rig.home / "work").resolve()


def test_filesystem(rig, folder):
    served = Served(rig, "filesystem", [*node_program("mcp-server-filesystem"), str(folder)])
    notes = str(folder / "notes.txt")

    def edit(old, new):
        return {"path": notes, "edits": [{"oldText": old, "newText": new}]}

    served.judge("write_file", {"path": notes, "content": "draft"})
    served.judge("write_file", {"path": notes, "content": "one\ntwo\nthree\ntwo\n"})
    served.judge("edit_file", edit("one", "üno"))
    served.judge("edit_file", edit("üno", "üno\nand a half"))
    served.judge("edit_file", {**edit("three", "3"), "dryRun": True}, (False, False))
    served.judge("edit_file", edit("three\n", ""), (None, None))
    served.judge("edit_file", edit("two", "2"), (False, None))
    served.judge("create_directory", {"path": f"{folder}/a"})
    served.judge("move_file", {"source": f"{folder}/a", "destination": f"{folder}/b"})
    served.judge("move_file", {"source": notes, "destination": f"{folder}/b/notes.txt"})
    assert served.verdict("move_file", {"source": notes, "destination": f"{folder}/c"}) is None
    assert served.has_judged_every_rule()

    Path(notes).write_text("list:")
    served.refuses_for_certain("edit_file", edit("Read timed out", "Read"))
    served.lose("after", "edit_file", edit("list:", "list: milk"))
    served.lose("before", "edit_file", edit("list:", "list: eggs"))
    assert Path(notes).read_text() == "list: eggs milk"

    moved = {"source": notes, "destination": f"{folder}/done.txt"}
    calls = [("edit_file", edit("list:", "list: +"))] * 10 + [("move_file", moved)]
    for pending in [served.client.start(*call, key=str(n)) for n, call in enumerate(calls)]:
        assert not served.client.finish(pending).get("isError")
    assert (folder / "done.txt").read_text().count("+") == 10 and not Path(notes).exists()


def test_git(rig, folder):
    def git(*args):
        run = rig.run(["git", "-C", str(folder), *args])
        assert run.returncode == 0, run.stderr
        return run.stdout

    def staged(message):
        (folder / "notes.txt").write_text(message)
        git("add", "notes.txt")
        return {**repo, "message": message}

    command, repo = git_server(), {"repo_path": str(folder)}
    (rig.home / ".gitconfig").write_text("[user]\nname = Ada\nemail = ada@example.com\n")
    git("init")
    git("commit", "--allow-empty", "-m", "Begin")
    served = Served(rig, "git", command)
    served.judge("git_commit", staged("Add notes\n\nWith a body.\n"))
    served.judge("git_commit", staged("Add"), (None, True))
    staged("Never committed")
    served.judge("git_reset", repo)
    git("branch", "my-topic")
    served.judge("git_create_branch", {**repo, "branch_name": "topic"})
    served.judge("git_checkout", {**repo, "branch_name": "topic"})
    served.judge("git_checkout", {**repo, "branch_name": "HEAD~0"}, (False, None))
    assert served.has_judged_every_rule()

    served.refuses_for_certain("git_checkout", {**repo, "branch_name": "fix-timeout"})
    served.lose("after", "git_commit", staged("First"))
    served.lose("before", "git_commit", staged("Second"))
    assert git("log", "-3", "--format=%s").split() == ["Second", "First", "Add"]


def test_memory(rig, folder):
    program = need(PEERS / "memory" / "node_modules" / ".bin" / "mcp-server-memory")
    graph = folder / "graph.jsonl"
    served = Served(rig, "memory", [node(), program], f'env.MEMORY_FILE_PATH = "{graph}"')

    def note(text):
        return {"observations": [{"entityName": "Ada", "contents": [text]}]}

    served.judge("create_entities", {"entities": [ADA]})
    served.judge("add_observations", note("counts"))
    served.judge("create_relations", KNOWS)
    served.judge("delete_relations", KNOWS)
    deletions = [{"entityName": "Ada", "observations": ["counts"]}]
    served.judge("delete_observations", {"deletions": deletions})
    served.judge("delete_entities", {"entityNames": ["Ada"]})
    assert served.has_judged_every_rule()

    missing = {"observations": [{"entityName": "Timeout", "contents": ["x"]}]}
    served.refuses_for_certain("add_observations", missing)
    served.lose("after", "create_entities", {"entities": [ADA]})
    served.lose("before", "add_observations", note("first"))
    notes = [str(number) for number in range(20)]
    for pending in [served.client.start("add_observations", note(text)) for text in notes]:
        served.client.finish(pending)
    assert json.loads(graph.read_text())["observations"] == ["first", *notes]


def test_sqlite(rig, folder):
    served = Served(rig, "sqlite", sqlite_server(folder / "shop.db"))

    def lose(tool, **arguments):
        return operation(served.call_and_lose("after", tool, arguments))["state"]

    assert lose("create_table", query="CREATE TABLE orders (item)") == "succeeded"
    assert lose("list_tables") == lose("describe_table", table_name="orders") == "succeeded"
    assert lose("append_insight", insight="Lamps sell") == "failed"
    assert served.sent() == ["append_insight"]

    order = "INSERT INTO orders VALUES ('lamp')"
    assert lose("write_query", query=order) == "unknown"
    assert code(served.client.call("write_query", {"query": order})) == "OUTCOME_UNKNOWN"
    assert lose("read_query", query="SELECT * FROM orders") == "succeeded"
    for no_read in ("DELETE FROM orders", "SELECT 1; DELETE FROM orders"):
        assert "error" in words(served.client.call("read_query", {"query": no_read})).lower()
    with contextlib.closing(sqlite3.connect(folder / "shop.db")) as database:
        assert database.execute("SELECT * FROM orders").fetchall() == [("lamp",)]


def test_an_installed_entry_applies_its_preset(rig, folder):
    command, *args = sqlite_server(folder / "shop.db")
    file = rig.home / "mcp.json"
    file.write_text(json.dumps({"mcpServers": {"db": {"command": command, "args": args}}}))
    assert rig.cli("install", "--yes", "--file", str(file)).returncode == 0
    args = json.loads(file.read_text())["mcpServers"]["db"]["args"]
    client = rig.stdio(args=args[args.index("wrap") :])
    listed = client.call("list_tables")
    assert until(rig.operations)[0]["effect"] == "read" and words(listed) == "[]"


PAGE = "data:text/html,<title>Shop</title>"
SLOW_PAGE = PAGE + "<script>for (const end = Date.now() + 1500; Date.now() < end; );</script>"
THROWS = {"function": "() => { throw new Error('Request timed out') }"}


@pytest.mark.parametrize(
    ("name", "program", "navigate", "evaluate", "page"),
    [
        ("playwright", "playwright-mcp", "browser_navigate", "browser_evaluate", {}),
        (
            "chrome-devtools",
            "chrome-devtools-mcp",
            "navigate_page",
            "evaluate_script",
            {"pageId": 1},
        ),
    ],
    ids=["playwright", "chrome-devtools"],
)
def test_a_browser_leaves_nothing_to_settle(rig, name, program, navigate, evaluate, page):
    served = Served(rig, name, browser_server(program, rig.home))
    for tool, listed in served.client.tools().items():
        if tool != "onceward_operation":
            wanted = "read" if listed["annotations"].get("readOnlyHint") else "session"
            assert served.settings.policy(tool).effect == wanted, tool

    served.refuses_for_certain(evaluate, {**page, **THROWS})
    lost = served.call_and_lose("after", navigate, {**page, "url": PAGE})
    assert operation(lost)["state"] == "failed" and served.sent() == [navigate]

    slow = {**page, "url": SLOW_PAGE}
    stopped = served.client.start(navigate, slow)
    until(lambda: served.sent() == [navigate] * 2)
    served.client.cancel(stopped)
    until(lambda: not rig.operations("running"))
    assert "Shop" in words(rig.stdio().call(navigate, slow))
    assert served.sent() == [navigate] * 3 and rig.operations("unknown") == []
