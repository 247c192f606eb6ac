"""Starts the shell server, and watches the processes of its commands."""

from clients import OLD
from rig import alive
from waiting import until

# A child, one that ignores TERM, and a daemon that leaves both its parent and its session.
TREE = """
echo run >> effects
echo started
sleep 300 & echo $! >> pids
(trap '' TERM; exec sleep 300) & echo $! >> pids
perl -MPOSIX -e 'fork and exit; setsid; open F, ">>pids"; print F "$$\\n"; close F; sleep 300'
echo $$ >> pids
wait
"""


def root_of(rig):
    root = rig.home / "root"
    root.mkdir(exist_ok=True)
    return root


def arguments(rig, *flags):
    return ("server", "shell", "--root", str(root_of(rig)), *flags)


def start(rig, *flags, era=OLD, **options):
    return rig.stdio(era, arguments(rig, *flags), **options)


def run(client, command=None, **more):
    result = client.call("run", {**({"command": command} if command else {}), **more})
    assert "structuredContent" in result, result
    return result["structuredContent"]


def refusal(client, tool="run", **given):
    result = client.call(tool, given)
    assert result["isError"] and "structuredContent" not in result, result
    return result["content"][0]["text"]


def lines(path):
    return path.read_text().splitlines() if path.exists() else []


def grown_tree(folder):
    until(lambda: len(lines(folder / "pids")) == 4)
    pids = [int(line) for line in lines(folder / "pids")]
    until(lambda: all(map(alive, pids)))
    return pids


def survivors(pids):
    return [pid for pid in pids if alive(pid)]
