"""What the HTTP clients share: their settings, and which failures are worth a retry."""

import os
from typing import ClassVar, Self

import httpx

from celerybus import OutcomeUnknown, PermanentError, Skip

# A wrong token is among them, because the work should still be there once somebody has mended it.
TRY_AGAIN = {401, 403, 408, 409, 425, 429, 503}


class Provider:
    """Set up by NAME_URL and, if it needs one, NAME_TOKEN. Without a URL it calls nobody."""

    name: ClassVar[str]

    def __init__(self, url: str | None, token: str | None = None) -> None:
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        self._http = httpx.Client(base_url=url, headers=headers, timeout=10) if url else None

    @classmethod
    def from_environment(cls) -> Self:
        return cls(os.environ.get(f"{cls.name}_URL"), os.environ.get(f"{cls.name}_TOKEN"))

    def _without_url(self, reason: str) -> Exception:
        return Skip(reason)

    def _call(self, method: str, path: str, body: object, idempotency_key: str | None = None) -> httpx.Response:
        if self._http is None:
            raise self._without_url(f"{self.name}_URL is not set")
        headers = {"Idempotency-Key": idempotency_key} if idempotency_key else {}
        try:
            response = self._http.request(method, path, json=body, headers=headers)
        except (httpx.ReadTimeout, httpx.ReadError, httpx.RemoteProtocolError) as error:
            raise OutcomeUnknown(f"{self.name} did not answer {method} {path}") from error
        if response.is_success:
            return response
        problem = f"{self.name} answered {response.status_code} to {method} {path}"
        if response.status_code in TRY_AGAIN:
            raise ConnectionError(problem)
        raise OutcomeUnknown(problem) if response.is_server_error else PermanentError(problem)
