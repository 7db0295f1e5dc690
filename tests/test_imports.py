"""Imports go one way, and optional packages are loaded only on request."""

import ast
import re
import sys
from graphlib import TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

import pytest

from .helpers import ROOT, run_script

# Each imports only from those before it.
LAYERS = ["core", "paged", "metrics", "offload", "blocks", "slots", "stores", "prefix"]
LAYERS += ["transfer", "jax", "testing", "cli", "__main__"]
REQUIRED = {"cuda", "kvcuda", "ml_dtypes", "numpy"}
CYTHON = re.compile(
    r"^[ \t]*(?:from +\S+ +c?import +(?:\([^)]*\)|(?:\\\n|.)*)|c?import +.*)", re.MULTILINE
)


def imports_of(path, text):
    """The full name of all that a file imports or cimports, in functions and for types too."""
    if path.suffix in (".pyx", ".pxd", ".pxi"):
        statements = CYTHON.findall(re.sub(r'(?s)""".*?"""', "", text))
        text = "\n".join(re.sub(r"\bcimport\b", "import", line.strip()) for line in statements)
    package = ".".join(path.parent.parts)
    for node in ast.walk(ast.parse(text)):
        match node:
            case ast.Import(names):
                yield from (alias.name for alias in names)
            case ast.ImportFrom(module, names, level):
                base = resolve_name("." * level + (module or ""), package)
                yield from (f"{base}.{alias.name}" for alias in names)
            case ast.Call(function, [ast.Constant(str(name)), *_]):
                if ast.unparse(function).endswith(("import_module", "__import__")):
                    yield resolve_name(name, package)


def forbidden(path, text):
    own = path.parts[1].partition(".")[0]
    if own == "__init__":
        allowed = set(LAYERS) - {"jax", "cli", "__main__"}
    else:
        allowed = set(LAYERS[: LAYERS.index(own)]) - {"jax"} | {own, "__version__"}
    for name in imports_of(path, text):
        top, layer, *_ = *name.split("."), None
        if top == "torch" or (top == "kvcuda" and layer not in allowed):
            yield name


def test_imports_go_one_way_and_none_is_of_torch():
    suffixes = ".py", ".pyi", ".pyx", ".pxd", ".pxi"
    paths = [p.relative_to(ROOT) for p in (ROOT / "kvcuda").rglob("*") if p.suffix in suffixes]
    assert Path("kvcuda/paged/_ops.pyx") in paths
    found = {str(path): list(forbidden(path, (ROOT / path).read_text())) for path in paths}
    assert {path: names for path, names in found.items() if names} == {}


def test_no_modules_of_transfer_import_each_other_in_a_circle():
    graph = {}
    for path in (ROOT / "kvcuda" / "transfer").glob("*.p[yx]*"):
        names = imports_of(path.relative_to(ROOT), path.read_text())
        own = (name.split(".")[2] for name in names if name.startswith("kvcuda.transfer."))
        graph.setdefault(path.stem, set()).update(own)
    order = list(TopologicalSorter(graph).static_order())
    assert order.index("_leg") < order.index("_job") < order.index("_endpoint")


def test_no_test_module_is_imported():
    """What tests share belongs in a helper module, or in a conftest.py if it is a fixture."""
    paths = [path.relative_to(ROOT) for path in (ROOT / "tests").rglob("*.py")]
    assert Path("tests/paged/test_store.py") in paths
    found = [
        f"{path}: {name}"
        for path in paths
        for name in imports_of(path, (ROOT / path).read_text())
        if re.match(r"tests\.(\w+\.)*test_", name)
    ]
    assert found == []


@pytest.mark.parametrize(
    ("path", "text", "name"),
    [
        ("core/_a.py", "from ..paged._cache import X", "kvcuda.paged._cache.X"),
        ("core/_a.py", "def f():\n    from .. import slots", "kvcuda.slots"),
        ("core/_a.pyi", "import kvcuda.metrics as m", "kvcuda.metrics"),
        ("paged/_a.py", "import kvcuda", "kvcuda"),
        ("paged/_a.py", "importlib.import_module('..cli', __package__)", "kvcuda.cli"),
        ("paged/_a.pxd", "from ..slots._b cimport (\n    X,\n)", "kvcuda.slots._b.X"),
        ("paged/_a.pyx", "cdef f():\n    from ..prefix import X", "kvcuda.prefix.X"),
        ("paged/_a.pyx", "cimport kvcuda.offload._b as b", "kvcuda.offload._b"),
        ("testing/_a.py", "from ..jax import store", "kvcuda.jax.store"),
        ("__init__.py", "from . import jax", "kvcuda.jax"),
        ("jax.py", "import os, torch.cuda", "torch.cuda"),
    ],
)
def test_the_check_sees_each_kind_of_import(path, text, name):
    assert list(forbidden(Path("kvcuda", path), text)) == [name]


def test_kvcuda_and_its_command_load_no_optional_package():
    script = """
        import sys
        before = set(sys.modules)
        import kvcuda, kvcuda.cli._main
        new = set(sys.modules) - before
        print(*(name for name in new if hasattr(sys.modules[name], "__file__")))
    """
    loaded = run_script(script, env={"KVCUDA_NVTX": "0"}).split()
    assert "kvcuda.cli._main" in loaded
    assert "kvcuda.jax" not in loaded
    packages = {name.partition(".")[0] for name in loaded if not name.startswith("_")}
    assert packages - sys.stdlib_module_names <= REQUIRED
