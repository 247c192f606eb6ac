"""The presets' undo rules, on the published servers."""

import json
import random
import subprocess
import sys
from pathlib import Path

import pytest
from installed import PEERS, git_server, need, node, node_program
from rig import words
from waiting import until

META = {"onceward/conversation": "mine"}
UNDO = "undo", "--conversation", "mine", "--yes"
TEXTS = [
    "plain\n",
    "no newline",
    "\ufeffwith a mark\r\nand CRLF\r\n",
    "{{ 1 }} $& ${HOME} é😀\n",
    "",
]


def serve(rig, **servers):
    lossy = [str(Path(__file__).with_name("lossy.py")), str(rig.home)]
    rig.config.write_text(
        "".join(
            f"[servers.{name}]\ncommand = {json.dumps(sys.executable)}\nprefix = ''\n"
            f"args = {json.dumps(lossy + command)}\npreset = '{name}'\n"
            f"env.MEMORY_FILE_PATH = '{rig.home / 'graph.jsonl'}'\n"
            for name, command in servers.items()
        )
    )
    return rig.stdio()


class Scene:
    def __init__(self, rig):
        self.folder = (rig.home / "work").resolve()
        self.folder.mkdir()
        for number, text in enumerate(TEXTS):
            (self.folder / f"{number}.txt").write_bytes(text.encode())
        self.client = serve(
            rig,
            filesystem=[*node_program("mcp-server-filesystem"), str(self.folder)],
            memory=[node(), need(PEERS / "memory" / "node_modules" / ".bin" / "mcp-server-memory")],
        )
        known = [{"name": it, "entityType": "t", "observations": ["x", "y"]} for it in "AB"]
        self.client.call("create_entities", {"entities": known})

    def write(self, tool, **arguments):
        result = self.client.call(tool, arguments, meta=META)
        assert not result.get("isError"), words(result)

    def graph(self):
        return self.client.call("read_graph")["structuredContent"]

    def state(self):
        graph = self.graph()
        entities = {it["name"]: sorted(it["observations"]) for it in graph["entities"]}
        files = {file.name: file.read_bytes() for file in self.folder.iterdir()}
        return files, entities, sorted(map(json.dumps, graph["relations"]))

    def write_at_random(self, dice, number):
        path, graph = dice.choice(sorted(self.folder.iterdir())), self.graph()
        text = path.read_bytes().decode()
        name, other = (dice.choice(graph["entities"])["name"] for _ in range(2))
        relations = [{"from": name, "to": other, "relationType": dice.choice("rs")}]
        related = {end for it in graph["relations"] for end in (it["from"], it["to"])}
        edits = [
            {"oldText": text[:3], "newText": f"{number}$&"},
            {"oldText": "$", "newText": "\r\n"},
        ]
        new = [
            {"name": it, "entityType": "t", "observations": ["z"]} for it in (f"n{number}", name)
        ]
        choices = {
            "write_file": {"path": str(path), "content": dice.choice(TEXTS) + str(number)},
            "move_file": {"source": str(path), "destination": f"{self.folder}/m{number}.txt"},
            "create_entities": {"entities": new},
            "add_observations": {"observations": [{"entityName": name, "contents": ["x", "w"]}]},
            "delete_observations": {"deletions": [{"entityName": name, "observations": ["x"]}]},
            "create_relations": {"relations": relations},
            "delete_relations": {"relations": graph["relations"][:1] or relations},
        }
        if "\r" not in text[:3]:
            choices["edit_file"] = {"path": str(path), "edits": edits}
        if name not in related and len(graph["entities"]) > 1:
            choices["delete_entities"] = {"entityNames": [name]}
        tool = dice.choice(sorted(choices))
        self.write(tool, **choices[tool])
        return tool


@pytest.mark.timeout(240)
@pytest.mark.parametrize("seed", [1, 2])
def test_fifty_writes_are_undone_to_the_first_state_through_a_kill(rig, seed):
    scene, dice = Scene(rig), random.Random(seed)
    first = scene.state()
    assert len({scene.write_at_random(dice, number) for number in range(50)}) >= 8
    assert scene.state() != first
    sent = rig.home / "sent.txt"
    sent.write_text("")
    process = rig.spawn(*UNDO, stdout=subprocess.DEVNULL)
    until(lambda: len(sent.read_text().split()) >= dice.randint(20, 40), 60)
    process.kill()
    process.wait()
    assert scene.state() != first
    finished = rig.cli(*UNDO)
    assert finished.returncode == 0, finished.stdout + finished.stderr
    assert scene.state() == first


def test_an_edit_by_a_person_stops_it_and_is_kept(rig):
    scene = Scene(rig)
    files = [scene.folder / f"{number}.txt" for number in range(3)]
    scene.write("write_file", path=str(files[0]), content="agent")
    scene.write("edit_file", path=str(files[1]), edits=[{"oldText": "no", "newText": "a"}])
    scene.write("write_file", path=str(files[2]), content="agent")
    files[1].write_text("a newline, and a person's words")
    assert rig.cli(*UNDO).returncode == 3
    left = [b"agent", b"a newline, and a person's words", TEXTS[2].encode()]
    assert [file.read_bytes() for file in files] == left


def test_a_file_that_could_not_come_back_exactly_is_listed(rig):
    scene = Scene(rig)
    (scene.folder / "latin.txt").write_bytes("é".encode("latin-1"))
    for name in ("latin.txt", "new.txt"):
        scene.write("write_file", path=str(scene.folder / name), content="agent")
    written = scene.state()
    run = rig.cli(*UNDO)
    assert run.returncode == 1 and run.stdout.count("cannot undo") == 2 and scene.state() == written
    assert '"fault"' not in rig.cli("doctor", "--json").stdout


def test_a_checkout_is_undone(rig):
    def git(*args):
        who = ["-c", "user.name=Ada", "-c", "user.email=ada@example.com"]
        return rig.run(["git", "-C", str(rig.home / "repo"), *who, *args]).stdout.strip()

    command = git_server()
    (rig.home / "repo").mkdir()
    git("init", "-b", "trunk")
    git("commit", "--allow-empty", "-m", "Begin")
    git("branch", "topic")
    arguments = {"repo_path": str(rig.home / "repo"), "branch_name": "topic"}
    serve(rig, git=command).call("git_checkout", arguments, meta=META)
    assert git("branch", "--show-current") == "topic"
    assert rig.cli(*UNDO).returncode == 0 and git("branch", "--show-current") == "trunk"
    assert '"fault"' not in rig.cli("doctor", "--json").stdout
