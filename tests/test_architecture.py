"""Rules for the source as a whole, such as which part may import which."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
SOURCES = [path for name in ("dp_lessons", "autograder") for path in (ROOT / name).rglob("*.py")]

# A part may import those in the rows above its own, and not its neighbours in the same row.
LAYERS = [
    ["gpus", "errors"],
    ["tracing"],
    ["exercises", "diagnosis"],
    ["lessons"],
    ["workspace", "fixes"],
    ["commands", "pytest_plugin"],
    ["cli"],
    ["__main__", "__init__"],
    ["autograder"],
]
RANK = {part: rank for rank, row in enumerate(LAYERS) for part in row}


def part_of(module):
    package, _, rest = module.partition(".")
    return rest.partition(".")[0] or "__init__" if package == "dp_lessons" else package


def owner(path):
    return part_of(".".join(path.relative_to(ROOT).with_suffix("").parts))


def nodes(path):
    return ast.walk(ast.parse(path.read_text(encoding="utf-8")))


def imports(path):
    for node in nodes(path):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path}: a relative import would escape this test"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_imports_point_one_way():
    wrong = [
        f"{path.relative_to(ROOT)} imports {name}"
        for path in SOURCES
        for name in imports(path)
        if name.split(".")[0] in ("dp_lessons", "autograder")
        and part_of(name) != owner(path)
        and RANK.get(part_of(name), RANK["__init__"]) >= RANK[owner(path)]
    ]
    assert wrong == []


def test_no_check_uses_the_fixes():
    users = {owner(p) for p in SOURCES for name in imports(p) if part_of(name) == "fixes"}
    assert users == {"fixes"}


def test_only_gpus_touches_the_private_names_of_torch():
    def private(dotted):
        first, *rest = dotted.split(".")
        return first in ("torch", "nn") and any(p[0] == "_" and p[-2:] != "__" for p in rest if p)

    wrong = []
    for path in (path for path in SOURCES if owner(path) != "gpus"):
        attributes = [node for node in nodes(path) if isinstance(node, ast.Attribute)]
        names = [*imports(path), *map(ast.unparse, attributes)]
        wrong += [f"{path.name}: {name}" for name in names if private(name)]
        internals = {"_parameters", "_buffers", "_modules", "_version", "_is_replica"}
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
