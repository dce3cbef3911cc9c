import multiprocessing
from concurrent.futures import ThreadPoolExecutor

import pytest
from pydantic import SecretStr

from celerybus.channels import SendError, SmtpChannel
from celerybus.channels.smtp_replies import is_final
from celerybus.model.outcomes import OutcomeUnknown, PermanentError, leaves_doubt
from tests.channels.samples import notification
from tests.channels.servers import DROP, HANG, dead_server


@pytest.mark.parametrize(
    ("command", "fault", "kind"),
    [
        ("MAIL", "451 later", SendError),
        ("MAIL", "530 log in first", SendError),
        ("MAIL", "552 too big", PermanentError),
        ("RCPT", "450 greylisted", SendError),
        ("RCPT", "550 no such user", PermanentError),
        ("RCPT", HANG, SendError),
        ("RCPT", DROP, SendError),
        ("DATA", "451 later", SendError),
        ("DATA", "554 spam", PermanentError),
        ("DATA", "550 5.4.5 Daily user sending limit exceeded.", SendError),
        ("RCPT", "552 no more recipients", SendError),
        ("DATA", HANG, OutcomeUnknown),
        ("DATA", DROP, OutcomeUnknown),
        ("DATA", "nonsense", OutcomeUnknown),
    ],
)
def test_a_failure_is_judged_by_its_code_and_moment(start_smtp, mailer, command, fault, kind):
    inbox = start_smtp()
    inbox.faults[command] = fault
    channel = mailer(inbox, timeout=1 if fault == HANG else 30)
    with pytest.raises(kind, match=fault if " " in fault else "SMTP server") as caught:
        channel(notification())
    assert leaves_doubt(caught.value) == (kind is OutcomeUnknown)
    assert len(inbox.envelopes) == (command == "DATA")
    assert channel(notification(id="n_2")) == inbox.messages[-1]["Message-ID"]


@pytest.mark.parametrize(
    "reply",
    [
        "550 5.4.5 Daily SMTP relay limit exceeded for user.",
        "550 5.4.5 No",
        "552 5.2.2 The recipient's inbox is out of storage space",
        "554 5.2.0 STOREDRV.Submission.Exception:SubmissionQuotaExceededException",
        "550 5.7.233 Your message can't be sent",
        "550 5.2.251 Sender throttled due to continuous mailbox full errors.",
        "554 5.7.1 <ann@example.com>: Recipient address rejected: You have exceeded your quota.",
        "550 5.4.6 Unusual sending activity detected. Please try\nafter sometime.",
        "550 Domain example.com has exceeded the max emails per hour (200/200 (100%)) allowed.",
        "550 5.7.0 Too many emails per second.",
        "554 Message rejected: Sending paused for this account.",
        "550 4.7.1 Not now",
    ],
)
def test_a_5xx_reply_that_passes_with_time_is_not_final(reply):
    assert not is_final(int(reply[:3]), reply[4:])


@pytest.mark.parametrize(
    "reply",
    [
        "550 5.1.1 <quota@example.com>: Recipient address rejected: User unknown",
        "550 5.1.1 No such account. Please try double-checking the address. https://example.com/rate-limit",
        "550 5.4.1 Recipient address rejected: Access denied.",
        "550 5.4.4 Unable to route: no mail hosts for domain",
        "550 5.7.1 Temporary addresses are not accepted",
        "552 5.3.4 Message size exceeds fixed limit",
        "552 Message size limit exceeded",
        "554 5.4.6 Too many hops",
    ],
)
def test_a_refusal_of_this_message_or_recipient_is_final(reply):
    assert is_final(int(reply[:3]), reply[4:], to_recipient=True)


def test_the_providers_id_is_the_one_in_its_reply_or_else_the_message_id(start_smtp, mailer):
    inbox = start_smtp()
    channel = mailer(inbox)
    ids = {
        "250 Ok 0100018f2a3b4c5d-6e7f-000000": "0100018f2a3b4c5d-6e7f-000000",
        "250 2.0.0 Ok: queued as 4F2B1C0": "4F2B1C0",
        "250 Ok: queued as -qXzKpLmSAuvWbQ": "-qXzKpLmSAuvWbQ",
        "250 OK id=1rAbCd-0004Xy-2Z": "1rAbCd-0004Xy-2Z",
        "250 2.0.0 OK  1735787045 d9443c01a7336-21sm1.5 - gsmtp": "1735787045 d9443c01a7336-21sm1.5 - gsmtp",
        "250 Ok hunter2": "**********",
        "250 Great success": "<n_1@example.com>",
        "250 2.0.0 Message accepted for delivery": "<n_1@example.com>",
        "250": "<n_1@example.com>",
    }
    for reply, expected in ids.items():
        inbox.faults["DATA"] = reply
        assert channel(notification(data={"name": SecretStr("hunter2")})) == expected


def test_options_are_read_as_environment_variables_give_them(templates):
    def server(*place, **options):
        made = SmtpChannel(*place, sender="shop@example.com", templates=templates, **options).server
        return made.port, made.security, made.timeout

    assert server("localhost", security="STARTTLS ", timeout="1m") == (587, "starttls", 60)
    assert server("localhost", "2465") == (2465, "tls", 30)


@pytest.mark.parametrize("listening", [False, True])
def test_a_server_that_never_greets_leaves_no_doubt(mailer, listening):
    with dead_server(listening) as server, pytest.raises(SendError) as caught:
        mailer(server, timeout=0.1)(notification())
    assert not leaves_doubt(caught.value)


@pytest.mark.parametrize("fault", [DROP, "554 no"])
def test_a_failed_goodbye_spoils_nothing(start_smtp, mailer, fault):
    inbox = start_smtp()
    inbox.faults["QUIT"] = fault
    channel = mailer(inbox)
    channel(notification())
    channel.close()
    assert (inbox.faults, len(inbox.messages)) == ({}, 1)


def test_a_refusal_that_quotes_a_secret_is_masked(start_smtp, mailer):
    inbox = start_smtp()
    inbox.faults["DATA"] = "554 link hunter2 is listed"
    with pytest.raises(PermanentError, match=r"554 link \*+ is listed") as caught:
        mailer(inbox)(notification(data={"name": SecretStr("hunter2")}))
    assert caught.value.__context__ is None


@pytest.mark.parametrize("fault", [DROP, "421 too many messages"])
def test_a_connection_is_reused_and_replaced_when_it_has_gone_stale(start_smtp, mailer, fault):
    inbox = start_smtp()
    channel = mailer(inbox)
    channel(notification())
    channel(notification())
    inbox.faults["MAIL"] = fault
    channel(notification())
    first, second, third = inbox.sessions
    assert first is second is not third


def test_a_message_cut_off_on_a_reused_connection_is_not_sent_again(start_smtp, mailer):
    inbox = start_smtp()
    channel = mailer(inbox)
    channel(notification())
    inbox.faults["DATA"] = DROP
    with pytest.raises(OutcomeUnknown):
        channel(notification())
    assert len(inbox.envelopes) == 2


def test_a_forked_process_leaves_its_parents_connection_alone(start_smtp, mailer):
    inbox = start_smtp()
    channel = mailer(inbox)
    channel(notification())
    child = multiprocessing.get_context("fork").Process(target=lambda: (channel(notification()), channel.close()))
    child.start()
    child.join()
    channel(notification())
    before, in_child, after = inbox.sessions
    assert before is after is not in_child


def test_threads_share_a_channel_without_mixing_messages(start_smtp, mailer):
    inbox = start_smtp()
    sent = [notification(id=f"n_{n}", to=f"n_{n}@example.com") for n in range(40)]
    with ThreadPoolExecutor(4) as threads:
        ids = list(threads.map(mailer(inbox), sent))
    assert [f"<{e.rcpt_tos[0]}>" for e in inbox.envelopes] == [m["Message-ID"] for m in inbox.messages]
    assert sorted(ids) == sorted(m["Message-ID"] for m in inbox.messages)
