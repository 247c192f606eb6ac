"""Streams resume and tasks persist, in front of a server that offers neither."""

import json

import pytest
from clients import META, TAKES_TASKS
from rig import OLD, operation, until, words
from waiting import let_pass

TASKS = {META + "clientCapabilities": TAKES_TASKS}


def cut_after_first_progress(client, arguments):
    client.call("echo")
    stream = client.events(client.start("pay", arguments, meta={"progressToken": "p"}))
    event_id, message = next(stream)
    assert event_id and message["params"]["progress"] == 1
    stream.close()
    return event_id


def test_a_cut_stream_resumes_with_no_gap_and_no_repeat(rig):
    client = rig.http(OLD)
    event_id = cut_after_first_progress(client, {"ref": "a", "hold": 1})
    steps = []
    for _, message in client.events(client.resume(event_id)):
        if "result" in message:
            break
        steps.append(message["params"]["progress"])
    assert steps == [2, 3, 4] and words(message["result"]) == "paid a"
    assert rig.effects() == ["a"]


def test_session_and_stream_outlive_the_gateway(rig):
    client = rig.http(OLD)
    event_id = cut_after_first_progress(client, {"ref": "a", "hold": 0.5})
    rig.reaches("succeeded")
    client.kill()
    revived = rig.http(OLD, client.session)
    assert words(revived.finish(revived.resume(event_id))) == "paid a"
    assert words(revived.call("echo", {"text": "ok"})) == "ok"


def test_a_stream_whose_call_died_with_the_gateway_ends_as_unknown(rig):
    client = rig.http(OLD)
    event_id = cut_after_first_progress(client, {"ref": "a", "gate": "never"})
    client.kill()
    revived = rig.http(OLD, client.session)
    assert operation(revived.finish(revived.resume(event_id)))["state"] == "unknown"


def test_long_work_becomes_a_task_that_outlives_the_gateway(rig):
    rig.configure(top='answer_within = "1s"')
    client = rig.http()
    task = client.call("pay", {"ref": "a", "hold": 2}, meta=TASKS)
    assert task["resultType"] == "task"
    query = {"taskId": task["taskId"], "_meta": TASKS}
    until(lambda: client.request("tasks/get", query)["status"] == "completed")
    client.kill()
    assert words(rig.http().request("tasks/get", query)["result"]) == "paid a"


def rest_of(client, event_id):
    """The progress steps and the result that follow a cursor."""
    *progress, answer = [message for _, message in client.events(client.resume(event_id))]
    return [message["params"]["progress"] for message in progress], answer["result"]


def refused(exchange):
    response = exchange.response()
    return 400 <= response.status < 500 and json.loads(response.read())["error"]["message"]


def test_a_quick_call_with_no_events_is_plain_json(rig):
    client = rig.http(OLD)
    kinds = set()
    for _ in range(10):  # A busy machine may make any one call slow.
        exchange = client.start("echo")
        client.finish(exchange)
        kinds.add(exchange.response().getheader("Content-Type").partition(";")[0])
    assert "application/json" in kinds


def test_a_slow_silent_call_opens_a_stream_that_can_be_resumed(rig):
    client = rig.http(OLD)
    exchange = client.start("pay", {"ref": "a", "gate": "go"})
    opening = next(frame for frame in exchange.frames() if "id" in frame)
    assert not opening.get("data")
    exchange.drop()
    rig.mark("go")
    assert words(client.finish(client.resume(opening["id"]))) == "paid a"
    assert rig.effects() == ["a"] and not rig.events("cancel")


def test_a_client_before_2025_11_25_gets_no_empty_event(rig):
    exchange = rig.http("2025-06-18").start("pay", {"ref": "a"}, meta={"progressToken": 1})
    events = [frame for frame in exchange.frames() if "id" in frame or "data" in frame]
    assert len(events) == 5 and all(frame.get("data") for frame in events)


def test_a_cursor_replays_only_its_own_stream(rig):
    client = rig.http(OLD)
    cursors = {ref: cut_after_first_progress(client, {"ref": ref, "gate": "go"}) for ref in "ab"}
    rig.mark("go")
    for ref, cursor in cursors.items():
        steps, result = rest_of(client, cursor)
        assert (steps, words(result)) == ([2, 3, 4], f"paid {ref}")


def test_a_running_stream_can_be_resumed_on_another_node(rig):
    client = rig.http(OLD)
    cursor = cut_after_first_progress(client, {"ref": "a", "gate": "go"})
    other = rig.http(OLD, client.session)
    resumed = other.resume(cursor)
    assert resumed.response().status == 200
    rig.mark("go")
    assert words(other.finish(resumed)) == "paid a"
    assert other.steps() == [2, 3, 4]


def test_a_foreign_or_invented_cursor_is_refused(rig):
    client = rig.http(OLD)
    cursor = cut_after_first_progress(client, {"ref": "private", "gate": "go"})
    rig.mark("go")
    stranger = client.another()
    assert refused(stranger.resume(cursor))
    assert refused(client.resume("no-such-event"))


def test_an_expired_cursor_is_refused(rig):
    rig.configure(top='stream_retention = "1s"')
    client = rig.http(OLD)
    stream = list(client.events(client.start("pay", {"ref": "a"}, meta={"progressToken": 1})))
    let_pass(1)
    assert until(lambda: refused(client.resume(stream[0][0])))


@pytest.mark.parametrize("bound", ["max_stream_events = 10", 'max_stream_size = "10KiB"'])
def test_a_full_stream_drops_progress_and_keeps_the_answer(rig, bound):
    rig.configure(top=bound)
    client = rig.http(OLD)
    cursor = cut_after_first_progress(client, {"ref": "a", "gate": "go", "steps": 200, "pad": 1000})
    rig.mark("go")
    rig.reaches("succeeded")
    steps, result = rest_of(client, cursor)
    assert words(result) == "paid a"
    assert len(steps) < 100 and steps == sorted(set(steps))


def test_a_stream_is_not_buffered_or_cut_by_a_reverse_proxy(rig, era):
    exchange = rig.http(era).start("pay", {"ref": "a", "gate": "never"}, meta={"progressToken": 1})
    assert exchange.response().getheader("X-Accel-Buffering") == "no"
    assert "" in next(exchange.frames()), "the stream must open with a comment"


def test_a_silent_stream_carries_keep_alive_comments(rig):
    exchange = rig.http(OLD).open("GET", "/mcp")
    exchange.wire.settimeout(60)  # The idle limit of common proxies.
    comments = (frame for frame in exchange.frames() if "" in frame)
    assert next(comments) and next(comments)


def test_a_reader_that_stalls_holds_nobody_up_and_still_gets_its_answer(rig, era):
    client = rig.http(era)
    flood = {"ref": "a", "steps": 2000, "pad": 10_000}
    stalled = client.start("pay", flood, meta={"progressToken": 1})
    until(lambda: rig.events("done"))
    assert words(client.another().call("pay", {"ref": "b"})) == "paid b"
    assert words(client.finish(stalled)) == "paid a"
    assert client.steps() == sorted(set(client.steps()))
