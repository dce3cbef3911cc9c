"""Exit codes, and errors as one line with no traceback."""

from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum

import click

from celerybus.cli.text import printable
from celerybus.model.errors import BusError


class Exit(IntEnum):
    NO = 1  # unhealthy, problems found, or not confirmed
    MISTAKE = 2  # as click's own usage errors
    UNAVAILABLE = 3
    NOT_FOUND = 4


@contextmanager
def explained() -> Iterator[None]:
    try:
        yield
    except BusError as error:
        from celerybus.operations import NotFound, Unavailable

        codes: dict[type[BusError], Exit] = {Unavailable: Exit.UNAVAILABLE, NotFound: Exit.NOT_FOUND}
        click.echo(f"Error: {printable(str(error), lines=True)}", err=True)
        raise click.exceptions.Exit(codes.get(type(error), Exit.MISTAKE)) from None
