"""The data of `celerybus emit`, as shells and editors hand it over."""

import io
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from celerybus import BusError
from celerybus.cli.event_data import payload_of

DATA = {"url": "https://example.com/?q=é", "left": 3}
TEXT = json.dumps(DATA, ensure_ascii=False)


@pytest.fixture
def piped(monkeypatch):
    def read(source, *more):
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(source), "ascii"))
        return payload_of(["-", *more])

    return read


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_an_object_is_read_however_it_was_saved(piped, encoding):
    assert piped(f"\r\n{TEXT}\r\n".encode(encoding)) == DATA


def test_fields_amend_an_object(piped):
    assert piped(TEXT.encode(), "left:=[4]", "id=007", "size=5'11\"") == DATA | {
        "left": [4],
        "id": "007",
        "size": "5'11\"",
    }
    assert payload_of([f"\ufeff{TEXT}", 'said:="\\"hi\\""']) == DATA | {"said": '"hi"'}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (f"[{TEXT}]", "JSON array"),
        ('[["url", "a=b"]]', "JSON array"),
        (f"'{TEXT}'", "Remove the quotes"),
        (f'"{TEXT}"', "Remove the quotes"),
        (f"\u2018{TEXT}\u2019", "Remove the quotes"),
        (json.dumps(TEXT), "text in quotes"),
        ("{\u201curl\u201d: \u201ca=b\u201d}", "straight double quotes"),
        (str(DATA), "straight double quotes"),
        ("{url: a=b}", "not valid JSON"),
        (f"{TEXT}\n{TEXT}", "one object"),
        ('{"url": "a=b", "url": "c"}', "'url' is given twice"),
        ("[" * 100_000, "not valid JSON"),
    ],
    ids=lambda value: value[:30],
)
def test_what_is_not_one_json_object_is_refused_without_quoting_it(piped, text, cause):
    for read in (lambda: piped(text.encode()), lambda: payload_of([text])):
        with pytest.raises(BusError, match=cause) as caught:
            read()
        assert "example.com" not in str(caught.value)


@pytest.mark.parametrize(
    ("source", "cause"),
    [(b" \n", "is empty"), (TEXT.encode("cp1252"), "Save it as UTF-8"), (b"a=1\nb=2\n", "not valid JSON")],
)
def test_standard_input_holds_json_or_is_refused(piped, source, cause):
    with pytest.raises(BusError, match=cause):
        piped(source)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["id=\u201c1042\u201d"], "quotes that the shell did not remove"),
        (["id='1042'"], "quotes that the shell did not remove"),
        (["id=1042\r"], "carriage return"),
        (["'id=1042'"], "plain name"),
        (["\u2013delay=5m"], "plain name"),
        (["id =1042"], "plain name"),
        (["items[0]=a"], "plain name"),
        (["tag=a", "tag=b"], "given twice"),
        (["left:=three"], "not valid JSON"),
    ],
)
def test_a_field_that_would_be_misread_is_refused(arguments, cause):
    with pytest.raises(BusError, match=cause):
        payload_of(arguments)


@given(st.dictionaries(st.text(), st.text() | st.integers()), st.booleans())
def test_any_object_arrives_as_it_was_written(data, escaped):
    assert payload_of([json.dumps(data, ensure_ascii=escaped)]) == data
