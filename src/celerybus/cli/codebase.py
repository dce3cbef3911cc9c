"""The commands that work from the application's code: `check`, `catalog` and `migrate`."""

from collections.abc import Sequence
from typing import Any

import click

from celerybus.cli import output
from celerybus.cli.application import pass_operations, quiet_imports
from celerybus.cli.exits import Exit
from celerybus.cli.parameters import json_option
from celerybus.model.errors import BusError
from celerybus.model.names import checked_pattern, matches
from celerybus.operations import Kind, Operations, asyncapi, checks
from celerybus.operations.catalog import entries
from celerybus.operations.census import level_name
from celerybus.operations.words import several


@click.command()
@click.option("--undeclared", multiple=True, metavar="PATTERN", help="Names that are meant to have no declaration.")
@click.option("--runs", is_flag=True, help="Also replay the unfinished runs against this code, with no effects.")
@json_option
@pass_operations
def check(operations: Operations, undeclared: Sequence[str], runs: bool, json: bool) -> None:
    """Find misspelt names, wrong payload types, bad keys and broken templates. Only --runs needs a server."""
    with quiet_imports():
        problems = checks.check(operations.bus, [checked_pattern(each) for each in undeclared])
    looked_at = _handlers(operations)
    if runs and not any(problem.code in ("settings", "import") for problem in problems):
        replayed = operations.check_runs()
        problems += replayed.problems
        looked_at += f", and {several(replayed.runs, 'unfinished run')}"
    if json:
        output.as_json(problems)
    else:
        output.problems(problems)
        output.say(f"Found {several(len(problems), 'problem') if problems else 'no problems'} in {looked_at}.")
    if any(problem.severity == "error" for problem in problems):
        raise click.exceptions.Exit(Exit.NO)


@click.command()
@click.argument("pattern", default="*")
@click.option("--asyncapi", "export", is_flag=True, help="Print the whole catalog as an AsyncAPI 3.0 document.")
@click.option("--api-version", default="1.0.0", show_default=True, help="The version that the document states.")
@json_option
@pass_operations
def catalog(operations: Operations, pattern: str, export: bool, api_version: str, json: bool) -> None:
    """List each event with its schema and subscribers. Needs no server."""
    checked_pattern(pattern)
    with quiet_imports():
        found = [entry for entry in entries(operations.bus) if matches(pattern, entry.name)]
    if export:
        output.as_json(asyncapi.document(operations.bus, api_version))
    elif json:
        output.as_json(found)
    elif found:
        rows: list[list[output.Cell]] = [
            [
                output.styled(entry.name, "bold"),
                level_name(entry.priority),
                output.styled("not declared", "yellow") if entry.schema is None else _fields(entry.schema),
                ", ".join(entry.subscribers) or output.styled("none", "yellow"),
            ]
            for entry in found
        ]
        output.table(["Event", "Level", "Payload", "Subscribers"], rows)
    else:
        output.say("None.")


def _fields(schema: dict[str, Any]) -> str:
    if "$ref" in schema:  # the model holds itself
        schema = schema["$defs"][_type(schema)]
    required = schema.get("required", ())
    fields = schema.get("properties", {}).items()
    return ", ".join(f"{name}{'' if name in required else '?'}: {_type(field)}" for name, field in fields)


def _type(field: dict[str, Any]) -> str:
    if "$ref" in field:
        return str(field["$ref"].rpartition("/")[2])
    if choices := field.get("anyOf") or field.get("oneOf"):
        return " | ".join(map(_type, choices))
    if isinstance(field.get("items"), dict):
        return f"[{_type(field['items'])}]"
    return "secret" if field.get("writeOnly") else str(field.get("format") or field.get("type", "any"))


@click.command()
@click.option("--sql", is_flag=True, help="Print the DDL for an empty database, and change nothing.")
@click.option(
    "--from",
    "since",
    metavar="VERSION",
    help="With --sql: the version of the tables to upgrade from, as bus_version holds it (0001 for release 0.1.0).",
)
@pass_operations
def migrate(operations: Operations, sql: bool, since: str | None) -> None:
    """Create or upgrade the tables, and record the subscriptions."""
    if since is not None and not sql:
        raise BusError("--from goes with --sql. Without it, the database itself says which version it has.")
    if sql:
        click.echo(operations.migration_sql(since))
        return
    operations.migrate()
    output.say(f"The tables in {operations.bus.runtime.database} are up to date. Recorded {_handlers(operations)}.")


def _handlers(operations: Operations) -> str:
    kinds = [handler.kind for handler in operations.bus.runtime.handlers]
    return ", ".join(several(kinds.count(kind), kind) for kind in Kind if kind in kinds) or "no handlers"
