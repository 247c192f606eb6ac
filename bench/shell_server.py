"""Measures the shell server through the official client: python -m bench.shell_server"""

import asyncio
import os
import shutil
import statistics
import sys
import tempfile
import time
import uuid
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import psutil
from mcp import Client, StdioServerParameters

ONCEWARD = [sys.executable, "-m", "onceward"]
RUNS = 50
FLOOD = 2 * 1024**3


@asynccontextmanager
async def connect(home, *flags, front=()):
    command, *args = [*front, *ONCEWARD, "server", "shell", "--root", str(home / "root"), *flags]
    env = {"HOME": str(home), "PATH": os.environ["PATH"]}
    async with Client(StdioServerParameters(command=command, args=args, env=env)) as client:
        await client.list_tools()
        yield client


async def run(client, **arguments):
    result = await client.call_tool("run", arguments)
    assert not result.is_error, result
    return result.structured_content


def cpu_seconds():
    """Of every process that we started, living or ended."""
    ours = psutil.Process()
    total = sum(ours.cpu_times()[2:4])
    for process in ours.children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            total += sum(process.cpu_times()[:4])
    return total


async def row(name, action, times):
    """An action may time itself, to leave out its preparation."""
    seconds, cpu_before = [], cpu_seconds()
    for _ in range(times):
        began = time.perf_counter()
        own_figure = await action()
        seconds.append(own_figure if isinstance(own_figure, float) else time.perf_counter() - began)
    median, cpu = statistics.median(seconds), (cpu_seconds() - cpu_before) / times
    print(f"| {name} | {times} | {median * 1000:,.0f} | {cpu * 1000:,.0f} |", flush=True)


async def start(home):
    began = time.perf_counter()
    async with connect(home):
        return time.perf_counter() - began


async def cancel(client, server):
    call = asyncio.create_task(run(client, command="for n in {1..20}; do sleep 60 & done; wait"))
    while len(server.children(recursive=True)) < 22:
        await asyncio.sleep(0.01)
    began = time.perf_counter()
    call.cancel()
    while server.children():
        await asyncio.sleep(0.005)
    return time.perf_counter() - began


async def flood(client, server, sizes):
    sizes.append(server.memory_info().rss)
    call = asyncio.create_task(run(client, argv=["head", "-c", str(FLOOD), "/dev/zero"]))
    while not (await asyncio.wait([call], timeout=0.02))[0]:
        sizes.append(server.memory_info().rss)
    assert call.result()["stdout_bytes"] == FLOOD


async def measure(home):
    async def calls(name, client, new_id=lambda: None):
        await row(name, lambda: run(client, argv=["true"], request_id=new_id()), RUNS)

    sizes = []
    print("| What | Runs | Median, ms | Mean CPU time, ms |\n|---|---|---|---|")
    await row("Start, until the tools are listed", lambda: start(home), 3)
    async with connect(home) as client:
        (server,) = psutil.Process().children()
        await calls("`run` of `true`", client)
        await calls("With a new `request_id`", client, lambda: uuid.uuid4().hex)
        await run(client, argv=["true"], request_id="same")
        await calls("With a repeated `request_id`", client, lambda: "same")
        await row("A cancel, until 21 processes are gone", lambda: cancel(client, server), 9)
        await row("A command that prints 2 GiB", lambda: flood(client, server, sizes), 1)
    async with connect(home, front=[*ONCEWARD, "wrap", "--"]) as client:
        await calls("`run` of `true` behind `wrap`", client)
    if shutil.which("bwrap"):
        async with connect(home, "--sandbox") as client:
            await calls("`run` of `true` with `--sandbox`", client)
    print(f"\nThe 2 GiB took the server from {sizes[0] >> 20} to at most {max(sizes) >> 20} MiB.")
    print(f"{os.cpu_count()} cores, with a load average of {os.getloadavg()[0]:.1f}.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "root").mkdir()
        asyncio.run(measure(Path(folder)))
