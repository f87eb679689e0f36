import re
from pathlib import Path

import typer

from fitserve.cli.main import app


def test_the_manuals_tables_hold_every_flag_and_no_other():
    manual = (Path(__file__).parents[2] / "docs" / "configuration.md").read_text(encoding="utf-8")
    documented = {
        flag
        for cell in re.findall(r"^\| (`-.*?) \|", manual, re.MULTILINE)
        for flag in re.findall(r"`(-[\w-]+)", cell)
    }
    params = typer.main.get_command(app).params
    assert documented == {flag for each in params for flag in (*each.opts, *each.secondary_opts)} - {
        "--version"
    }
