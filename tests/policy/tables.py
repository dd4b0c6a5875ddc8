"""A table of cases, each under the rule that it shows."""

import pytest


def table(names, cases):
    return pytest.mark.parametrize(names, list(cases.values()), ids=list(cases))
