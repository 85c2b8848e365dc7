"""Settings shared by tests/ and mpi_tests/."""

import os
from importlib.util import find_spec

import pytest
from hypothesis import settings
from threadpoolctl import threadpool_limits

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True, scope="session")
def _one_blas_thread():
    """Test problems are small, and test processes run side by side."""
    with threadpool_limits(1):
        yield


def pytest_runtest_setup(item):
    if item.get_closest_marker("petsc") and find_spec("petsc4py") is None:
        pytest.skip("needs the conda-forge environment")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    """In the full environment nothing is missing, so a skip there hides a fault."""
    report = yield
    if report.skipped and os.environ.get("MATFREE_FORBID_SKIPS"):
        report.outcome, report.longrepr = "failed", f"skipped in the full environment: {report.longrepr}"
    return report
