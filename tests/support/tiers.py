"""Which tier runs a case, and the programs that a case needs."""

import os
import shutil

import pytest


def slow(*values):
    """A case of a parametrized test that only the slow tier runs."""
    return pytest.param(*values, marks=pytest.mark.slow)


def quick(cases, *chosen):
    """The cases, with all but the chosen ones left to the slow tier."""
    return [case if case in chosen else slow(case) for case in cases]


def program(name):
    """A real reader or browser. CI must have it."""
    if found := shutil.which(name):
        return found
    if os.environ.get("CI"):
        pytest.fail(f"{name} is not installed")
    pytest.skip(f"{name} is not installed")
