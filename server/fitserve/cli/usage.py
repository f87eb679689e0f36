"""Help in sections, and plain words for a mistyped command line. Typer keeps its context types private."""

import re
from collections import defaultdict
from typing import Any

from typer.core import TyperCommand, TyperGroup

from fitserve.core.errors import SettingsError


class Command(TyperCommand):
    def format_options(self, ctx: Any, formatter: Any) -> None:
        _write_flags(self, ctx, formatter)


class Commands(TyperGroup):
    def format_options(self, ctx: Any, formatter: Any) -> None:
        self.format_commands(ctx, formatter)
        _write_flags(self, ctx, formatter)

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        known = {spelling for param in self.params for spelling in (*param.opts, *param.secondary_opts)}
        for word in args:
            # llama-server's `-md`, say, would be read as `-m d`.
            if re.fullmatch(r"-[a-z]{2,5}", word) and word not in known:
                raise SettingsError(f"No such option: {word}. `serve --help` lists the flags.")
        return super().parse_args(ctx, args)

    def resolve_command(self, ctx: Any, args: list[str]) -> tuple[str | None, Any, list[str]]:
        if re.search(r"[/\\.]", args[0]):
            raise SettingsError(f"Each model goes after a --model of its own: serve --model {args[0]}")
        return super().resolve_command(ctx, args)


def _write_flags(command: TyperCommand | TyperGroup, ctx: Any, formatter: Any) -> None:
    sections = defaultdict(list)
    for param in command.get_params(ctx):
        if record := param.get_help_record(ctx):
            sections[getattr(param, "rich_help_panel", None) or "Options"].append(record)
    for title, records in sections.items():
        with formatter.section(title):
            formatter.write_dl(records, col_max=26)
