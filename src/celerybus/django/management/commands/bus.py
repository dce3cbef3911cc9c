"""`manage.py bus ...`: the whole `celerybus` command line, on the project's bus."""

import sys
from argparse import REMAINDER
from contextlib import redirect_stderr, redirect_stdout
from types import SimpleNamespace
from typing import Any

import click
from django.core.management.base import BaseCommand, CommandError, CommandParser

from celerybus.cli import main
from celerybus.django import project
from celerybus.model.errors import BusError

_OF_DJANGO = ("--settings", "--pythonpath")  # manage.py has acted on these already


class Command(BaseCommand):
    help = "See and mend the events, notifications, workflows and jobs of celerybus."
    requires_system_checks = ()

    def run_from_argv(self, argv: list[str]) -> None:
        """Django's parser would keep --help, --version and others for itself."""
        words = argv[2:]
        ours = [
            word
            for before, word in zip(["", *words], words, strict=False)
            if before not in _OF_DJANGO and word.partition("=")[0] not in _OF_DJANGO
        ]
        try:
            _run(ours)
        except BusError as error:
            raise SystemExit(f"Error: {error}") from None

    def print_help(self, prog_name: str, subcommand: str) -> None:
        self.run_from_argv([prog_name, subcommand, "--help"])

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("args", nargs=REMAINDER)

    def handle(self, *args: str, **options: Any) -> None:
        """For `call_command`."""
        with redirect_stdout(options.get("stdout") or sys.stdout), redirect_stderr(options.get("stderr") or sys.stderr):
            try:
                code = _run(list(args), is_in_program=True)
            except click.ClickException as error:
                raise CommandError(error.format_message(), returncode=error.exit_code) from None
        if code:
            raise CommandError(f"The command has ended with the code {code}.", returncode=code)


def _run(words: list[str], *, is_in_program: bool = False) -> Any:
    attachment = project.attachment()
    given = SimpleNamespace(app=attachment.app, program=["python", "manage.py", "bus"], keeps_bus=is_in_program)
    defaults = {"app": attachment.modules[-1]} if attachment.modules else {}  # `dev` starts processes that load it
    return main.main(
        words, prog_name="manage.py bus", obj=given, default_map=defaults, standalone_mode=not is_in_program
    )
