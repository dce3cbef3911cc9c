"""A private RabbitMQ node, with a port mapper of its own."""

from typing import Self

from harness.processes import Process
from harness.server import Server, find_program
from harness.waiting import LOOPBACK, free_port, is_listening


class RabbitMQ(Server):
    """`consumer_timeout` is in seconds, and is checked every half second."""

    def __init__(self, consumer_timeout: float = 1800) -> None:
        # Debian's command on PATH is a wrapper that switches to the machine's own node.
        program = find_program("rabbitmq-server", "/usr/lib/rabbitmq/bin")
        epmd = find_program("epmd")
        super().__init__()
        self._epmd_port = free_port()
        self._epmd = Process([epmd, "-address", LOOPBACK, "-port", str(self._epmd_port)], self.folder)
        (self.folder / "rabbitmq.conf").write_text(f"listeners.tcp.default = {LOOPBACK}:{self.port}\n")
        timeouts = f"{{consumer_timeout, {consumer_timeout * 1000:.0f}}}, {{channel_tick_interval, 500}}"
        (self.folder / "advanced.config").write_text(f"[{{rabbit, [{timeouts}]}}].\n")
        (self.folder / "plugins").write_text("[].\n")
        (self.folder / "env.conf").touch()
        env = {
            "HOME": str(self.folder),
            "ERL_EPMD_ADDRESS": LOOPBACK,
            "ERL_EPMD_PORT": str(self._epmd_port),
            "ERL_FLAGS": "-start_epmd false -kernel inet_dist_use_interface {127,0,0,1}",
            "RABBITMQ_NODENAME": f"private{self.port}@localhost",
            "RABBITMQ_DIST_PORT": str(free_port()),
            "RABBITMQ_CONF_ENV_FILE": str(self.folder / "env.conf"),
            "RABBITMQ_CONFIG_FILE": str(self.folder / "rabbitmq.conf"),
            "RABBITMQ_ADVANCED_CONFIG_FILE": str(self.folder / "advanced.config"),
            "RABBITMQ_ENABLED_PLUGINS_FILE": str(self.folder / "plugins"),
            "RABBITMQ_MNESIA_BASE": str(self.folder / "data"),
            "RABBITMQ_LOG_BASE": str(self.folder / "log"),
            "RABBITMQ_LOGS": "-",
            # Erlang's schedulers otherwise spin, which starves the workers on a small machine.
            "RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS": "+sbwt none +sbwtdcpu none +sbwtdio none",
        }
        self.process = Process([program], self.folder, env)

    @property
    def url(self) -> str:
        return f"amqp://guest:guest@{LOOPBACK}:{self.port}//"

    def start(self) -> Self:
        if not self._epmd.running:
            self._epmd.start().wait_until(lambda: is_listening(self._epmd_port), what="epmd to start")
        return super().start()

    def close(self) -> None:
        self._epmd.kill()
        super().close()
