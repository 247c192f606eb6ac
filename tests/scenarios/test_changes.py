"""List changes and resource updates reach those who asked, in every pairing."""

from clients import META
from rig import NEW, OLD, code, until

KINDS = [f"notifications/{kind}/list_changed" for kind in ["tools", "prompts", "resources"]]
UPDATED = "notifications/resources/updated"
RATES, TERMS = "bank://rates", "bank://terms"


def announce_until(client, condition, uris=(RATES, TERMS)):
    """A subscription takes effect some time after it is acknowledged, so keep announcing."""
    until(lambda: client.call("announce", {"uris": uris}) and condition())


def updates(client):
    return [params["uri"] for params in client.heard(UPDATED)]


def test_every_change_is_heard(connect, upstream):
    upstream()
    client = connect()
    client.tools()
    client.listen(RATES)
    announce_until(client, lambda: all(map(client.heard, [*KINDS, UPDATED])))
    assert set(updates(client)) == {RATES}
    for method in [*KINDS, UPDATED]:
        tagged = META + "subscriptionId" in client.heard(method)[-1].get("_meta", {})
        assert tagged == (client.era == NEW)


def test_hints_are_read_again_after_a_change(rig, server_era):
    rig.configure(revision=server_era)
    client = rig.stdio()
    assert "added" not in client.tools()
    announce_until(client, lambda: client.heard(KINDS[0]))
    assert "added" in client.tools()
    assert code(client.call("peek", {"ref": "a", "fault": "die_after"})) == "OUTCOME_UNKNOWN"
    assert rig.effects() == ["a"]


def test_a_listener_gets_only_the_kinds_it_asked_for_under_its_own_id(rig, server_era):
    rig.configure(revision=server_era)
    client = rig.stdio(NEW)
    wanted = {"notifications": {"resourceSubscriptions": [RATES]}}
    listen = client.send(client.message("subscriptions/listen", wanted))
    until(lambda: client.received)
    assert client.received[0]["method"] == "notifications/subscriptions/acknowledged"
    announce_until(client, lambda: updates(client))
    assert client.heard(UPDATED)[0]["_meta"][META + "subscriptionId"] == listen
    assert not any(map(client.heard, KINDS))


def test_one_client_leaving_does_not_end_anothers_subscription(rig, server_era):
    rig.configure(revision=server_era)
    leaver = rig.http(OLD)
    stayer = leaver.another()
    leaver.listen(RATES, TERMS)
    stayer.listen(RATES)
    leaver.request("resources/unsubscribe", {"uri": RATES})
    announce_until(stayer, lambda: updates(stayer) and updates(leaver))
    assert (set(updates(stayer)), set(updates(leaver))) == ({RATES}, {TERMS})


def test_a_cancelled_listen_frees_its_subscription(rig):
    client = rig.http(NEW)
    listen = client.listen(RATES)
    until(lambda: rig.events("resources/subscribe"))
    client.cancel(listen)
    assert until(lambda: rig.events("resources/unsubscribe"))[0]["params"]["uri"] == RATES


def test_a_cut_notification_stream_is_reopened(rig, server_era):
    rig.configure(over="http", revision=server_era)
    client = rig.stdio()
    client.listen(RATES, TERMS)
    announce_until(client, lambda: updates(client), [RATES])
    rig.disturb("hang-up")
    announce_until(client, lambda: TERMS in updates(client), [TERMS])


def test_subscriptions_outlive_a_restart_of_the_server(rig, server_era):
    rig.configure(revision=server_era)
    client = rig.stdio()
    client.listen(RATES)
    client.call("flaky_read")
    announce_until(client, lambda: updates(client))
    assert len(rig.events("boot")) == 2
