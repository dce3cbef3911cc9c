import os

import pytest

from tests.upgrade.releases import RELEASES, unpack


@pytest.fixture(scope="session", params=RELEASES)
def released_source(request, tmp_path_factory):
    source = unpack(request.param, tmp_path_factory.mktemp("release"))
    if source is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"The history lacks the commit {request.param}.")
    return source
