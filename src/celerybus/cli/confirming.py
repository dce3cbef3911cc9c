"""Asking before a change."""

from collections.abc import Iterable

import click

from celerybus.cli import output
from celerybus.cli.exits import Exit


def confirm(plan: str, yes: bool, dry_run: bool = False, details: Iterable[str] = ()) -> None:
    """Returns only if the change is to be made."""
    output.say(plan)
    for line in details:
        output.say(f"  {line}")
    if dry_run:
        raise click.exceptions.Exit
    try:
        agreed = yes or click.confirm("Go on?", err=True)
    except click.Abort:
        agreed = False
        click.echo(err=True)
    if not agreed:
        output.note("Nothing was changed. --yes skips the question.")
        raise click.exceptions.Exit(Exit.NO)
