import multiprocessing
from concurrent.futures import ThreadPoolExecutor

import pytest
from pydantic import SecretStr

from celerybus.channels import SendError
from celerybus.outcomes import OutcomeUnknown, PermanentError, leaves_doubt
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
