import ssl
from contextlib import ExitStack

import pytest
import trustme

from celerybus.channels import SmtpChannel, Templates
from tests.channels.servers import http_server, smtp_server


@pytest.fixture
def cleanup():
    with ExitStack() as stack:
        yield stack


@pytest.fixture(scope="session")
def tls():
    """A server's context with a certificate for localhost alone, and a client's that trusts it."""
    authority = trustme.CA()
    server, client = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    authority.issue_cert("localhost").configure_cert(server)
    authority.configure_trust(client)
    return server, client


@pytest.fixture
def write_templates(tmp_path):
    def write(files):
        for name, source in files.items():
            path = tmp_path / "templates" / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(source, "utf-8")
        return Templates(tmp_path / "templates")

    return write


@pytest.fixture
def templates(write_templates):
    return write_templates(
        {
            "hello.subject.txt": "Hello {{ name }}\n",
            "hello.txt": "Dear {{ name }}\n",
            "hello.html": "<p>{{ name }}</p>\n",
        }
    )


@pytest.fixture
def start_smtp(cleanup):
    return lambda **options: cleanup.enter_context(smtp_server(**options))


@pytest.fixture
def start_http(cleanup):
    return lambda **options: cleanup.enter_context(http_server(**options))


@pytest.fixture
def mailer(templates, cleanup):
    def build(server, host="127.0.0.1", **options):
        defaults = {"sender": "Shop <shop@example.com>", "templates": templates}
        channel = SmtpChannel(host, server.port, **defaults | options)
        cleanup.callback(channel.close)
        return channel

    return build
