"""Other people's services. Handlers get them from `ctx.resolve`, so each process keeps its connections open."""

from app.clients.erp import Erp
from app.clients.payments import Payments
from app.clients.search import Search

__all__ = ["Erp", "Payments", "Search"]
