"""Each public docstring is enough to use its function: it explains every argument, and has an example that runs."""

import dataclasses
import doctest
import importlib
import inspect
import re
import textwrap
import typing

import numpy as np
import pytest

import arrayflow as af
from arrayflow.extend import Node, Options

MODULES = ["", ".plan", ".xarray", ".dask", ".beam", ".checkpoint", ".samples", ".extend"]
NEEDS_BEAM_OR_A_CLUSTER = re.compile(r"beam|distributed|engine=[\"']dask")


def members(cls):
    """The public methods and properties of a class, without those that it inherits from other packages."""
    ours = [base for base in cls.__mro__ if base.__module__.startswith("arrayflow.")]
    found = {name: getattr(cls, name) for base in ours for name in vars(base) if not name.startswith("_")}
    return {name: each for name, each in found.items() if inspect.isroutine(each) or isinstance(each, property)}


def public():
    """Every public function, class, method and property, by the name that a user would write."""
    found = {}
    for suffix in MODULES:
        module = importlib.import_module(f"arrayflow{suffix}")
        for name in module.__all__:
            each = getattr(module, name)
            if not inspect.ismodule(each) and not typing.get_origin(each):  # A type alias cannot have a docstring.
                found[f"af{suffix}.{name}"] = each
            if inspect.isclass(each) and not typing.get_origin(each):
                own = {key: member for key, member in members(each).items() if member not in found.values()}
                found |= {f"af{suffix}.{name}.{key}": member for key, member in own.items()}
    return found


def docstring(thing):
    """Its own, since `inspect.getdoc` would fall back on that of a base class."""
    return inspect.cleandoc(thing.__doc__ or "")


def section(thing, title):
    found = re.search(rf"^{title}:\n((?:    .*\n|\n)*)", docstring(thing) + "\n", re.MULTILINE)
    return textwrap.dedent(found[1]).strip() if found else ""


def explained(thing, title):
    """The names that have an entry in a section. One entry may explain several, as in "rank, world: ..."."""
    entries = re.findall(r"^([*\w][*\w, ]*):\s+\S", section(thing, title), re.MULTILINE)
    return {name.strip("* ") for entry in entries for name in entry.split(",")}


def arguments(function):
    return set(inspect.signature(function).parameters) - {"self"}


def example_code(thing):
    return "".join(each.source for each in doctest.DocTestParser().get_examples(docstring(thing)))


def omissions(thing, is_method=False):
    """What the docstring lacks."""
    if not docstring(thing):
        return ["a docstring"]
    if isinstance(thing, property) or (inspect.isclass(thing) and issubclass(thing, Exception)):
        return []
    if inspect.isclass(thing):
        # A constructor is public if the example calls it. The other classes come from functions.
        names = arguments(thing) if re.search(rf"\b{thing.__name__}\(", example_code(thing)) else set()
        if dataclasses.is_dataclass(thing):
            names |= {field.name for field in dataclasses.fields(thing) if not field.name.startswith("_")}
        lacks = sorted(names - explained(thing, "Args") - explained(thing, "Attributes"))
    elif is_method and not arguments(thing):
        return []  # The example of its class will do.
    else:
        shared = {"options"} if explained(thing, "Shared options") == set(Options.__annotations__) else set()
        lacks = sorted(arguments(thing) - explained(thing, "Args") - shared)
        if inspect.signature(thing).return_annotation not in (None, "None") and not section(thing, "Returns"):
            lacks.append("Returns:")
        if thing in members(Node).values():
            return lacks  # These are overridden, not called, as the example of the class shows.
    return lacks + ["Example:"] * (">>> " not in section(thing, "Example"))


def run_example(thing, name):
    """Returns how many statements ran, and doctest's report of those that failed."""
    test = doctest.DocTestParser().get_doctest(docstring(thing), {"af": af, "np": np}, name, None, None)
    runner = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    test.examples = [each for each in test.examples if not each.options.get(doctest.SKIP)]
    report = []
    return runner.run(test, out=report.append).attempted, "".join(report)


PUBLIC = public()
EXAMPLES = [
    pytest.param(name, marks=[pytest.mark.long] if NEEDS_BEAM_OR_A_CLUSTER.search(code) else [])
    for name, thing in PUBLIC.items()
    if (code := example_code(thing))
]


@pytest.mark.parametrize("name", PUBLIC)
def test_the_docstring_is_complete(name):
    assert omissions(PUBLIC[name], is_method=name.rpartition(".")[0] in PUBLIC) == []


@pytest.mark.parametrize("name", EXAMPLES)
def test_the_example_runs_alone_in_an_empty_folder(name):
    assert not re.search(r"\b(torch|jax|webbrowser)\b|\b(https?|gs|s3)://", example_code(PUBLIC[name]))
    statements, failures = run_example(PUBLIC[name], name)
    assert not failures, failures
    assert statements


def test_builders_methods_and_properties_are_all_checked():
    assert {"af.open", "af.plan.copy", "af.Plan.run", "af.Box.of", "af.Array.shape", "af.samples.Table"} < set(PUBLIC)


def test_omissions_and_wrong_examples_are_noticed():
    def incomplete(a, b, *more, c=0, **options) -> int:
        """Mentions b: but not as an argument.

        Args:
            a, c: Two numbers, of which
                more: is not one.
            options:
        """

    def wrong():
        """Has an example.

        Example:
            >>> 1 + 1
            3
        """

    assert omissions(incomplete) == ["b", "more", "options", "Returns:", "Example:"]
    assert omissions(incomplete, is_method=True) == omissions(incomplete)
    assert omissions(lambda: None) == ["a docstring"]
    assert "Expected:\n    3\nGot:\n    2" in run_example(wrong, "wrong")[1]
