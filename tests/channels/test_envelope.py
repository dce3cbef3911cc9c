"""A mail's own sender, copies and headers, as a real server gets them."""

import email
import io
import re

import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from pydantic import SecretStr

from celerybus import BusError, PermanentError
from celerybus.channels import ConsoleChannel, SendError
from celerybus.channels.mail import Addresses, compose
from celerybus.channels.smtp_recipients import PATIENCE
from celerybus.channels.templates import Rendered
from celerybus.notifications.envelope import checked_envelope
from celerybus.notifications.mailbox import Mailbox
from harness import MailServer
from tests.channels.samples import notification

STOP = f"<https://example.com/stop?t={'a1,=-' * 60}>, <mailto:stop@example.com?subject=stop>"
COPIES = {"cc": ("Zoë <zoe@example.com>", "bob@example.com"), "bcc": ("archive@example.com",)}


@pytest.fixture
def server():
    with MailServer() as running:
        yield running


def test_a_mail_has_its_own_addresses_and_headers_and_the_next_has_the_channels(server, mailer):
    send = mailer(server, reply_to="desk@example.com")
    send(
        notification(
            sender="Töpferei <pots@seller.example>",
            reply_to="help@seller.example",
            cc=(*COPIES["cc"], "ANN@example.com"),
            bcc=(*COPIES["bcc"], "Bob@example.com"),
            headers={"List-Unsubscribe": SecretStr(STOP), "X-Shop": "Töpferei", "auto-submitted": "no"},
        )
    )
    send(notification())

    own, plain = server.messages
    assert own.sender == "pots@seller.example"
    assert own.recipients == ["ann@example.com", "zoe@example.com", "bob@example.com", "archive@example.com"]
    assert [own.message[name] for name in ("From", "Reply-To", "Cc", "X-Shop")] == [
        "Töpferei <pots@seller.example>",
        "help@seller.example",
        "Zoë <zoe@example.com>, bob@example.com",
        "Töpferei",
    ]
    assert own.message.get_all("Auto-Submitted") == ["no"]
    assert dict(own.message.raw_items())["List-Unsubscribe"] == STOP
    assert not re.search("(?i)archive|^bcc", "\n".join(f"{k}: {v}" for k, v in own.message.raw_items()), re.MULTILINE)
    assert (plain.sender, plain.recipients) == ("shop@example.com", ["ann@example.com"])
    assert (plain.message["Reply-To"], plain.message["List-Unsubscribe"]) == ("desk@example.com", None)


def test_a_translated_mail_names_its_language(server, mailer, write_templates):
    write_templates({f"locales/de/hello{ending}": "Hallo" for ending in (".subject.txt", ".txt", ".html")})
    mailer(server)(notification(locale="de-CH"))

    [mail] = server.messages
    assert (mail.subject, mail.message["Content-Language"]) == ("Hallo", "de")


@pytest.mark.parametrize(("reply", "kind"), [("550 No such user", PermanentError), ("451 Later", SendError)])
def test_no_copy_goes_out_while_the_recipient_is_refused(server, mailer, reply, kind):
    server.refuse_recipient("ann@example.com", reply)
    with pytest.raises(kind, match="refused the recipient"):
        mailer(server)(notification(**COPIES, attempts=PATIENCE))
    assert server.messages == []


def test_a_copy_that_is_refused_for_good_is_left_out(server, mailer):
    server.refuse_recipient("zoe@example.com")
    accepted = mailer(server)(notification(**COPIES))

    assert [mail.recipients for mail in server.messages] == [
        ["ann@example.com", "bob@example.com", "archive@example.com"]
    ]
    assert accepted.refused == ("zoe@example.com: 550 No such user",)


def test_a_mail_waits_whole_for_a_copy_that_is_deferred_but_not_for_long(server, mailer):
    send = mailer(server)
    server.refuse_recipient("archive@example.com", "452 Mailbox full")
    for attempt in range(1, PATIENCE):
        with pytest.raises(SendError, match=r"the copy to archive@example\.com: 452"):
            send(notification(**COPIES, attempts=attempt))
    assert server.messages == []

    assert send(notification(**COPIES, attempts=PATIENCE)).refused == ("archive@example.com: 452 Mailbox full",)
    assert len(server.messages) == 1


def test_a_bcc_that_is_not_ascii_asks_for_smtputf8(start_smtp, mailer):
    inbox = start_smtp(enable_SMTPUTF8=True)
    mailer(inbox)(notification(bcc=("zoë@example.com",)))
    assert inbox.envelopes[0].rcpt_tos == ["ann@example.com", "zoë@example.com"]
    with pytest.raises(PermanentError, match="SMTPUTF8"):
        mailer(start_smtp(enable_SMTPUTF8=False))(notification(bcc=("zoë@example.com",)))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sender": "a@example.com\r\nBcc: eve@example.com"}, "sender must be one address"),
        ({"reply_to": "nobody"}, "reply_to must be one address"),
        ({"cc": "a@example.com, b@example.com"}, "cc must be one address"),
        ({"bcc": ["a@example.com>\r\nRCPT TO:<eve@example.com"]}, "bcc must be one address"),
        ({"cc": "=?utf-8?q?eve?=@example.com"}, "cc must be one address"),  # which Django would send to eve@
        ({"bcc": 7}, "an address or a list"),
        ({"cc": ["a@example.com"] * 25, "bcc": ["b@example.com"] * 25}, "49 addresses"),
        ({"headers": {"X-A": "a\nBcc: eve@example.com"}}, "one line"),
        ({"headers": {"X-A": "a\u2028b"}}, "one line"),
        ({"headers": {"X-A": 7}}, "one line"),
        ({"headers": {"X-A": "=?utf-8?q?=0ABcc:_eve?="}}, "no encoded word"),
        ({"headers": {"X-A": "a" * 901}}, "no space to fold"),
        ({"headers": {"X-A: b\nBcc": "c"}}, "not a header's name"),
        ({"headers": {"BCC": "eve@example.com"}}, "Use bcc="),
        ({"headers": {"Resent-To": "eve@example.com"}}, "cannot be given"),
        ({"headers": {"Content-Type": "text/html"}}, "cannot be given"),
        ({"headers": {"X-A": "a", "x-a": "b"}}, "twice"),
        ({"headers": {"List-Unsubscribe": "https://example.com/stop"}}, "angle brackets"),
        ({"headers": {"List-Unsubscribe": "<https://example.com/é>"}}, "percent-encoded"),
        ({"headers": [("X-A", "a")]}, "must be a mapping"),
    ],
)
def test_what_could_add_a_header_or_a_recipient_is_refused(options, message):
    with pytest.raises(BusError, match=message):
        checked_envelope(options)


@given(st.lists(st.text() | st.sampled_from(["\r\nBcc: eve", "=?", " ", "x" * 450, "é" * 99]), max_size=8).map("".join))
@example(" ".join([STOP] * 8))
@example("x" * 900 + " y" + " " * 400 + "z" * 500)
def test_a_header_that_is_accepted_arrives_as_it_was_given(text):
    try:
        headers = checked_envelope({"headers": {"X-Text": text}})["headers"]
    except BusError:
        return
    box = Mailbox.parse("ann@example.com", "to")
    raw = compose(notification(headers=headers), Rendered("Hi", "body", None), Addresses(box, box))
    message = email.message_from_bytes(raw)

    assert (message.keys()[-2:], message.get_payload()) == (["Auto-Submitted", "X-Text"], "body\r\n")
    assert raw.isascii()
    assert max(map(len, raw.split(b"\r\n"))) <= 998
    if text.strip().isascii():
        assert message["X-Text"].replace("\r\n", "") == text.strip()
    else:
        assert str(email.header.make_header(email.header.decode_header(message["X-Text"]))) == text.strip()


def test_the_console_shows_them_all_but_for_secrets(templates, write_templates):
    write_templates({"locales/de/hello.subject.txt": "Hallo", "locales/de/hello.txt": "Guten Tag"})
    own = {"sender": "pots@seller.example", "headers": {"List-Unsubscribe": SecretStr(STOP)}, **COPIES}
    ConsoleChannel(templates, stream=(out := io.StringIO()))(notification(locale="de", tenant="s_1", **own))

    assert out.getvalue().rstrip().split("\n  | ")[1:] == [
        "Tenant: s_1",
        "Locale: de",
        "From: pots@seller.example",
        "Cc: Zoë <zoe@example.com>, bob@example.com",
        "Bcc: archive@example.com",
        "List-Unsubscribe: **********",
        "Subject: Hallo",
        "",
        "Guten Tag",
    ]
