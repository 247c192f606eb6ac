"""Measures the code server on a copy of real Python code, and prints a Markdown table.

Run it as `python -m bench.code_server`. Linux only. The code is this Python's standard library,
then the packages of this environment, and then the standard library's tests.
"""

import argparse
import asyncio
import os
import random
import re
import subprocess
import sys
import sysconfig
import tempfile
import time
from contextlib import asynccontextmanager
from pathlib import Path
from statistics import mean, median

import psutil
from mcp import Client, StdioServerParameters

SEED = 1
SAMPLED = 100
LARGEST_FOR_TY = 1_000_000


def packages():
    library, installed = Path(sysconfig.get_path("stdlib")), Path(psutil.__file__).parents[1]
    tops = [top for folder in (library, installed) for top in sorted(folder.iterdir())]
    return sorted(
        (top for top in tops if top.name != "site-packages"), key=lambda top: top.name == "test"
    )


def copy(root, wanted):
    """Whole packages, until there are enough lines or no more packages."""
    files, lines = [], 0
    for top in packages():
        if lines >= wanted:
            break
        for path in [top] if top.is_file() else sorted(top.rglob("*")):
            name = path.relative_to(top.parent)
            if path.suffix in (".py", ".pyi") and path.is_file() and not (root / name).exists():
                data = path.read_bytes()
                (root / name).parent.mkdir(parents=True, exist_ok=True)
                (root / name).write_bytes(data)
                files.append(name.as_posix())
                lines += data.count(b"\n")
    return files, lines


class Server:
    def __init__(self, client, process):
        self.client, self.process = client, process

    async def ask(self, tool, **arguments):
        result = await self.client.call_tool(tool, arguments)
        assert not result.is_error, result.content[0].text
        return result.structured_content

    async def references(self, **arguments):
        """The lines of every page, the bytes of their text, and whether they are exact."""
        lines, size, offset = set(), 0, 0
        while offset is not None:
            page = {**arguments, "offset": offset, "limit": 500}
            result = await self.client.call_tool("find_references", page)
            answer = result.structured_content
            lines |= {(each["path"], each["line"]) for each in answer["results"]}
            size += len(result.content[0].text.encode())
            offset = answer["next_offset"]
        return lines, size, answer["exact"]

    def cpu(self):
        family = [self.process, *self.process.children()]
        return sum(sum(process.cpu_times()[:2]) for process in family)

    async def timed(self, tool, calls):
        before, spans = self.cpu(), []
        for arguments in calls:
            began = time.perf_counter()
            await self.ask(tool, **arguments)
            spans.append(1000 * (time.perf_counter() - began))
        cpu = 1000 * (self.cpu() - before) / len(spans)
        slow = sorted(spans)[int(0.95 * len(spans))]
        return f"{median(spans):.1f} ms, p95 {slow:.0f} (CPU, mean {cpu:.0f})"


@asynccontextmanager
async def started(root):
    """Gives the server once it has answered a first lookup, and how long that took."""
    command = StdioServerParameters(
        command=str(Path(sys.executable).with_name("onceward")),
        args=["server", "code", "--root", str(root)],
        env={"XDG_STATE_HOME": str(root.with_name("state"))},
    )
    began = time.perf_counter()
    async with Client(command) as client:
        server = Server(client, *psutil.Process().children())
        await server.ask("find_definition", name="main")
        yield server, f"{time.perf_counter() - began:.2f} s (CPU {server.cpu():.2f})"


def peak(process):
    kilobytes = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())
    return f"{int(kilobytes[1]) * 1024 / 1e6:.0f} MB"


def sdk_import():
    began, before = time.perf_counter(), sum(os.times()[2:4])
    script = "import gc, os; gc.disable(); import mcp.server.lowlevel; os._exit(0)"
    subprocess.run([sys.executable, "-c", script], check=True)
    return f"{time.perf_counter() - began:.2f} s (CPU {sum(os.times()[2:4]) - before:.2f})"


async def sample(server, files):
    """One class, function or method from each of some files, all chosen by the seed."""
    chance, symbols = random.Random(SEED), []
    for path in chance.sample(files, len(files)):
        result = await server.client.call_tool("outline", {"path": path, "limit": 500})
        found = [] if result.is_error else result.structured_content["results"]
        if found := [each for each in found if each["kind"] in ("class", "function", "method")]:
            symbols.append(chance.choice(found))
        if len(symbols) == SAMPLED:
            break
    return symbols


async def edit_delay(server, root, paths):
    spans = []
    for number, path in enumerate(paths):
        with (root / path).open("a") as file:
            file.write(f"\ndef just_added_{number}(): pass\n")
        began = time.perf_counter()
        while not (await server.ask("find_definition", name=f"just_added_{number}"))["total"]:
            await asyncio.sleep(0.005)
        spans.append(1000 * (time.perf_counter() - began))
    return f"{median(spans):.0f} ms, at most {max(spans):.0f}"


def grep(root, name):
    output = subprocess.run(["grep", "-rnw", name], cwd=root, capture_output=True).stdout
    hits = re.findall(rb"^([^:\n]+):(\d+):", output, re.MULTILINE)
    return {(path.decode(), int(line)) for path, line in hits}, len(output)


def position(symbol):
    return {key: symbol[key] for key in ("path", "line", "column")}


async def accuracy(server, root, symbols):
    scores = {"exact": [], "by name": [], "`grep -rnw`": []}
    for symbol in symbols:
        truth, size, exact = await server.references(**position(symbol))
        if exact:
            by_name = await server.references(**position(symbol), by_name=True)
            found = (truth, size), by_name[:2], grep(root, symbol["name"].split(".")[-1])
            for rows, (lines, size) in zip(scores.values(), found, strict=True):
                right = len(lines & truth)
                rows.append((right / len(lines), right / len(truth), size))
    figures = {"Symbols that `ty` answered for": f"{len(scores['exact'])} of {len(symbols)}"}
    for way, rows in scores.items():
        precision, recall, sizes = zip(*rows, strict=True)
        if way != "exact":
            figures[f"Precision and recall, {way}"] = f"{mean(precision):.2f}, {mean(recall):.2f}"
        figures[f"Answer size, {way}"] = f"{median(sizes):,.0f} B, mean {mean(sizes):,.0f}"
    return figures


async def measure(wanted, scratch):
    root = scratch / "code"
    files, lines = copy(root, wanted)
    figures = {"Code": f"{lines:,} lines, {len(files):,} files"}
    async with started(root) as (server, figures["Cold index"]):
        symbols = await sample(server, files)
        names = [{"name": symbol["name"].split(".")[-1]} for symbol in symbols]
        positions = [position(symbol) for symbol in symbols]
        for label, tool, calls in [
            ("`find_definition` by name", "find_definition", names),
            (
                "`find_references` by name",
                "find_references",
                [n | {"by_name": True} for n in names],
            ),
            ("`search_symbols`", "search_symbols", [{"query": n["name"][:6]} for n in names]),
        ]:
            figures[label] = await server.timed(tool, calls)
        figures["Edit visible"] = await edit_delay(server, root, [s["path"] for s in symbols[:20]])
        figures["Peak memory"] = peak(server.process)
    stored = sum(path.stat().st_size for path in scratch.glob("state/**/*.db*"))
    figures["Index on disk"] = f"{stored / 1e6:.0f} MB"
    async with started(root) as (server, figures["Warm start"]):
        figures["Python and the SDK's import alone"] = sdk_import()
        if wanted <= LARGEST_FOR_TY:
            for tool in ("find_definition", "find_references"):
                figures[f"`{tool}`, exact"] = await server.timed(tool, positions)
            figures["Peak memory of `ty`"] = peak(*server.process.children())
            figures |= await accuracy(server, root, symbols)
    return figures


def main():
    parser = argparse.ArgumentParser("python -m bench.code_server", description=__doc__)
    parser.add_argument(
        "--lines",
        nargs="+",
        type=int,
        default=[400_000, 4_000_000],
        help="a column for each size; `ty` and grep are measured up to a million",
    )
    options = parser.parse_args()
    columns = []
    for wanted in options.lines:
        print(f"Measuring {wanted:,} lines", file=sys.stderr)
        with tempfile.TemporaryDirectory() as scratch:
            columns.append(asyncio.run(measure(wanted, Path(scratch))))
    for number, label in enumerate(columns[0]):
        print("|", " | ".join([label, *(column.get(label, "") for column in columns)]), "|")
        if number == 0:
            print("|---" * (len(columns) + 1) + "|")


if __name__ == "__main__":
    main()
