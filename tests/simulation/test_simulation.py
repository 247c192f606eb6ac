"""A fixed set of simulated histories keeps the promises, and broken code does not get past them."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import onceward
from simulation.kinds import history_of
from simulation.mutations import MUTATIONS

TESTS = Path(__file__).parents[1]


@pytest.mark.parametrize("first", range(0, 1000, 250))
def test_every_promise_holds(first):
    for seed in range(first, first + 250):
        try:
            history_of(seed).play()
        except AssertionError as fault:
            fault.add_note(f"To replay: PYTHONPATH=tests python -m simulation {seed}")
            raise


@pytest.mark.parametrize(
    "seed",
    [
        *(22024, 41516, 66760),  # A node cancels, dies, and the next hears "Request cancelled".
        *(22244, 37100, 77422),  # The commit of a read's outcome fails again and again.
        1158,  # A write becomes unknown under credentials that a reload then takes away.
        7875,  # A model's last call is refused before it can be held.
        43455,  # A model's identical retry resends a write whose first attempt never left.
        51285,  # The machine reboots just after a hold.
        81139,  # A caller times out in silence.
        1791,  # A session's write is cancelled, frees its lock, and is then answered.
        4697,  # A plan's step is refused again and again, in words that leave doubt.
        49909,  # A stalled caller runs its plan twice, and a rule finds the first run's effect.
        28065,  # Starts fail again and again, and the backoff outlasts the faults.
        70993,  # A call gets a receipt, and its deadline passes in such a backoff.
        93703,  # A call is held on one node, and then hears of a restart on another.
        *(83515, 92067),  # A key is held, runs, and its answer crosses a timeout.
        75639,  # The wall clock steps back between the writes and their undo.
    ],
)
def test_rare_histories(seed):
    history_of(seed).play()


def test_a_seed_replays_its_history():
    traces = [history_of(seed).play().trace for seed in [*range(20), *range(20)]]
    assert traces[:20] == traces[20:] and traces[0] != traces[1]


@pytest.mark.timeout(600)  # The rarest takes some hundred histories, on a machine that may be busy.
@pytest.mark.parametrize("name", MUTATIONS)
def test_broken_code_is_caught(name, tmp_path):
    file, right, wrong, _ = MUTATIONS[name]
    copy = shutil.copytree(Path(onceward.__file__).parent, tmp_path / "onceward")
    source = (copy / file).read_text()
    assert source.count(right) == 1
    (copy / file).write_text(source.replace(right, wrong))
    hunt = subprocess.run(
        [sys.executable, "-m", "simulation.hunt", name],
        env={**os.environ, "PYTHONPATH": f"{tmp_path}{os.pathsep}{TESTS}"},
        capture_output=True,
        text=True,
    )
    assert hunt.stdout.startswith("seed"), hunt.stderr[-2000:]
