"""Rules for the source as a whole, beside the import contracts in pyproject.toml."""

import ast
import graphlib
import subprocess
import sys
from collections import Counter
from pathlib import Path

import grimp
import pytest

from dp_lessons import layout

ROOT = Path(__file__).parents[1]
SOURCES = [path for name in ("dp_lessons", "autograder") for path in (ROOT / name).rglob("*.py")]


def nodes(path):
    return ast.walk(ast.parse(path.read_text(encoding="utf-8")))


def imports(path):
    for node in nodes(path):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_no_module_imports_itself_through_others():
    """import-linter compares siblings. This also sees a cycle through a package's __init__."""
    graph = grimp.build_graph("dp_lessons", "autograder", cache_dir=None)
    edges = {name: graph.find_modules_directly_imported_by(name) for name in graph.modules}
    in_packages = [path for path in SOURCES if path.with_name("__init__.py").exists()]
    assert len(list(graphlib.TopologicalSorter(edges).static_order())) == len(in_packages)


def test_no_class_name_has_two_meanings():
    per_lesson = ("lessons", "fixes", "scaffold")
    sources = [path for path in SOURCES if path.parent.name not in per_lesson]
    classes = (
        n.name for path in sources for n in next(nodes(path)).body if type(n) is ast.ClassDef
    )
    assert [name for name, count in Counter(classes).items() if count > 1] == []


def test_whatever_is_new_is_secret(tmp_path, monkeypatch):
    names = ["gpus/a.py", "cli.py", "solutions/a.py", "key.py", "__pycache__/key.cpython-311.pyc"]
    for path in (tmp_path / "dp_lessons" / name for name in names):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    monkeypatch.setattr(layout, "HOME", tmp_path)
    assert [path.name for path in layout.shipped_files("dp_lessons")] == ["cli.py", "a.py"]
    secret = sorted(path.name for path in layout.secrets(tmp_path))
    assert secret == ["key.cpython-311.pyc", "key.py", "solutions"]
    assert not any(map(layout.is_allowed, ["dp_lessons.solutions.a", "autograder.verify"]))


def test_only_the_simulator_and_one_module_touch_the_private_names_of_torch():
    def private(dotted):
        first, *rest = dotted.split(".")
        return first in ("torch", "nn") and any(p[0] == "_" and p[-2:] != "__" for p in rest if p)

    wrong = []
    for path in (path for path in SOURCES if {"gpus", "torch_internals.py"}.isdisjoint(path.parts)):
        attributes = [node for node in nodes(path) if isinstance(node, ast.Attribute)]
        names = [*imports(path), *map(ast.unparse, attributes)]
        wrong += [f"{path.name}: {name}" for name in names if private(name)]
        internals = {"_parameters", "_buffers", "_modules", "_version", "_is_replica", "_cdata"}
        wrong += [f"{path.name}: .{node.attr}" for node in attributes if node.attr in internals]
    assert wrong == []


@pytest.mark.parametrize("module", ["dp_lessons", "dp_lessons.cli"])
def test_importing_the_package_does_not_import_torch(module):
    script = f"import sys, {module}; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0


def test_no_message_loses_its_end_at_a_line_break():
    """Without brackets, the second line of a long string is a statement that does nothing."""
    stranded = [
        f"{path.relative_to(ROOT)}:{statement.lineno}"
        for path in SOURCES
        for node in nodes(path)
        for _, block in ast.iter_fields(node)
        if isinstance(block, list)
        for statement in block[1:]
        if isinstance(statement, ast.Expr)
        and isinstance(statement.value, ast.Constant | ast.JoinedStr)
    ]
    assert stranded == []
