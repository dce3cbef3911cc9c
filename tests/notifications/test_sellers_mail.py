"""A mail's locale and envelope, from notify to the server, the log and the operator."""

import asyncio

import pytest
from pydantic import SecretStr

from celerybus import BusError
from celerybus.channels import SmtpChannel
from celerybus.model.names import digest
from celerybus.store import tables
from harness import MailServer
from tests.cli.running import CommandLine
from tests.dashboard.visitor import Visitor

HELLO = {"to": "ada@example.com", "channel": "email", "template": "hello"}
STOP = "<https://example.com/stop/t0ken>"


@pytest.fixture
def server(inline, tmp_path):
    for folder, words in {"mails": "Hello", "mails/locales/de": "Hallo"}.items():
        (tmp_path / folder).mkdir(parents=True)
        for ending in (".subject.txt", ".txt"):
            (tmp_path / folder / f"hello{ending}").write_text(words)
    with MailServer() as running:
        channel = SmtpChannel.from_url(running.url, sender="shop@example.com", templates=tmp_path / "mails")
        inline.bus.add_channel("email", channel, threads=1)
        yield running
        channel.close()


def test_every_form_of_notify_takes_a_locale(inline, server):
    @inline.bus.subscriber("user.joined")
    def greet(event, ctx):
        for locale in ("de_CH", "DE-ch", "fr"):
            ctx.notify(**HELLO, locale=locale)

    @inline.bus.subscriber("user.joined")
    async def greet_later(event, ctx):
        ctx.notify(**HELLO, locale="de-AT")
        await ctx.anotify(**HELLO, locale="de-LU")

    inline.deploy()
    inline.bus.notify(**HELLO, locale="de")
    asyncio.run(inline.bus.anotify(**HELLO, locale="de-BE"))
    inline.bus.emit("user.joined")
    inline.drain()
    inline.replay("greet")

    assert sorted(each.locale for each in inline.bus.notifications()) == [
        "de",
        "de-AT",
        "de-BE",
        "de-CH",
        "de-LU",
        "fr",
    ]
    assert sorted(mail.subject for mail in server.messages) == ["Hallo"] * 5 + ["Hello"]


def test_neither_a_locale_nor_an_envelope_is_part_of_the_once_key(inline, server):
    inline.deploy()
    for options in ({"locale": "de"}, {}, {"locale": "fr", "cc": "bob@example.com", "sender": "s@example.com"}):
        inline.bus.notify(**HELLO, **options, resource_id=7, once=True)
    for bad in ({"locale": "../de"}, {"cc": "nobody"}):
        with pytest.raises(BusError):
            inline.bus.notify(**HELLO, **bad)
    inline.drain()

    assert [mail.subject for mail in server.messages] == ["Hallo"]
    [row] = inline.site.rows(tables.notifications.select())
    assert row.once_key == digest(("email", "hello", "ada@example.com", "7"))  # as the first release stored it


def test_a_partly_refused_mail_goes_out_once_and_the_operator_sees_all_of_it(inline, server):
    server.refuse_recipient("bob@example.com", "451 Later")
    inline.deploy()
    inline.bus.notify(
        **HELLO,
        tenant="s_1",
        locale="de_CH",
        sender="Pots <pots@example.com>",
        reply_to="help@example.com",
        cc="bob@example.com",
        bcc=["archive@example.com"],
        headers={"List-Unsubscribe": SecretStr(STOP), "X-Note": "<b>"},
        resource_id=7,
        once=True,
    )
    inline.drain()

    [mail], [entry] = server.messages, inline.bus.notifications(tenant="s_1")
    assert (mail.recipients, mail.message["List-Unsubscribe"]) == (["ada@example.com", "archive@example.com"], STOP)
    assert (entry.status, entry.doubtful, entry.refused) == ("sent", False, ("bob@example.com: 451 Later",))
    assert "t0ken" not in repr(inline.site.rows(tables.notifications.select()))

    run, visitor = CommandLine(inline.bus), Visitor(inline.bus)
    page = visitor.open(f"/show/{entry.id}")
    assert "b" not in page.tags
    for story in (run(f"show {entry.id}").stdout, page.text):
        for fact in ("s_1", "de-CH", "Pots <pots@", "help@", "archive@", "451 Later", "**********", "<b>"):
            assert fact in story
    for listing in (run("notifications").stdout, visitor.open("/notifications").text):
        assert all(fact in listing for fact in ("de-CH", "for s_1", "copy refused"))
    assert all(entry.id in run(f"search {text} --json").stdout for text in ("archive@example.com", "s_1"))

    inline.prune()
    assert [(each.cc, each.bcc) for each in inline.bus.notifications()] == [((), ())]
