"""Imports point one way, and only the engine and the renderer know SGLang."""

import ast
import re
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
BASE = {"config", "core", "policy"}
TOOLS = BASE | {"telemetry", "traces", "shadow"}
HTTP = TOOLS | {"tenancy", "semantic"}
PRODUCT = HTTP | {"store", "cache", "server", "stage", "plan", "explain", "render"}
MAY_IMPORT = {
    "config": set(),
    "policy": set(),
    "core": {"config"},
    "store": {"config"},
    "telemetry": {"config"},
    "cache": BASE | {"store"},
    "render": {"config", "core", "sglang"},
    "traces": BASE | {"telemetry", "render"},
    "shadow": BASE | {"traces"},
    "plan": TOOLS,
    "explain": TOOLS,
    "tenancy": BASE | {"telemetry"},
    "semantic": BASE | {"telemetry", "tenancy", "torch"},
    "server": HTTP | {"render", "explain"},
    "stage": HTTP,
    "engine": HTTP | {"store", "cache", "render", "server", "patches", "sglang", "torch"},
    "patches": HTTP | {"cache", "server", "engine", "sglang", "torch"},
    "launch": HTTP | {"engine"},
    "harness": PRODUCT | {"engine", "launch", "sglang", "torch"},
    # Benchmarks run SGLang's own storage back ends as peers.
    "bench": PRODUCT | {"engine", "launch", "harness", "sglang", "torch"},
    "cli": PRODUCT | {"engine", "launch", "harness", "bench"},
}


def folder_of(area):
    return ROOT / "patches" if area == "patches" else ROOT / "radixkv" / area


def imported_by(area):
    """Yields (file, dotted name), for imports inside functions too."""
    for file in sorted(folder_of(area).rglob("*.py")):
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                assert not getattr(node, "level", 0), f"{file} has a relative import"
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                yield from ((file.relative_to(ROOT), prefix + alias.name) for alias in node.names)


def area_of(name):
    top, *rest = name.split(".")
    return rest[0] if top == "radixkv" and rest else top.removeprefix("radixkv_")


def test_every_package_has_its_place_in_the_order():
    packages = {file.parent.name for file in (ROOT / "radixkv").glob("*/__init__.py")}
    assert packages | {"patches"} == MAY_IMPORT.keys()


@pytest.mark.parametrize("area", MAY_IMPORT)
def test_imports_point_one_way(area):
    barred = {*MAY_IMPORT, "sglang", "torch"} - MAY_IMPORT[area] - {area}
    assert [f"{file}: {name}" for file, name in imported_by(area) if area_of(name) in barred] == []


def test_no_two_files_import_each_other():
    edges = set()
    for area in MAY_IMPORT:
        for file, name in imported_by(area):
            importer = ".".join(file.with_suffix("").parts).replace("patches.", "radixkv_patches.")
            edges |= {(importer, name), (importer, name.rpartition(".")[0])}
    assert [(a, b) for a, b in sorted(edges) if a < b and (b, a) in edges] == []


def test_any_is_rare():
    sources = [file.read_text() for area in MAY_IMPORT for file in folder_of(area).rglob("*.py")]
    uses = sum(
        isinstance(n, ast.Name) and n.id == "Any" for text in sources for n in ast.walk(ast.parse(text))
    )
    assert 1000 * uses / sum(text.count("\n") for text in sources) < 8


def test_every_library_that_we_import_is_declared():
    def plain(requirement):
        return re.match(r"[\w.-]+", requirement)[0].lower().replace("_", "-")

    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    declared = set(map(plain, project["dependencies"] + project["optional-dependencies"]["semantic"]))
    providers = packages_distributions()
    tops = {name.split(".")[0] for area in MAY_IMPORT if area != "bench" for _, name in imported_by(area)}
    libraries = tops - sys.stdlib_module_names - {"radixkv", "radixkv_patches"}
    missing = [top for top in libraries if declared.isdisjoint(map(plain, providers.get(top, [top])))]
    assert not missing, f"add to pyproject.toml: {', '.join(sorted(missing))}"
