"""The official client times out on a slow commit and tries again."""

import asyncio
import json

import official
import pytest
from installed import git_server
from rig import ONCEWARD, until

HOOK = """#!/bin/sh
# Slow until told otherwise, and it stages another change, as a formatter would.
touch ../hook-began
while [ ! -e ../hook-may-end ]; do
    kill -0 $PPID || exit 1
    sleep 0.05
done
echo formatted >> notes.txt
git add notes.txt
"""


def git(rig, *args):
    run = rig.run(["git", "-C", str(rig.home / "repo"), *args])
    assert run.returncode == 0, run.stderr
    return run.stdout


@pytest.fixture
def server(rig):
    command, repo = git_server(), rig.home / "repo"
    repo.mkdir()
    git(rig, "init")
    git(rig, "config", "user.name", "Ada")
    git(rig, "config", "user.email", "ada@example.com")
    git(rig, "commit", "--allow-empty", "-m", "Begin")
    (repo / "notes.txt").write_text("draft\n")
    git(rig, "add", "notes.txt")
    hook = repo / ".git" / "hooks" / "post-commit"
    hook.write_text(HOOK)
    hook.chmod(0o755)
    return [*command, "--repository", str(repo)]


async def commit_with_one_retry(rig, server, mode):
    from mcp import MCPError

    arguments = {"repo_path": str(rig.home / "repo"), "message": "Add notes"}
    async with official.client(rig, server, mode=mode, read_timeout_seconds=30) as client:
        await client.list_tools()
        with pytest.raises(MCPError, match="timed out"):
            await client.call_tool("git_commit", arguments, read_timeout_seconds=1.5)
        await asyncio.to_thread(until, (rig.home / "hook-began").exists)
        (rig.home / "hook-may-end").touch()
        retry = await client.call_tool("git_commit", arguments)
        assert not retry.is_error, json.dumps(retry.model_dump())
    return git(rig, "log", "--format=%s").splitlines().count("Add notes")


def test_directly_the_retry_commits_twice(rig, server):
    assert asyncio.run(commit_with_one_retry(rig, server, "auto")) == 2


@pytest.mark.parametrize("mode", ["legacy", "auto"])
def test_through_onceward_the_retry_commits_once(rig, server, mode):
    wrapped = [*ONCEWARD, "wrap", "--", *server]
    assert asyncio.run(commit_with_one_retry(rig, wrapped, mode)) == 1
