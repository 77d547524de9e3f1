"""The rules of the source's layout, as docs/architecture.md gives them."""

import ast
import subprocess
import sys
from collections import Counter
from pathlib import Path

import azr

ROOT = Path(__file__).parents[1]
# A part may import only from the layers before its own.
LAYERS = [
    {"sandbox", "errors"},
    {"support", "config"},
    {"config_file", "messages"},
    {"model", "selfplay"},
    {"node"},
    {"sampling", "learning", "evaluation"},
    {"schedule", "store"},
    {"monitor", "planning"},
    {"runtime"},
    {"commands"},
    {"azr"},
    {"cli"},
    {"__main__"},
]
LAYER_OF = {part: index for index, parts in enumerate(LAYERS) for part in parts}


def sources(*packages):
    for package in packages:
        for path in (ROOT / package).rglob("*.py"):
            if path != ROOT / "engine/__init__.py":
                yield ".".join(path.relative_to(ROOT).with_suffix("").parts), ast.parse(path.read_bytes())


def imports(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def part_of(module):
    package, *rest = module.split(".")
    return rest[0] if package == "engine" else package


def test_imports_point_one_way():
    upward = [
        (module, name)
        for module, tree in sources("azr", "engine", "sandbox")
        for name in imports(tree)
        if name.split(".")[0] in ("azr", "engine", "sandbox")
        and part_of(name) != part_of(module)
        and LAYER_OF[part_of(name)] >= LAYER_OF[part_of(module)]
    ]
    assert upward == []


def test_the_algorithm_knows_no_torch_http_or_sql():
    used = {name.split(".")[0] for _, tree in sources("engine/selfplay") for name in imports(tree)}
    assert "trio" in used
    assert used.isdisjoint({"torch", "transformers", "h11", "sqlite3"})


def test_no_two_classes_share_a_name():
    names = Counter(
        node.name.lstrip("_")
        for _, tree in sources("azr", "engine", "sandbox", "bench", "scripts")
        for node in ast.walk(tree)
        if isinstance(node, ast.ClassDef)
    )
    assert [name for name, count in names.items() if count > 1] == []


def test_the_front_door_gives_what_it_tells_type_checkers():
    [(_, tree)] = sources("azr")
    declared = [name.rpartition(".") for name in imports(tree) if name.startswith(("engine", "sandbox"))]
    assert sorted(name for _, _, name in declared) == sorted(azr.__all__)
    for module, _, name in declared:
        assert getattr(azr, name) is getattr(sys.modules[module], name)


def test_only_exporting_loads_torch():
    names = [name for name in azr.__all__ if name != "export"]
    script = f"import sys; from azr import {', '.join(names)}; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "False\n"
