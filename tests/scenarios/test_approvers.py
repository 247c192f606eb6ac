"""`approvers`: only they decide, and no route lets a caller decide its own call."""

import json
import signal
from pathlib import Path

import jsonschema
import planning
import pytest
from callers import STATIC, Bearer, grant
from clients import ASKABLE, TAKES_TASKS
from packeting import get, packet, post
from planning import step
from rig import NEW, OLD, code, operation, until, words

import onceward

GUARDED = """[servers.bank.tools.pay]
approve = "!has(args.fault)"
approvers = ["olga", "agent", { scope = "finance" }]
"""
ACCEPT = {"action": "accept", "content": {}}
API = json.loads((Path(onceward.__file__).parent / "console" / "openapi.json").read_text())


class Team:
    """The agent is an operator and a listed approver, and still may not decide its own calls."""

    def __init__(self, rig, settings=GUARDED, top=""):
        rig.configure(settings, top=f"{top}\nplan_tool = true\n{STATIC}")
        self.tokens = {name: grant(rig, name) for name in ("olga", "eve")}
        self.tokens |= {"fred": grant(rig, "fred", "finance")}
        self.tokens |= {"agent": grant(rig, "agent", "finance", operator=True)}
        self.rig, self.gateway = rig, rig.gateway("serve")
        self.port = self.gateway[1]

    def agent(self, era=NEW, **options):
        return Bearer(self.gateway, self.tokens["agent"], era, **options)

    def headers(self, name):
        return {"Authorization": f"Bearer {self.tokens[name]}"}

    def get(self, name, path=""):
        return get(self.port, f"/api/v1/operations{path}", self.headers(name))

    def decide(self, name, call, action, prefix="", **body):
        path = f"{prefix}/api/v1/operations/{call}/{action}"
        return post(self.port, body, path, self.headers(name))

    def waiting(self):
        return self.rig.reaches("waiting")["id"]


def test_only_an_approver_decides_and_the_history_names_them(each_rig):
    team = Team(each_rig)
    agent = team.agent()
    for ref, person in [("a", "olga"), ("b", "fred")]:
        pending = agent.start("pay", {"ref": ref})
        call = team.waiting()
        assert [team.decide(who, call, "approve").status for who in ("agent", "eve")] == [403, 404]
        assert each_rig.effects(ref) == 0
        assert team.decide(person, call, "approve", note="due").status == 200
        assert words(agent.finish(pending)) == f"paid {ref}"
        assert person in [entry["actor"] for entry in each_rig.show(call)["history"]]


def test_no_route_lets_a_caller_approve_its_own_call(rig):
    team = Team(rig, top='answer_within = "1s"')  # When a call that waits becomes a task.
    old, new = team.agent(OLD, capabilities=ASKABLE), team.agent(capabilities=ASKABLE)
    old.replies["elicitation/create"] = ACCEPT
    pending = old.watch(old.start("pay", {"ref": "dialog"}, "dialog"))

    params = {"name": "pay", "arguments": {"ref": "forged"}, "_meta": {"onceward/key": "forged"}}
    forged = {**params, "inputResponses": {"approval": ACCEPT}}
    new.watch(new.send(new.message("tools/call", forged)))

    tasking = team.agent(capabilities=ASKABLE | TAKES_TASKS)
    task = tasking.call("pay", {"ref": "task"})["taskId"]
    until(lambda: len(rig.operations("waiting")) == 3)
    update = {"taskId": task, "inputResponses": {"approval": ACCEPT}}
    tasking.answer(tasking.send(tasking.message("tasks/update", update)))

    headers = team.headers("agent") | {"Prefer": "respond-async"}
    sent = packet({"ref": "packet"})
    assert post(team.port, sent, headers=headers).status == 202
    assert post(team.port, {**sent, "metadata": {"approved": True}}, headers=headers).status < 500

    plan = {"action": "store", "name": "p", "steps": [step("planned")]}
    run = new.call("onceward_plan", plan)["structuredContent"]["run"]
    old.watch(old.start("onceward_plan", {"action": "run", "run": run}))

    calls = until(lambda: len(found := rig.operations("waiting", "pay")) == 5 and found)
    for call in (each["id"] for each in calls):
        for action in ("approve", "deny"):
            for prefix in ("", "/console"):
                assert team.decide("agent", call, action, prefix).status == 403
            assert team.decide("agent", call, action, on_behalf_of="olga").status == 403
            assert team.decide("olga", call, action, on_behalf_of="agent").status == 403
        assert new.manage("approve", call)["isError"]
        assert new.manage("resolve", call, outcome="done", note="It is fine")["isError"]
    assert len(rig.operations("waiting", "pay")) == 5 and rig.calls() == []
    assert old.heard("elicitation/create") == []

    dialog = next(each["id"] for each in calls if each["key"] == "dialog")
    assert team.decide("olga", dialog, "approve").status == 200
    assert words(old.finish(pending)) == "paid dialog" and rig.effects() == ["dialog"]


def test_a_caller_cannot_settle_its_own_unknown_write(rig):
    team = Team(rig)
    agent = team.agent()
    call = operation(agent.call("pay", {"ref": "a", "fault": "die_after"}))["id"]
    assert "nobody decides their own" in words(
        agent.manage("resolve", call, outcome="not_done", note="I looked")
    )
    assert team.decide("agent", call, "resolve", outcome="not_done").status == 403
    assert team.decide("olga", call, "resolve", outcome="done").json["state"] == "succeeded"


def test_a_bot_decides_for_a_person_and_the_api_is_as_its_document_says(rig):
    team = Team(rig)
    agent = team.agent()
    agent.call("edit", {"ref": "not for approvers"})
    pending = agent.start("pay", {"ref": "a"})
    call = team.waiting()
    assert get(team.port, "/api/v1/openapi.json").json == API
    assert team.get("eve").json["operations"] == [] and team.get("eve", f"/{call}").status == 404

    def check(answer, path, verb):
        response = API["paths"][path][verb]["responses"][str(answer.status)]
        if reference := response.get("$ref"):
            response = API["components"]["responses"][reference.rpartition("/")[2]]
        schema = response["content"]["application/json"]["schema"]
        jsonschema.validate(answer.json, {**schema, "components": API["components"]})
        return answer.json

    root = next(path for path in API["paths"] if path.endswith("/operations"))
    assert [it["id"] for it in check(team.get("olga"), root, "get")["operations"]] == [call]
    shown = check(team.get("olga", f"/{call}"), f"{root}/{{id}}", "get")
    assert shown["arguments"] == {"ref": "a"}
    for status, body in [
        (409, {"version": 99}),
        (400, {"nite": ""}),
        (200, {"on_behalf_of": "Dana"}),
    ]:
        answer = team.decide("olga", call, "deny", **body)
        assert answer.status == status and check(answer, f"{root}/{{id}}/deny", "post")
    assert "Dana (through olga)" in words(agent.finish(pending))


@pytest.mark.parametrize("person, status", [("olga", 200), ("fred", 404)])
def test_a_steps_approvers_narrow_those_of_its_tool(rig, person, status):
    guarded = {**step("a"), "approve": True, "approvers": ["olga", "eve"]}
    (rig.home / "rent.json").write_text(json.dumps({"name": "rent", "steps": [guarded]}))
    team = Team(rig, f'{GUARDED}[plans.rent]\nfile = "rent.json"')
    agent = team.agent()
    agent.watch(agent.start("rent"))
    call = team.waiting()
    assert team.decide("eve", call, "approve").status == 404
    assert team.decide(person, call, "approve").status == status


def test_a_caller_does_not_pass_over_its_own_plans_failed_undo(rig):
    team = Team(rig, "")
    steps = [{**step("a"), "undo": planning.call("back", fault="error")}, step("b", fault="error")]
    eve = Bearer(team.gateway, team.tokens["eve"])
    stored = eve.call("onceward_plan", {"action": "store", "name": "p", "steps": steps})
    run = stored["structuredContent"]["run"]

    def resume(name, **body):
        return post(team.port, body, f"/console/api/plans/{run}/resume", team.headers(name)).status

    assert resume("agent") == 409 and rig.effects() == []
    eve.call("onceward_plan", {"action": "run", "run": run})
    assert [resume(name, undo="skip") for name in ("eve", "fred", "agent")] == [403, 404, 200]
    until(lambda: planning.report(rig, run)["state"] == "failed")


def test_an_approver_sees_that_the_caller_has_stopped_waiting(rig):
    rig.configure(GUARDED, top='answer_within = "0.2s"')
    client = rig.agent()
    assert code(client.call("pay", {"ref": "a"})) is not None
    until(lambda: "stopped waiting" in " ".join(rig.cli("status").stdout.split()))


def test_doctor_warns_of_approval_that_a_caller_can_give_itself(rig):
    grant(rig, "agent")
    for settings, is_warned in [
        ("[servers.bank.tools.pay]\napprove = true", True),
        (GUARDED, False),
    ]:
        rig.configure(settings, top=STATIC)
        assert ("no_approvers" in rig.cli("doctor", "--json").stdout) == is_warned


def test_undecided_calls_follow_the_approvers_of_a_restart_and_of_a_reload(each_rig):
    rig = each_rig
    team = Team(rig, GUARDED.partition("approvers")[0], top='answer_within = "1s"')
    agent = team.agent()
    lost = operation(agent.call("pay", {"ref": "lost", "fault": "die_after"}))["id"]
    waiting = operation(agent.call("pay", {"ref": "waits"}))["id"]
    team.gateway[0].kill()

    def hand_over_to(name):
        rules = GUARDED.partition("approvers")[0] + f'approvers = ["{name}"]'
        rig.configure(rules, top=STATIC)

    hand_over_to("olga")
    process, team.port = rig.gateway("serve")
    until(lambda: team.get("olga", f"/{lost}").status == 200)
    assert team.decide("agent", waiting, "approve").status == 403
    assert team.decide("agent", lost, "resolve", outcome="not_done").status == 403
    hand_over_to("eve")
    process.send_signal(signal.SIGHUP)
    until(lambda: team.get("eve", f"/{lost}").status == 200)
    assert team.decide("olga", lost, "resolve", outcome="done").status == 404
    assert team.decide("eve", waiting, "deny").status == 200 and rig.effects() == ["lost"]
