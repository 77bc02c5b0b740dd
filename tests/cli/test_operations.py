"""The commands, help and schema that come from each builder, also from those of other packages."""

import json
import pydoc
import shlex
import sys
from pathlib import Path

import jsonschema
import numpy as np
import pytest
import scipy.ndimage as ndi
from typer.testing import CliRunner

import arrayflow as af
from arrayflow import catalog
from arrayflow.cli.commands import app
from arrayflow.plan import registry
from arrayflow.plan.options import DESCRIPTIONS
from arrayflow.plan.request import Options
from tests.support import assert_same, counting, noise, python, stored

OPERATIONS = sorted(set(af.plan.__all__) - catalog.NOT_OPERATIONS)
VALUES = noise((6, 8))

LAB = '''
from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Literal, Unpack

import numpy as np

import arrayflow as af
from arrayflow.plan.request import Options, Source

if TYPE_CHECKING:
    from arrayflow.plan.request import Destination
    from elsewhere import Expression

NOT_A_FUNCTION = 3


def bright(
    source: Source,
    target: Destination,
    *,
    cut: float | Literal["half"] | Expression | None = "half",
    workers: int = 0,
    schema: bool = True,
    **options: Unpack[Options],
) -> af.Plan:
    """Label what is bright.

    Args:
        cut: The darkest value of an object.
        workers: As for `nothing`.
    """
    threshold = 128 if cut == "half" else cut
    return af.plan.segment(source, target, threshold=threshold, min_size=workers, attrs={"schema": schema}, **options)


def fold(
    expression: str, target: Destination | None = None, *, inputs: Mapping[str, Source], **options: Unpack[Options]
) -> af.Plan:
    """Work out `A ufunc B`."""
    first, ufunc, second = expression.split()
    return af.plan.map_blocks(getattr(np, ufunc), [inputs[first], inputs[second]], target or "none.zarr", **options)


def twice(image: Source, *, folder: str) -> af.Plan:
    return af.plan.together(*(af.plan.copy(image, f"{folder}/{name}.zarr") for name in "ab"))


def opaque(source: Source, target: Destination, *, model: Expression) -> af.Plan:
    return af.plan.copy(source, target)


def planless(source: Source, target: Destination) -> None:
    pass
'''


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Puts a distribution with these entry points on the path."""
    site = tmp_path / "site"
    site.mkdir()
    (site / "lab_operations.py").write_text(LAB)
    (site / "lab_broken.py").write_text("import a_package_that_is_not_there")

    def install(package="lab-tools", **entries):
        folder = site / f"{package.replace('-', '_')}-1.0.dist-info"
        folder.mkdir()
        (folder / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {package}\nVersion: 1.0\n")
        lines = "".join(f"{name} = {value}\n" for name, value in entries.items())
        (folder / "entry_points.txt").write_text(f"[arrayflow.operations]\n{lines}")
        monkeypatch.syspath_prepend(site)
        return site

    yield install
    sys.modules.pop("lab_operations", None)


@pytest.fixture(autouse=True)
def _a_source(monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    stored(VALUES, 4, "a.zarr", dims="yx")


def cli(line):
    return CliRunner().invoke(app, shlex.split(line), catch_exceptions=False)


def run(line):
    result = cli(line)
    assert result.exit_code == 0, result.output
    return " ".join(result.stdout.split())


def load(steps):
    Path("job.yaml").write_text(f"steps: {{{steps}}}")
    return af.plan.load("job.yaml")


def step_schemas():
    step = af.plan.job_schema()["properties"]["steps"]["additionalProperties"]
    return {each["if"]["properties"]["op"]["const"]: each["then"] for each in step["allOf"]}


def test_every_builder_is_listed_with_its_summary_and_has_a_command():
    summaries = {name: catalog.summary(module, name) for name, module in catalog.built_in().items()}
    assert summaries == {name: getattr(af.plan, name).__doc__.partition("\n")[0] for name in OPERATIONS}
    listed = run("--help")
    for name in OPERATIONS:
        assert f" {name} {summaries[name].split()[0]}" in listed
        assert "--chunks" in run(f"{name} --help")


def test_listing_the_commands_imports_neither_numpy_nor_other_packages(install):
    site = install(bright="lab_operations:bright")
    code = f"import sys; sys.path.append({str(site)!r}); from arrayflow.cli.commands import app\n"
    words = python("-c", code + "app(['--help'], standalone_mode=False); print(*sys.modules)").stdout.split()
    assert {"bright", "watershed", "arrayflow.cli"} <= set(words)
    assert {"numpy", "pydantic", "lab_operations"}.isdisjoint(words)


def test_one_table_describes_the_shared_options_everywhere():
    assert set(DESCRIPTIONS) == set(Options.__annotations__)
    in_python, in_schema = " ".join(pydoc.render_doc(af.plan.median).split()), af.plan.job_schema()["$defs"]
    for name, text in DESCRIPTIONS.items():
        assert f"{name}: {text}" in in_python
        assert in_schema[name]["description"] == text
    assert f"--mask URL {DESCRIPTIONS['mask']}" in run("median --help")
    assert DESCRIPTIONS["mask"] not in af.plan.together.__doc__


def test_a_builders_docstring_describes_its_keys_and_flags():
    described = step_schemas()["overlay"]["properties"]["name"]
    assert described == {"description": "The name of the labels within the image.", "type": "string"} | {
        "default": "labels"
    }
    assert "--name TEXT The name of the labels within the image. [default: labels]" in run("overlay --help")
    assert "[default: time]" in run("append --help")


def test_commands_equal_the_calls_in_python():
    Path("x=1,2.txt").touch()
    calls = {
        "median a.zarr m.zarr --size y=3,x=1 --boundary constant --cval 7": af.plan.median(
            "a.zarr", "m.zarr", size={"y": 3, "x": 1}, boundary="constant", cval=7
        ),
        """map-blocks scipy.ndimage:uniform_filter a.zarr u.zarr --halo 1 --kwargs '{"size": 3}' --no-durable
        --depends-on x=1,2.txt --depends-on a.zarr""": af.plan.map_blocks(
            ndi.uniform_filter, "a.zarr", "u.zarr", halo=1, kwargs={"size": 3}, depends_on=["x=1,2.txt", "a.zarr"]
        ),
        "map_blocks numpy:maximum a.zarr a.zarr two.zarr": af.plan.map_blocks(np.maximum, ["a.zarr"] * 2, "two.zarr"),
        "relabel a.zarr r.zarr --mapping 2=1,3=0": af.plan.relabel("a.zarr", "r.zarr", mapping={2: 1, 3: 0}),
        """relabel a.zarr j.zarr --mapping '{"2": 1}'""": af.plan.relabel("a.zarr", "j.zarr", mapping={2: 1}),
        "pyramid a.zarr p.zarr --factors [[1,2],[2,2]]": af.plan.pyramid("a.zarr", "p.zarr", factors=[[1, 2], [2, 2]]),
        "reduce a.zarr g.zarr --dim y --by 1,1,2,2,2,3": af.plan.reduce(
            "a.zarr", "g.zarr", dim="y", by=[1, 1, 2, 2, 2, 3]
        ),
        """copy '{"path": "a.zarr", "select": {"y": "1:3"}}' c.zarr --chunks '' --fill-value 9""": af.plan.copy(
            af.open("a.zarr")[1:3], "c.zarr", fill_value=9
        ),
    }
    for line, plan in calls.items():
        assert json.loads(run(f"{line} --json"))["tasks_run"] > 0
        assert plan.run().tasks_run == 0, line


@pytest.mark.parametrize("name", ["step:a.npy", "[a].npy", "a,b=c.npy"])
def test_a_path_on_the_command_line_is_only_a_path(name):
    np.save(name, VALUES)
    run(f"copy {name} b.zarr")
    assert_same(af.open("b.zarr").read(), VALUES)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("median a.zarr b.zarr", "Missing option '--size'"),
        ("pyramid a.zarr", "Missing argument"),
        ("median a.zarr b.zarr --size 1.5", "'1.5' is not a whole number"),
        ("median a.zarr b.zarr --size y=3,1", "must name each axis once"),
        ("segment a.zarr b.zarr --threshold ''", "--threshold takes a number"),
        ("segment a.zarr b.zarr --ids stabel", "did you mean 'stable'?"),
        ("copy a.zarr b.zarr --storage-options key=secret", "--storage-options is not JSON"),
        ("""copy '{"path": "a.zarr"' b.zarr""", "SOURCE is not JSON"),
        ("copy a.zarr a.zarr b.zarr", "got 'b.zarr' after"),
        ("map_blocks negative a.zarr b.zarr", "does not name a function"),
        ("together a.zarr", "No such command"),
    ],
)
def test_a_wrong_command_is_explained(line, message):
    result = cli(line)
    assert (result.exit_code, message in result.stderr, "secret" in result.stderr) == (2, True, False), result.stderr


def test_another_packages_builder_is_a_function_a_step_and_a_command(install):
    install(bright="lab_operations:bright")
    af.plan.bright("a.zarr", "python.zarr", cut=200).run()
    job = load("s: {op: bright, source: a.zarr, target: job.zarr, cut: 200, chunks: 2, schema: false}")
    assert list(job.run().results) == ["s"]
    run("bright a.zarr command.zarr --cut 200 --chunks 2 --no-schema")
    for name in ("python", "job", "command"):
        assert_same(af.open(f"{name}.zarr").read(), ndi.label(VALUES >= 200)[0].astype("uint32"))
        assert af.open(f"{name}.zarr").attrs["schema"] == (name == "python")
    assert "bright" in dir(af.plan)
    assert af.plan.bright.__doc__.count(DESCRIPTIONS["dims"]) == 1
    assert "--cut X|half The darkest value of an object." in run("bright --help")
    assert step_schemas()["bright"]["properties"]["cut"]["description"] == "The darkest value of an object."
    with pytest.raises(af.ConfigError, match="'most' is wrong here: it should be a number or 'half'"):
        load("s: {op: bright, source: a.zarr, target: b.zarr, cut: most}")


def test_a_keyword_with_the_name_of_a_common_flag_gets_a_longer_one(install):
    install(bright="lab_operations:bright")
    run("bright a.zarr b.zarr --cut half --bright-workers 3 --workers 1")
    assert af.plan.bright("a.zarr", "b.zarr", workers=3).run().tasks_run == 0


def test_arrays_by_name_and_a_target_that_may_be_left_out(install):
    install(fold="lab_operations:fold")
    stored(counting(2, 6, 8, dtype="uint8"), url="x=y,z.zarr", dims="cyx")
    expected = VALUES[::-1] - counting(2, 6, 8, dtype="uint8")[1]
    steps = """
      difference: {op: fold, expression: path subtract b,
                   inputs: {path: step:raw, b: {path: "x=y,z.zarr", select: {c: 1}}}},
      raw: {op: copy, source: {path: a.zarr, select: {y: "::-1"}}, target: raw.zarr}"""
    load(steps).run()
    assert_same(af.open("none.zarr").read(), expected)
    part = '{"path": "x=y,z.zarr", "select": {"c": 1}}'
    run(f"fold 'a subtract b' out.zarr --inputs a=raw.zarr --inputs 'b={part}'")
    assert_same(af.open("out.zarr").read(), expected)
    run("fold 'a add a' one.zarr --inputs a=x=y,z.zarr")
    assert af.open("one.zarr").shape == (2, 6, 8)
    assert "Missing argument" in cli("fold 'a add a' --inputs a=a.zarr").stderr
    assert "--inputs takes NAME=VALUE" in cli("fold 'a add a' b.zarr --inputs a.zarr").stderr
    step = {"op": "fold", "expression": "a", "inputs": {"a": "a.zarr", "b": {"path": "b.zarr"}}}
    assert jsonschema.Draft202012Validator(af.plan.job_schema()).is_valid({"steps": {"s": step}})
    with pytest.raises(af.ConfigError, match=r"steps\.s\.inputs\.a\.lvl: unknown key"):
        load("s: {op: fold, expression: a, inputs: {a: {path: a.zarr, lvl: 1}}}")


def test_a_builder_may_have_several_outputs_and_no_options(install):
    install(twice="lab_operations:twice")
    load("s: {op: twice, source: a.zarr, folder: out}").run()
    assert_same(af.open("out/b.zarr").read(), VALUES)
    assert run("twice a.zarr --folder out").startswith("0 tasks run")
    assert "No such option" in cli("twice a.zarr --folder out --chunks 2").stderr


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("lost", "lab_broken:lost", "lab_broken:lost does not load (ModuleNotFoundError: No module named 'a_package"),
        ("lost", "lab_operations:lost", "does not load (AttributeError"),
        ("three", "lab_operations:NOT_A_FUNCTION", "is not a function"),
        ("shared", "lab_operations:bright", "of lab-tools and rival cannot be used: each of them offers that name"),
    ],
)
def test_a_broken_operation_says_so_and_leaves_the_others_alone(install, name, value, message):
    install(**{name: value, "bright": "lab_operations:bright"})
    install("rival", **{"shared": "lab_operations:fold"} if name == "shared" else {})
    for use in (lambda: getattr(af.plan, name), lambda: load(f"s: {{op: {name}}}")):
        with pytest.raises(af.ConfigError, match=f"the operation '{name}' of lab-tools") as raised:
            use()
        assert message in str(raised.value)
    result = cli(f"{name} a.zarr b.zarr")
    assert (result.exit_code, message in result.stderr) == (2, True)
    with pytest.warns(UserWarning, match=f"the operation '{name}'"):
        assert {name, "bright", "copy"} & set(step_schemas()) == {"bright", "copy"}
    assert not hasattr(af.plan, name)
    assert "bright" in run("--help")
    assert not run("bright a.zarr b.zarr").startswith("0 tasks")


def test_another_package_cannot_take_a_name_of_ours(install):
    install(**dict.fromkeys(["copy", "together", "request", "my-filter", "info"], "lab_operations:bright"))
    warnings = cli("--help").stderr
    for name in ("copy", "together", "request"):
        assert f"the operation '{name}' of lab-tools cannot be used: af.plan.{name} is arrayflow's own" in warnings
    assert "'my-filter' of lab-tools cannot be used: its name must be a public Python name" in warnings
    assert "'info' of lab-tools has no command" in warnings
    run("copy a.zarr b.zarr")
    assert_same(af.open("b.zarr").read(), VALUES)
    assert "uint8" in run("info a.zarr")
    assert set(registry.names()) & {"info", "request"} == {"info"}


def test_a_builder_that_text_cannot_call_still_works_from_python(install):
    install(opaque="lab_operations:opaque", planless="lab_operations:planless")
    assert af.plan.opaque("a.zarr", "b.zarr", model=object()).task_count > 0
    assert "can be used only from Python: 'model' cannot be written as text" in cli("opaque a.zarr b.zarr").stderr
    assert "must return a plan, not NoneType" in cli("planless a.zarr b.zarr").stderr


def test_a_misspelt_builder_is_an_attribute_error_with_a_suggestion():
    with pytest.raises(AttributeError, match="did you mean 'gaussian'"):
        _ = af.plan.gausian
