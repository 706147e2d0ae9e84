"""The `mm-assets` command."""

from __future__ import annotations


def main() -> None:
    from mm_assets.cli.commands import app

    app(prog_name="mm-assets")
