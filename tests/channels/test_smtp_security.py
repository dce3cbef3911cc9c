from urllib.parse import quote

import pytest
from aiosmtpd.smtp import AuthResult
from pydantic import SecretStr

from celerybus.channels import SendError, SmtpChannel
from celerybus.model.errors import BusError
from tests.channels.samples import notification

REST = {"sender": "shop@example.com", "templates": "unused"}

pytestmark = pytest.mark.filterwarnings("ignore:Session.login_data is deprecated")


def accepting(password):
    def authenticate(server, session, envelope, mechanism, login):
        return AuthResult(success=login == (b"me@shop", password.encode()), handled=False)

    return {"authenticator": authenticate, "auth_require_tls": False}


@pytest.mark.parametrize("password", ["p@ss/w:rd#", "pässwörd"])
@pytest.mark.parametrize(
    ("option", "url"),
    [("tls_context", "smtp://{}?security=starttls"), ("ssl_context", "smtps://{}")],
)
def test_mail_goes_over_tls_after_a_login(start_smtp, templates, tls, option, url, password):
    inbox = start_smtp(**{option: tls[0]}, **accepting(password), require_starttls=option == "tls_context")
    url = url.format(f"me%40shop:{quote(password, safe='')}@localhost:{inbox.port}")
    channel = SmtpChannel.from_url(url, sender="shop@example.com", templates=templates, ssl_context=tls[1])
    channel(notification())
    channel.close()
    assert [session.authenticated for session in inbox.sessions] == [True]


@pytest.mark.parametrize(("option", "security"), [("tls_context", "starttls"), ("ssl_context", "tls")])
def test_a_certificate_must_be_trusted_and_name_the_host(start_smtp, mailer, tls, option, security):
    inbox = start_smtp(**{option: tls[0]})
    for host, context in (("localhost", None), ("127.0.0.1", tls[1])):
        with pytest.raises(SendError, match="CERTIFICATE_VERIFY_FAILED"):
            mailer(inbox, host, security=security, ssl_context=context)(notification())
    assert inbox.envelopes == []


def test_a_server_without_starttls_gets_nothing(start_smtp, mailer):
    inbox = start_smtp()
    with pytest.raises(SendError, match="STARTTLS"):
        mailer(inbox, security="starttls")(notification())
    assert inbox.envelopes == []


@pytest.mark.parametrize("password", ["hunter2", "hünter2"])
def test_a_failed_login_retries_and_hides_the_password(start_smtp, mailer, password):
    channel = mailer(start_smtp(**accepting("right")), username="me@shop", password=SecretStr(password))
    with pytest.raises(SendError, match="535") as caught:
        channel(notification())
    assert password not in repr((caught.value, vars(channel)))


@pytest.mark.parametrize(
    ("url", "port", "security"),
    [
        ("smtp://mail.example.com", 587, "starttls"),
        ("smtp://mail.example.com:25/", 25, "starttls"),
        ("smtp://mail.example.com:465", 465, "tls"),
        ("smtps://mail.example.com", 465, "tls"),
        ("smtp://relay?security=plain", 25, "plain"),
        ("smtp://localhost:1025", 1025, "plain"),
        ("smtp://[::1]", 25, "plain"),
    ],
)
def test_only_loopback_is_plain_by_default(url, port, security):
    server = SmtpChannel.from_url(url, **REST).server
    assert (server.port, server.security) == (port, security)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"security": "plain", "username": "u", "password": "hunter2"}, "never sent in plain text"),
        ({"password": "hunter2"}, "both a username and a password"),
        ({"security": "ssl"}, "security must be"),
        ({"port": "smtp"}, "port must be"),
        ({"host": "smtp://u:hunter2@mail.example.com"}, "from_url"),
        ({"sender": "shop"}, "sender must be one address"),
        ({"timeout": 0}, "timeout must be"),
        ({"templates": None}, "templates must be"),
    ],
)
def test_bad_settings_are_refused_at_once(options, cause):
    with pytest.raises(BusError, match=cause) as caught:
        SmtpChannel(**{"host": "mail.example.com"} | REST | options)
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize(
    "url", [None, "http://u:hunter2@h", "smtp://u:hunter2/x@h", "smtp://u:hunter2", "smtp://h?tls=1"]
)
def test_a_bad_url_is_refused_without_being_quoted(url):
    with pytest.raises(BusError, match="looks like") as caught:
        SmtpChannel.from_url(url, **REST)
    assert "hunter2" not in str(caught.value)
    assert caught.value.__context__ is None
