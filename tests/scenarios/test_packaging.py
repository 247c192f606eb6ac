"""What a user installs works away from the checkout. These tests need a package index."""

import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PIP = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]

pytestmark = pytest.mark.timeout(600)


def run(*command, cwd):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.fixture
def source(tmp_path):
    """A copy of the project as it is now, committed or not."""
    copy = tmp_path / "source"
    shutil.copytree(ROOT / "src", copy / "src", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ["pyproject.toml", "README.md", "LICENSE", ".gitignore"]:
        shutil.copy(ROOT / name, copy)
    return copy


def demo_counts(rig, source, requirement):
    """Installs into a fresh environment, and runs the demo once the source has gone."""
    venv = rig.home / "venv"
    run(sys.executable, "-m", "venv", "--without-pip", venv, cwd=rig.home)
    python = venv / "bin" / "python"
    run(*PIP, "--python", python, "install", "--no-compile", requirement, cwd=rig.home)
    shutil.rmtree(source)
    rig.env["PYTHONPATH"] = ""
    demo = rig.run([venv / "bin" / "onceward", "demo"], seconds=90)
    assert demo.returncode == 0, demo.stderr
    return re.findall(r"books: (\d+) payment", demo.stdout)


def test_a_wheel_has_its_data_files_and_runs_the_demo(rig, source):
    run(*PIP, "wheel", "--no-deps", "--wheel-dir", "dist", source, cwd=rig.home)
    (wheel,) = (rig.home / "dist").glob("onceward-*.whl")
    data = (path for path in (source / "src").rglob("*.*") if path.suffix != ".py")
    names = {path.relative_to(source / "src").as_posix() for path in data}
    with zipfile.ZipFile(wheel) as archive:
        assert {"onceward/console/static/main.js"} < names <= set(archive.namelist())
    assert demo_counts(rig, source, wheel) == ["2", "1", "1"]


def test_an_install_from_a_git_url_runs_the_demo(rig, source):
    git = ["git", "-C", source, "-c", "user.name=Test", "-c", "user.email=test@example.com"]
    for step in [["init"], ["add", "."], ["commit", "--message", "All of it"]]:
        assert rig.run([*git, *step]).returncode == 0
    assert demo_counts(rig, source, f"git+{source.as_uri()}") == ["2", "1", "1"]
