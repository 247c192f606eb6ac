"""The console's page, in Chromium."""

import concurrent.futures

import consoles
import pytest
from browsing import expect, press
from callers import STATIC, Bearer, grant
from rig import code, operation, words
from turns import start_running, start_waiting

from onceward.core.callers import Caller

MARKUP = "<img src=x onerror=\"document.title='taken'\"><script>alert(1)</script></pre><b>&amp;"


@pytest.fixture
def console(rig):
    viewers = {"token": Caller("on-call", is_operator=True)}
    with consoles.mounted(rig, "/console", viewers) as (visitor,):
        yield visitor


def test_a_person_settles_an_unknown_write_and_the_retry_then_pays_once(rig, page):
    client, payment = rig.stdio(), {"ref": "rent", "fault": "die_before"}
    page.goto(consoles.start(rig).link)
    expect(page.get_by_text("Nothing needs you.")).to_be_visible()
    assert "token" not in page.url
    lost = client.call("pay", payment)
    assert code(lost) == "OUTCOME_UNKNOWN"
    expect(page.get_by_role("article")).to_contain_text('"ref": "rent"')
    expect(page).to_have_title("(1) Overview · Onceward")
    press(page, "It did not happen")
    page.keyboard.type("Not in the books\n")
    expect(page.get_by_text("Nothing needs you.")).to_be_visible()
    assert words(client.call("pay", payment)) == "paid rent" and rig.effects() == ["rent"]
    page.get_by_role("link", name="aborted").click()
    expect(page.get_by_role("listitem").filter(has_text="Aborted · dana")).to_contain_text(
        "Resolved as not done by dana: Not in the books"
    )


def test_a_person_approves_a_call_on_a_phone_and_sees_no_redacted_value(rig, page, console):
    rig.configure('[servers.bank.tools.pay]\napprove = true\nredact = ["card"]\n')
    client = rig.stdio()
    call = start_waiting(client, "pay", {"ref": "rent", "amount": 10**20 + 1, "card": "4111-1111"})
    page.set_viewport_size({"width": 360, "height": 740})
    page.goto(console.link.replace("/#", "#"))
    press(page, "Approve")
    expect(page.get_by_role("dialog")).to_contain_text('"amount": 100000000000000000001')
    assert "[redacted]" in page.content() and "4111-1111" not in page.content()
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    press(page, "Go back")
    assert rig.calls() == []
    press(page, "Approve")
    press(page, "Approve and run")
    expect(page.get_by_role("status")).to_have_text("Approved by on-call")
    assert words(client.finish(call)) == "paid rent" and rig.effects() == ["rent"]


def test_a_dialog_outlasts_updates_and_is_told_that_someone_else_decided(rig, page, console):
    rig.stdio().call("pay", {"ref": "rent", "fault": "die_after"})
    page.goto(console.link)
    press(page, "It did not happen")
    page.keyboard.type("Half a note")
    console.decide(console.get("attention")["calls"][0], "done")
    expect(page.get_by_text("Nothing needs you.")).to_be_attached()
    expect(page.get_by_role("textbox")).to_have_value("Half a note")
    press(page, "Settle as not done")
    expect(page.get_by_role("alert")).to_contain_text("It is now succeeded")


def test_the_list_is_live_and_works_by_keyboard(rig, page, console):
    client, rows = rig.stdio(), page.locator("tbody tr")
    page.goto(console.link)
    expect(page.get_by_text("No calls yet")).to_be_visible()
    page.keyboard.press("/")
    expect(page.get_by_role("searchbox")).to_be_focused()
    page.keyboard.type("rent")
    expect(page.get_by_text("No call matches")).to_be_visible()
    client.call("pay", {"ref": "gas"})
    rent = start_running(rig, client, "pay", {"ref": "rent", "gate": "open"})
    expect(rows).to_have_count(1)
    expect(rows).to_contain_text("Running")
    expect(page.get_by_role("searchbox")).to_be_focused()
    page.keyboard.press("Enter")
    rig.mark("open")
    expect(rows).to_contain_text("paid rent")
    page.keyboard.press("Enter")
    expect(page.get_by_text(operation(client.finish(rent))["id"])).to_be_visible()
    page.keyboard.press("2")
    expect(rows).to_have_count(2)
    page.get_by_label("State").select_option("failed")
    expect(page.get_by_text("No call matches")).to_be_visible()


def test_markup_stays_text_in_calls_plans_and_agent_runs(rig, page, console):
    def visit(place, *texts):
        page.goto(f"{console.address}#/{place}")
        for text in texts:
            expect(page.locator("main")).to_contain_text(text)
        expect(page.locator("main img, main script, main b")).to_have_count(0)

    with concurrent.futures.ThreadPoolExecutor() as pool:  # Playwright has this thread's loop.
        pool.submit(consoles.run_a_plan_and_an_agent, rig, MARKUP).result()
    echoed = rig.stdio().call("echo", {"text": f"{MARKUP}\u202e"}, key=MARKUP)
    page.goto(console.link)
    visit(f"calls/{operation(echoed)['id']}", f"Result{MARKUP}\\u202e", f"Key{MARKUP}")
    visit("calls", MARKUP)
    visit("timeline", "bank / echo, succeeded")
    visit("servers", "Median latency", "echo")
    expect(page.locator(".spread")).to_have_count(2)  # For pay and for echo.
    visit("agents", MARKUP)
    visit(f"agents/{console.get('agents')['agents'][0]['id']}", f"Turn 1{MARKUP}", "All done")
    visit("plans", "bills")
    visit(f"plans/{console.get('plans')['plans'][0]['id']}", "firstpayUndone", "first undo")
    first, second, last = (box.bounding_box() for box in page.locator(".step").all())
    assert (
        first["x"] == second["x"] < last["x"] and page.locator(".graph > * > svg > *").count() == 2
    )
    visit("calls/nonsense", "No call has this id")


def test_callers_sign_in_with_their_tokens_and_out_of_every_tab(rig, page):
    def sign_in(token):
        page.get_by_label("Token").fill(token)
        press(page, "Open the console")

    rig.configure(top=STATIC)
    ann, olga = grant(rig, "ann"), grant(rig, "olga", operator=True)
    gateway = rig.gateway("serve")
    address = f"http://127.0.0.1:{gateway[1]}/console/"
    Bearer(gateway, grant(rig, "bob")).call("pay", {"ref": "bobs"})
    page.goto(f"{address}#/calls")
    sign_in("wrong")
    expect(page.get_by_role("alert")).to_contain_text("unknown, or was revoked")
    sign_in(f"{address}#token={olga}")
    expect(page.get_by_role("cell", name="bob", exact=True)).to_be_visible()
    press(page, "Switch light and dark")
    tab = page.context.new_page()
    tab.goto(f"{address}#/plans")
    expect(tab.get_by_text("No plan has run yet")).to_be_visible()
    expect(tab.locator("html")).to_have_css("color-scheme", "dark")
    press(page, "Sign out")
    expect(tab.get_by_label("Token")).to_be_visible()
    sign_in(ann)
    expect(page.get_by_text("No calls yet")).to_be_visible()
    whole = (rig.home / "tokens.json").read_text()
    (rig.home / "tokens.json").write_text("")  # The token may be good, so it is kept.
    expect(page.get_by_role("alert")).to_contain_text("cannot read its file of tokens. Trying")
    page.context.set_offline(True)
    expect(page.get_by_role("alert")).to_contain_text("cannot be reached")
    (rig.home / "tokens.json").write_text(whole)
    page.context.set_offline(False)
    expect(page.get_by_text("Live, your calls")).to_be_visible()
