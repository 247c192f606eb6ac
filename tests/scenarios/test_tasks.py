"""Any slow tool becomes a task, in either form, and a server's own tasks are followed."""

import pytest
from clients import ASKABLE, META, REPLIES, TAKES_TASKS
from rig import NEW, OLD, operation, until, words

HELD = {"ref": "a", "gate": "go"}
SOON = 'answer_within = "0.5s"'
CAPABILITIES = {OLD: ASKABLE, NEW: ASKABLE | TAKES_TASKS}


def taker(rig, era):
    return rig.stdio(era, capabilities=CAPABILITIES[era])


def start_task(client, tool, arguments, **more):
    params = {"name": tool, "arguments": arguments, **more}
    if client.era == OLD:
        return client.request("tools/call", {**params, "task": {}})["task"]["taskId"]
    handle = client.request("tools/call", params)
    assert handle["resultType"] == "task"
    return handle["taskId"]


def get(client, task):
    return client.request("tasks/get", {"taskId": task})


def reaches(client, task, *statuses):
    until(lambda: get(client, task)["status"] in statuses)
    return get(client, task)


def result_of(client, task):
    if client.era == OLD:
        return client.request("tasks/result", {"taskId": task})
    return reaches(client, task, "completed")["result"]


def test_tasks_are_offered_in_front_of_a_server_that_has_none(rig):
    old, new = taker(rig, OLD), taker(rig, NEW)
    assert old.introduction()["capabilities"]["tasks"]["requests"]["tools"]["call"] == {}
    assert "execution" not in old.tools()["pay"]
    declaring = rig.stdio(OLD, capabilities={"tasks": {}})
    assert declaring.tools()["pay"]["execution"]["taskSupport"] == "optional"
    assert META + "tasks" in new.introduction()["capabilities"]["extensions"]


def test_a_task_is_its_operation_and_can_be_polled_on_any_node(rig, era):
    rig.configure(top=SOON)
    task = start_task(taker(rig, era), "pay", HELD)
    other = taker(rig, era)
    assert get(other, task)["status"] == "working"
    assert rig.reaches("running")["id"] == task
    rig.mark("go")
    result = result_of(other, task)
    assert words(result) == "paid a" and operation(result)["id"] == task
    if era == OLD:
        assert result["_meta"][META + "related-task"] == {"taskId": task}
    assert rig.effects() == ["a"]


def test_a_quick_call_stays_a_plain_result(rig):
    assert taker(rig, NEW).call("pay", {"ref": "a"})["resultType"] == "complete"


def test_one_key_is_one_task(rig, era):
    rig.configure(top=SOON)
    client = taker(rig, era)
    first, again = (start_task(client, "pay", HELD, _meta={"onceward/key": "k"}) for _ in range(2))
    assert first == again and until(rig.effects) == ["a"]


def test_each_form_reports_errors_in_its_own_way(rig, era):
    rig.configure(top=SOON)
    client = taker(rig, era)
    declined, broken = (
        start_task(client, "pay", {**HELD, "fault": fault}) for fault in ["error", "rpc_error"]
    )
    rig.mark("go")
    assert result_of(client, declined)["isError"]
    assert get(client, declined)["status"] == ("failed" if era == OLD else "completed")
    ended = reaches(client, broken, "failed")
    error = client.error("tasks/result", {"taskId": broken}) if era == OLD else ended["error"]
    assert error["code"] == -32050


def test_a_task_can_be_cancelled_from_another_node(rig, era):
    rig.configure(top=SOON)
    task = start_task(taker(rig, era), "pay", HELD)
    until(rig.effects)
    other = taker(rig, era)
    other.request("tasks/cancel", {"taskId": task})
    until(lambda: rig.events("cancel"))
    reaches(other, task, "cancelled")
    assert rig.reaches("unknown")["id"] == task


def test_a_task_whose_node_died_ends_and_says_that_its_outcome_is_unknown(rig, era):
    rig.configure(top=SOON)
    client = taker(rig, era)
    task = start_task(client, "pay", HELD)
    until(rig.effects)
    client.kill()
    assert operation(result_of(taker(rig, era), task))["code"] == "OUTCOME_UNKNOWN"
    assert rig.effects() == ["a"]


def test_a_task_outlives_the_connection_that_started_it(rig):
    client = rig.http(OLD)
    task = start_task(client, "peek", HELD)
    until(rig.effects)
    client.end_session()
    rig.mark("go")
    assert words(result_of(client.another(), task)) == "paid a"


def test_old_tasks_are_listed_and_a_finished_one_cannot_be_cancelled(rig):
    client = taker(rig, OLD)
    task = start_task(client, "pay", {"ref": "a"})
    result_of(client, task)
    assert [entry["taskId"] for entry in client.listing("tasks/list", "tasks")] == [task]
    assert client.error("tasks/cancel", {"taskId": task})["code"] == -32602


def test_an_unknown_task_is_an_error(rig, era):
    client = taker(rig, era)
    for method in ["tasks/get", "tasks/cancel"]:
        assert client.error(method, {"taskId": "no-such-task"})["code"] == -32602


def test_task_methods_need_the_extension(rig):
    error = rig.stdio(NEW).error("tasks/get", {"taskId": "any"})
    assert error["code"] == -32021
    assert error["data"]["requiredCapabilities"] == TAKES_TASKS


@pytest.mark.parametrize("tool", ["ask", "job"])
def test_a_tasks_question_can_be_answered_on_another_node(rig, tool):
    rig.configure(top=SOON, flags=["--tasks"], revision=NEW if tool == "job" else OLD)
    task = start_task(taker(rig, NEW), tool, {"ref": "a", "before_gate": "go", "ask": True})
    rig.mark("go")
    other = taker(rig, NEW)
    (key,) = reaches(other, task, "input_required")["inputRequests"]
    answers = {key: REPLIES["elicitation/create"]}
    other.request("tasks/update", {"taskId": task, "inputResponses": answers})
    assert not result_of(other, task).get("isError") and rig.effects() == ["a"]


@pytest.mark.postgres  # Where the task's run takes a round trip to hear of the response.
def test_a_task_never_shows_a_question_that_was_answered(rig):
    rig.configure(top='answer_within = "20ms"')
    client = taker(rig, NEW)
    for ref in map(str, range(30)):
        task = start_task(client, "ask", {"ref": ref, "before_gate": ref})
        rig.mark(ref)
        (key,) = reaches(client, task, "input_required")["inputRequests"]
        answers = {key: REPLIES["elicitation/create"]}
        client.request("tasks/update", {"taskId": task, "inputResponses": answers})
        assert client.request("tasks/get", {"taskId": task})["status"] in ("working", "completed")


def test_an_old_task_asks_while_its_caller_waits_for_the_result(rig):
    client = taker(rig, OLD)
    task = start_task(client, "ask", {"ref": "a"})
    assert "Ada" in words(result_of(client, task))
    assert client.heard("elicitation/create")[0]["_meta"][META + "related-task"] == {"taskId": task}


def test_a_servers_task_is_followed_for_a_client_that_takes_none(rig):
    rig.configure(flags=["--tasks"])
    assert words(rig.stdio(NEW).call("job", {"ref": "a", "hold": 0.2})) == "paid a"
    rig.configure(flags=["--tasks"], revision=NEW)
    assert words(rig.stdio(OLD).call("job", {"ref": "b", "hold": 0.2})) == "paid b"
    assert len(rig.events("task")) == 2


def test_a_servers_task_is_picked_up_again_after_a_restart(rig, era, server_era):
    rig.configure(top=SOON, flags=["--tasks"], over="http", revision=server_era)
    client = taker(rig, era)
    task = start_task(client, "job", HELD)
    until(lambda: rig.events("tasks/get", "tasks/result"))
    client.kill()
    rig.mark("go")
    assert words(result_of(taker(rig, era), task)) == "paid a"
    assert len(rig.calls("job")) == 1


def test_cancelling_a_task_cancels_the_servers_own(rig, era, server_era):
    rig.configure(top=SOON, flags=["--tasks"], revision=server_era)
    client = taker(rig, era)
    task = start_task(client, "job", HELD)
    until(lambda: rig.events("tasks/get", "tasks/result"))
    client.request("tasks/cancel", {"taskId": task})
    (cancel,) = until(lambda: rig.events("tasks/cancel"))
    assert cancel["params"]["taskId"] == rig.events("task")[0]["task"]
