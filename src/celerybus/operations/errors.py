"""What two errors have in common, once their ids, numbers and addresses are taken out."""

import re
from http import HTTPStatus

_STEP_AND_CLASS = re.compile(r"((undoing )?\S+ failed: )?\w+(: |$)")
_WORD = re.compile(r"[\w.@+-]+")
_PARTICULAR = re.compile(r"[\d@]|^[a-z]{2,8}_(?=(?:[a-z]*[A-Z]){3})[A-Za-z]{8,}\.?$")  # or such as cus_AbCdEfGh
_NAME_WITH_A_DIGIT = re.compile(r"(?:[A-Z]|[A-Za-z][A-Za-z_.]*[A-Za-z])\d\.?")  # S3 and address2, but not s3

# Where SQLAlchemy, PostgreSQL and pydantic quote the data of the one delivery.
_QUOTED_DATA = re.compile(
    r"^\[parameters: .*|^DETAIL: +Failing row contains .*|(?<=\))=\(.*\)|input_value=.*(?=, input_type=)", re.MULTILINE
)

# A stored error is cut off, and ids of other lengths move the cut.
_CUT_OFF_AT, _SURELY_WHOLE = 2000, 1000

# Only the words around it tell a status code from an order's id.
_CODE = r"[45]\d\d"
_PHRASES = "|".join(f"{status.value}(?= {re.escape(status.phrase)})" for status in HTTPStatus if status >= 400)
_KNOWN = "|".join(str(status.value) for status in HTTPStatus if status >= 400)
_STATUS_CODES = re.compile(
    rf"""(?i:\b(?:https?(?:/[\d.]+)?|smtp|status|(?:status|error|response|reply|http)[ _]?(?:code|error)|answered)\b)"""
    rf"""[ :='"(\[]+({_CODE})\b"""
    rf"""|(?i:\b(?:got|returned|replied|responded|response|code|error)(?: with)?) [\[(]?({_KNOWN})\b(?! [a-z])"""
    rf"""|(?i:\b(?:client|server) error ['"]?|\bcode['"]? ?[:=] ?['"]?)({_KNOWN})\b|(?:Errno|WinError) (-?\d+)"""
    rf"""|\b({_PHRASES}|{_CODE}(?= (?:Client|Server) Error|[ -][45]\.\d+\.\d+|, b['"]))"""
    rf"""|(?i:^[\w ]*(?:: \w*)?(?:http|smtp|status|response)\w*): \(?({_CODE})\b"""
)


def in_general(error: str) -> str:
    """Status codes, error numbers, the error's class and a run's step stay as they are."""
    codes = [code for found in _STATUS_CODES.finditer(error) for code in found.groups() if code]
    kind = found[0] if (found := _STEP_AND_CLASS.match(error)) else ""
    message = error.removeprefix(kind)
    general = _WORD.sub(_unless_particular, _QUOTED_DATA.sub("", message))
    return " ".join([kind, *codes, general[:_SURELY_WHOLE] if len(error) >= _CUT_OFF_AT else general])


def _unless_particular(found: re.Match[str]) -> str:
    word = found[0]
    return "#" if _PARTICULAR.search(word) and not _NAME_WITH_A_DIGIT.fullmatch(word) else word
