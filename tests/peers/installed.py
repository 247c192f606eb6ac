"""Finds the published peers that scripts/install-peers installs, or skips the test."""

import functools
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PEERS = ROOT / ".peers"
NODE_PROJECT = ROOT / "tests" / "node"


def need(path):
    if not path.exists():
        pytest.skip(f"{path.relative_to(ROOT)} is missing: run scripts/install-peers")
    return str(path)


@functools.cache
def node():
    program = shutil.which("node", path=PEERS / "node" / "bin") or shutil.which("node")
    version = program and subprocess.check_output([program, "--version"], text=True)
    if not version or int(version[1:].partition(".")[0]) < 22:
        pytest.skip("Node 22 is missing: run scripts/install-peers")
    return program


def node_program(name):
    return [node(), need(NODE_PROJECT / "node_modules" / ".bin" / name)]


def node_script(name):
    need(NODE_PROJECT / "node_modules" / "@modelcontextprotocol")
    return [node(), str(NODE_PROJECT / name)]


def git_server():
    if not shutil.which("git"):
        pytest.skip("git is missing")
    return [need(PEERS / "git" / "bin" / "mcp-server-git")]


def sqlite_server(database):
    return [need(PEERS / "sqlite" / "bin" / "mcp-server-sqlite"), "--db-path", str(database)]


def offline():
    """What stands before a command that is to have no network."""
    words = ["unshare", "--map-root-user", "--net"]
    trial = shutil.which("unshare") and subprocess.run([*words, "true"], capture_output=True)
    if not trial or trial.returncode:
        pytest.skip("a network namespace cannot be made here")
    return words


def browser_server(name, home):
    """It and its browser get no network and none of our variables, since both may call home."""
    program = [node(), need(PEERS / "browsers" / "node_modules" / ".bin" / name)]
    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is missing")
    variables = [f"HOME={home}", "PATH=/usr/bin:/bin", "CHROME_DEVTOOLS_MCP_NO_UPDATE_CHECKS=1"]
    flags = {  # In the namespace we are root, whom Chromium's sandbox refuses.
        "playwright-mcp": ["--no-sandbox"],
        "chrome-devtools-mcp": ["--chrome-arg=--no-sandbox", "--no-usage-statistics"],
    }[name]
    flags += ["--headless", "--isolated", "--executable-path", chromium]
    return [*offline(), "env", "-i", *variables, *program, *flags]
