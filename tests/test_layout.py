"""Each folder imports only from those below it, and the upper ones that do without jax stay so."""

import ast
import graphlib
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
TOP_DOWN = ["scripts", "serve"] + [
    f"jgdn.{name}"
    for name in ("train", "engine", "text", "schedule", "device", "checkpoint", "model", "pallas", "common", "errors")
]
TOP_DOWN.append("jgdn.jax_internals")


def level(module):
    """None for another project's. `jgdn` itself, and its command, stand on the engine."""
    if module in ("jgdn", "jgdn.__init__"):
        return TOP_DOWN.index("jgdn.engine")
    if module == "jgdn.__main__":
        return TOP_DOWN.index("serve")
    found = next((i for i, name in enumerate(TOP_DOWN) if f"{module}.".startswith(f"{name}.")), None)
    assert found is not None or not module.startswith("jgdn."), f"{module} has no place in the layout"
    return found


def imports(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{file} has a relative import"
            yield node.module
            if node.module == "jgdn.pallas":
                yield from (f"{node.module}.{alias.name}" for alias in node.names)


def module_of(file):
    return ".".join(file.relative_to(ROOT).with_suffix("").parts)


@pytest.mark.parametrize("package", ["jgdn", "serve", "scripts"])
def test_no_import_points_upwards(package):
    pairs = [(module_of(file), name) for file in (ROOT / package).rglob("*.py") for name in imports(file)]
    assert pairs and not [(own, name) for own, name in pairs if level(name) is not None and level(name) < level(own)]
    assert not [(own, name) for own, name in pairs if name.partition(".")[0] == "tests"]


def test_there_is_no_import_circle():
    """Imports inside functions and under TYPE_CHECKING count too."""
    files = [file for package in ("jgdn", "serve") for file in (ROOT / package).rglob("*.py")]
    modules = {module_of(file).removesuffix(".__init__"): file for file in files}

    def imported(file):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                names = [f"{node.module}.{alias.name}" for alias in node.names]
                yield from (name if name in modules else node.module for name in names)

    graph = {module: modules.keys() & imported(file) for module, file in modules.items()}
    assert "jgdn.engine.client" in graph["jgdn.engine.engine"] and "jgdn.engine.engine" in graph["serve.service"]
    graphlib.TopologicalSorter(graph).prepare()  # raises a CycleError that names the circle


def test_text_and_scheduling_need_no_jax():
    modules = [
        module_of(file) for name in ("text", "schedule", "common") for file in (ROOT / "jgdn" / name).glob("[a-z]*.py")
    ]
    subprocess.run(
        [sys.executable, "-c", f"import sys, {', '.join(modules)}; assert 'jax' not in sys.modules"], check=True
    )


@pytest.mark.parametrize(
    ("folder", "others"), [("hopper", ["portable"]), ("portable", ["hopper"]), ("common", ["hopper", "portable"])]
)
def test_the_families_of_kernels_share_only_what_is_in_common(folder, others):
    names = {f"{name}." for file in (ROOT / "jgdn/pallas" / folder).glob("*.py") for name in imports(file)}
    assert names and not [name for name in names for other in others if name.startswith(f"jgdn.pallas.{other}.")]
