"""Help in sections, and plain words for a mistyped command line. Typer keeps its context types private."""

import re
from collections import defaultdict
from collections.abc import Collection
from typing import Any

from typer.core import TyperCommand, TyperGroup, TyperOption

from fitserve.cli.command_line import in_our_flags
from fitserve.core.errors import SettingsError


class Command(TyperCommand):
    def format_options(self, ctx: Any, formatter: Any) -> None:
        _write_flags(self, ctx, formatter)

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        return super().parse_args(ctx, _adapted(self, ctx, args))


class Commands(TyperGroup):
    def format_options(self, ctx: Any, formatter: Any) -> None:
        self.format_commands(ctx, formatter)
        _write_flags(self, ctx, formatter)

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        return super().parse_args(ctx, _adapted(self, ctx, args, self.commands))

    def resolve_command(self, ctx: Any, args: list[str]) -> tuple[str | None, Any, list[str]]:
        if re.search(r"[/\\.]", args[0]):
            raise SettingsError(f"Each model goes after a --model of its own: serve --model {args[0]}")
        return super().resolve_command(ctx, args)


def _adapted(
    command: TyperCommand | TyperGroup, ctx: Any, args: list[str], commands: Collection[str] = ()
) -> list[str]:
    """A command that takes a model's settings takes llama-server's too."""
    options = [param for param in command.get_params(ctx) if isinstance(param, TyperOption)]
    ours = {flag: not each.is_flag for each in options for flag in (*each.opts, *each.secondary_opts)}
    return in_our_flags(args, ours, commands) if "--ctx-size" in ours else args


def _write_flags(command: TyperCommand | TyperGroup, ctx: Any, formatter: Any) -> None:
    sections = defaultdict(list)
    for param in command.get_params(ctx):
        if record := param.get_help_record(ctx):
            sections[getattr(param, "rich_help_panel", None) or "Options"].append(record)
    for title, records in sections.items():
        with formatter.section(title):
            formatter.write_dl(records, col_max=26)
