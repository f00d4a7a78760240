"""Imports follow the layer order, including those inside functions."""

import ast
import graphlib

from .support import ROOT

KERNEL_LAYERS = "locking threads ir math composites backend llvm runtime cpu cuda"
API_LAYERS = (
    "_files _frontend _dispatch _fuse _ops _interop _openmax nn special accuracy costs gate cli"
)
# A layer may import only those before it.
LAYERS = [
    *(f"fastact_kernels.{name}" for name in KERNEL_LAYERS.split()),
    *(f"fastact.{name}" for name in API_LAYERS.split()),
]
FILES = {
    ".".join(path.relative_to(directory).with_suffix("").parts).removesuffix(".__init__"): path
    for directory in (ROOT / "src", ROOT / "kernels")
    for path in directory.glob("fastact*/**/*.py")
}


def find_imports(module):
    """Return the project modules that `module` imports, except under TYPE_CHECKING."""
    path = FILES[module]
    package = module.split(".")[: None if path.name == "__init__.py" else -1]
    pending, found = [ast.parse(path.read_text("utf-8"))], set()
    while pending:
        node = pending.pop()
        if isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            start = package[: len(package) - node.level + 1] if node.level else []
            base = ".".join([*start, *filter(None, [node.module])])
            names = [f"{base}.{alias.name}" for alias in node.names]
            found |= {name if name in FILES else base for name in names}
        elif not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
            pending += ast.iter_child_nodes(node)
    return found & FILES.keys()


def get_layer(module):
    name = ".".join(module.split(".")[:2])
    return LAYERS.index(name) if name in LAYERS else None


def test_every_module_has_a_layer():
    outside = {module for module in FILES if get_layer(module) is None}
    packaging = {module for module in FILES if "._pyinstaller" in module}
    assert outside - packaging == {"fastact", "fastact.__main__", "fastact_kernels"}


def test_no_layer_imports_a_later_one():
    pairs = [(module, used) for module in FILES for used in find_imports(module)]
    layered = [(a, b) for a, b in pairs if None not in (get_layer(a), get_layer(b))]
    assert len(layered) > 300
    assert [(a, b) for a, b in layered if get_layer(a) < get_layer(b)] == []


def test_imports_have_no_cycle():
    graphlib.TopologicalSorter({module: find_imports(module) for module in FILES}).prepare()
