"""Reads a handler's SQL for what it would do to its transaction and its connection."""

import re
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

_LONGEST_REMEMBERED = 4_000

_EITHER = r"""(?P<word>[^\W\d][\w$]*|;)|--[^\n{}]*|(?P<comment>/\*)|'[^']*'?|"[^"]*"?"""
_ON_SQLITE = re.compile(rf"{_EITHER.format('')}|\[[^\]]*\]?|`[^`]*`?")
_ON_POSTGRESQL = re.compile(
    r"[eE]'(?:[^'\\]|\\.|'')*+'?|(?P<tag>\$(?:[^\W\d]\w*)?\$).*?(?:(?P=tag)|\Z)|" + _EITHER.format(r"\r"), re.DOTALL
)
_NAME_QUOTES = '"`['
_COMMENT_EDGE = re.compile(r"/\*|\*/")

_READ_ONLY = re.compile(r"READ\s+ONLY|transaction_read_only", re.IGNORECASE)
# These are also found inside strings, such as the body of a DO: a false alarm costs only a new connection.
_LINGERING = re.compile(
    r"(?:^|;|\$|\*/|\bBEGIN)\s*(?:LISTEN|PREPARE|LOAD|DEALLOCATE)\s|\bWITH\s+HOLD\b"
    r"|session.authorization|client_encoding|\bSET\s+(?:\w+\s+)?NAMES\b",
    re.IGNORECASE | re.MULTILINE,
)
_SET = re.compile(
    r"(?:^|;|\*/)\s*SET\s+(?:(?P<local>LOCAL)\s+|SESSION\s+)?"
    r"""(?:(?P<phrase>ROLE|SCHEMA|TIME\s+ZONE)\s|"?(?P<name>[\w.]+)"?\s*(?:=|TO\b))""",
    re.IGNORECASE | re.MULTILINE,
)
_SET_CONFIG = re.compile(r"set_config\s*\(\s*'([\w.]+)'(?:(?:(?!set_config).)*?,\s*(true)\s*\))?", re.I | re.DOTALL)
_PHRASES = {"ROLE": "role", "SCHEMA": "search_path", "TIME": "timezone"}

_SQLITE_READS = {"SELECT", "VALUES", "EXPLAIN", "PRAGMA", "WITH", "ATTACH", "DETACH"}
_STORED_PRAGMA = re.compile(r"\b(?:user_version|application_id)\s*[=(]", re.IGNORECASE)
_LOOKING_PRAGMA = re.compile(r"_x?(?:info|list|check)\b", re.IGNORECASE)
_TEMPORARY = re.compile(r"\bTEMP(?:ORARY)?\b", re.IGNORECASE)


class SavepointCommand(NamedTuple):
    verb: str  # SAVEPOINT, RELEASE or ROLLBACK
    name: str


class Effects(NamedTuple):
    ending: str | None = None  # the command that would end the transaction
    lingers: bool = False  # it leaves state on the connection that an ordinary reset does not clear
    writes: bool = False  # SQLite: it needs the write lock
    only_sets: bool = False  # PostgreSQL: the isolation level can still be chosen after it
    read_only: bool = False  # PostgreSQL: it may make the transaction read-only
    temporary: bool = False  # PostgreSQL: it may make a temporary table
    settings: tuple[tuple[str, bool], ...] = ()  # PostgreSQL: each name that it sets, and whether past the commit
    savepoints: tuple[SavepointCommand, ...] = ()


def effects_of(sql: str, *, on_sqlite: bool) -> Effects:
    return (_remembered if len(sql) < _LONGEST_REMEMBERED else _effects)(sql, on_sqlite)


def _effects(sql: str, on_sqlite: bool) -> Effects:
    statements = list(_statements(sql, on_sqlite))
    ending = next(filter(None, map(_ending, statements)), None)
    firsts = {words[0] for words in statements}
    savepoints = tuple(
        SavepointCommand(words[0], _name(words[-1], on_sqlite))
        for words in statements
        if words[0] in ("SAVEPOINT", "RELEASE", "ROLLBACK") and not _ending(words)
    )
    if on_sqlite:
        tunes = "PRAGMA" in firsts and ("=" in sql or "(" in sql) and not _LOOKING_PRAGMA.search(sql)
        lingers = tunes or "ATTACH" in firsts or ("CREATE" in firsts and bool(_TEMPORARY.search(sql)))
        writes = any(map(_writes, statements)) or ("PRAGMA" in firsts and bool(_STORED_PRAGMA.search(sql)))
        return Effects(ending, lingers, writes, savepoints=savepoints)
    settings = [
        (found["name"] or _PHRASES[found["phrase"].split()[0].upper()], not found["local"])
        for found in _SET.finditer(sql)
        if "SET" in firsts and "UPDATE" not in firsts
    ]
    settings += [(name, not local) for name, local in _SET_CONFIG.findall(sql)]
    return Effects(
        ending,
        lingers=bool(_LINGERING.search(sql)),
        only_sets=firsts <= {"SET", "RESET", "SHOW", "BEGIN", "START"},
        read_only=bool(_READ_ONLY.search(sql)),
        temporary=bool(_TEMPORARY.search(sql)),
        settings=tuple(
            (name.lower(), lasts) for name, lasts in settings if not name.lower().startswith("transaction_")
        ),
        savepoints=savepoints,
    )


_remembered = lru_cache(maxsize=1024)(_effects)


def _ending(words: list[str]) -> str | None:
    if words[0] in ("COMMIT", "END", "ABORT") or (words[0] == "ROLLBACK" and "TO" not in words[1:4]):
        return words[0]
    return "PREPARE TRANSACTION" if words[:2] == ["PREPARE", "TRANSACTION"] and "AS" not in words else None


def _name(word: str, on_sqlite: bool) -> str:
    if word[0] not in _NAME_QUOTES:
        return word.lower()
    return word[1:-1].lower() if on_sqlite else word[1:-1]


def _writes(words: list[str]) -> bool:
    if words[0] == "WITH":
        return not {"INSERT", "UPDATE", "DELETE", "INTO"}.isdisjoint(words)
    return words[0] not in _SQLITE_READS


def _statements(sql: str, on_sqlite: bool) -> Iterator[list[str]]:
    """The words of each statement. The body of a trigger or function has semicolons of its own, up to `; END`."""
    words: list[str] = []
    in_body = False
    for word in _words(sql, on_sqlite):
        if word == ";" and not in_body:
            if words:
                yield words
            words = []
            continue
        if in_body:
            in_body = word != "END" or words[-1] not in (";", "ATOMIC")
        elif words and words[0] == "CREATE":
            in_body = (
                word == "TRIGGER" and words[-1] in ("CREATE", "TEMP", "TEMPORARY")
                if on_sqlite
                else word == "ATOMIC" and words[-1] == "BEGIN"
            )
        words.append(word)
    if words:
        yield words


def _words(sql: str, on_sqlite: bool) -> Iterator[str]:
    """In capitals, with the semicolons and with quoted names as they stand, and without strings and comments."""
    tokens, position = _ON_SQLITE if on_sqlite else _ON_POSTGRESQL, 0
    while token := tokens.search(sql, position):
        position = token.end()
        if token["word"]:
            yield token["word"].upper()
        elif token[0][0] in _NAME_QUOTES:
            yield token[0]
        elif token["comment"]:
            position = _end_of_comment(sql, position, nests=not on_sqlite)


def _end_of_comment(sql: str, start: int, *, nests: bool) -> int:
    if not nests:
        return end + 2 if (end := sql.find("*/", start)) >= 0 else len(sql)
    depth = 1
    for edge in _COMMENT_EDGE.finditer(sql, start):
        depth += 1 if edge[0] == "/*" else -1
        if not depth:
            return edge.end()
    return len(sql)
