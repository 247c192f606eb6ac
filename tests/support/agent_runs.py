"""Runs `onceward agent` in real processes, against a scripted model."""

import itertools
import json
import os
import signal
from functools import partial

import preloaded
from models import Endpoint
from waiting import PATIENCE

KEY = "sk-test-0123456789abcdef"


def die_after_commits(count):
    """Kills this process once that many changes are stored, before it can act on the last."""
    from onceward.ledger import Ledger

    stored = itertools.count(1)

    def on_stored(_):
        if next(stored) == count:
            os.kill(os.getpid(), signal.SIGKILL)

    commit, commit_with_retry = Ledger.commit, Ledger.commit_with_retry

    def counted(*args, **options):
        future = commit(*args, **options)
        future.add_done_callback(on_stored)
        return future

    async def counted_with_retry(*args, **options):
        on_stored(result := await commit_with_retry(*args, **options))
        return result

    Ledger.commit, Ledger.commit_with_retry = counted, counted_with_retry


class Agent:
    def __init__(self, rig, provider="openai"):
        self.rig, self.model, self.started = rig, Endpoint(provider), []
        for name in ("OPENAI", "ANTHROPIC"):
            rig.env |= {f"{name}_API_KEY": KEY, f"{name}_BASE_URL": self.model.url}
        rig.env["ANTHROPIC_AUTH_TOKEN"] = ""

    def spawn(self, *args, die_after=None):
        files = [self.rig.home / f"{len(self.started)}.{name}" for name in ("out", "err")]
        prepare = die_after and partial(die_after_commits, die_after)
        command, rig = ["onceward", *args], self.rig
        process = preloaded.start(command, rig.environment(), rig.home, files, prepare)
        self.started.append((process, files))
        return process

    def wait(self, process):
        return preloaded.wait(process, dict(self.started)[process], 4 * PATIENCE)

    def cli(self, *args):
        return self.wait(self.spawn(*args))

    def start(self, *flags, goal="Pay the bills", die_after=None):
        model = ("--model", f"{self.model.provider}:scripted", "--base-url", self.model.url)
        return self.spawn("agent", "run", goal, "--key", "k", *model, *flags, die_after=die_after)

    def run(self, *flags, **options):
        return self.wait(self.start(*flags, **options))

    def resume(self, *flags):
        return self.cli("agent", "resume", "k", *flags)

    def show(self):
        return json.loads(self.cli("agent", "show", "k", "--json").stdout)

    def operations(self, state):
        listed = self.cli("log", "--json", "--state", state).stdout
        return [json.loads(line) for line in listed.splitlines()]

    def close(self):
        for process, _ in self.started:
            process.kill()
            process.join()
        self.model.close()
