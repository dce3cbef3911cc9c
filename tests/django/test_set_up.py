"""Settings, checks and commands."""

import json

import psycopg
import pytest

from harness import MailServer

WITHOUT_THE_APP = ["django.contrib.auth", "django.contrib.contenttypes", "orders"]


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"DATABASES": {"default": {"ENGINE": "django.db.backends.dummy"}}}, "needs PostgreSQL or SQLite"),
        ({"DATABASES": {"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": ":memory:"}}}, "in-memory"),
        ({"CELERY_BUS_DATABASE_ALIAS": "otter"}, "not in DATABASES. Did you mean 'other'?"),
        ({"CELERY_BUS_RETENSION": 5}, "bus_retention"),
        ({"SILENCED_SYSTEM_CHECKS": []}, "(celerybus.undeclared) The subscriber note subscribes to 'probe.note'"),
    ],
)
def test_a_mistake_fails_the_checks(make_project, settings, said):
    assert said in make_project("sqlite", **settings).manage("check", code=1)


@pytest.mark.slow
def test_a_project_without_the_app_is_warned_and_works_as_before(make_project, tmp_path):
    url = f"sqlite:///{tmp_path}/bus.db"
    project = make_project("sqlite", INSTALLED_APPS=WITHOUT_THE_APP, ROOT_URLCONF=None, CELERY_BUS_DATABASE_URL=url)

    assert "celerybus.not_installed" in project.manage("check")
    assert "is not in INSTALLED_APPS" in project.run("bus.emit('a.b', {})")
    assert "is not in INSTALLED_APPS" in project.worker().log


@pytest.mark.slow
def test_the_commands_run_by_either_name(make_project):
    project = make_project("sqlite")

    assert "Recorded" in project.python("-c", "from celerybus.cli import main; main()", "-A", "shop", "migrate")
    assert "no problems" in project.python("-m", "celery", "-A", "shop", "bus", "check", "--undeclared", "probe.*")
    listed = json.loads(project.manage("bus", "catalog", "order.*", "--json", "--settings", "probes.settings"))
    assert listed[0]["subscribers"] == ["invoice"]
    assert "manage.py bus retry" in project.manage("bus", "retry", "--help")
    project.manage("bus", "show", "evt_none", code=4)


@pytest.mark.slow
def test_the_bus_can_be_on_another_alias(make_project):
    project = make_project("sqlite", CELERY_BUS_DATABASE_ALIAS="other").migrate()
    printed = project.run(
        """
from django.db import connections, transaction
for alias in ("default", "other"):
    with transaction.atomic(alias):
        bus.emit(f"in.{alias}", {})
        transaction.set_rollback(True, alias)
print(connections["other"].cursor().execute("SELECT name FROM bus_events").fetchall())
"""
    )

    assert "[('in.default',)]" in printed
    assert project.column("SELECT name FROM sqlite_master WHERE name = 'bus_events'") == []


@pytest.mark.slow
def test_the_databases_options_and_a_schema_apply(make_project):
    project = make_project("psycopg", CELERY_BUS_SCHEMA="bus")
    database = project.settings["DATABASES"]["default"]
    role = f"owner of {database['NAME']}"
    with psycopg.connect(project.url, autocommit=True) as connection:
        connection.execute(f'CREATE ROLE "{role}"; ALTER DATABASE {database["NAME"]} OWNER TO "{role}"')
        connection.execute(f'CREATE SCHEMA shop AUTHORIZATION "{role}"')
    options = {"assume_role": role, "options": "-c search_path=shop", "server_side_binding": True, "isolation_level": 3}
    database["OPTIONS"] |= options

    assert "manage.py migrate" in project.run("bus.emit('a.b', {})", code=1)
    project.migrate().worker()
    project.run("bus.emit('probe.retried', {})")

    query = "SELECT what FROM shop.probes_row ORDER BY what"
    project.wait_until(lambda: project.column(query) == ["attempt 3", "callback 3", "emit 3"])
    assert project.column("SELECT DISTINCT tableowner FROM pg_tables WHERE schemaname = 'bus'") == [role]


@pytest.mark.slow
def test_a_url_of_another_database_is_refused(make_project, postgres):
    project = make_project("psycopg", CELERY_BUS_DATABASE_URL=postgres.create_database())

    assert "could not commit together" in project.run("bus.migrate(); bus.emit('a.b', {})", code=1)


def test_mail_goes_by_the_projects_settings_and_refusals_are_told_apart(make_project):
    with MailServer() as server:
        smtp = {"EMAIL_BACKEND": "django.core.mail.backends.smtp.EmailBackend", "EMAIL_HOST": server.host}
        project = make_project("sqlite", **smtp, EMAIL_PORT=server.port).migrate()
        server.refuse(times=1)
        server.refuse_recipient("gone@example.com")
        project.run(
            "for to in ('Zoë <zoe@example.com>', 'gone@example.com'):\n"
            "    bus.notify(to=to, channel='email', template='receipt', data={'number': 7, 'total': 1})"
        )
        project.worker()
        project.settle()

    [mail] = server.messages
    assert (mail.sender, mail.recipients, mail.subject) == ("shop@example.com", ["zoe@example.com"], "Your order 7")
    assert mail.message["Message-ID"] == server.refused[0].message["Message-ID"]
    assert sorted(project.column("SELECT outcome FROM bus_attempts")) == ["done", "failed", "retrying"]


@pytest.mark.slow
def test_a_real_database_is_not_emptied_in_the_environment_of_tests(make_project):
    project = make_project("sqlite").migrate()
    project.run(
        """
from django.core.management import call_command
from django.test.utils import setup_test_environment
bus.emit("a.b", {})
setup_test_environment()
call_command("migrate")
call_command("flush", interactive=False)
"""
    )

    assert project.column("SELECT name FROM bus_events") == ["a.b"]


@pytest.mark.slow
def test_a_session_factory_is_refused(make_project):
    project = make_project("sqlite")
    with (project.folder / "shop/celery.py").open("a") as file:
        file.write("second = Bus(Celery(set_as_current=False), session_factory=object())")

    assert "Leave out session_factory=" in project.manage("check", code=1)


@pytest.mark.slow
def test_a_handlers_connection_is_renewed_at_its_greatest_age(make_project):
    project = make_project("psycopg")
    project.settings["DATABASES"]["default"]["CONN_MAX_AGE"] = 0.001
    project.migrate().worker("-c", "1")
    project.run("bus.emit_many([('probe.backend', {})] * 3)")
    project.settle()

    assert project.column("SELECT count(DISTINCT number) FROM probes_row") == [3]
