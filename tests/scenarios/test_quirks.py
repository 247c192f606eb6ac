"""Servers with odd habits, which work without Onceward and so must work with it."""

import fcntl
import os
import subprocess
import termios

import pytest
from clients import Stdio
from quirks import quirky, quirky_table, tool
from rig import NEW, OLD, code, words
from waiting import until

from onceward.config.secrets import masked_but_for_sign_in
from onceward.upstream.handshake import SILENCE


def page(*names, then=None):
    return {"tools": [*map(tool, names)], **({} if then is None else {"nextCursor": then})}


def test_a_slow_server_that_exits_at_a_probe_gets_a_start_without_one(rig):
    table = quirky_table(rig, slow=2 * SILENCE, strict=True)
    rig.config.write_text(f"{table}send_meta = false\nstart_within = {4 * SILENCE}")
    assert words(rig.stdio(NEW).call("odd__pay")) == "done"
    assert rig.effects() == ["odd.pay"]


def test_a_server_that_refuses_meta_needs_send_meta_off(rig):
    table = quirky_table(rig, strict=True)
    rig.config.write_text(table)
    assert "_meta" in rig.stdio().error("tools/call", {"name": "odd__pay"})["message"]
    rig.config.write_text(table + "send_meta = false")
    assert words(rig.stdio().call("odd__pay", key="rent")) == "done"
    assert rig.effects() == ["odd.pay"]


ENDINGS = {
    "an empty cursor starts over": {
        "first": [page("a", "b", then="")],
        "": [page("a", "b", then="")],
    },
    "an empty cursor is refused": {"first": [page("a", "b", then="")]},
    "the last cursor is stuck": {"first": [page("a", then="x")], "x": [page("b", then="x")]},
    "empty pages go on": {"first": [page("a", "b", then="x")], "x": [page(then="x")]},
    "pages go round": {
        "first": [page("a", then="x")],
        "x": [page("b", then="y")],
        "y": [page("a", then="x")],
    },
    "one cursor throughout": {
        "first": [page(then="x")],
        "x": [page("a", then="x"), page("b")],
    },
}


@pytest.mark.parametrize("ending", ENDINGS)
@pytest.mark.parametrize("command", ["wrap", "serve"])
def test_a_list_ends_where_a_page_repeats(rig, command, ending):
    rig.config.write_text(quirky_table(rig, pages=ENDINGS[ending]) + 'prefix = ""')
    wrap = ("wrap", "--", *quirky(rig, pages=ENDINGS[ending]))
    client = rig.stdio(args=wrap if command == "wrap" else ("serve",))
    names = [each["name"] for each in client.listing("tools/list", "tools")]
    assert names == ["a", "b", "onceward_operation"]


def test_a_sign_in_link_reaches_the_person_whole_and_other_secrets_do_not(rig):
    link = "https://id.example.test/acme-tenant/authorize?client_id=desk.apps.example&state=7"
    env = 'env = { CLIENT = "desk.apps.example", TENANT = "acme-tenant", KEY = "hunter2-key" }'
    rig.config.write_text(quirky_table(rig, says=f"With hunter2-key, open {link}") + env)
    rig.stdio().tools()
    until(lambda: f"With [redacted], open {link}\n" in rig.stderr())


@pytest.mark.parametrize(
    ("said", "shown"),
    [
        (
            "https://a.test/t?client_id=PUBLIC&client_secret=SECRET",
            "client_id=PUBLIC&client_secret=[redacted]",
        ),
        ("https://a.test/d?user_code=PUBLIC#token=SECRET", "user_code=PUBLIC#token=[redacted]"),
        ("https://ann:SECRET@a.test/t?client_id=x", "ann:[redacted]@"),
        ("https://a.test/hook/SECRET?id=PUBLIC", "hook/[redacted]?id=[redacted]"),
    ],
)
def test_only_the_public_parts_of_a_sign_in_link_are_shown(said, shown):
    assert shown in masked_but_for_sign_in(said, ["PUBLIC", "SECRET"])


def test_a_launcher_that_asks_at_the_terminal_fails_at_once_with_the_cause(rig):
    ours, theirs = os.openpty()
    process = rig.spawn(
        *("wrap", "--", *quirky(rig, asks=True)),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        start_new_session=True,
        pass_fds=[theirs],
        preexec_fn=lambda: fcntl.ioctl(theirs, termios.TIOCSCTTY, 0),
    )
    refused = Stdio(process, OLD).call("pay")
    assert code(refused) == "SERVER_UNAVAILABLE" and "asked at the terminal" in words(refused)
    os.close(theirs)
    os.close(ours)
