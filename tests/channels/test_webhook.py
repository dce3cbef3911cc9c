import json
import logging
from base64 import b64encode
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from email.utils import format_datetime
from uuid import UUID

import pytest
from pydantic import SecretStr
from standardwebhooks import Webhook

from celerybus.channels import SendError, WebhookChannel
from celerybus.model.errors import BusError
from celerybus.model.outcomes import OutcomeUnknown, PermanentError, leaves_doubt
from celerybus.notifications.notification import Attachment
from tests.channels.samples import SECRET, notification
from tests.channels.servers import DRIP, DROP, FLOOD, HANG, dead_server

OLD_SECRET = "whsec_" + b64encode(b"an old key, of 24 bytes.").decode()


@pytest.fixture
def endpoint(start_http):
    return start_http()


def send(endpoint, timeout=30, **changes):
    return WebhookChannel(endpoint.url, secret=SECRET, timeout=timeout)(notification(**changes))


def test_a_request_is_signed_and_carries_its_data_whole(endpoint):
    endpoint.answer = (202, {}, b'{"id": "msg_7"}')
    data = {"total": Decimal("1.10"), "ids": [UUID(int=1), 2**70], "raw": b"\xff", "é": [SecretStr("s")]}
    assert send(endpoint, data=data, attachments=(Attachment("a.txt", b"hi"),)) == "msg_7"
    (request,) = endpoint.requests
    assert request.headers["Idempotency-Key"] == request.headers["webhook-id"] == "n_1"
    assert request.headers["Host"] == f"localhost:{endpoint.port}"
    assert Webhook(SECRET).verify(request.body, dict(request.headers)) == {
        "type": "hello",
        "timestamp": "2025-01-02T03:04:05Z",
        "data": {"total": "1.10", "ids": [str(UUID(int=1)), 2**70], "raw": "_w==", "é": ["s"]},
        "attachments": [{"filename": "a.txt", "content": "aGk=", "content_type": None}],
    }


@pytest.mark.parametrize("secret", ["whsec_abc", "changeme", b64encode(bytes(23)).decode(), [SECRET, "whsec_abc"]])
def test_a_secret_that_is_too_short_signs_nothing(endpoint, secret):
    with pytest.raises(BusError, match="at least 24 random bytes"):
        WebhookChannel(endpoint.url, secret=secret)
    with pytest.raises(PermanentError, match="at least 24 random bytes"):
        WebhookChannel(endpoint.url, secret=lambda sent: secret)(notification())
    assert endpoint.requests == []


def test_options_are_read_as_environment_variables_give_them(endpoint):
    with pytest.raises(PermanentError, match="not at a public address"):
        WebhookChannel(secret=SECRET, allow_private="false")(notification(to=endpoint.url))
    WebhookChannel(secret=f"{SECRET}\r\n", allow_private="true", timeout="1m")(notification(to=endpoint.url))
    assert len(endpoint.requests) == 1


def test_secrets_can_depend_on_the_recipient_and_be_rotated(endpoint):
    secrets = {"ann@example.com": [SecretStr(SECRET), OLD_SECRET]}
    WebhookChannel(endpoint.url, secret=lambda sent: secrets[sent.to])(notification())
    (request,) = endpoint.requests
    for secret in (SECRET, OLD_SECRET):
        assert Webhook(secret).verify(request.body, dict(request.headers)) == json.loads(request.body)


@pytest.mark.parametrize(
    ("answer", "provider_id"),
    [
        ((204, {}, b""), None),
        ((200, {"X-Request-Id": "r_1"}, b"[1]"), "r_1"),
        ((200, {}, b'{"id": "a\\u0000"}'), "a\\x00"),
        ((200, {"Content-Length": 99}, b"cut short"), None),
        (FLOOD, None),
    ],
)
def test_a_2xx_status_is_a_success_whatever_follows_it(endpoint, answer, provider_id):
    endpoint.answer = answer
    assert send(endpoint, timeout=3600) == provider_id


@pytest.mark.parametrize(
    ("status", "kind"),
    [(status, SendError) for status in (301, 307, 400, 401, 404, 405, 408, 413, 422, 429, 500, 503)]
    + [(410, PermanentError), (504, OutcomeUnknown), (524, OutcomeUnknown)],
)
def test_a_status_decides_what_follows_and_no_redirect_is_followed(endpoint, status, kind):
    endpoint.answer = (status, {"Location": "/elsewhere"}, b"")
    with pytest.raises(kind, match=f"answered {status}"):
        send(endpoint)
    assert len(endpoint.requests) == 1


def test_retry_after_is_read_as_seconds_or_a_date_and_capped_at_a_day(endpoint):
    def wait(header):
        endpoint.answer = (429, {"Retry-After": header}, b"")
        with pytest.raises(SendError) as caught:
            send(endpoint)
        return caught.value.retry_after

    assert [wait(header) for header in ("120", "9" * 400, "-5", "nan", "soon")] == [120, 86400, 0, 0, 0]
    assert wait("Sun Nov  6 08:49:37 1994") == 0
    assert 3000 < wait(format_datetime(datetime.now(UTC) + timedelta(hours=1), usegmt=True)) <= 3600


@pytest.mark.parametrize("fault", [HANG, DROP, DRIP])
def test_a_request_that_gets_no_answer_leaves_doubt(endpoint, fault):
    endpoint.answer = fault
    with pytest.raises(OutcomeUnknown, match="did not answer"):
        send(endpoint, timeout=1)
    assert len(endpoint.requests) == 1


@pytest.mark.parametrize("listening", [False, True])
def test_a_refused_or_timed_out_connection_leaves_no_doubt(listening):
    with dead_server(listening) as server, pytest.raises(SendError, match="not be reached") as caught:
        WebhookChannel(f"https://127.0.0.1:{server.port}", secret=SECRET, timeout=0.1)(notification())
    assert not leaves_doubt(caught.value)


def test_nothing_secret_reaches_an_error_or_the_log(endpoint, caplog):
    caplog.set_level(logging.INFO)
    endpoint.answer = (400, {}, rb'/hooks/t0ken k3y dTpw "h\u00fcnter2" ' + b"z" * 9000)
    url = endpoint.url.replace("//", "//u:p@")
    channel = WebhookChannel(url, secret=SECRET, headers={"X-Api-Key": "k3y"})
    with pytest.raises(SendError, match="answered 400") as caught:
        channel(notification(data={"token": SecretStr("hünter2")}))
    headers = endpoint.requests[0].headers
    assert (headers["X-Api-Key"], headers["Authorization"]) == ("k3y", "Basic dTpw")
    assert not [word for word in ("t0ken", "k3y", "dTpw", "nter2") if word in str(caught.value) + caplog.text]
    assert len(str(caught.value)) < 400


def test_data_that_is_no_json_fails_for_good_unsent(endpoint):
    with pytest.raises(PermanentError, match="JSON"):
        send(endpoint, data={"thing": object()})
    assert endpoint.requests == []
