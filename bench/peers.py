"""The other gateways: their versions, and how each is installed and started."""

import shlex
import subprocess
import sys
from pathlib import Path

BENCH = Path(__file__).parent
HOME = BENCH.parent / ".peers" / "bench"
VERSIONS = {"supergateway": "4.0.0", "mcp-proxy": "0.13.0", "fastmcp": "4.2.10"}
# It also deduplicates writes. It speaks only stdio, so it meets the faults and not the load.
STDIO_VERSIONS = {"agentraas": "0.14.0"}

# The SDK does most of a Python peer's work, so it is pinned too.
SDKS = {"mcp-proxy": "mcp==1.30.0", "fastmcp": "mcp==2.4.1"}
# Neither asks for these, but both are faster with them, and Onceward has them.
SPEEDUPS = ["httptools", "uvloop"]
GITHUB_DOCUMENT = "package/generated/api.github.com.json"
RELEASE = "8550ed5"  # Of Onceward itself.
DBOS = "3.4.0"  # No gateway, but the workflow engine that plans are compared with.


def install(name):
    folder, version = HOME / name, {**VERSIONS, **STDIO_VERSIONS, "dbos": DBOS}[name]
    if name == "supergateway":
        quiet = ["--ignore-scripts", "--no-audit", "--no-fund", "--loglevel=error"]
        steps = [["npm", "install", "--prefix", folder, *quiet, f"{name}@{version}"]]
    else:
        wanted = [f"{name}=={version}", *([SDKS[name], *SPEEDUPS] if name in SDKS else [])]
        pip = [folder / "bin/pip", "install", "--quiet", "--disable-pip-version-check"]
        steps = [[sys.executable, "-m", "venv", folder], [*pip, *wanted]]
    stamp = folder / "installed"
    if not stamp.exists() or stamp.read_text() != repr(steps):
        print(f"Installing {name} {version} ...", file=sys.stderr)
        for step in steps:
            subprocess.run(step, check=True, stdout=sys.stderr)
        stamp.write_text(repr(steps))


def fetch_github_document():
    """Only that one file is unpacked, since the package has 400 MB of others."""
    folder = HOME / "github"
    if not (folder / GITHUB_DOCUMENT).exists():
        folder.mkdir(parents=True, exist_ok=True)
        pack = ["npm", "pack", "--silent", "@octokit/openapi@24.0.0"]
        archive = subprocess.check_output(pack, cwd=folder, text=True).strip()
        subprocess.run(["tar", "-xzf", archive, GITHUB_DOCUMENT], cwd=folder, check=True)


def release():
    """The command of the last release, from git's history, with today's dependencies."""
    source = HOME / RELEASE / "src"
    if not source.exists():
        source.parent.mkdir(parents=True, exist_ok=True)
        archive = subprocess.check_output(["git", "-C", BENCH.parent, "archive", RELEASE, "src"])
        subprocess.run(["tar", "-x", "-C", source.parent], input=archive, check=True)
        subprocess.run([sys.executable, "-m", "compileall", "-q", source], check=True)
    return ["env", f"PYTHONPATH={source}", sys.executable, "-m", "onceward"]


def command(name, port, server):
    """Serves `server` at /mcp, with logging off."""
    folder = HOME / name
    return {
        "supergateway": [
            folder / "node_modules/.bin/supergateway",
            *("--stdio", f"exec {shlex.join(server)}"),  # With exec, no shell counts as its memory.
            *("--outputTransport", "streamableHttp", "--stateful"),
            *("--port", port, "--logLevel", "none"),
        ],
        "mcp-proxy": [
            folder / "bin/mcp-proxy",
            *("--port", port, "--log-level", "ERROR", "--", *server),
        ],
        "bare relay": [sys.executable, BENCH / "relay.py", port, *server],
        "fastmcp": [folder / "bin/python", BENCH / "fastmcp_proxy.py", port, *server],
    }[name]


def agentraas(folder, server):
    """A repeat waits 30 s for the first call by default, which is longer than the client does."""
    options = "--db", folder / "agentraas.db", "--log", "", "--wait", 3
    return [HOME / "agentraas/bin/agentraas", "wrap", *options, "--", *server]
