"""The `mm-assets` command."""

from __future__ import annotations

import gc
import json
import logging
import sys


def main() -> None:
    # At Python's own pace, the collector walks all of Dagster's and torch's objects every few shards.
    gc.set_threshold(20_000, 4, 2)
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
        # It would walk them several times more as the process ends.
        gc.freeze()
