"""Which errors form one group."""

import pytest

from celerybus.operations.errors import in_general


@pytest.mark.parametrize(
    "form",
    [
        "KeyError: {}",
        "KeyError: '{}'",
        "LookupError: order {} not found",
        "ValueError: {} is out of stock",
        "ValueError: no price for product {}.",
        "ValueError: got {} items",
        "charge failed: PermanentError: order #{} was refused",
        "HTTPStatusError: Server error '503 Service Unavailable' for url 'https://erp.example/orders/{}'",
        "Error: duplicate\nDETAIL:  Key (name)=({1}) exists.\n[SQL: INSERT]\n[parameters: {{'name': '{1}'}}]",
        "ValidationError: 1 error\nname\n  Input should be a number [type=int, input_value='{1}', input_type=str]",
    ],
)
def test_ids_do_not_split_a_group(form):
    assert len({in_general(form.format(number, chr(ord("a") + number % 26) * 3)) for number in range(390, 610)}) == 1


def test_where_a_long_error_was_cut_off_does_not_split_a_group():
    assert len({in_general(f"Boom: {10**digits} {'and so on ' * 300}"[:2000]) for digits in range(9)}) == 1


@pytest.mark.parametrize(
    "form",
    [
        "ConnectionError: HTTP {}",
        "ConnectionError: the endpoint answered {}",
        "ApiError: status_code={} for order 7",
        "ApiError: Error code: {} - try later",
        "HTTPError: {} Server Error: for url",
        "sync failed: HTTPError: {}",
        "SMTPDataError: ({}, b'no')",
        "PermanentError: {} 5.1.1 no such user",
        "Boom: the ERP returned {}.",
        "Boom: Client error {} for /x",
        'Boom: {{"code": {}}}',
        "OSError: [Errno {}] no",
    ],
)
def test_status_codes_do(form):
    assert in_general(form.format(502)) != in_general(form.format(503))


def test_so_does_a_later_line():
    first, second = (
        f"ValidationError: 1 validation error for Order\n{field}\n  Field required" for field in ("to", "sku")
    )
    assert in_general(first) != in_general(second)


def test_so_do_the_step_and_the_class_even_if_only_their_digits_differ():
    errors = ["try1 failed: Http404: no", "try2 failed: Http404: no", "try2 failed: Http500: no", "Http404", "Http500"]
    assert len(set(map(in_general, errors))) == len(errors)


def test_a_name_with_a_digit_is_no_id_and_an_id_needs_no_digit():
    assert in_general("Boom: S3 refused") != in_general("Boom: EC2 refused")
    assert in_general("Boom: no column address1") != in_general("Boom: no column address2")
    assert in_general("Boom: no such customer 'cus_AbCdEfGhIj'") == in_general(
        "Boom: no such customer 'cus_ZyXwVuTsRq'"
    )
