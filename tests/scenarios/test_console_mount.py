"""The console at /console, under `--http`."""

import re

from callers import STATIC, grant
from packeting import get, packet, post


def bearer(token):
    return {"Authorization": f"Bearer {token}"}


def lose_a_call(port, headers=None):
    lost = post(port, packet({"ref": "a", "fault": "die_after"}), headers=headers)
    return f"/console/api/calls/{lost.json['metadata']['operation']['id']}"


def test_without_authentication_it_has_a_token_of_its_own(rig):
    _, port = rig.gateway("serve")
    call = lose_a_call(port)
    token = re.search(r"/console/#token=(\S+)", rig.stderr())[1]
    assert b"<title>" in get(port, "/console/").data
    tried = [get(port, call, headers).status for headers in ({}, bearer("guess"), bearer(token))]
    assert tried == [401, 401, 200]


def test_only_an_operator_settles_anothers_call_and_the_history_says_who(rig):
    rig.configure(top=STATIC)
    ann, bob = (bearer(grant(rig, name)) for name in ("ann", "bob"))
    olga = bearer(grant(rig, "olga", operator=True))
    _, port = rig.gateway("serve")
    call = lose_a_call(port, ann)
    assert "#token" not in rig.stderr()
    assert [get(port, call, who).status for who in (ann, bob, olga)] == [200, 404, 200]
    done = {"outcome": "done", "note": "seen"}
    settled = [
        post(port, done, f"/api/v1/operations/{call[-36:]}/resolve", who).status
        for who in (bob, olga)
    ]
    assert settled == [404, 200]
    assert "olga" in rig.show(call[-36:])["history"][-1]["actor"]
