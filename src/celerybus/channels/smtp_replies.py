"""What an SMTP server's reply means: whether a refusal will stand, and the id under which it took a message."""

import re

_LOGIN_CODES = {530, 534, 535, 538}  # about our settings, whichever command they answer
_ENHANCED_CODE = re.compile(r"\s*#?([245]\.\d{1,3}\.\d{1,3})\b\s*")  # RFC 3463
_TOO_LARGE = {"5.2.3", "5.3.4"}
_PASSING_CODES = {
    "5.2.2",  # the mailbox is full
    "5.3.1",  # the server is full
    "5.3.2",  # the server takes no mail at present
    "5.4.2",  # a bad connection
    "5.4.3",  # a directory server failed
    "5.4.5",  # congestion, which is how Gmail reports its daily quota
    "5.1.90",  # Microsoft 365's daily limit for a sender
    "5.7.232",  # and for a trial tenant
    "5.7.233",  # and for any tenant
}
# Many providers give a limit the same code as any other refusal, so only their words tell.
_PASSING_WORDS = re.compile(
    r"quota|throttl|temporar(y|ily) (un|fail|error|reject|defer|block|suspend|local|problem)|gr[ae]ylist"
    r"|(rate|send(ing)?|relay|hourly|daily|monthly)[ _-]?limit|limit(ed)? (per|for (the|this)) (hour|day|month)"
    r"|per (second|minute|hour|day)|too many (messages|e?-?mails|connections|requests)|credits? exceeded"
    r"|try (again )?(later|after|in \d)|mailbox (is )?full|sending (is )?paused",
    re.IGNORECASE,
)
_ECHOED = re.compile(r"\S*(@|://)\S*")  # an address or a link says nothing about the cause
_BEFORE_ID = re.compile(r"(ok\b[\s:,.-]*)?((message |mail )?(queued|accepted) as |id=)?", re.IGNORECASE)
_COURTESIES = re.compile(
    r"\b(ok|queued|accepted|received|sent|done|message|e?mail|data|for|delivery|great|success(fully)?|thanks?|you"
    r"|requested|action|okay|completed)\b|\W",
    re.IGNORECASE,
)


class Refused(Exception):
    def __init__(self, what: str, code: int, reply: bytes, *, to_recipient: bool = False) -> None:
        text = reply.decode(errors="replace")
        super().__init__(f"refused {what}: {code} {text}")
        self.for_good = is_final(code, text, to_recipient=to_recipient)


def is_final(code: int, reply: str, *, to_recipient: bool = False) -> bool:
    """Whether the same message would be refused again however long we waited."""
    if not 500 <= code < 600 or code in _LOGIN_CODES:
        return False
    enhanced = found[1] if (found := _ENHANCED_CODE.match(reply)) else ""
    if enhanced in _TOO_LARGE:
        return True
    if code == 552 and to_recipient and "size" not in reply.lower():  # RFC 5321, 4.5.3.1.10: to be read as 452
        return False
    passing = enhanced.startswith("4.") or enhanced in _PASSING_CODES
    return not (passing or _PASSING_WORDS.search(" ".join(_ECHOED.sub("", reply).split())))


def provider_id(reply: str) -> str | None:
    """What follows the "Ok" of the last reply, unless that is mere courtesy."""
    reply = " ".join(reply.split())
    for lead in (_ENHANCED_CODE, _BEFORE_ID):
        reply = reply[found.end() :] if (found := lead.match(reply)) else reply
    return reply if _COURTESIES.sub("", reply) else None
