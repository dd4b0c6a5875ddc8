"""The benchmarks are too slow for the tests to run, so check that they still fit the code."""

import importlib
import pkgutil

import pytest

import benchmarks
from benchmarks.simulate import SABOTAGE

# parallel_ssh is a script for another tool's environment, and runs as it is imported.
MODULES = {module.name for module in pkgutil.iter_modules(benchmarks.__path__)} - {"parallel_ssh"}


@pytest.mark.parametrize("name", sorted(MODULES))
def test_a_benchmark_imports(name):
    assert importlib.import_module(f"benchmarks.{name}").__doc__


@pytest.mark.parametrize("safeguard", SABOTAGE)
def test_a_safeguard_that_the_simulation_can_break_exists(safeguard):
    owner, name, _ = SABOTAGE[safeguard]
    assert hasattr(pkgutil.resolve_name(owner), name)
