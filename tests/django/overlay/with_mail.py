"""A seller's mail and webhooks, under pytest-django."""

from base64 import b64encode

import pytest
from django.core import mail
from django.utils import translation

from celerybus.channels import WebhookChannel, webhook
from celerybus.channels.webhook_http import Answer
from celerybus.context import current
from harness import MailServer
from probes.models import Row
from shop.celery import bus

RECEIPT = {"to": "ada@example.com", "channel": "email", "template": "receipt", "data": {"number": 1, "total": 2}}
COPIES = {"cc": ["Zoë <zoe@example.com>"], "bcc": ["archive@example.com"]}
STOP = f"<https://example.com/stop?t={'a1,=-' * 60}>, <mailto:stop@example.com>"


@pytest.fixture
def server(settings):
    backend = "django.core.mail.backends.smtp.EmailBackend"
    with MailServer() as running:
        if hasattr(mail, "mailers"):
            options = {"host": running.host, "port": running.port}
            settings.MAILERS = {"default": {"BACKEND": backend, "OPTIONS": options}}
        else:
            settings.EMAIL_BACKEND, settings.EMAIL_HOST, settings.EMAIL_PORT = backend, running.host, running.port
        yield running


def test_the_locale_alone_decides_the_language(testbus):
    with translation.override("de"):
        for locale in ("DE-ch", "xx", None):
            bus.notify(**RECEIPT, locale=locale)
        testbus.drain()

    assert [each.subject for each in mail.outbox] == ["Ihre Bestellung 1", "Your order 1", "Your order 1"]


def test_a_whole_mail_may_be_translated(testbus, settings):
    files = {f"mail/{folder}hi{ending}": "Hi" for folder in ("", "locales/it/") for ending in (".subject.txt", ".txt")}
    del files["mail/locales/it/hi.txt"]
    files |= {"mail/locales/fr/hi.subject.txt": "Salut", "mail/locales/fr/hi.txt": "{{ number }}"}
    options = {"loaders": [("django.template.loaders.locmem.Loader", files)]}
    settings.TEMPLATES = [{"BACKEND": "django.template.backends.django.DjangoTemplates", "OPTIONS": options}]
    for locale in ("fr_CA", "it"):
        bus.notify(to="ada@example.com", channel="email", template="hi", data={"number": 1.5}, locale=locale)
    testbus.drain()

    assert [(each.subject, each.body) for each in mail.outbox] == [("Salut", "1,5"), ("Hi", "Hi")]


def test_a_mail_has_its_own_addresses_and_headers(testbus, server):
    own = {"sender": "Pots <pots@example.com>", "reply_to": "help@example.com", "headers": {"List-Unsubscribe": STOP}}
    bus.notify(**RECEIPT, **COPIES, **own)
    testbus.drain()

    [sent] = server.messages
    assert (sent.sender, sent.message["Reply-To"]) == ("pots@example.com", "help@example.com")
    assert sent.recipients == ["ada@example.com", "zoe@example.com", "archive@example.com"]
    assert (sent.message["Cc"], sent.message["Bcc"]) == ("Zoë <zoe@example.com>", None)
    assert dict(sent.message.raw_items())["List-Unsubscribe"] == STOP


@pytest.mark.parametrize("reply", ["550 No such user", "451 Later"])
def test_a_refused_copy_never_doubles_the_mail(testbus, server, reply):
    server.refuse_recipient("zoe@example.com", reply)
    bus.notify(**RECEIPT, **COPIES)
    testbus.advance(120, ticks=False, raise_errors=False)

    assert [sent.recipients for sent in server.messages] == [["ada@example.com", "archive@example.com"]]
    assert testbus.sent()[0].refused == bus.notifications()[0].refused == (f"zoe@example.com: {reply}",)


def test_no_copy_goes_out_if_the_recipient_is_refused(testbus, server):
    server.refuse_recipient("ada@example.com")
    bus.notify(**RECEIPT, **COPIES)
    [failure] = testbus.drain(raise_errors=False)

    assert (failure.will_retry, server.messages) == (False, [])


def secret(notification):
    return Row.objects.get(number=notification.tenant).what


async def awaited_secret(notification):
    return (await Row.objects.aget(number=notification.tenant)).what


@pytest.mark.parametrize("function", [secret, awaited_secret])
def test_a_webhooks_secret_is_read_by_the_orm_in_a_transaction_that_ends(testbus, monkeypatch, function):
    open_at_request = []

    def post(request, **options):
        open_at_request.append(current.get()._attempt.transaction)
        return Answer(200, {}, b"")

    monkeypatch.setattr(webhook, "post", post)
    Row.objects.create(what=b64encode(bytes(32)).decode(), number=7)
    testbus.send_through("email", WebhookChannel("http://localhost/hooks", secret=function))
    bus.notify(**RECEIPT, tenant=7)
    testbus.drain()

    assert open_at_request == [None]
