"""The import order across packages, including imports inside functions."""

import ast
import graphlib
import importlib.util

import pytest

from helpers import ROOT

COMMANDS = {"data", "train", "evaluate", "detect", "demo"}
KIT_LAYERS = [
    {"utils"},
    {"images"},
    {"structures"},
    {"tiles", "annotations"},
    {"visualization"},
    {"data"},
    {"augment", "modeling"},
    {"baselines", "plus"},
    {"methods"},
    {"settings"},
    {"migration"},
    {"checkpoint"},
    {"inference"},
    {"evaluation"},
    {"training"},
]
# A module imports from its own package or from an earlier layer.
LAYERS = [
    {"faster_rcnn"},
    {"mgdat"},
    *({f"mgdat_kit.{name}" for name in layer} for layer in KIT_LAYERS),
    {"mgdat_kit", "mgdat_kit.__main__"},
    {"commands"},
    {"benchmarks"},
]
LAYER_INDEX = {package: index for index, layer in enumerate(LAYERS) for package in layer}
MODULE_PATHS = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in [*ROOT.glob("*.py"), *ROOT.glob("mgdat_kit/**/*.py")]
} | {path.stem: path for path in ROOT.glob("benchmarks/*.py")}


def get_package(module):
    if MODULE_PATHS[module].parent == ROOT / "benchmarks":
        return "benchmarks"
    return "commands" if module in COMMANDS else ".".join(module.split(".")[:2])


def parse_imports(source, parent_package=""):
    """Return the name of every module that `source` imports, at any nesting depth."""
    modules = set()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            modules |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            base = importlib.util.resolve_name(
                "." * node.level + (node.module or ""), parent_package
            )
            for alias in node.names:
                submodule = f"{base}.{alias.name}"
                modules.add(submodule if submodule in MODULE_PATHS else base)
    return modules


def read_imports(path):
    return parse_imports(path.read_text("utf-8"), ".".join(path.parent.relative_to(ROOT).parts))


def is_import_allowed(importer, imported):
    importer, imported = get_package(importer), get_package(imported)
    return importer == imported or LAYER_INDEX[imported] < LAYER_INDEX[importer]


@pytest.fixture(scope="module")
def import_graph():
    return {name: read_imports(path) & MODULE_PATHS.keys() for name, path in MODULE_PATHS.items()}


def test_every_module_belongs_to_a_layer():
    assert {get_package(module) for module in MODULE_PATHS} == LAYER_INDEX.keys()


def test_imports_follow_the_layer_order(import_graph):
    violations = [
        f"{importer} imports {imported}"
        for importer, imports in import_graph.items()
        for imported in imports
        if not is_import_allowed(importer, imported)
    ]
    assert violations == []


@pytest.mark.parametrize(
    "source",
    [
        "import train",
        "from mgdat_kit import Detector",
        "from mgdat_kit import augment",
        "from ..training import task",
        "def build():\n    from mgdat_kit.settings import Settings",
    ],
)
def test_import_from_same_or_later_layer_is_a_violation(source):
    [imported] = parse_imports(source, "mgdat_kit.modeling")
    assert not is_import_allowed("mgdat_kit.modeling.build", imported)


def test_import_graph_has_no_cycle(import_graph):
    order = list(graphlib.TopologicalSorter(import_graph).static_order())
    assert order.index("faster_rcnn") < order.index("mgdat") < order.index("train")


@pytest.mark.parametrize("package", ["data", "modeling", "inference", "evaluation"])
def test_package_does_not_import_settings(package, import_graph):
    importers = [name for name, imports in import_graph.items() if "mgdat_kit.settings" in imports]
    assert f"mgdat_kit.{package}" not in map(get_package, importers)


def test_test_modules_have_unique_names_and_do_not_import_each_other():
    paths = list(ROOT.glob("tests/**/test_*.py"))
    test_modules = {path.stem for path in paths}
    assert len(test_modules) == len(paths)
    for path in paths:
        assert not read_imports(path) & (test_modules | {"conftest"}), path
