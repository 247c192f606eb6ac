"""Tool lists are complete, prompt and usable by every client."""

import re

from rig import until, words

AWKWARD = ["files.read", "files/read", "files_read", "x" * 70 + "1", "x" * 70 + "2"]
AWKWARD_FLAGS = [part for name in AWKWARD for part in ["--extra-tool", name]]


def test_a_hung_or_crashing_server_does_not_hide_the_others(rig):
    others = rig.table("late", "--start-gate", "go") + rig.table("broken", "--crash", "no licence")
    rig.configure(others)
    client = rig.stdio()
    names = client.tools()
    assert "pay" in names and not [name for name in names if name.startswith(("late", "broken"))]
    rig.mark("go")
    until(lambda: client.heard("notifications/tools/list_changed"))
    assert until(lambda: "late__pay" in client.tools())


def test_a_busy_server_is_listed_from_memory(rig):
    client = rig.stdio(args=rig.wrap("--serial"))
    known = client.tools()
    client.start("pay", {"ref": "a", "gate": "never"})
    until(rig.effects)
    assert client.tools() == known


def test_serve_makes_awkward_names_safe_unique_and_stable(rig):
    rig.config.write_text(rig.table("bank", *AWKWARD_FLAGS))
    client = rig.stdio()
    names = {tool["description"]: name for name, tool in client.tools().items()}
    for original in AWKWARD:
        assert re.fullmatch(r"[A-Za-z0-9_-]{1,60}", names[original])
        client.call(names[original])
    assert [call["tool"] for call in rig.events("call")] == AWKWARD
    assert rig.stdio().tools() == client.tools()


def test_wrap_changes_no_name(rig):
    client = rig.stdio(args=rig.wrap(*AWKWARD_FLAGS))
    assert set(AWKWARD) <= set(client.tools())
    assert words(client.call("files/read", {"text": "ok"})) == "ok"


def test_a_server_that_pages_for_ever_is_cut_off(rig):
    client, params = rig.stdio(args=rig.wrap("--endless")), {}
    for _ in range(20_000):
        answer = client.answer(client.send(client.message("tools/list", params)))
        if "error" in answer:
            break
        params = {"cursor": answer["result"]["nextCursor"]}
    assert "page" in answer["error"]["message"].lower()


def test_a_list_that_is_never_answered_ends_and_holds_up_no_later_one(rig):
    rig.configure('deadline = "1s"', flags=["--first-list", "hang"])
    client = rig.stdio()
    assert "took too long" in client.error("tools/list")["message"]
    assert "pay" in client.tools()


def test_a_list_that_changes_while_it_is_read_is_read_again(rig):
    client = rig.stdio(args=rig.wrap("--first-list", "change"))
    assert words(client.call("flaky_read")) == "read"  # A write would not have been retried.
