"""The `mm-assets` command."""

from __future__ import annotations

import codecs
import gc
import io
import json
import logging
import sys

from mm_assets.cli.tuning import tune_process


def _escape(error: UnicodeError) -> tuple[str | bytes, int]:
    """A path goes out as the bytes that it came as. Any other character that the encoding lacks is escaped."""
    assert isinstance(error, UnicodeEncodeError)
    try:
        return codecs.lookup_error("surrogateescape")(error)
    except UnicodeError:
        return codecs.backslashreplace_errors(error)


def main() -> None:
    codecs.register_error("mm_assets.escape", _escape)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="mm_assets.escape")
    tune_process()
    # A Ctrl-C that arrives while Dagster closes a connection would be logged with a traceback.
    logging.getLogger("sqlalchemy.pool").setLevel(logging.CRITICAL)

    from mm_assets.cli.commands import app

    try:
        app(prog_name="mm-assets")
    except SystemExit as end:
        # A wrong option ends the call before any command runs, and --json promises an object all the same.
        if "--json" in sys.argv[1:] and (describe := getattr(end.__context__, "format_message", None)):
            print(json.dumps({"error": describe()}))
        raise
    finally:
        # The collector would walk all of Dagster's and torch's objects several times as the process ends.
        gc.freeze()
