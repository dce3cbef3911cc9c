"""The spare process under the spawn start method, where it inherits nothing."""

import pytest

from celerybus.channels import SmtpChannel
from harness import MailServer
from tests.support.scenario import note, wait_at


def mailing(bus):
    conf = bus.app.conf
    bus.add_channel("email", SmtpChannel.from_url(conf.smtp_url, sender="shop@example.com", templates=conf.templates))

    @bus.subscriber("export.wanted")
    def export(event, ctx):
        note("export")
        wait_at("export")


@pytest.mark.slow
def test_a_spawned_spare_process_sends_mail_and_goes_again(embedded, tmp_path):
    (tmp_path / "hello.subject.txt").write_text("Hello")
    (tmp_path / "hello.txt").write_text("Dear Ann")
    with MailServer() as mail:
        site, bus = embedded, embedded.deploy(mailing, smtp_url=mail.url, templates=str(tmp_path))
        worker = site.worker("--pool-start-method", "spawn", concurrency=2)
        regular = len(worker.children())
        bus.emit_many([("export.wanted", {})] * 2)
        site.wait_for_notes("export", 2)
        bus.notify(to="ann@example.com", channel="email", template="hello")
        mail.wait_for(1, timeout=60)
        assert len(worker.children()) - regular in (1, 2)  # a spare that is slow to start counts as filled

        site.open("export")
        site.wait_until(lambda: len(worker.children()) == regular, timeout=90)
        bus.notify(to="bob@example.com", channel="email", template="hello")
        site.settle()
    assert site.outcomes() == ["done"] * 4
