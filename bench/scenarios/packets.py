"""Context packets, against MCP calls."""

import json
import time

from bench.checks import check
from bench.clients import Http, Packets, packet
from bench.report import RATE, compare
from bench.rig import new_rig
from bench.scenarios.speed import under_load

CLIENTS = {"packets": Packets, "MCP": Http}


def rate(options):
    """The writes as packets, each with its own context_id, against the same as MCP calls."""

    def measure(name):
        with new_rig() as rig:
            return under_load(rig, CLIENTS[name](rig.http()), options.seconds)

    compare(list(CLIENTS), measure, options.rounds)


def batch(options):
    """One bulk request, whose sender reads no answer until it has sent every packet."""
    most = 10_000 if options.quick else 100_000
    sizes = {f"{size:,} packets": size for size in (most, most // 10)}

    def measure(name):
        refs = range(sizes[name])
        with new_rig() as rig:
            gateway = rig.http()
            client, began = Packets(gateway), time.monotonic()
            lines = (json.dumps(packet(ref)).encode() + b"\n" for ref in refs)
            with client.post("write/bulk", lines) as answers:
                for ref in refs:
                    client.check(answers.readline(), ref)
            took = time.monotonic() - began
            check(sorted(rig.effects()) == list(refs), "the server's record differs from the batch")
            return {RATE: len(refs) / took, "Peak memory, MB": gateway.peak_memory()}

    compare(list(sizes), measure, 1)
