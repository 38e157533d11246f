"""Seeds for property tests."""

import pytest


def each_seed(count):
    """`make test` takes the first half, and `make test-all` the rest."""
    rest = [pytest.param(seed, marks=pytest.mark.slow) for seed in range(count // 2, count)]
    return pytest.mark.parametrize("seed", [*range(count // 2), *rest])
