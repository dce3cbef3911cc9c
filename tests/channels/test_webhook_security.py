import pytest

from celerybus.channels import SendError, WebhookChannel
from celerybus.channels.webhook_http import is_public
from celerybus.model.errors import BusError
from celerybus.model.outcomes import PermanentError
from tests.channels.samples import SECRET, notification


def test_a_recipients_url_must_be_public_unless_allowed(start_http):
    endpoint = start_http()
    for host in ("localhost", "127.0.0.1", "127.1", "2130706433", "[::ffff:127.0.0.1]"):
        with pytest.raises(PermanentError, match="not at a public address"):
            WebhookChannel(secret=SECRET)(notification(to=f"http://{host}:{endpoint.port}/"))
    assert endpoint.requests == []
    WebhookChannel(secret=SECRET, allow_private=True)(notification(to=endpoint.url))
    assert len(endpoint.requests) == 1


def test_addresses_are_told_apart_without_any_connection():
    private = ["10.0.0.1", "100.64.0.1", "169.254.0.1", "0.0.0.0", "224.0.0.1", "::1", "fd00::1", "fec0::1"]
    wrapped = ["::ffff:10.0.0.1", "64:ff9b::a00:1", "2002:a00:1::", "::10.0.0.1"]
    assert list(filter(is_public, private + wrapped)) == []
    assert all(map(is_public, ["93.184.216.34", "2606:2800::1", "64:ff9b::5db8:d822"]))


def test_a_certificate_must_be_trusted_and_name_the_host(start_http, tls):
    endpoint = start_http(context=tls[0])
    for url, context in ((endpoint.url, None), (endpoint.url.replace("localhost", "127.0.0.1"), tls[1])):
        with pytest.raises(SendError, match="CERTIFICATE_VERIFY_FAILED"):
            WebhookChannel(url, secret=SECRET, ssl_context=context)(notification())
    WebhookChannel(endpoint.url, secret=SECRET, ssl_context=tls[1])(notification())
    assert len(endpoint.requests) == 1


@pytest.mark.parametrize("to", ["", "ann@example.com", "ftp://localhost/", "http://", "http://a\nb/", "http://[x"])
def test_a_recipient_that_is_no_url_fails_for_good(to):
    with pytest.raises(PermanentError, match="to must be a URL"):
        WebhookChannel(secret=SECRET)(notification(to=to))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"url": "example.com/hunter2"}, "must be a URL"),
        ({"secret": "hunter2!"}, "base64"),
        ({"secret": ""}, "base64"),
        ({"secret": None}, "base64"),
        ({"headers": {"X-Key": "hunter2\r\nX-Other: 1"}}, "one line"),
        ({"timeout": None}, "timeout must be"),
    ],
)
def test_bad_settings_are_refused_at_once(options, cause):
    with pytest.raises(BusError, match=cause) as caught:
        WebhookChannel(**{"secret": SECRET} | options)
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize(
    ("address", "echoed"),
    [
        ("/hooks?v=4&token=hunter2hunter2", "hunter2hunter2"),
        ("/services/hunter2hunter2/send", "hunter2hunter2"),
        ("/hooks?token=hunter2%2Bhunter2", "hunter2+hunter2"),
        ("/hooks/hunter2%20x", "/hooks/hunter2%20x"),
    ],
)
def test_a_part_of_the_url_that_the_endpoint_echoes_stays_out_of_the_error(start_http, address, echoed):
    endpoint = start_http()
    endpoint.answer = (404, {}, f"no such hooks: {echoed}".encode())
    with pytest.raises(SendError, match="answered 404 no such hooks") as caught:
        WebhookChannel(f"http://localhost:{endpoint.port}{address}", secret=SECRET)(notification())
    assert "hunter2" not in str(caught.value)
