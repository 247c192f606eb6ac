"""The example of a release, on the published git server."""

from installed import ROOT, git_server

EXAMPLE = ROOT / "examples" / "release"


def test_a_wrong_release_is_undone_and_a_right_one_is_committed_once(rig):
    (rig.env["GIT_SERVER"],) = git_server()
    repo = rig.home / "repo"

    def git(*args):
        run = rig.run(["git", "-C", str(repo), *args])
        assert run.returncode == 0, run.stderr
        return run.stdout.splitlines()

    def release(version):
        files = str(EXAMPLE / "release.yaml"), "--config", str(EXAMPLE / "onceward.toml")
        inputs = "--input", f"repo={repo}", "--input", f"version={version}"
        return rig.cli("plan", "run", *files, "--key", version, *inputs)

    repo.mkdir()
    git("init", "--initial-branch", "main")
    git("config", "user.name", "Ada")
    git("config", "user.email", "ada@example.com")
    git("commit", "--allow-empty", "-m", "Begin")
    (repo / "CHANGELOG.md").write_text("## 2.0\n")

    wrong = release("3.0")
    assert wrong.returncode == 1 and "Step review failed" in wrong.stderr
    assert git("status", "--short", "--branch") == ["## main", "?? CHANGELOG.md"]

    assert [release("2.0").returncode for _ in range(2)] == [0, 0]
    assert git("log", "--format=%s", "release-2.0") == ["Release 2.0", "Begin"]
