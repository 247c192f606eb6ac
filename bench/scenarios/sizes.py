"""One very large answer, and very many streams."""

import contextlib
import time

from bench.checks import check, text_of
from bench.clients import Http, events, tool_call
from bench.report import compare
from bench.rig import new_rig
from bench.scenarios.speed import first_answer, under_load

SIZE = 20_000_000
STREAMS = 1000


def large(options):
    """One write whose result is 20 MB."""

    def measure(name):
        with new_rig() as rig:
            gateway = rig.http(name)
            client, _ = first_answer(gateway)
            before, began = gateway.memory(), time.monotonic()
            answer = client.ask(tool_call("large", 1, size=SIZE))
            took = time.monotonic() - began
            check(text_of(answer) == "done 1".ljust(SIZE, "x"), f"it got {str(answer)[:300]}")
            check(rig.effects().count(1) == 1, "the write did not happen once")
            peak = gateway.peak_memory()
            return {
                "Time, s": took,
                "Peak memory, MB": peak,
                "Rise in memory, in sizes of the result": (peak - before) * 1e6 / SIZE,
            }

    compare(options.gateways, measure, options.rounds)


def streams(options):
    """Writes while 1,000 other sessions each hold a stream open, against one that does."""
    counts = {f"{STREAMS:,} streams": STREAMS, "1 stream": 1}

    def measure(name):
        with new_rig() as rig, contextlib.ExitStack() as stack:
            gateway = rig.http()
            client, _ = first_answer(gateway)
            opened = [stack.enter_context(Http(gateway).listen()) for _ in range(counts[name])]
            figures = under_load(rig, client, options.seconds) | {"Memory, MB": gateway.memory()}
            began = time.monotonic()
            client.call("announce", 1)
            for stream in opened:
                heard = next(events(stream), {}).get("method")
                check(heard == "notifications/tools/list_changed", f"a stream gave {heard}")
            return figures | {"A notification reaches all, ms": 1000 * (time.monotonic() - began)}

    compare(list(counts), measure, options.rounds)
