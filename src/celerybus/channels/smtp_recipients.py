"""What becomes of a mail when the server refuses some of its recipients.

That is decided before the message is handed over. Afterwards a retry would double it for those who were accepted.
"""

from celerybus.channels.secrets import quotable
from celerybus.channels.smtp_replies import Refused
from celerybus.notifications.mailbox import Mailbox
from celerybus.notifications.notification import Notification

PATIENCE = 5  # the attempt from which a mail no longer waits for a copy's recipient
CLOSING = 421


def left_out(notification: Notification, copy: Mailbox | None, code: int, reply: bytes) -> list[str]:
    """Judges the reply to the RCPT of a `copy`, or else of `to`. Raises `Refused` if nobody is to get the mail now."""
    if code in (250, 251):
        return []
    refusal = Refused(f"the copy to {copy.address}" if copy else "the recipient", code, reply, to_recipient=True)
    if copy is None or code == CLOSING or (not refusal.for_good and notification.attempts < PATIENCE):
        raise refusal
    return [f"{copy.address}: {code} {quotable(reply.decode(errors='replace'))}"]
