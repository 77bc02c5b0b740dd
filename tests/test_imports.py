"""What import-linter's layers do not show: no cycle within a layer, and no import by name that goes round them."""

import ast
import graphlib
from pathlib import Path

import grimp
import pytest

import arrayflow

# Classes that hold each other. The first module names the second only in annotations, and never imports it to run.
MUTUAL_TYPES = {
    ("arrayflow.array.cache", "arrayflow.array.volume"),
    ("arrayflow.array.volume", "arrayflow.array.view"),
    ("arrayflow.runtime.bundle", "arrayflow.runtime.operation"),
    ("arrayflow.samples.columns", "arrayflow.samples.table"),
    ("arrayflow.stores.bulk", "arrayflow.stores.local"),
}
MAY_IMPORT_BY_NAME = {
    "__init__.py",  # the public names, when they are first used
    "errors.py",  # optional packages
    "identity/walk.py",  # the modules that a user's function imports
    "integrations.py",
    "plan/jobs/functions.py",  # the functions that a job file names
}


def imports(package, **options):
    """Each import of one of the package's modules by another, even inside a function."""
    graph = grimp.build_graph(package, cache_dir=None, **options)
    return {(module, other) for module in graph.modules for other in graph.find_modules_directly_imported_by(module)}


def cycle_in(pairs):
    sorter = graphlib.TopologicalSorter()
    for module, other in pairs:
        sorter.add(module, other)
    try:
        sorter.prepare()
    except graphlib.CycleError as error:
        return error.args[1]
    return None


def imports_by_name(source):
    names = (getattr(node, "attr", None) or getattr(node, "id", None) for node in ast.walk(ast.parse(source)))
    return not {"import_module", "__import__"}.isdisjoint(names)


def test_no_modules_import_each_other_in_a_cycle():
    every = imports("arrayflow")
    assert every - imports("arrayflow", exclude_type_checking_imports=True) >= MUTUAL_TYPES
    assert cycle_in(every - MUTUAL_TYPES) is None


def test_a_cycle_through_a_function_is_found(tmp_path, monkeypatch):
    (package := tmp_path / "circular").mkdir()
    for name, text in {"__init__": "", "a": "import circular.b", "b": "def f():\n    from circular import a"}.items():
        (package / f"{name}.py").write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    assert set(cycle_in(imports("circular"))) == {"circular.a", "circular.b"}


def test_only_the_listed_modules_import_by_name():
    root = Path(arrayflow.__file__).parent
    found = {path.relative_to(root).as_posix() for path in root.rglob("*.py") if imports_by_name(path.read_bytes())}
    assert found == MAY_IMPORT_BY_NAME


@pytest.mark.parametrize("source", ["importlib.import_module(x)", "import_module(x)", "__import__(x)"])
def test_an_import_by_name_is_found(source):
    assert imports_by_name(source)
