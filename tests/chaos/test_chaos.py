"""A short run of real faults keeps the promises, and the checker notices when they are broken."""

import dataclasses
import functools
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import nginx
import postgres
import pytest
from rig import NEW, OLD
from waiting import until

from chaos.checks import violations
from chaos.evidence import BUDGET, Effect, Entry, Evidence, Told, Write, read_effects, read_entries

EFFECT = Effect("rent", "op", 10.0, "succeeded", "serial-1")
ENTRY = Entry("rent", "pay", "succeeded", "serial-1", 9.0, 9.0, (9.0,), was_delivered=False)
TOLD = Told("rent", "op", 11.0, "succeeded", None, "serial-1")
SOUND = Evidence(
    writes={"rent": Write(has_key=True)},
    effects=[EFFECT],
    told=[TOLD],
    last_told=[],
    entries={"op": ENTRY},
    leftovers=[],
    log=[],
    unended=[],
    crashes=[],
)
ABORT = TOLD._replace(state="aborted", serial=None)
KEYLESS = {"writes": {"rent": Write(has_key=False)}}
REFUSAL = ABORT._replace(operation="retry", code="LEDGER_UNAVAILABLE")


def unheard(**changes):
    """The ledger differs, and no caller was told anything."""
    return {"told": [], "entries": {"op": ENTRY._replace(**changes)}}


def repeated(*, has_key=False, http_broke_at=0, rival_sent_at=8.0, rival_lock="a", **first):
    """A retry at 12 s took effect too. Another write, which holds a lock, was sent at some time."""
    rival = Entry("tax", "send", "unknown", None, rival_sent_at, 8.0, (rival_sent_at,), False)
    return {
        "writes": {
            "rent": Write(has_key, frozenset("a"), http_broke_at),
            "tax": Write(True, frozenset(rival_lock)),
        },
        "told": [],
        "effects": [EFFECT, Effect("rent", "retry", 13.0, "succeeded", "serial-2")],
        "entries": {
            "op": ENTRY._replace(**first),
            "retry": Entry("rent", "pay", "succeeded", "serial-2", 12.0, 12.0, (12.0,), True),
            "rival": rival,
        },
    }


def spending(count):
    """That many writes of one account, each with one effect."""
    refs = list(map(str, range(count)))
    return {
        "writes": dict.fromkeys(refs, Write(True, account=0)),
        "effects": [EFFECT._replace(ref=ref, operation=ref) for ref in refs],
        "entries": {ref: ENTRY._replace(ref=ref) for ref in refs},
        "told": [],
    }


LOST_ON_THE_WAY = {"was_delivered": True, "http_broke_at": 11.0}
ALLOWED = [
    {"told": [ABORT._replace(asked_at=8.0), TOLD]},
    repeated(**LOST_ON_THE_WAY),
    repeated(rival_sent_at=11.0),
    {**KEYLESS, "told": [REFUSAL]},
    spending(BUDGET),
]
BROKEN = [
    ("repeated effects", {"effects": [EFFECT, EFFECT]}),
    ("repeated effects", repeated()),
    ("repeated effects", repeated(was_delivered=True)),
    ("repeated effects", repeated(was_delivered=True, http_broke_at=9.5)),
    ("repeated effects", repeated(http_broke_at=11.0)),
    ("repeated effects", repeated(has_key=True, **LOST_ON_THE_WAY)),
    ("repeated effects", repeated(rival_sent_at=12.5)),
    ("repeated effects", repeated(rival_sent_at=11.0, rival_lock="b")),
    ("repeated effects", repeated(rival_sent_at=11.0, state="unknown", serial=None)),
    ("false aborts", {"told": [REFUSAL]}),
    ("false aborts", {**KEYLESS, "told": [REFUSAL._replace(code="SERVER_UNAVAILABLE")]}),
    ("lost or changed outcomes", {"last_told": [ABORT._replace(state="unknown")]}),
    ("unrecorded effects", {"told": [], "entries": {}}),
    ("false aborts", unheard(state="aborted", serial=None, sent_at=None)),
    ("false aborts", unheard(state="unknown", serial=None, sent_at=12.0)),
    ("false aborts", {"told": [ABORT]}),
    ("false aborts", {"told": [ABORT._replace(operation="another")]}),
    ("false successes", {"effects": []}),
    ("false successes", unheard(serial="serial-2")),
    ("lost or changed outcomes", {"entries": {"op": ENTRY._replace(state="unknown")}}),
    ("lost or changed outcomes", {"entries": {"op": ENTRY._replace(serial=None)}}),
    ("needless unknowns", {"is_orderly": True, **unheard(state="unknown", serial=None)}),
    ("needless unknowns", {"is_orderly": True, "told": [ABORT._replace(state="unknown")]}),
    ("passed budgets", spending(BUDGET + 1)),
    ("unreported unknowns", {"ever_unknown": {"op"}}),
    ("things left behind", {"leftovers": ["a process"]}),
    ("writes that never ended", {"unended": ["rent"]}),
    ("internal errors", {"log": ["onceward: Internal error in tools/call"]}),
    ("internal errors", {"log": ["Traceback (most recent call last):"]}),
    ("crashed gateways", {"crashes": ["gateway 7 ended with 1"]}),
]
KILLS = ["gateways killed", "stdio servers killed", "HTTP servers killed"]


def faulty(fault):
    """A value for ONCEWARD."""
    script = Path(__file__).with_name("faulty_gateway.py")
    return shlex.join([sys.executable, "-P", str(script), fault])


def cases(figures, pattern):
    return [found for line in figures if (found := re.search(pattern, line))]


@pytest.fixture
def chaos(tmp_path):
    """Runs it, and gives its figures."""
    if sys.platform != "linux":
        pytest.skip("only Linux shows a process its orphans")

    def run(*options, status=0, **variables):
        command = [sys.executable, "-m", "chaos", *options]
        path = os.pathsep.join([str(Path(__file__).parents[1]), *sys.path])
        environment = {**os.environ, "PYTHONPATH": path, "TMPDIR": str(tmp_path), **variables}
        run = subprocess.run(command, env=environment, capture_output=True, text=True)
        has_reported = "seconds: " in run.stdout  # A run that crashes exits with 1 too.
        assert run.returncode == status and has_reported, run.stdout + run.stderr
        lines = (line.partition(": ") for line in run.stdout.splitlines())
        return {name: int(figure) if figure.isdigit() else figure for name, _, figure in lines}

    return run


@pytest.fixture
def on_replicas(chaos):
    try:
        postgres.find("initdb")
    except postgres.Missing as missing:
        pytest.skip(str(missing))
    if not nginx.PROGRAM:
        pytest.skip("nginx is missing")
    return functools.partial(chaos, "--replicas")


@pytest.mark.parametrize("options", [["--seed", "1"], ["--seed", "2", "--no-mount"]], ids=" ".join)
def test_every_promise_holds_under_real_faults(chaos, options):
    figures = chaos("--kills", "20", "--writes", "2000", *options)
    assert sum(figures[name] for name in KILLS) == 20 and all(figures[name] for name in KILLS)
    assert figures["keys asked for at the end"] == 2000 - figures["writes without a key"] < 2000
    assert figures["nodes frozen"] and figures["connections cut"]
    assert figures["full disks that were felt"] and figures["effects"] > 1500
    assert figures["unknown with a reconcile rule"] == 0 < figures["unknown without"]


@pytest.mark.timeout(300)
def test_a_gateway_that_says_unknown_once_and_then_hangs_is_caught(chaos, tmp_path):
    options = ["--kills", "8", "--writes", "800", "--bound", "3"]
    figures = chaos(*options, status=1, ONCEWARD=faulty("hangs_after_unknown"))
    assert figures["BROKEN, writes that never ended"]
    keys = {found[1] for found in cases(figures, r"the key (\w+) got no answer")}
    assert keys & {mark.stem for mark in tmp_path.glob("*/*.unknown")}


@pytest.mark.timeout(300)
def test_a_gateway_whose_ledger_stays_unavailable_is_caught(chaos):
    options = ["--kills", "2", "--writes", "400", "--bound", "3"]
    figures = chaos(*options, status=1, ONCEWARD=faulty("loses_its_ledger"))
    assert figures["BROKEN, writes that never ended"]
    assert cases(figures, r"the key \w+ got only LEDGER_UNAVAILABLE")


@pytest.mark.timeout(300)
def test_a_gateway_that_does_not_guard_calls_without_a_key_is_caught(chaos):
    options = ["--kills", "12", "--writes", "1200", "--keyless", "1"]
    figures = chaos(*options, status=1, ONCEWARD=faulty("has_no_guard"))
    assert figures["BROKEN, repeated effects"] and cases(figures, "a write without a key")


@pytest.mark.timeout(300)
def test_every_promise_holds_through_failovers_to_a_synchronous_standby(on_replicas):
    figures = on_replicas("--failover", "--kills", "4", "--writes", "400")
    assert figures["failovers"] == 2 and figures["effects"] > 350
    assert figures["unknown with a reconcile rule"] == 0


@pytest.mark.timeout(300)
def test_a_failover_that_loses_commits_is_caught(on_replicas):
    options = ["--failover", "--kills", "4", "--writes", "400", "--bound", "3"]
    figures = on_replicas(*options, status=1, PGOPTIONS="-c synchronous_commit=local")
    assert figures["BROKEN, unrecorded effects"]


@pytest.mark.timeout(300)
def test_every_promise_holds_on_replicas_behind_nginx(on_replicas):
    figures = on_replicas("--kills", "4", "--writes", "400")
    assert figures["gateways killed"] and figures["nodes frozen"] and figures["effects"] > 300
    assert figures["database crashes"] and figures["database clean restarts"]
    assert figures["unknown with a reconcile rule"] == 0


@pytest.mark.timeout(300)
def test_a_rolling_restart_repeats_nothing_and_leaves_nothing_unknown(on_replicas):
    figures = on_replicas("--rolling", "1", "--writes", "150")
    assert figures["writes running at a stop"] >= figures["replicas restarted"] == 3
    assert figures["effects"] > 130
    for era in (OLD, NEW):
        assert f"{era}," in figures["answers by way"] + ","
        assert f"{era} without a key" in figures["answers by way"]


@pytest.mark.timeout(300)
def test_a_rolling_restart_that_lets_no_write_finish_is_caught(on_replicas):
    options = ["--rolling", "1", "--writes", "150", "--setting", 'stop_within = "1ms"']
    assert on_replicas(*options, status=1)["BROKEN, needless unknowns"]


@pytest.mark.parametrize("changes", ALLOWED)
def test_the_checker_passes_what_the_promises_allow(changes):
    assert not violations(dataclasses.replace(SOUND, **changes))


@pytest.mark.parametrize(("promise", "changes"), BROKEN)
def test_the_checker_names_the_promise_that_was_broken(promise, changes):
    assert list(violations(dataclasses.replace(SOUND, **changes))) == [promise]


@pytest.mark.parametrize(
    "ledger",
    [pytest.param(name, marks=getattr(pytest.mark, name)) for name in ("sqlite", "postgres")],
)
def test_a_real_record_and_ledger_show_a_false_abort_and_the_repeat_that_follows(rig, ledger):
    server = Path(__file__).with_name("server.py")
    (record := rig.home / "record").touch()
    client = rig.stdio(args=("wrap", "--", sys.executable, str(server), str(record)))
    payment = {"ref": "rent", "before": 0, "after": 60, "fails": False}

    def lose_answer_and_deny_the_effect():
        count = len(read_effects(record))
        call = client.start("pay", payment, key="rent")
        until(lambda: len(read_effects(record)) > count)
        client.cancel(call)
        assert rig.cli("resolve", rig.reaches("unknown")["id"], "--not-done").returncode == 0
        found = {"effects": read_effects(record), "entries": read_entries(rig.ledger)}
        return list(violations(dataclasses.replace(SOUND, told=[], **found)))

    assert lose_answer_and_deny_the_effect() == ["false aborts"]
    assert lose_answer_and_deny_the_effect() == ["repeated effects", "false aborts"]
