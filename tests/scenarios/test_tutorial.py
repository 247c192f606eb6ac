"""The tutorial and the team's page work as they are printed."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from callers import Bearer
from packeting import post
from rig import code, until, words

ROOT = Path(__file__).parents[2]
# What a reader does by eye: waits for the call that needs a person, and reads its id.
READ_ID = """read_id() {
    for _ in $(seq 40); do
        onceward status --json | grep -o '"operation[.][a-z]*", "id": "[^"]*' |
            tail -c 9 | grep . && return
        sleep 0.2
    done
}
"""


def blocks(page, *kinds):
    text = (ROOT / "docs" / page).read_text()
    found = re.findall(r"^```(\w+)\n(.*?)^```", text, re.MULTILINE | re.DOTALL)
    return [(kind, body) for kind, body in found if kind in kinds]


@pytest.mark.timeout(200)
@pytest.mark.skipif(not shutil.which("bash"), reason="bash is missing")
def test_each_command_of_the_tutorial_prints_what_it_says(rig):
    folder = shutil.copytree(ROOT / "examples" / "tutorial", rig.home / "onceward-tutorial")
    script, expected = READ_ID, []
    for kind, body in blocks("tutorial.md", "sh", "text"):
        if kind == "sh":  # `status` exits with 3 while it has something to say.
            script += body.replace(" ID", " $(read_id)").replace(
                "status\n", "status || [ $? = 3 ]\n"
            )
        else:
            script += "echo NEXT\n"
            expected.append(body.splitlines())
    rig.env["PATH"] = f"{Path(sys.executable).parent}:/usr/bin:/bin"
    process = rig.launch(["bash", "-ec", script], cwd=folder, stdout=subprocess.PIPE, text=True)
    printed = process.communicate(timeout=180)[0]
    assert process.returncode == 0, printed + rig.stderr()
    for lines, output in zip(expected, printed.split("NEXT\n")[:-1], strict=True):
        assert re.search(".*".join(map(re.escape, lines)), " ".join(output.split())), output
    books = (folder / "books.txt").read_text().splitlines()
    assert len(books) == len(set(books)) == 10


def test_the_teams_page_leads_to_its_rule(rig, receiver):
    ((_, settings),) = blocks("team.md", "toml")
    server = rig.table("shop").partition("\n")[2]
    settings = settings.replace('command = "python"\nargs = ["shop.py"]\n', server)
    rig.config.write_text(settings.replace("tools.refund", "tools.pay"))
    rig.env["SLACK_WEBHOOK"] = receiver.url
    agent, olga = (
        rig.cli("token", "create", *who).stdout.strip()
        for who in (["agent"], ["olga", "--scope", "finance"])
    )
    assert rig.cli("doctor", "--notify").returncode == 0
    client = Bearer(rig.gateway("serve"), agent)
    assert words(client.call("shop__pay", {"ref": "small", "amount": 100})) == "paid small"
    pending = client.start("shop__pay", {"ref": "large", "amount": 900})
    call = until(lambda: re.search(r"/console/#/approvals/([\w-]+)", str(receiver.taken)))
    path, headers = f"/api/v1/operations/{call[1]}/approve", {"Authorization": f"Bearer {olga}"}
    assert post(client.port, {}, path, headers).status == 200
    assert words(client.finish(pending)) == "paid large"
    assert code(client.call("shop__pay", {"ref": "more", "amount": 1})) == "BUDGET_EXCEEDED"
