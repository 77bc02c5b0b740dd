"""Programs that run under a model in a fresh interpreter."""

import textwrap

from tests.support import python

_IMPORTS = "import errno, os, sys, numpy as np, pytest, arrayflow as af; from arrayflow.stores import open_store"


def program(system, code):
    """`model` is what the model of that name returns."""
    start = f"from tests.systems import operating_systems; model = operating_systems.{system}()"
    return "\n".join([start, _IMPORTS, textwrap.dedent(code)])


def run(system, code, *arguments):
    return python("-c", program(system, code), *arguments).stdout
