"""Real servers and processes on loopback, for the tests, the benchmarks, the chaos run and the demo."""

from harness.mail import Mail, MailServer
from harness.pgbouncer import PgBouncer
from harness.postgres import Postgres
from harness.processes import Process, celery_beat, celery_worker
from harness.proxy import Proxy
from harness.rabbitmq import RabbitMQ
from harness.redis import Redis
from harness.server import MissingProgram, Server
from harness.waiting import free_port, wait_until

__all__ = [
    "Mail",
    "MailServer",
    "MissingProgram",
    "PgBouncer",
    "Postgres",
    "Process",
    "Proxy",
    "RabbitMQ",
    "Redis",
    "Server",
    "celery_beat",
    "celery_worker",
    "free_port",
    "wait_until",
]
