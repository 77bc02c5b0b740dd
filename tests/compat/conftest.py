import functools

import pytest

from tests.compat.releases import extract


@pytest.fixture(scope="session")
def extracted(tmp_path_factory):
    """Gives the folder that holds a release's files."""
    return functools.cache(lambda release: extract(release, tmp_path_factory.mktemp(f"release-{release}")))
