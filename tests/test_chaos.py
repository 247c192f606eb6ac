"""A short run of real faults keeps the promises, and the checker notices when they are broken."""

import dataclasses
import functools
import os
import subprocess
import sys
from pathlib import Path

import nginx
import postgres
import pytest
from chaos.checks import violations
from chaos.evidence import Effect, Entry, Evidence, Told, read_effects, read_entries
from rig import NEW, OLD
from waiting import until

EFFECT = Effect("rent", "op", 10.0, "succeeded", "serial-1")
ENTRY = Entry("op", "pay", "succeeded", "serial-1", sent_at=9.0)
TOLD = Told("rent", "op", 11.0, "succeeded", None, "serial-1")
SOUND = Evidence([EFFECT], [TOLD], {"rent": ENTRY}, leftovers=[], log=[], unended=[], crashes=[])
ABORT = TOLD._replace(state="aborted", serial=None)


def unheard(**changes):
    """The ledger differs, and no caller was told anything."""
    return {"told": [], "entries": {"rent": ENTRY._replace(**changes)}}


BROKEN = [
    ("repeated effects", {"effects": [EFFECT, EFFECT]}),
    ("unrecorded effects", {"told": [], "entries": {}}),
    ("false aborts", unheard(state="aborted", serial=None, sent_at=None)),
    ("false aborts", unheard(state="unknown", serial=None, sent_at=12.0)),
    ("false aborts", {"told": [ABORT]}),
    ("false aborts", {"told": [ABORT._replace(operation="another")]}),
    ("false successes", {"effects": []}),
    ("false successes", unheard(serial="serial-2")),
    ("lost or changed outcomes", {"entries": {"rent": ENTRY._replace(state="unknown")}}),
    ("lost or changed outcomes", {"entries": {"rent": ENTRY._replace(serial=None)}}),
    ("needless unknowns", {"may_be_unknown": False, **unheard(state="unknown", serial=None)}),
    ("needless unknowns", {"may_be_unknown": False, "told": [ABORT._replace(state="unknown")]}),
    ("things left behind", {"leftovers": ["a process"]}),
    ("writes that never ended", {"unended": ["rent"]}),
    ("internal errors", {"log": ["onceward: Internal error in tools/call"]}),
    ("internal errors", {"log": ["Traceback (most recent call last):"]}),
    ("crashed gateways", {"crashes": ["gateway 7 ended with 1"]}),
]


@pytest.fixture
def chaos(tmp_path):
    """Runs it, and gives its figures."""
    if sys.platform != "linux":
        pytest.skip("only Linux shows a process its orphans")

    def run(*options, status=0):
        command = [sys.executable, "-m", "chaos", *options]
        path = os.pathsep.join([str(Path(__file__).parent), *sys.path])
        environment = {**os.environ, "PYTHONPATH": path, "TMPDIR": str(tmp_path)}
        run = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert run.returncode == status, run.stdout + run.stderr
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
    assert figures["gateways killed"] + figures["servers killed"] == 20
    assert figures["gateways killed"] and figures["nodes frozen"] and figures["connections cut"]
    assert figures["full disks that were felt"] and figures["effects"] > 1500
    assert figures["unknown with a reconcile rule"] == 0 < figures["unknown without"]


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


def test_the_checker_passes_an_abort_that_came_before_a_later_attempt():
    assert not violations(dataclasses.replace(SOUND, told=[ABORT._replace(asked_at=8.0), TOLD]))


@pytest.mark.parametrize(("promise", "changes"), BROKEN)
def test_the_checker_names_the_promise_that_was_broken(promise, changes):
    assert list(violations(dataclasses.replace(SOUND, **changes))) == [promise]


@pytest.mark.parametrize(
    "ledger",
    [pytest.param(name, marks=getattr(pytest.mark, name)) for name in ("sqlite", "postgres")],
)
def test_a_real_record_and_ledger_show_a_false_abort_and_the_repeat_that_follows(rig, ledger):
    server = Path(__file__).parent / "chaos" / "server.py"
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
