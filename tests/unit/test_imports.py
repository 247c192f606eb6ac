"""Imports point one way, and the pure packages reach no I/O and no clock."""

import ast
from importlib.util import resolve_name
from pathlib import Path

import pytest

SOURCE = Path(__file__).parents[2] / "src"

# A package may import from any later row. The bundled servers stand apart.
LAYERS = [
    {"event_store"},
    {"__main__", "packets"},
    {"cli"},
    {"doctor"},
    {"install", "agent", "console", "adapters"},
    {"library"},
    {"node"},
    {"front"},
    {"telemetry", "notify"},
    {"plans"},
    {"engine"},
    {"ledger", "upstream"},
    {"world"},
    {"concurrency", "system"},
    {"config"},
    {"core", "protocol"},
]
ALLOWED = {
    package: {package}.union(*LAYERS[row + 1 :])
    for row, layer in enumerate(LAYERS)
    for package in layer
}
ALLOWED["core"].add("protocol")
ALLOWED["cli"].add("servers")
ALLOWED["servers"] = {"servers", "config"}  # For the one rule of what is a secret.
ALLOWED["__init__"] = {"event_store", "library", "core"}

PURE = {"core", "protocol"}
IMPURE = {"asyncio", "socket", "time", "os", "subprocess"}


def imported(source, package):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


def faults(path, source):
    """The imports that the file at `path`, such as onceward/core/x.py, must not have."""
    own = path.with_suffix("").parts[1]
    if own not in ALLOWED:
        return [f"{own} has no place in LAYERS"]
    found = []
    for name in imported(source, ".".join(path.parts[:-1])):
        top, package, *_ = [*name.split("."), "__version__"]
        against_the_flow = top == "onceward" and package not in {"__version__", *ALLOWED[own]}
        if against_the_flow or (own in PURE and top in IMPURE):
            found.append(name)
    return found


def test_imports_point_one_way():
    found = {
        str(file.relative_to(SOURCE)): faults(file.relative_to(SOURCE), file.read_bytes())
        for file in SOURCE.glob("onceward/**/*.py")
    }
    assert len(found) > 10
    assert {file: names for file, names in found.items() if names} == {}


@pytest.mark.parametrize(
    ("package", "source"),
    [
        ("core", "import os.path"),
        ("protocol", "def late():\n    from time import monotonic"),
        ("config", "from onceward import ledger"),
        ("ledger", "from ..upstream import stdio"),
        ("engine", "import onceward.front.http"),
        ("servers", "from onceward.core.policy import Policy"),
        ("unplaced", ""),
    ],
)
def test_a_wrong_import_is_noticed(package, source):
    assert faults(Path("onceward", package, "module.py"), source)
