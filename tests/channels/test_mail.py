import email
import email.policy
import re
from email.header import decode_header, make_header
from email.utils import formataddr

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from celerybus.channels.mail import Addresses, compose
from celerybus.channels.templates import Rendered
from celerybus.model.errors import BusError
from celerybus.model.outcomes import PermanentError
from celerybus.notifications.mailbox import Mailbox
from celerybus.notifications.notification import Attachment
from tests.channels.samples import notification

SMUGGLED = "=?utf-8?q?a=0D=0ABcc:_eve?="


def test_a_message_arrives_with_its_parts_names_and_attachments(start_smtp, mailer):
    inbox = start_smtp()
    channel = mailer(inbox, sender="Café, Inc. <shop@bücher.example>", reply_to="help@example.com")
    files = (
        Attachment("reçu 1.pdf", bytes(range(256))),
        Attachment("a.ics", b"x\ny", "text/calendar; method=X"),
    )
    sent = notification(to='"Zoë \\"Z\\"" <zoe@straße.example>', data={"name": "李\n.\n..x"}, attachments=files)
    assert channel(sent) == channel(sent) == "<n_1@xn--bcher-kva.example>"
    message, again = inbox.messages
    assert inbox.envelopes[0].rcpt_tos == ["zoe@xn--strae-oqa.example"]
    assert inbox.envelopes[0].content.isascii()
    assert message["Message-ID"] == again["Message-ID"] == "<n_1@xn--bcher-kva.example>"
    assert [address.display_name for address in message["From"].addresses] == ["Café, Inc."]
    assert [address.display_name for address in message["To"].addresses] == ['Zoë "Z"']
    assert (message["Subject"], message["Reply-To"]) == ("Hello 李 . ..x", "help@example.com")
    assert message.get_body("plain").get_content().splitlines() == ["Dear 李", ".", "..x"]
    assert message.get_body("html").get_content().startswith("<p>李")
    assert [
        (part.get_filename(), part.get_content_type(), part.get_payload(decode=True))
        for part in message.iter_attachments()
    ] == [("reçu 1.pdf", "application/pdf", bytes(range(256))), ("a.ics", "text/calendar", b"x\ny")]


def test_a_name_arrives_as_it_was_written(start_smtp, mailer):
    inbox = start_smtp()
    channel = mailer(inbox)
    names = ["kim@example.com", "Kim @ Shop, Inc.", "Kim (kim@work.example)", "I <3 mail", 'Kim "K" Lee', "Zoë"]
    for name in names:
        channel(notification(to=f"{name} <kim@example.com>"))
        channel(notification(to=formataddr((name, "kim@example.com"))))
    assert [[(each.display_name, each.addr_spec) for each in m["To"].addresses] for m in inbox.messages] == [
        [(name, "kim@example.com")] for name in names for _ in range(2)
    ]
    assert {tuple(envelope.rcpt_tos) for envelope in inbox.envelopes} == {("kim@example.com",)}


@given(st.text("Жя李🎁é a,", min_size=1, max_size=200).map(lambda text: f"Ж{text}".strip()))
def test_long_names_and_subjects_are_encoded_in_short_words_on_short_lines(name):
    box = Mailbox.parse(f"{name} <kim@example.com>", "to")
    raw = compose(notification(), Rendered(name, "body", None), Addresses(box, box, box))
    assert max(map(len, re.findall(rb"=\?utf-8\S+", raw))) <= 75
    assert max(map(len, raw.split(b"\r\n"))) <= 76
    message = email.message_from_bytes(raw)
    for field in ("From", "To", "Reply-To"):
        assert str(make_header(decode_header(message[field]))) == f"{name} <kim@example.com>"


@pytest.mark.parametrize(("file", "kind"), [("x.txt", "text/plain"), ("x.html", "text/html")])
def test_one_body_is_enough_and_a_lone_dot_does_not_end_it(start_smtp, mailer, write_templates, file, kind):
    inbox = start_smtp()
    write_templates({"x.subject.txt": "", file: "a\n.\nb"})
    mailer(inbox)(notification(template="x"))
    assert [(m.get_content_type(), m.get_content()) for m in inbox.messages] == [(kind, "a\r\n.\r\nb\r\n")]


def test_a_mailbox_that_is_not_ascii_needs_a_server_that_takes_it(start_smtp, mailer):
    modern, old = start_smtp(), start_smtp(enable_SMTPUTF8=False)
    mailer(modern)(notification(to="zoë@example.com"))
    assert modern.envelopes[0].rcpt_tos == ["zoë@example.com"]
    with pytest.raises(PermanentError, match="SMTPUTF8"):
        mailer(old)(notification(to="zoë@example.com"))


@pytest.mark.parametrize(
    "changes",
    [
        {"to": ""},
        {"to": "ann"},
        {"to": "ann@"},
        {"to": "ann@example.com, bob@example.com"},
        {"to": "ann@example.com, Bob <bob@example.com>"},
        {"to": "Ann <ann@example.com> Bob <bob@example.com>"},
        {"to": '"Ann" <ann@example.com>; "Bob" <bob@example.com>'},
        {"to": "\ufeffann@example.com"},
        {"to": "ann@example.com\r\nBcc: eve@example.com"},
        {"to": "Ann\nBcc: eve <ann@example.com>"},
        {"attachments": (Attachment("a", b"", "text/plain\nBcc: eve"),)},
        {"attachments": (Attachment("a" * 256, b""),)},
        {"data": {"name": "\ud800"}},
    ],
)
def test_a_message_that_cannot_be_written_fails_for_good_unsent(start_smtp, mailer, changes):
    inbox = start_smtp()
    with pytest.raises(PermanentError):
        mailer(inbox)(notification(**changes))
    assert inbox.envelopes == []


@settings(derandomize=True, database=None, deadline=None)
@given(st.lists(st.text() | st.sampled_from(["\r\nBcc: eve", SMUGGLED, '"', ", "]), max_size=4).map("".join))
@example(SMUGGLED)
@example("é" * 120)
def test_no_text_adds_a_header(text):
    sender = Mailbox.parse("shop@example.com", "sender")
    try:
        to = Mailbox.parse(f"{text} <ann@example.com>", "to")
    except BusError:
        to = sender
    sent = notification(attachments=(Attachment(text[:60], b"x"),))
    raw = compose(sent, Rendered(text * 5, "body", None), Addresses(sender, to))
    message = email.message_from_bytes(raw)
    assert " ".join(message) == "From To Subject Date Message-ID MIME-Version Content-Type Auto-Submitted"
    assert not any("Bcc" in part or part.defects for part in message.walk())
    assert max(map(len, raw.split(b"\r\n"))) <= 998
    if text.isprintable():
        assert str(make_header(decode_header(message["Subject"]))).strip() == (text * 5).strip()
