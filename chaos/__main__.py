"""python -m chaos"""

import shutil
import signal
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import click

from chaos.run import Options, run
from harness import MissingProgram


@click.command(context_settings={"show_default": True})
@click.option("--deliveries", type=click.IntRange(1), default=Options.deliveries, help="At least this many.")
@click.option("--faults", type=click.IntRange(1), default=Options.faults, help="About one every two seconds.")
@click.option("--seed", default=Options.seed, help="Chooses the faults, their order and their lengths.")
@click.option("--embedded", is_flag=True, help="On SQLite and the embedded broker, so with no server faults.")
@click.option("--break-fence", is_flag=True, help="Let a worker commit after losing its claim. The audit must fail.")
def main(**options: Any) -> None:
    """Kill, freeze and restart private processes while they work, then audit what they did."""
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
