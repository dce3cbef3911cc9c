"""What is tested under pytest-django alone."""

import json
import re
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from io import StringIO

import django
import pytest
from asgiref.sync import async_to_sync
from django.core import mail
from django.core.management import CommandError, call_command
from django.core.management.sql import emit_post_migrate_signal
from django.db import transaction
from django.db.models import Count
from django.db.models.functions import TruncDate
from django.test import Client
from django.urls import include, path
from sqlalchemy import update

from celerybus import Attachment, BusError
from celerybus.django.dashboard import dashboard_urls
from celerybus.django.mail import MailChannel
from celerybus.django.pager import QuerySetPager
from celerybus.store import tables
from celerybus.testing import TestBus
from probes.models import Row
from probes.workflows import here_and_now
from shop.celery import bus


def test_a_test_without_testbus_emits_into_its_own_database(db):
    bus.emit("probe.note", {"what": "unheard"})
    call_command("bus", "events", "--json", stdout=(out := StringIO()))

    assert "probe.note" in json.dumps(json.loads(out.getvalue()))
    with pytest.raises(BusError, match="needs `testbus`"):
        bus.run(here_and_now)
    with pytest.raises(CommandError) as raised:
        call_command("bus", "show", "evt_none", stderr=StringIO())
    assert raised.value.returncode == 4


@pytest.mark.django_db(databases=["default", "other"])
def test_a_second_database_is_the_tests(testbus):
    bus.emit("probe.async_elsewhere", {"what": "there"})
    testbus.drain()

    assert Row.objects.using("other").get().what == "there"


@pytest.mark.django_db(transaction=True, serialized_rollback=True)
@pytest.mark.parametrize("turn", [1, 2])
def test_a_test_that_commits_leaves_nothing_for_the_next(testbus, turn):
    bus.emit("probe.note", {"what": turn})

    assert len(testbus.emitted()) == 1


def test_jobs_do_not_catch_up_on_the_time_since_the_database_was_made(db):
    with bus.runtime.database.transaction() as connection:
        connection.execute(update(tables.handlers).values(timetable_at=datetime(2020, 1, 1, tzinfo=UTC)))
    Row.objects.create(what="row 1", number=0)
    with TestBus(bus) as testbus:
        testbus.advance(0.001)

    assert Row.objects.get().number == 0


def test_an_async_test_drains(testbus):
    async def test():
        await bus.aemit("probe.async_note", {"what": "heard"})
        await testbus.adrain()
        return (await Row.objects.aget()).what

    assert async_to_sync(test)() == "heard"


def test_mail_is_translated_and_users_text_stays_text(testbus):
    data = {"number": "<1>\nBcc: =?utf-8?q?=0A?=", "total": "A & B"}
    attachments = [Attachment("a.pdf", b"\x00\xff")]
    to = "Zoë, B <zoe@example.com>"
    bus.notify(to=to, channel="email", template="receipt", data=data, attachments=attachments, locale="de_CH")
    testbus.drain()

    [sent], [notification] = mail.outbox, testbus.sent()
    assert sent.subject == "Ihre Bestellung <1> Bcc: = ?utf-8?q?=0A?="
    assert sent.body == testbus.render(notification).text == "Vielen Dank. Die Summe beträgt A & B.\n"
    assert (sent.from_email, sent.to) == ('"Shop" <shop@example.com>', ['"Zoë, B" <zoe@example.com>'])
    assert tuple(sent.attachments[0]) == ("a.pdf", b"\x00\xff", "application/pdf")
    assert sent.message()["Message-ID"] == f"<{notification.id}@example.com>"


@pytest.mark.parametrize(
    ("to", "template", "error"),
    [
        ("a@example.com", "reciept", "Did you mean 'receipt'"),
        ("a@example.com, b@example.com", "receipt", "must be one address"),
    ],
)
def test_mail_that_cannot_be_made_fails_at_once(testbus, to, template, error):
    bus.notify(to=to, channel="email", template=template)
    [failure] = testbus.drain(raise_errors=False)

    assert error in str(failure.error)
    assert (failure.will_retry, mail.outbox) == (False, [])


def test_html_is_escaped_and_a_channel_has_its_own_options(testbus, settings):
    files = {"news/hi.subject.txt": "Hi", "news/hi.txt": "{{ name }}", "news/hi.html": "<p>{{ name }}</p>"}
    options = {"loaders": [("django.template.loaders.locmem.Loader", files)]}
    settings.TEMPLATES = [{"BACKEND": "django.template.backends.django.DjangoTemplates", "OPTIONS": options}]
    if using := "bulk" if django.VERSION >= (6, 1) else None:
        settings.MAILERS = {using: {"BACKEND": "django.core.mail.backends.locmem.EmailBackend"}}
    channel = MailChannel("news", sender="news@example.com", reply_to="desk@example.com", using=using)
    bus.notify(to="a@example.com", channel="email", template="hi", data={"name": "<b>"})
    channel(bus.notifications()[0])

    [sent] = mail.outbox
    assert (sent.body, sent.alternatives[0][0]) == ("<b>", "<p>&lt;b&gt;</p>")
    assert (sent.from_email, sent.reply_to) == ("news@example.com", ["desk@example.com"])


def test_migrating_in_a_test_keeps_its_events(transactional_db, testbus):
    bus.emit("probe.note", {"what": "kept"})
    emit_post_migrate_signal(0, False, "default", plan=[])

    assert len(testbus.emitted()) == 1


def walk(query, key=None):
    pager, after, pages = QuerySetPager(query, key), None, []
    pager.refuse_null_keys()
    while (found := pager.page(after, 2))[1] is not None:
        pages.append(found[0])
        after = found[1]
    return pages


def test_pages_skip_nothing_whatever_the_key(db):
    Row.objects.bulk_create(Row(what=what, number=number) for number, what in enumerate("baaac"))
    numbers = Row.objects.values_list("number", flat=True)

    assert walk(numbers) == [[0, 1], [2, 3], [4]]
    assert [sorted(page) for page in walk(numbers, "what")] == [[1, 2, 3], [0, 4]]
    assert walk(numbers.order_by("what", "id"), ["what", "pk"]) == [[1, 2], [3, 0], [4]]
    counted = Row.objects.values("what").annotate(rows=Count("pk"))
    assert [[each["rows"] for each in page] for page in walk(counted, "what")] == [[3, 1], [1]]


@pytest.mark.parametrize(
    ("query", "key", "error"),
    [
        (lambda rows: rows[:5], None, "sets the query's limit"),
        (lambda rows: rows.order_by("-pk"), None, "Remove order_by"),
        (lambda rows: rows.reverse(), None, "Remove order_by"),
        (lambda rows: rows.values("what").distinct(), None, "cannot tell"),
        (lambda rows: rows.values_list("what").annotate(Count("pk")), None, "cannot tell"),
        (lambda rows: rows.values(day=TruncDate("at")).annotate(Count("pk")), None, "cannot tell"),
        (lambda rows: rows.annotate(day=TruncDate("at")).values("day").distinct(), None, "cannot tell"),
        (lambda rows: rows.values("what").annotate(Count("pk")), "at", "cannot tell"),
        (lambda rows: rows.order_by().union(rows.order_by()), None, "cannot filter a union"),
        (lambda rows: rows, "child", "key= takes"),
        (lambda rows: rows, [], "key= takes"),
        (lambda rows: rows, "number", "key is NULL"),
        (list, None, "takes a QuerySet"),
    ],
)
def test_a_query_that_could_not_be_resumed_is_refused(db, query, key, error):
    Row.objects.create(what="a")

    with pytest.raises(BusError, match=error):
        walk(query(Row.objects.all()), key)


def test_another_filter_is_another_loop():
    first, again, other = (QuerySetPager(Row.objects.filter(what=what), None).fingerprint() for what in "aab")

    assert first == again != other


@pytest.mark.parametrize("page", ["", "metrics", "static/layout.css", "actions/pause"])
def test_the_dashboard_is_for_staff(client, django_user_model, page):
    assert client.get(f"/bus/{page}").url.startswith("/admin/login/")
    client.force_login(django_user_model.objects.create(username="customer"))
    assert client.get(f"/bus/{page}").status_code == client.post(f"/bus/{page}").status_code == 403


urlpatterns = [path("", include(dashboard_urls(authorize=lambda request: request.user.email, read_only=True)))]


@pytest.mark.urls(__name__)
@pytest.mark.parametrize(
    ("is_staff", "email", "status"), [(True, "a@b.c", 200), (True, "", 403), (False, "a@b.c", 403)]
)
def test_the_dashboard_can_be_narrowed(client, django_user_model, is_staff, email, status):
    client.force_login(django_user_model.objects.create(username="ada", is_staff=is_staff, email=email))

    assert client.get("/events").status_code == status
    assert ("read-only" in client.post("/actions/pause").text) == (status == 200)


def test_staff_see_and_mend_in_the_dashboard(testbus, admin_user):
    client = Client(enforce_csrf_checks=True)
    client.force_login(admin_user)
    event_id = bus.emit("probe.note", {"what": "paused"})
    page = client.get("/bus/events")

    assert event_id in page.text
    assert "default-src 'none'" in page["Content-Security-Policy"]
    assert client.get(re.search(r'href="([^"]*layout.css[^"]*)', page.text)[1])["Content-Type"].startswith("text/css")
    form = f"name=note&kind=subscriber&back=/&csrf={client.cookies['celerybus_csrf'].value}"
    encoded = {"content_type": "application/x-www-form-urlencoded"}
    assert client.post("/bus/actions/pause", f"{form}0", **encoded).status_code == 403
    assert client.post("/bus/actions/pause", form, **encoded)["Location"] == "/bus/"
    testbus.drain()
    assert not Row.objects.exists()


def test_a_schedule_joins_atomic_and_ticks_as_time_is_advanced(testbus):
    with transaction.atomic():
        bus.schedule("kept", "probe.note", {"what": "ticked"}, every="1m")
        with suppress(KeyError), transaction.atomic():
            bus.schedule("rolled back", "probe.note", {"what": "never"}, every="1m")
            assert bus.unschedule("kept")
            raise KeyError
    async_to_sync(bus.aschedule)("removed", "probe.note", {"what": "never"}, every="1m")
    assert async_to_sync(bus.aunschedule)("removed")
    bus.emit("probe.note", {"what": "later"}, at=testbus.now + timedelta(seconds=90))
    testbus.advance("2m")

    assert sorted(Row.objects.filter(what__in=["ticked", "never", "later"]).values_list("what", flat=True)) == [
        "later",
        "ticked",
        "ticked",
    ]
