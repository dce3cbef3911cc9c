"""Which texts have a person's id or address, and which ids are too dangerous to erase by."""

import json
from urllib.parse import quote
from uuid import UUID

import pytest
from hypothesis import given
from hypothesis import strategies as st

from celerybus import BusError
from celerybus.erasure.person import Person
from celerybus.model import payloads

ID = UUID("0b0f5c1e-7a52-4d0e-9c57-3f6f0f4b8a11")


@pytest.mark.parametrize(
    ("term", "has_it", "lacks_it"),
    [
        ("c_7", ["welcome:c_7", "/users/c_7/", '{"c_7":1}', r'"a\nc_7"', "x-c_7."], ["c_70", "abc_7", "c_7_1", "C_7"]),
        (' "c_7", ', ["c_7"], ["c_77"]),
        ("c-7", ["order:c-7"], ["c-7-1", "ab-c-7"]),
        (
            "Ada <ADA@example.com>",
            ["Ada@Example.COM.", "b'ada@example.com'", "?to=ada%40example.com&x", "ada&#64;example.com"],
            ["mary.ada@example.com", "o'ada@example.com", "x+ada@example.com", "ada@example.com.au", "ada@example.co"],
        ),
        ("mailto:o'ada@example.com", [repr('"o\'ada@example.com"')], ["ada@example.com"]),
        ("zoë@bücher.de", ["ZOË@BÜCHER.DE", "zoe\u0308@xn--bcher-kva.de"], ["zoe@bucher.de"]),
        (ID, [ID.hex.upper(), f"user_{ID}"], [str(ID)[:-1] + "2"]),
        ("+1 (555) 010-9999", ["+15550109999", "001 555 010 9999"], ["+155501099990", "+21 555 010 9999"]),
        (12345678, ['{"id":12345678}'], ["123456789", "0.12345678", "ord_12345678"]),
        (2**70, [payloads.encode({"id": 2**70})], [payloads.encode({"id": 2**71})]),
        ("customer_id=42", ['{"customer_id":42}', "{'customerId': '42'}"], ['{"order_id":42}', "customer_id=420"]),
        (
            "customerId=42",
            [
                '{"customer":{"a":{},"id":42}}',
                '{"customer_ids":[4,42]}',
                '{"customers":[{"pk":42}]}',
                '{"customer":42}',
            ],
            ['{"customer":{"id":7,"order":{"id":42}}}', '{"customers":42}', '{"customer":7,"order_ids":[42]}'],
        ),
        ("customer.id=42", ['{"customer":{"id":42}}', r'"{\"customer_id\": \"42\"}"'], ['{"customer_id":"42/7"}']),
        (f"customer_id={str(ID).upper()}", [f'{{"customer_id":"{ID}"}}'], [str(ID)[:-1] + "2"]),
        (
            "username=maria",
            ['{"username":"maria"}', "?username=maria&x", '{"usernames":["maria"]}'],
            ['{"username":"maria.lopez"}', '{"username":"maria lopez"}', "?username=maria.lopez"],
        ),
        ("username='maria.lopez'", ['{"username":"maria.lopez"}'], ['{"username":"maria"}']),
        ("<a=b@example.com>", ["a=b@example.com"], ["b@example.com"]),
        ("VXNlcjo0Mjg=", ['{"id":"VXNlcjo0Mjg="}'], ["VXNlcjo0Mjk="]),
        ("Ada Lovelace", ["ADA LOVELACE", "Ada Lovelace's"], ["Ada Lovelaces", "Ada Lovelace-King", "Jo-Ada Lovelace"]),
        (
            "maria",
            ["/u/maria/", "welcome:maria", "Blocked maria."],
            ["maria-lopez", "ana.maria", "maria.lopez@example.com", "maria+shop@example.com"],
        ),
        ("maria.lopez", ["user:maria.lopez"], ["maria.lopez-diaz"]),
        ("kQzXwPbnRt", ["welcome-kQzXwPbnRt", "kQzXwPbnRt.png"], ["kQzXwPbnRtx"]),
        ("email", ['{"user":"email"}'], ['{"email":"x"}', "email@example.com"]),
    ],
)
def test_a_term_matches_itself_and_no_lookalike(term, has_it, lacks_it):
    person = Person([term])
    assert [text for text in has_it + lacks_it if person.is_in(text)] == has_it


WRAPPINGS = [json.dumps, ascii, repr, lambda text: repr(text.encode()), payloads.encode, "Sent to <{}>.".format]
OUTERMOST = [str, quote, lambda text: payloads.encode({"file": text.encode()})]


@given(st.text("aZ09é名𠮷", min_size=1), st.lists(st.sampled_from(WRAPPINGS), max_size=3), st.sampled_from(OUTERMOST))
def test_an_address_is_found_however_it_was_escaped(name, wrappings, outermost):
    def stored(text):
        for wrap in wrappings:
            text = wrap(text)
        return outermost(text)

    person = Person([f"{name}@example.com"])
    assert person.is_in(stored(f"{name}@Example.com"))
    assert not person.is_in(stored(f"é{name}@example.com"))


@pytest.mark.parametrize(
    "term",
    ["", "  ", "c7", "ada", 42, "1042", "2027-01-02", "null", "@example.com", "ada@", "id=42", "c_7,c_8", "***", None],
)
def test_a_term_that_would_match_other_people_is_refused(term):
    with pytest.raises(BusError, match="Id or address 2 of 2") as raised:
        Person(["c_7", term])
    assert "c_7" not in str(raised.value)


@pytest.mark.parametrize(
    ("terms", "advice"),
    [
        (["customer_id=", "customerId=", "customer=", "customer_id=None"], "no value"),
        (["email=ada@example.com", "phone=+15550109999", "name=Ada Lovelace", "customer_id=4,2"], "by itself"),
    ],
)
def test_a_term_with_a_field_that_would_find_nothing_is_refused(terms, advice):
    for term in terms:
        with pytest.raises(BusError, match=advice):
            Person([term])


def test_some_term_is_needed():
    with pytest.raises(BusError, match="not 0"):
        Person([])
