import pytest

from tests.django.project import Project


@pytest.fixture
def make_project(request, tmp_path):
    """`make_project(variant)` is a copy of the example, on a database and a broker of its own."""

    def make(variant, postgres=None, **settings):
        if variant == "sqlite":
            servers = None
        else:
            servers = postgres or request.getfixturevalue("postgres"), request.getfixturevalue("redis")
        made = Project(tmp_path / "project", variant, servers, settings)
        request.addfinalizer(made.close)
        return made

    return make
