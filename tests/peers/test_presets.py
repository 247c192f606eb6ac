"""Each preset against the official server that it is for."""

import json
import sys
from pathlib import Path

import pytest
from installed import PEERS, git_server, need, node, node_program
from rig import code, operation, words

from onceward.config import load
from onceward.config.ready_made import preset, preset_for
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

    def lose(self, when, tool, arguments):
        """The write succeeds, and the server has got the call once."""
        sent = self.rig.home / "sent.txt"
        sent.write_text("")
        self.rig.mark(when)
        result = self.client.call(tool, arguments)
        assert (operation(result)["state"], code(result)) == ("succeeded", None)
        reader = self.settings.policy(tool).reconcile.tool
        calls = sent.read_text().split()
        assert calls.count(tool) == 1 and calls[0] == (tool if when == "after" else reader)
        assert reader in calls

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

    served.lose("after", "create_entities", {"entities": [ADA]})
    served.lose("before", "add_observations", note("first"))
    notes = [str(number) for number in range(20)]
    for pending in [served.client.start("add_observations", note(text)) for text in notes]:
        served.client.finish(pending)
    assert json.loads(graph.read_text())["observations"] == ["first", *notes]
