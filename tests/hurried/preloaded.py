"""What a fork server imports, so that the commands and Dagster's runs that are forked from it start at once."""

import gc

import ftfy
import pandas
import upath
import webdataset
from dagster._core.storage import sql, sqlite_storage
from dagster._core.storage.event_log.sqlite import sqlite_event_log
from dagster._grpc import impl

from mm_assets.cli import commands
from mm_assets.media import pool
from mm_assets.orchestration import building

__all__ = ["building", "commands", "ftfy", "impl", "pandas", "sqlite_storage", "upath", "webdataset"]

# Each build starts a decoding process for each core, and starting one costs more than all that it decodes here.
pool.usable_cores = lambda: 1
sql.ScriptDirectory.from_config(sql.get_alembic_config(sqlite_event_log.__file__)).get_heads()
gc.freeze()
