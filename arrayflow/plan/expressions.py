"""The builders for expressions: several outputs from one read, and an expression that is written as text."""

from __future__ import annotations

import functools
import inspect
import keyword
import uuid
from collections.abc import Callable, Mapping
from typing import Any, Unpack

from arrayflow.api.lazy import Lazy, node_of
from arrayflow.api.parsing import parsed
from arrayflow.api.plan import Plan
from arrayflow.errors import ConfigError, PlanError
from arrayflow.expr.decoding import decoded
from arrayflow.plan.arrays.copy import copy_operation
from arrayflow.plan.checks import warn_of_tiny_chunks
from arrayflow.plan.following import following
from arrayflow.plan.request import Destination, Options, Request, Source


def store(outputs: Mapping[Destination, Source], **options: Unpack[Options]) -> Plan:
    """Store several expressions. What they have in common is read and computed once.

    Each output keeps its own receipts, so adding or changing one leaves the others done.

    Args:
        outputs: For each target, its Lazy or other source. The options apply to every target.

    Returns:
        A plan. Nothing is read or written until it runs.

    Example:
        >>> raw = af.lazy(np.arange(6).reshape(3, 2))
        >>> _ = af.plan.store({"mean.zarr": raw.mean(0), "max.zarr": raw.max(0)}).run()
        >>> af.open("mean.zarr").read(), af.open("max.zarr").read()
        (array([2., 3.]), array([4, 5]))
    """
    if not isinstance(outputs, Mapping) or not outputs or any(target is None for target in outputs):
        raise PlanError("store takes a dict from each target to its source, as in store({'mean.zarr': x.mean(0)})")
    with Request(store, options, next(iter(outputs)), *outputs, *outputs.values()) as request:
        nodes = [node_of(each) for each in outputs.values() if isinstance(each, Lazy)]
        request.barriers.share_reads(nodes, has_others=len(nodes) < len(outputs))
        request.name = "copy"  # So an output that was stored alone stays done.
        operations = []
        for target, source in outputs.items():
            request.lineage = ""
            operations.append(copy_operation(request, request.source(source), target))
        group = uuid.uuid4().hex
        for operation in operations:
            operation.group = group if len(operations) > 1 else ""
            warn_of_tiny_chunks(operation)
        return Plan(tuple(operations))


@following
def compute(
    expression: str, target: Destination | None = None, *, inputs: Mapping[str, Source], **options: Unpack[Options]
) -> Plan:
    """Store an expression that is written as text. It is parsed, and never run as Python.

    It may use NumPy's operators, ufuncs and indexing, the functions that a Lazy supports, and `otsu`. Dtypes are
    written `astype(x, uint8)` or `uint8(x)`. It has at most 10,000 characters and is nested at most 100 deep.

    Args:
        expression: The text, such as "clip((raw - 100.0) / flat, 0, None)".
        target: Where to store the result. Leave it out to fuse this step into the next.
        inputs: The array for each name in the expression.

    Returns:
        A plan. Nothing is read or written until it runs.

    Example:
        >>> plan = af.plan.compute("x - min(x)", "shifted.zarr", inputs={"x": np.array([5, 6, 9])})
        >>> _ = plan.run()
        >>> plan.output.read()
        array([0, 1, 4])
    """
    if not isinstance(inputs, Mapping) or not inputs:
        raise PlanError("inputs is a dict from each name in the expression to its array; give at least one")
    with Request(compute, options, target, *inputs.values()) as request:
        for name in inputs:
            if not isinstance(name, str) or not name.isidentifier() or keyword.iskeyword(name) or name == "np":
                raise ConfigError(f"{name!r} cannot name an input; use letters, digits and '_', and no Python keyword")
        named = {name: source_lazy(request, each) for name, each in inputs.items()}
        return request.plan(copy_operation(request, request.source(parsed(expression, named)), target))


def operation(function: Callable[..., Lazy]) -> Callable[..., Plan]:
    """Turn a function of Lazies into a builder like those of `af.plan`, with `target` and all the shared options.

    Name the builder in your package's entry point group `arrayflow.operations`, and it is also a step of job files and
    a command. Their keys, flags and help come from the function's annotations and docstring.

    Args:
        function: Takes its arrays as positional parameters that are annotated `Lazy`, and returns a Lazy.

    Returns:
        The builder. It takes a path, URL, Array, Lazy or plan for each of those arrays, and then the target.

    Example:
        >>> from arrayflow.extend import Lazy, operation
        >>> @operation
        ... def stretch(source: Lazy, *, top: float = 1.0) -> Lazy:
        ...     return source * (top / source.max())
        >>> _ = stretch(np.array([1, 2, 4]), "stretched.zarr", top=100).run()
        >>> af.open("stretched.zarr").read()
        array([ 25.,  50., 100.])
    """
    own = list(inspect.signature(function, eval_str=True).parameters.values())
    arrays = [each for each in own if each.annotation is Lazy]
    if not arrays or {"target", "options"} & {each.name for each in own}:
        raise ConfigError(
            f"{function.__name__} needs a parameter that is annotated Lazy, and none called target or options"
        )
    first = [each.replace(annotation=Source) for each in arrays if each.kind is each.POSITIONAL_OR_KEYWORD]
    rest = [
        each.replace(kind=each.KEYWORD_ONLY, annotation=Source if each in arrays else each.annotation)
        for each in own
        if each.name not in (array.name for array in first)
    ]
    added = inspect.signature(compute, eval_str=True).parameters
    signature = inspect.Signature([*first, added["target"], *rest, added["options"]], return_annotation=Plan)

    @functools.wraps(function)
    def builder(*arguments: Any, **keywords: Any) -> Plan:
        given = signature.bind(*arguments, **keywords).arguments
        target, options = given.pop("target", None), given.pop("options", {})
        sources = {each.name: given[each.name] for each in arrays if each.name in given}
        with Request(builder, options, target, *sources.values()) as request:
            result = function(**given | {name: source_lazy(request, each) for name, each in sources.items()})
            return request.plan(copy_operation(request, request.source(result), target))

    vars(builder)["__signature__"] = signature
    builder.__annotations__ = {name: each.annotation for name, each in signature.parameters.items()} | {"return": Plan}
    summary, _, described = inspect.cleandoc(function.__doc__ or "").partition("Args:\n")
    entry = "    target: Where to store the result. Leave it out to fuse this step into the next."
    builder.__doc__ = f"{summary.rstrip()}\n\nArgs:\n{entry}\n{described}"
    return following(builder)


def source_lazy(request: Request, source: Source) -> Lazy:
    return source if isinstance(source, Lazy) else Lazy(decoded(request.view(source)))
