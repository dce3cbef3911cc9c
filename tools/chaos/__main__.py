"""python -m chaos"""

import shutil
import signal
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import click

from chaos.options import Options
from chaos.run import run
from harness import MissingProgram


@click.command(context_settings={"show_default": True})
@click.option("--deliveries", type=click.IntRange(1), default=Options.deliveries, help="At least this many.")
@click.option("--faults", type=click.IntRange(1), default=Options.faults, help="About one every two seconds.")
@click.option("--seed", default=Options.seed, help="Chooses the faults, their order and their lengths.")
@click.option("--embedded", is_flag=True, help="On SQLite and the embedded broker, so with no server faults.")
@click.option("--managed", is_flag=True, help="With a managed host's timeouts, role, schema and publication.")
@click.option("--spare-servers", is_flag=True, help="Strike no server, so that every kill is held to 15 s.")
@click.option("--start-method", type=click.Choice(["fork", "spawn"]), default=Options.start_method, help="The pool's.")
@click.option("--break-retries", is_flag=True, help="Let some failures spend no retry. The audit must fail.")
@click.option("--break-fence", is_flag=True, help="Let a worker commit after losing its claim. The audit must fail.")
def main(**options: Any) -> None:
    """Kill, freeze and restart private processes while they work, then audit what they did."""
    if options["embedded"] and options["managed"]:
        raise click.UsageError("--managed is a kind of PostgreSQL server, and --embedded has none.")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that its processes end with it
    folder, began = Path(tempfile.mkdtemp(prefix="chaos-")), time.monotonic()

    def tell(news: str) -> None:
        click.echo(f"{time.monotonic() - began:5.0f} s  {news}", err=True)

    tell(f"Logs are in {folder}, and are kept unless the audit passes.")
    try:
        result = run(Options(**options), folder, tell)
    except MissingProgram as missing:
        raise click.ClickException(f"{missing}. --embedded needs no server.") from None
    click.echo("\n".join(result.summary()))
    if not result.passed:
        sys.exit(1)
    shutil.rmtree(folder)


main()
