"""Imports go one way, folders keep their private members, and optional packages load late."""

import ast
import re
import sys
from collections import defaultdict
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
    assert order.index("_peer_transfer") < order.index("_session_state") < order.index("_endpoint")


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


def code_of(text):
    """Without comments, docstrings and imports, whose dotted paths look like attributes."""
    text = re.sub(r'(?s)""".*?"""', "", text)
    return re.sub(r"(?m)(^|\s)# .*", "", CYTHON.sub("", text))


def members_defined_in(code):
    """Underscore methods, declared fields, and attributes that are assigned on `self`."""
    targets = re.findall(r"(?m)^[ \t]*(\(?self\..*)(?: = |: )", code)
    declared = re.findall(r"(?m)^[ \t]+(?:def|cdef|cpdef) ([^(=\n]*)", code)
    return {
        *re.findall(r"\bself\.(_[a-z]\w*)\b(?![.\[(])", " ".join(targets)),
        *re.findall(r"\b_[a-z]\w*", " ".join(declared)),
        *re.findall(r"(?m)^    (_[a-z]\w*)(?::| =)", code),
    }


def trespasses(texts):
    """Each use of an underscore member that only other folders define, as (path, name)."""
    owners = defaultdict(set)
    for path, text in texts.items():
        for name in members_defined_in(code_of(text)):
            owners[name].add(path.parts[1])
    for path, text in texts.items():
        for name in sorted(set(re.findall(r"(?<=[\w)\]])\.(_[a-z]\w*)", code_of(text)))):
            if owners[name] and path.parts[1] not in owners[name]:
                yield str(path), name
        for name in imports_of(path, text):
            top, *rest = name.split(".")
            is_foreign = top == "kvcuda" and len(rest) > 2 and rest[0] != path.parts[1]
            if is_foreign and rest[-1].startswith("_"):
                yield str(path), rest[-1]


def test_no_folder_uses_the_private_members_of_another():
    suffixes = ".py", ".pyi", ".pyx", ".pxd"
    paths = [p.relative_to(ROOT) for p in (ROOT / "kvcuda").rglob("*") if p.suffix in suffixes]
    assert list(trespasses({path: (ROOT / path).read_text() for path in paths})) == []


@pytest.mark.parametrize(
    ("suffix", "owner", "user", "is_seen"),
    [
        ("py", "self._x = 1", "device._x", True),
        ("py", "self._w, self._x = 1, 2", "f()._x.y", True),
        ("py", "self._w = self._x = 1", "a._x", True),
        ("py", "self._x: int = 1", "caches[0]._x = 2", True),
        ("py", "class A:\n    _x: int", "f'{self._device._x}'", True),
        ("py", "class A:\n    def _x(self): ...", "class B(A):\n    y = self._x()", True),
        ("py", "def _x(): ...", "from ..core._a import _x", True),
        ("pxd", "cdef class A:\n    cdef readonly int _w, _x", "(<A>a)._x", True),
        ("pyx", "cdef class A:\n    cpdef int _x(self) except -1", "a._x()", True),
        ("py", "self._x = 1", "self._x = 2\nother._x", False),
        ("py", "self._x = 1", "row._replace()  # Not a._x.", False),
        ("py", "self._x = 1", "from ..core._x import y", False),
    ],
)
def test_the_check_sees_each_kind_of_private_member(suffix, owner, user, is_seen):
    path = Path(f"kvcuda/paged/_b.{suffix}")
    found = trespasses({Path(f"kvcuda/core/_a.{suffix}"): owner, path: user})
    assert list(found) == [(str(path), "_x")] * is_seen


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
