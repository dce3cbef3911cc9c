"""Where the demo plays: a temporary folder, and local servers in place of every real service."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import chdir, contextmanager
from dataclasses import dataclass
from pathlib import Path

from demo.providers import ProviderServer, Request
from harness import MailServer
from harness.waiting import LOOPBACK

ROOT = Path(__file__).resolve().parents[2]

# The search service sets the import's pace, so that it lasts as long on a fast machine.
PRODUCTS = 10_000
IMPORT_SECONDS = 7

_REAL_SERVICES = ("CELERY_", "DATABASE_URL", "MAIL_FROM", "ERP_", "SEARCH_", "PAYMENTS_")


@dataclass(frozen=True)
class Stage:
    folder: str
    mail: MailServer
    erp: ProviderServer
    search: ProviderServer

    def product_batches(self) -> list[Request]:
        return [each for each in self.search.accepted if each.path == "/indexes/products"]

    def indexed(self, before: float = float("inf")) -> int:
        """How many products the search service had."""
        return len({document["id"] for batch in self.product_batches() if batch.at < before for document in batch.body})


@contextmanager
def set_stage() -> Iterator[Stage]:
    """Changes this process's directory and environment. Import `app` only afterwards: it reads both."""
    with (
        tempfile.TemporaryDirectory(prefix="celerybus-demo-") as folder,
        chdir(folder),
        MailServer() as mail,
        ProviderServer() as erp,
        ProviderServer() as payments,
        ProviderServer(documents_per_second=PRODUCTS / IMPORT_SECONDS) as search,
    ):
        for name in list(os.environ):
            if name.startswith(_REAL_SERVICES) or name.lower().endswith("_proxy"):
                del os.environ[name]
        os.environ.update(
            SMTP_URL=mail.url,
            ERP_URL=erp.url,
            SEARCH_URL=search.url,
            PAYMENTS_URL=payments.url,
            NO_PROXY=LOOPBACK,
            PYTHONPATH=os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])),
            TMPDIR=folder,
        )
        yield Stage(folder, mail, erp, search)
