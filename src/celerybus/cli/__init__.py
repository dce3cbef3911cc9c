"""The `celerybus` command, and `celery bus`.

Every `celery` command imports this module, so it imports only click. A command's own module is loaded when named.
"""

from difflib import get_close_matches
from importlib import import_module
from typing import Any

import click

# Each section of the help, with its commands and their modules.
_SECTIONS = {
    "Look": {
        **dict.fromkeys(["status", "health", "subscribers"], "status"),
        **dict.fromkeys(["failures", "deliveries", "events", "notifications", "runs", "jobs", "ticks"], "listings"),
        "schedules": "schedules",
        "search": "search",
        "show": "story",
        "tail": "tail",
    },
    "Mend": {
        **dict.fromkeys(["retry", "discard", "replay", "prune", "retire"], "bulk"),
        **dict.fromkeys(["pause", "resume", "trigger", "cancel", "emit"], "control"),
        "unschedule": "schedules",
        "erase": "erase",
    },
    "Serve": dict.fromkeys(["dashboard", "metrics"], "serving"),
    "Develop": {"init": "init", "dev": "dev", **dict.fromkeys(["check", "catalog", "migrate"], "codebase")},
}
_MODULES = {name: module for commands in _SECTIONS.values() for name, module in commands.items()}

_SETTINGS = {"help_option_names": ["-h", "--help"], "max_content_width": 110}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_MODULES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _MODULES:
            return None
        command: click.Command = getattr(import_module(f"{__name__}.{_MODULES[cmd_name]}"), cmd_name)
        return command

    def resolve_command(self, ctx: click.Context, args: list[str]) -> tuple[Any, Any, list[str]]:
        if not ctx.resilient_parsing and args[0] not in _MODULES and (near := get_close_matches(args[0], _MODULES, 1)):
            ctx.fail(f"No such command {args[0]!r}. Did you mean {near[0]!r}?")
        return super().resolve_command(ctx, args)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for title, names in _SECTIONS.items():
            commands = [(name, command) for name in names if (command := self.get_command(ctx, name))]
            with formatter.section(title):
                formatter.write_dl([(f"{name:13}", command.get_short_help_str(90)) for name, command in commands])

    def invoke(self, ctx: click.Context) -> Any:
        from celerybus.cli.exits import explained

        with explained():
            try:
                return super().invoke(ctx)
            except click.NoSuchOption as error:
                if error.option_name in ("-A", "--app"):
                    ctx.fail(f"{error.option_name} goes first, as in `{ctx.find_root().command.name} -A app ...`.")
                raise


@click.group("celerybus", cls=_Commands, context_settings=_SETTINGS)
@click.option("-A", "--app", envvar="CELERY_APP", default="app", help="The Celery app. Default: $CELERY_APP, or app.")
@click.version_option(package_name="celerybus")
def main(app: str) -> None:
    """See and mend an application's events, notifications, workflows and jobs."""


@click.group("bus", cls=_Commands, context_settings=_SETTINGS)
def bus() -> None:
    """See and mend the events, notifications, workflows and jobs of celerybus."""
