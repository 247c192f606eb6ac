"""SIGHUP reloads the configuration. No call is dropped, and a bad file changes nothing."""

import itertools
import os
import pty
import re
import signal
import socket
import ssl
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from callers import STATIC, Bearer, certify, grant
from clients import TIMED_OUT
from packeting import get, packet, post
from planning import step, write
from rig import NEW, OLD, ONCEWARD, alive, code, free_port, listening, operation, until, words
from turns import one_by_one, reasons, start_running, start_waiting, timeline
from waiting import PATIENCE, let_pass

PAY = "[servers.bank.tools.pay]\n"
CHANGED, UPDATED = "notifications/tools/list_changed", "notifications/resources/updated"


def verdicts(rig):
    return re.findall(r"onceward: ((?:Reloaded|Not reloaded).*)", rig.stderr())


def hang_up(rig, process):
    """Gives what the gateway says of the reload."""
    before = len(verdicts(rig))
    process.send_signal(signal.SIGHUP)
    return until(lambda: verdicts(rig)[before:])[0]


def reload(rig, client, *args, **more):
    rig.configure(*args, **more)
    return hang_up(rig, client.process)


def pids(rig):
    """The process in which each payment took effect."""
    return {event["ref"]: event["pid"] for event in rig.events("effect")}


def pay(client, ref, tool="pay", **more):
    """The code of a refusal, or None."""
    return code(client.call(tool, {"ref": ref, **more}))


def test_rules_apply_to_the_next_call_and_a_bad_file_changes_nothing(rig, era):
    locks = f'{PAY}locks = "account:{{{{ args.ref }}}}"\n'
    rig.configure(locks)
    client = rig.stdio(era, ("wrap", "--config", "onceward.toml", "--name", "bank"))
    client.listen()
    assert pay(client, "a") is None
    assert reload(rig, client, locks) == "Reloaded: no setting changed"
    assert "pay" in client.tools() and not client.heard(CHANGED)

    rules = 'deny = "pay"\n[servers.bank.tools.bill]\ndeadline = "200ms"\n'
    said = reload(rig, client, rules, top='operation_tool = false\nmax_message = "1MB"')
    assert said == (
        "Reloaded: changed operation_tool; changed server bank (deny, tools.pay, tools.bill)"
    )
    assert "only a restart can change: max_message\n" in rig.stderr()
    assert not {"pay", "onceward_operation"} & client.tools().keys() and client.heard(CHANGED)
    assert pay(client, "slow", "bill", before_gate="never") == "OUTCOME_UNKNOWN"

    assert "nearest valid name here is `deadline`" in reload(rig, client, "dedline = 1")
    (rig.home / "loop").symlink_to("loop")
    assert reload(rig, client, 'cwd = "loop"').startswith("Not reloaded")
    rig.config.unlink()
    assert "onceward.toml is missing" in hang_up(rig, client.process)
    assert pay(client, "b") == "DENIED"
    assert rig.effects() == ["a"] and len(rig.events("boot")) == 1


@pytest.mark.parametrize(
    ("change", "waiter_moves"),
    [({"server": 'env = { WITNESS = "2" }\n'}, True), ({"flags": ["--page", "5"]}, False)],
    ids=["same-set-up", "another-set-up"],
)
def test_a_restart_lets_the_old_process_finish_and_keeps_the_order(rig, change, waiter_moves):
    client, lock = rig.stdio(), {"onceward/locks": ["books"]}
    client.listen("bank://rates")
    first = start_running(rig, client, "pay", {"ref": "a", "gate": "go"}, meta=lock)
    second = start_waiting(client, "pay", {"ref": "b"}, meta=lock)
    assert "restarted server bank" in reload(rig, client, **change)
    third = start_waiting(client, "pay", {"ref": "c"}, meta=lock)
    until(lambda: client.call("announce", {"uris": ["bank://rates"]}) and client.heard(UPDATED))
    let_pass(1)  # Longer than an idle process would linger.
    rig.mark("go")
    assert [code(client.finish(call)) for call in (first, second, third)] == [None] * 3
    assert timeline(rig) == one_by_one("a", "b", "c")
    old, waiter, new = pids(rig).values()
    assert old != new and waiter == (new if waiter_moves else old)
    until(lambda: rig.servers_alive() == [new])


def test_servers_come_and_go_while_a_session_stays(rig):
    client = rig.http(OLD)
    client.listen()
    assert pay(client, "a") is None
    shop = rig.table("shop") + "max_running = 1\n"
    assert reload(rig, client, shop) == "Reloaded: added server shop"
    until(lambda: client.heard(CHANGED))
    assert "pay" in client.another(path="/servers/shop/mcp").tools()
    assert post(client.port, packet({"ref": "b"}), "/v1/shop/pay").status == 200
    replica = rig.http(OLD, client.session)
    assert replica.request("ping") == {}

    running = start_running(rig, client, "shop__pay", {"ref": "c", "gate": "go"})
    waiting = start_waiting(client, "shop__pay", {"ref": "d"})
    assert reload(rig, client) == "Reloaded: removed server shop"
    assert "was removed from the configuration" in words(client.finish(waiting))
    assert "shop__pay" not in client.tools()
    paths = ["/v1/shop/pay", "/servers/shop/mcp"]
    assert [post(client.port, packet({"ref": "e"}), path).status for path in paths] == [404, 404]
    rig.mark("go")
    assert words(client.finish(running)) == "paid c"
    until(lambda: rig.servers_alive() == [pids(rig)["a"]])
    assert rig.effects() == ["a", "b", "c"]


def test_a_list_waits_for_a_server_that_is_restarting(rig):
    rig.configure(rig.table("shop"))
    client = rig.stdio()
    names = client.tools().keys()
    reload(rig, client, rig.table("shop", "--start-gate", "up"))
    until(lambda: client.heard("notifications/prompts/list_changed"))
    listing = client.send(client.message("tools/list", {}))
    calling = client.start("shop__pay", {"ref": "a"})
    until(lambda: len(rig.events("boot")) == 3)
    reload(rig, client, rig.table("shop"))
    rig.mark("up")
    assert {tool["name"] for tool in client.finish(listing)["tools"]} == names
    assert code(client.finish(calling)) is None and rig.effects() == ["a"]
    until(lambda: len(rig.servers_alive()) == 2)


def test_a_retry_finds_its_call_although_the_server_is_set_up_differently(rig):
    client, slow = rig.stdio(), {"ref": "slow", "gate": "go"}
    assert pay(client, "lost", fault="die_after") == "OUTCOME_UNKNOWN"
    assert pay(client, "twice") is None
    client.call("pay", {"ref": "keyed"}, key="k")
    client.cancel(start_running(rig, client, "pay", slow), TIMED_OUT)
    for page in "56":
        reload(rig, client, flags=["--page", page])
    retry = client.start("pay", slow)
    assert pay(client, "lost", fault="die_after") == "OUTCOME_UNKNOWN"
    assert words(client.call("pay", {"ref": "keyed"}, key="k")) == "paid keyed"
    assert code(client.call("pay", {"ref": "other"}, key="k")) == "KEY_REUSED"
    rig.mark("go")
    assert operation(client.finish(retry))["replayed"]
    assert pay(client, "twice") is None
    assert rig.effects() == ["lost", "twice", "keyed", "slow", "twice"]
    until(lambda: rig.servers_alive() == [pids(rig)["twice"]])
    reload(rig, client, top='repeat_window = "1ms"', flags=["--page", "6"])
    assert code(client.call("pay", {"ref": "keyed"}, key="k")) == "KEY_REUSED"


def test_a_further_round_goes_to_the_process_that_asked(rig):
    rig.configure(revision=NEW)
    client = rig.stdio(NEW, capabilities={"elicitation": {}})
    call = {"name": "ask", "arguments": {"ref": "a"}}
    asked = client.request("tools/call", call)
    reload(rig, client, "approve = true", flags=["--page", "5"], revision=NEW)
    let_pass(1)  # Longer than an idle process would linger.
    assert not client.request("tools/call", call | client.next_round(asked)).get("isError")
    assert pids(rig) == {"a": rig.events("boot")[0]["pid"]}
    until(lambda: not alive(pids(rig)["a"]))


def test_a_waiting_call_is_under_the_new_rules(rig):
    rules = f'max_running = 1\n{PAY}locks = "books"\napprove = "has(args.big)"\n'
    rig.configure(rules)
    client = rig.stdio()
    running = start_running(rig, client, "pay", {"ref": "a", "gate": "go"})
    queued = start_waiting(client, "pay", {"ref": "b", "bad": 1})
    asking = start_waiting(client, "pay", {"ref": "c", "bad": 1, "big": 1})
    kept = [start_waiting(client, "pay", {"ref": "d", "big": 1})]
    kept += [start_waiting(client, "pay", {"ref": "e"})]
    rules = rules.replace('"has(args.big)"', 'true\ndeny = "has(args.bad)"')
    reload(rig, client, f'env = {{ WITNESS = "2" }}\n{rules}')
    assert [code(client.finish(call)) for call in (queued, asking)] == ["DENIED"] * 2
    rig.mark("go")
    assert code(client.finish(running)) is None
    until(lambda: "approve" in reasons(client, "e")[-1])
    assert rig.effects() == ["a"]
    until(lambda: not alive(pids(rig)["a"]))
    for ref, call in zip("de", kept, strict=True):
        assert rig.cli("approve", reasons(client, ref)[-1][-36:]).returncode == 0
        assert code(client.finish(call)) is None
    assert rig.effects() == ["a", "d", "e"]


def test_bounds_and_rates_keep_their_counts(rig):
    client = rig.stdio()
    calls = [start_running(rig, client, "pay", {"ref": ref, "gate": ref}) for ref in "ab"]
    reload(rig, client, f'env = {{ WITNESS = "2" }}\n{PAY}max_running = 1')
    calls += [start_waiting(client, "pay", {"ref": ref, "gate": "go"}) for ref in "cd"]
    rig.mark("a")
    client.finish(calls.pop(0))
    assert pay(client, "other", "bill") is None and rig.effects() == ["a", "b", "other"]
    reload(rig, client, f"{PAY}max_running = 2")
    until(lambda: rig.effects("c"))
    assert pay(client, "another", "bill") is None and not rig.effects("d")
    rig.mark("b")
    rig.mark("go")
    assert [code(client.finish(call)) for call in calls] == [None] * 3

    refs = map(str, itertools.count())

    def passes():
        return [pay(client, next(refs)) for _ in range(4)].count(None)

    for setting in ("rate", "caller_rate"):
        for rate, env, expected in [(2, 1, 2), (2, 2, 0), (3, 2, 1), (1, 2, 0)]:
            reload(rig, client, f'env = {{ WITNESS = "{env}" }}\n{setting} = "{rate}/h"')
            assert passes() == expected


def test_every_way_in_sees_new_callers_and_a_lost_auth_table_opens_nothing(rig):
    ann = grant(rig, "ann")
    (rig.home / "tokens.json").rename(rig.home / "first.json")
    bob = grant(rig, "bob")
    rig.configure(top=STATIC.replace("tokens.json", "first.json"))
    gateway = process, port = rig.gateway("serve")

    def statuses(token):
        headers = {"Authorization": f"Bearer {token}"}
        answers = [post(port, packet({"text": ""}), "/v1/bank/echo", headers)]
        answers += [get(port, "/console/api/calls", headers), Bearer(gateway, token).knock()]
        return {answer.status for answer in answers}

    assert (statuses(ann), statuses(bob)) == ({200}, {401})
    rig.configure(top=STATIC)
    assert hang_up(rig, process) == "Reloaded: changed auth"
    assert (statuses(ann), statuses(bob)) == ({401}, {200})
    rig.configure('deny = "echo"', top=STATIC.replace("tokens.json", "onceward.toml"))
    assert hang_up(rig, process).startswith("Not reloaded") and statuses(bob) == {200}
    rig.configure('deny = "echo"')
    hang_up(rig, process)
    assert "only a restart can change: auth" in rig.stderr()
    assert (statuses(ann), statuses(bob)) == ({401}, {200, 403})


def test_a_renewed_certificate_is_served_and_a_broken_one_is_not(rig):
    def greet(trusting):
        plain = socket.create_connection(("127.0.0.1", port), PATIENCE)
        trusting.set_alpn_protocols(["http/1.1"])
        return trusting.wrap_socket(plain, server_hostname="127.0.0.1")

    old = certify(rig.home)
    rig.configure(top='[tls]\ncertificate = "chain.pem"\nkey = "key.pem"')
    process, port = rig.gateway("serve")
    with greet(old) as earlier:
        new = certify(rig.home)
        hang_up(rig, process)
        earlier.sendall(b"GET /healthz HTTP/1.1\r\nHost: localhost\r\n\r\n")
        assert earlier.recv(100).startswith(b"HTTP/1.1 200")
    with pytest.raises(ssl.SSLCertVerificationError):
        greet(old)
    (rig.home / "other.pem").replace(rig.home / "key.pem")
    assert "not the key of this certificate" in hang_up(rig, process)
    with greet(new) as later:
        assert later.selected_alpn_protocol() == "http/1.1"


def test_a_run_finishes_the_plan_that_it_began_and_the_next_takes_the_new_file(rig):
    served = '[plans.rent]\nfile = "plan.json"\n'
    write(rig, step("a", gate="go"), step("b"))
    client = rig.stdio()
    assert reload(rig, client, served) == "Reloaded: added the plans"
    running = client.start("rent")
    until(lambda: rig.effects("a"))
    write(rig, step("c"))
    assert "changed the plans" in reload(rig, client, served, flags=["--page", "5"])
    rig.mark("go")
    assert not client.finish(running).get("isError")
    write(rig, step("d"))
    assert hang_up(rig, client.process) == "Reloaded: changed the plans"
    assert not client.call("rent").get("isError")
    write(rig, {"id": "broken"})
    assert "plan.json" in reload(rig, client, f'deny = "pay"\n{served}')
    assert not client.call("rent").get("isError")
    assert rig.effects() == ["a", "b", "d", "d"]
    until(lambda: rig.servers_alive() == [pids(rig)["d"]])


def test_under_load_every_call_takes_effect_once_and_no_process_is_left(rig):
    rules = f'max_running = 3\n{PAY}locks = "{{{{ args.lock }}}}"\n'
    rig.configure(rules)
    first, done = rig.http(OLD), threading.Event()

    def work(number):
        client, refs = first.another((OLD, NEW)[number % 2]), []
        while not done.is_set():
            refs.append(ref := f"{number}-{len(refs)}")
            arguments = {"ref": ref, "lock": number % 4, "hold": 0.02}
            if number == 0:
                assert post(first.port, packet(arguments)).status == 200
            else:
                result = client.call("pay", arguments, key=ref if number % 3 else None)
                assert operation(result)["state"] == "succeeded", result
        return refs

    with ThreadPoolExecutor(6) as pool:
        workers = [pool.submit(work, number) for number in range(6)]
        try:
            for turn in range(12):
                seen = len(rig.effects())
                own = f'retries = {turn}\nenv = {{ WITNESS = "{turn // 2}" }}\n{rules}'
                shop = rig.table("shop") if turn % 2 else ""
                said = reload(rig, first, own + shop, flags=["--page", str(100 + turn // 3)])
                assert said.startswith("Reloaded")
                until(lambda seen=seen, turn=turn: len(rig.effects()) > seen + 8 * (turn % 2))
        finally:
            done.set()
    assert sorted(rig.effects()) == sorted(ref for worker in workers for ref in worker.result())
    running = set()
    for edge, ref in map(str.split, timeline(rig)):
        lock = int(ref.partition("-")[0]) % 4
        assert (lock in running) == (edge == "end") and len(running) <= 3
        running ^= {lock}
    assert len(set(pids(rig).values())) > 3
    first.tools()
    until(lambda: len(rig.servers_alive()) == 2)
    reload(rig, first)
    first.process.terminate()
    assert first.process.wait(PATIENCE) == 0 and not rig.servers_alive()
    assert "Internal error" not in rig.stderr()


def test_a_terminal_that_closes_stops_the_gateway_but_a_signal_alone_does_not(rig):
    terminal, its_end = pty.openpty()
    attach = "os.login_tty(os.dup(0)); os.dup2(err, 2); os.execv(*command)"
    prelude = "import os, sys; err, command = os.dup(2), (sys.argv[1], sys.argv[1:]); "
    port = free_port()
    serve = [*ONCEWARD, "serve", "--http", str(port)]
    process = rig.launch([sys.executable, "-c", prelude + attach, *serve], stdin=its_end)
    os.close(its_end)
    until(lambda: "Listening" in rig.stderr())
    hang_up(rig, process)
    let_pass(1.2)  # It would have stopped by now.
    assert listening(port) and post(port, packet({"ref": "a"})).status == 200
    os.close(terminal)
    assert process.wait(PATIENCE) == 0 and not rig.servers_alive()
