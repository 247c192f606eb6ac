"""What the page says is so, and it does the newer jobs. In Chromium."""

import json
import shlex

import consoles
import pytest
from browsing import expect, press
from callers import STATIC, Bearer, grant
from clients import TIMED_OUT
from models import Say
from planning import call, kill_at_effect, plan, step, undoable, write
from rig import code, kill, operation, until, words
from turns import start_running, start_waiting
from waiting import let_pass

UNDO = '[servers.bank.tools.pay.undo]\ntool = "edit"\narguments = { ref = "undo {{ args.ref }}" }\n'
TICKET = {"onceward/conversation": "ticket 7/é?"}


@pytest.fixture
def visit(page):
    """Starts `onceward console` at the first visit, and gives the page's main part."""
    started = []

    def visit(rig, place="", *flags):
        if not started:
            started.append(consoles.start(rig, *flags))
            page.goto(started[0].link)
            expect(page.get_by_role("heading", name="Overview")).to_be_visible()
        page.goto(f"{started[0].address}#/{place}")
        return page.locator("main")

    return visit


def run_page(rig):
    return f"plans/{json.loads(rig.cli('plan', 'list', '--json').stdout.splitlines()[0])['id']}"


def test_a_conversation_is_undone_after_a_preview(each_rig, page, visit):
    rig = each_rig
    rig.configure(UNDO)
    client = rig.stdio()
    for tool, ref in [("pay", "a"), ("put", "no rule"), ("pay", "b"), ("peek", "a read")]:
        client.call(tool, {"ref": ref}, meta=TICKET)
    main = visit(rig, "conversations")
    page.get_by_role("link", name="ticket 7/é?").click()
    expect(page.locator("[data-key='What it changed'] tbody tr")).to_have_count(3)
    press(page, "Undo…")
    expect(page.get_by_role("dialog")).to_contain_text("Its tool has no `undo` rule")
    client.call("pay", {"ref": "c"}, meta=TICKET)
    press(page, "Undo 2 writes")
    expect(page.get_by_role("alert")).to_contain_text("changed since this preview")
    assert rig.events("end") == []
    press(page, "Go back")
    press(page, "Undo…")
    press(page, "Undo 3 writes")
    expect(page.get_by_role("heading", level=1)).to_have_text("undoSucceeded")
    assert [event["ref"] for event in rig.events("end")] == ["undo c", "undo b", "undo a"]
    page.go_back()
    expect(main.get_by_text("Undone", exact=True)).to_have_count(3)


def test_a_held_call_stands_beside_the_call_that_held_it(each_rig, page, visit):
    client = each_rig.agent()
    client.cancel(start_running(each_rig, client, "pay", {"ref": "rent", "gate": "go"}), TIMED_OUT)
    held = client.call("pay", {"ref": "May rent"})
    assert code(held) == "POSSIBLE_REPEAT"
    main = visit(each_rig, f"calls/{operation(held)['id']}")
    earlier = page.locator("[data-key='The earlier call that it was held for']")
    expect(earlier).to_contain_text('"ref": "rent"')
    earlier.get_by_role("link").click()
    expect(main).to_contain_text("A later call that was held for it")


def test_a_notifications_link_opens_the_queue_and_a_revoked_token_ends_it(each_rig, page, receiver):
    rig = each_rig
    rules = 'approve = true\napprovers = "olga"\nbudget = { limit = 2, per = "1d" }\n'
    hook = receiver.settings('format = "slack"')
    rig.configure(f"[servers.bank.tools.pay]\n{rules}{hook}", top=STATIC)
    olga, root = grant(rig, "olga"), grant(rig, "root", operator=True)
    agent = Bearer(rig.gateway("serve"), grant(rig, "agent"))
    first = agent.start("pay", {"ref": "Иван", "letter": 'Dear "Ada",\n"amount": 1'})
    link = until(lambda: receiver.taken)[0]["text"].partition("<")[2].partition("|")[0]
    second = agent.start("pay", {"ref": "second"})
    page.goto(link)
    page.get_by_label("Token").fill(olga)
    press(page, "Open the console")
    cards = page.get_by_role("article")
    expect(cards).to_have_count(2)
    expect(cards.first).to_contain_text('"ref": "Иван"')
    assert cards.first.locator(".lines").inner_text() == 'Dear "Ada",\n"amount": 1'
    cards.first.get_by_role("button", name="Approve").click()
    press(page, "Approve and run")
    assert words(agent.finish(first)) == "paid Иван"
    expect(cards.first).to_contain_text("Succeeded")
    press(page, "Deny")
    rig.cli("token", "revoke", "olga")
    expect(page.get_by_role("dialog")).to_have_count(0)
    page.get_by_label("Token").fill(root)
    press(page, "Open the console")
    page.get_by_role("link", name="Budgets").click()
    expect(page.locator("tbody tr")).to_contain_text("2 of 2")
    second.close()


def test_a_killed_run_needs_a_person_who_resumes_or_cancels_it(each_rig, page, visit):
    rig = each_rig
    for key, button, ending in [("one", "Resume", "Succeeded"), ("two", "Cancel run", "Cancelled")]:
        steps = undoable(f"{key}-a"), step(f"{key}-b", gate="never"), step(f"{key}-c")
        kill_at_effect(rig, plan(rig, *steps, key=key), f"{key}-b")
        main = visit(rig)
        expect(page.get_by_role("article").last).to_contain_text("Interrupted")
        assert "interrupted" in rig.cli("plan", "list").stdout
        rig.cli("resolve", rig.reaches("unknown")["id"], "--done")
        page.get_by_role("article").last.get_by_role("link", name="check").click()
        press(page, button)
        press(page, f"{button} now")
        expect(page.get_by_role("heading", level=1)).to_contain_text(ending)
    expect(main).to_contain_text("Not run")
    assert rig.effects() == ["one-a", "one-b", "one-c", "two-a", "two-b", "undo-two-a"]


def test_a_lost_undo_is_unknown_until_it_is_settled_and_then_the_banner_changes(rig, page, visit):
    first = {**step("a"), "undo": call("back", fault="die_after")}
    assert rig.cli(*plan(rig, first, step("b", fault="error"))).returncode == 3
    main = visit(rig, run_page(rig))
    expect(main).to_contain_text("Undo unknown")
    expect(main).to_contain_text("may or may not have happened")
    rig.cli("resolve", rig.reaches("unknown")["id"], "--done")
    expect(main).to_contain_text("has been settled, so it can go on")
    assert "may or may not" not in main.inner_text() + rig.cli("plan", "show", "run-1").stdout


def test_a_paused_agent_needs_a_person_and_its_banner_follows_the_write(rig, agent, page, visit):
    agent.model.script = [Say([("pay", {"ref": "rent", "fault": "die_after"})])]
    assert agent.run().returncode == 3
    main = visit(rig)
    card = page.get_by_role("article").filter(has_text="An agent's run is paused")
    card.get_by_role("link", name="Pay the bills").click()
    expect(main.locator(".notice")).to_contain_text("may or may not have happened")
    rig.cli("resolve", rig.reaches("unknown")["id"], "--done")
    expect(main.locator(".notice")).to_contain_text("has been settled, so it can go on")
    assert "may or may not" not in main.inner_text() + agent.cli("agent", "show", "k").stdout


def test_the_cause_is_marked_a_copied_command_works_and_both_undos_are_shown(rig, page, visit):
    first = {**step("a"), "undo": call("back", fault="refuse", says="No"), "expect": "false"}
    assert rig.cli(*plan(rig, first, step("b"))).returncode == 3
    main = visit(rig, run_page(rig), "--ledger", rig.ledger)
    expect(page.locator("tbody tr").first).to_contain_text("the cause")
    expect(page.locator(".lane .end [data-tone]").first).to_have_attribute("data-tone", "bad")
    copied = main.locator(".notice code").first.inner_text()
    rig.env["ONCEWARD_LEDGER"] = ""
    rig.cli(*shlex.split(copied)[1:])
    assert rig.effects() == ["a", "back"]
    expect(page.locator("a.lane", has_text="a undo")).to_have_count(2)


def test_a_served_plans_own_call_links_to_its_run_and_cannot_be_settled(rig, page, visit):
    rig.configure(f'[plans.rent]\nfile = "{write(rig, step("a", fault="die_after"))}"')
    client = rig.stdio()
    client.start("rent")
    rig.reaches("unknown")
    client.kill()
    main = visit(rig, f"calls/{rig.reaches('unknown', 'rent')['id']}")
    expect(main.get_by_role("link", name="Go to the run")).to_be_visible()
    expect(main.get_by_role("button")).to_have_count(0)
    visit(rig)
    expect(page.get_by_role("button", name="It happened")).to_have_count(1)


def test_a_remote_server_that_has_stopped_is_down_and_needs_a_person(rig, page, visit):
    rig.configure("retries = 0", over="http")
    client = rig.stdio()
    client.call("pay", {"ref": "a"})
    kill(rig.events("serving")[0]["pid"])
    until(lambda: code(client.call("echo")) == "SERVER_UNAVAILABLE")
    assert {code(client.call("pay", {"ref": ref})) for ref in "bcd"} == {"SERVER_UNAVAILABLE"}
    main = visit(rig, "servers")
    expect(main.locator(".standings")).to_contain_text("Down")
    expect(main).to_contain_text("4 could not reach their server")
    visit(rig)
    expect(page.get_by_role("article")).to_contain_text("A server stays down")
    assert "bank: down" in rig.cli("status").stdout


def test_a_search_finds_what_a_person_means_and_is_kept(each_rig, page, visit):
    client = each_rig.stdio()
    client.call("pay", {"ref": "Москва", "note": "for May"})
    client.call("pay", {"ref": "rent", "fault": "refuse", "says": "No funds"})
    client.call("literal", {"result": '{"content":[],"isError":false}'})
    client.call("edit", {"ref": "May"})
    visit(each_rig, "calls")
    rows, search = page.locator("tbody tr"), page.get_by_role("searchbox")
    for text, count in [("москва", 1), ("bank__pay", 2), ("error", 1), ("may", 2), ("may pay", 1)]:
        search.fill(text)
        expect(rows).to_have_count(count)
    search.fill("funds")
    search.press("Enter")
    expect(page.locator("tr:focus-within")).to_contain_text("rent")
    page.keyboard.press("Enter")
    page.get_by_role("link", name="← Calls").click()
    expect(search).to_have_value("funds")
    page.set_viewport_size({"width": 360, "height": 740})
    expect(rows.locator(".narrow").first).to_be_visible()
    expect(rows.locator(".narrow").first).to_contain_text("rent")


def test_took_leaves_out_the_wait_for_a_person(rig, page, visit):
    rig.configure("[servers.bank.tools.pay]\napprove = true")
    client = rig.stdio()
    pending = start_waiting(client, "pay", {"ref": "a"})
    let_pass(1)
    rig.cli("approve", waiting := rig.reaches("waiting")["id"])
    client.finish(pending)
    visit(rig, f"calls/{waiting}")
    times = dict(rig.rows("SELECT state, min(at) FROM all_history GROUP BY state"))
    number, unit = page.locator("dt:text-is('Took') + dd").inner_text().split()
    took = float(number) / {"ms": 1000, "s": 1}[unit]
    assert took < times["succeeded"] - min(times.values()) - 0.9
