"""What a release's worker, still up after the migration, makes of rows that only the present code can store."""

import pytest

from celerybus import Attachment
from celerybus.store import tables
from tests.cli.running import CommandLine
from tests.support.scenario import note
from tests.upgrade.releases import Release

pytestmark = pytest.mark.slow

MAIL = {"to": "ada@example.com", "channel": "email", "data": {"number": 1}}
NEW = {
    "copied": {"cc": "zoe@example.com"},
    "signed": {"tenant": "s_1"},
    "translated": {"locale": "de", "attachments": [Attachment("label.txt", b"label")]},
}


def mailing(bus):
    def send(notification):
        is_new = hasattr(notification, "locale")
        note("mail", sent=[notification.template, is_new, notification.data, len(notification.attachments)])

    bus.add_channel("email", send, max_retries=100, retry_backoff=0.2, retry_backoff_max=0.2)


def test_an_old_worker_leaves_to_a_new_one_what_it_would_send_wrongly(site, released_source):
    bus = site.deploy(mailing, migrate=False)
    old_worker = Release(site, released_source).worker(concurrency=1)
    CommandLine(bus)("migrate")
    for template, options in {**NEW, "plain": {}}.items():
        bus.notify(**MAIL, template=template, **options)
    site.wait_until(
        lambda: site.notes("mail") and len({row.subject for row in site.rows(tables.attempts.select())}) == 4
    )
    old_worker.kill()
    site.worker(concurrency=1)
    site.settle()

    assert sorted(each["sent"] for each in site.notes("mail")) == [
        ["copied", True, {"number": 1}, 0],
        ["plain", False, {"number": 1}, 0],
        ["signed", True, {"number": 1}, 0],
        ["translated", True, {"number": 1}, 1],
    ]
