"""What the console's server gives, and to whom."""

import consoles
from rig import code


def test_settling_is_recorded_under_the_local_user_and_frees_the_retry(rig):
    client, payment = rig.stdio(), {"ref": "rent", "fault": "die_before"}
    console = consoles.start(rig)
    assert code(client.call("pay", payment)) == "OUTCOME_UNKNOWN"
    (lost,) = console.get("attention")["calls"]
    assert console.decide(lost, "not_done", note="Not in the books")[0] == 200
    last = console.get(f"calls/{lost['id']}")["history"][-1]
    assert last["reason"] == "Resolved as not done by dana: Not in the books"
    assert code(client.call("pay", payment)) is None and rig.effects() == ["rent"]
    assert len(console.get("calls?q=rent")["calls"]) == console.get("health")["calls"] == 2
