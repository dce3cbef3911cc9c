"""Notifications as JSON over HTTP, signed to the Standard Webhooks specification."""

import json
import re
import ssl
from base64 import b64decode, b64encode
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime

import httpx
from pydantic import SecretStr
from pydantic_core import to_json
from standardwebhooks import Webhook

from celerybus.channels.errors import SendError
from celerybus.channels.secrets import printable, quotable, revealed
from celerybus.channels.webhook_http import Answer, post
from celerybus.context import Context
from celerybus.model.checking import flag
from celerybus.model.durations import Duration, seconds
from celerybus.model.errors import BusError
from celerybus.model.outcomes import OutcomeUnknown, PermanentError
from celerybus.notifications import envelope
from celerybus.notifications.lookup import Lookup
from celerybus.notifications.notification import Notification

Secrets = str | SecretStr | Sequence[str | SecretStr]
Found = Secrets | Awaitable[Secrets | None] | None

GONE = 410
GATEWAY_TIMEOUTS = {504, 524}  # a gateway passed the request on, and gave up waiting. 524 is Cloudflare's
SHORTEST_KEY = 24  # bytes, as the specification asks
LONGEST_WAIT = 24 * 3600.0
SHORTEST_TOKEN = 12  # a shorter piece of a URL is taken for a word or a version


class WebhookChannel:
    """Posts to `url`, or without one to each notification's `to`, which must then be a public address."""

    takes_envelope = False

    def __init__(
        self,
        url: str | SecretStr | None = None,
        *,
        secret: Secrets | Callable[[Notification], Found] | Callable[[Notification, Context], Found],
        headers: Mapping[str, str | SecretStr] | None = None,
        timeout: Duration = 15,
        allow_private: bool = False,
        ssl_context: ssl.SSLContext | None = None,
    ) -> None:
        self._url = None if url is None else _parse_url(revealed(url), "The webhook's url")
        if not callable(secret):
            _keys(secret)
        self._secret = Lookup(secret, "webhook's secret function") if callable(secret) else secret
        self._headers = {name: _header(name, revealed(value)) for name, value in (headers or {}).items()}
        self._timeout = seconds(timeout, "timeout", positive=True)
        self._public_only = not flag(allow_private, "allow_private") and url is None
        self._ssl_context = ssl_context

    @property
    def default_options(self) -> Mapping[str, object]:
        """Among many destinations, one that hangs may hold only a quarter of one process's threads."""
        by_destination = {"partition": "to", "partition_concurrency": 8}
        return {"threads": 32, **(by_destination if self._url is None else {})}

    def __call__(self, notification: Notification) -> str | None:
        if given := [name for name in envelope.OPTIONS if getattr(notification, name)]:
            raise PermanentError(envelope.not_for_this_channel(notification.channel, given))
        secret = self._secret(notification) if isinstance(self._secret, Lookup) else self._secret
        if secret is None:
            raise PermanentError(f"The webhook's secret function found none for the tenant {notification.tenant!r}.")
        try:
            url = self._url or _parse_url(notification.to, "to")
            request = self._request(url, notification, _keys(secret))
        except BusError as error:
            raise PermanentError(str(error)) from None
        try:
            answer = post(request, timeout=self._timeout, public_only=self._public_only, ssl_context=self._ssl_context)
            _raise_unless_accepted(answer)
        except (SendError, PermanentError, OutcomeUnknown) as error:
            problem = quotable(str(error), notification.data, self._headers, _credentials(request))
            error.args = (f"The webhook at {url.netloc.decode()} {problem}",)
            raise
        return _provider_id(answer)

    def _request(self, url: httpx.URL, notification: Notification, keys: list[bytes]) -> httpx.Request:
        body, now = _body(notification), datetime.now(UTC)
        headers = httpx.Headers({"User-Agent": "celerybus", "Content-Type": "application/json"})
        if url.userinfo:
            headers["Authorization"] = "Basic " + b64encode(f"{url.username}:{url.password}".encode()).decode()
        headers.update(revealed(self._headers))
        headers["Accept-Encoding"] = "identity"
        headers["Idempotency-Key"] = notification.idempotency_key
        headers["webhook-id"] = notification.id
        headers["webhook-timestamp"] = str(int(now.timestamp()))
        headers["webhook-signature"] = " ".join(Webhook(key).sign(notification.id, now, body.decode()) for key in keys)
        return httpx.Request("POST", url, headers=headers, content=body)


def _parse_url(text: str, what: str) -> httpx.URL:
    with suppress(httpx.InvalidURL, ValueError):
        url = httpx.URL(text.strip() if isinstance(text, str) else "")
        names_a_host = re.fullmatch(rb"[\w.:-]+", url.raw_host)
        if url.scheme in ("http", "https") and names_a_host and 0 <= (url.port or 0) < 65536:
            return url
    raise BusError(f"{what} must be a URL that starts with https:// or http:// and names a host.")


def _credentials(request: httpx.Request) -> list[SecretStr]:
    """A URL's path and query are often its password, and an endpoint may echo any piece of what it was sent."""
    url = request.url
    paths = [url.path, url.raw_path.decode().partition("?")[0]] if len(url.path) > 1 else []
    pieces = [*url.path.split("/"), *(value for _, value in url.params.multi_items())]
    tokens = [piece for piece in pieces if len(piece) >= SHORTEST_TOKEN]
    login = request.headers.get("authorization", "").split()[-1:]
    return [SecretStr(each) for each in (url.password, url.query.decode(), *paths, *tokens, *login)]


def _header(name: str, value: object) -> SecretStr:
    one_line = isinstance(value, str) and re.fullmatch(r"[ -~]*", value.strip())
    if one_line and re.fullmatch(r"[\w-]+", name, re.ASCII):
        return SecretStr(one_line[0])
    raise BusError(f"The webhook header {name!r} needs a plain name, and one line of ASCII as its value.")


def _keys(secrets: Secrets) -> list[bytes]:
    plain = revealed(secrets)
    with suppress(ValueError, TypeError, AttributeError):
        texts = [plain] if isinstance(plain, str) else plain
        encoded = [text.strip().removeprefix("whsec_").rstrip("=") for text in texts]
        keys = [b64decode(text + "=" * (-len(text) % 4), validate=True) for text in encoded]
        if keys and min(map(len, keys)) >= SHORTEST_KEY:
            return keys
    raise BusError(
        f"A webhook's secret is 'whsec_' and then at least {SHORTEST_KEY} random bytes in base64, "
        "such as `openssl rand -base64 32` prints."
    )


def _body(notification: Notification) -> bytes:
    body = {"type": notification.template, "timestamp": notification.created_at, "data": notification.data}
    if notification.attachments:
        body["attachments"] = notification.attachments
    try:
        return to_json(revealed(body), bytes_mode="base64", inf_nan_mode="strings")
    except ValueError as error:
        problem = quotable(str(error), notification.data)
    raise BusError(f"The notification's data cannot be written as JSON: {problem}")


def _raise_unless_accepted(answer: Answer) -> None:
    if 200 <= answer.status < 300:
        return
    problem = f"answered {answer.status} {answer.body.decode(errors='replace')}"
    if 300 <= answer.status < 400:
        problem = f"answered {answer.status}, and redirects are not followed."
    if answer.status == GONE:
        raise PermanentError(problem)
    if answer.status in GATEWAY_TIMEOUTS:
        raise OutcomeUnknown(problem)
    # Even a 400 or a 404 is often the endpoint's own fault, and over with its next deploy.
    raise SendError(problem, _retry_after(answer.headers.get("retry-after", "")))


def _retry_after(text: str) -> float:
    wait = 0.0
    with suppress(ValueError, OverflowError):
        if re.fullmatch(r"\d+(\.\d+)?", text):
            wait = float(text)
        else:
            moment = parsedate_to_datetime(text)
            wait = (moment.replace(tzinfo=moment.tzinfo or UTC) - datetime.now(UTC)).total_seconds()
    return min(max(wait, 0.0), LONGEST_WAIT)


def _provider_id(answer: Answer) -> str | None:
    found = answer.headers.get("x-request-id", "")
    with suppress(ValueError, LookupError, TypeError, RecursionError):
        if isinstance(named := json.loads(answer.body)["id"], str | int):
            found = str(named)
    return printable(found)[:200] or None
