"""Imports run downwards through the floors that docs/development.md lists."""

import ast
import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
ROWS = re.findall(r"^\| (\d) \| (.*?) \|", (ROOT / "docs/development.md").read_text("utf-8"), re.M)
# The floor of each module or package that lies directly in `convexgraph`.
FLOORS = {
    Path(name).stem: int(floor) for floor, names in ROWS for name in re.findall("`(.*?)`", names)
}
SOURCES = {
    path: Path(path.relative_to(ROOT).parts[name == "convexgraph"]).stem
    for name in ("convexgraph", "layers", "problems")
    for path in (ROOT / name).rglob("*.py")
}


def upward_imports(source, floor):
    """The parts above `floor` that any statement imports. The package itself is at the top."""
    names = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "a relative import hides its floor"
            names += [f"{node.module}.{alias.name}" for alias in node.names]
    parts = {f"{name}.".split(".")[1] for name in names if name.split(".")[0] == "convexgraph"}
    parts = {part if part in FLOORS else "__init__" for part in parts}
    return sorted(part for part in parts if FLOORS[part] > floor)


def test_every_module_has_a_floor_and_every_entry_exists():
    assert set(SOURCES.values()) == set(FLOORS)


def test_imports_run_downwards():
    found = {
        str(path.relative_to(ROOT)): upward_imports(path.read_text("utf-8"), FLOORS.get(part, 0))
        for path, part in SOURCES.items()
    }
    assert {path: parts for path, parts in found.items() if parts} == {}


def test_each_way_to_import_upwards_is_seen():
    source = """
import convexgraph as cg, convexgraph.cli
from convexgraph import data, design
def late():
    from convexgraph.layers.mpc import MPCLayer
    from convexgraph.problems.costs import Cost
"""
    assert upward_imports(source, FLOORS["problems"]) == ["__init__", "cli", "design", "layers"]
