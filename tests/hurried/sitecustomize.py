"""Shortcuts for the tests' own process and every Python that it starts: `tests/conftest.py` puts this on their path.

None changes a result. A test that sets `PYTHONPATH` anew runs without them, as the whole build in
`tests/test_packaging.py` does.
"""

import atexit
import functools
import gc
import os
import re
import sys
from importlib.machinery import PathFinder

IN_DAGSTER = "MM_ASSETS_TEST_IN_DAGSTER"
"""Set for `dagster`, `dagster-daemon` and all that they start."""


def skip_sync(descriptor):
    """No test cuts the power, and a killed process loses nothing that it has written. A small build syncs 100 times."""
    os.fstat(descriptor)


def keep_priority(increment):
    """Decoding processes give way to all others, and beside the other tests they would hardly run."""
    return os.getpriority(os.PRIO_PROCESS, 0)


def keeps_connections(url):
    """Dagster connects anew for each statement, which is most of what its daemon does.

    Only under Dagster's own commands, since tests damage and remove the databases of their own process. And not to a
    run's database: the UI watches that file, which changes only as its last connection closes.
    """
    is_shared = str(url).startswith("postgresql") or str(url).endswith(("runs.db", "index.db", "schedules.db"))
    return is_shared and IN_DAGSTER in os.environ


def reuse_engines(sql):
    """Dagster compiles its SQL again for each statement, and reads all of its migrations again for each database."""
    from sqlalchemy import NullPool, QueuePool, event

    create_engine, read_migrations = sql.create_engine, sql.ScriptDirectory.from_config
    engines, migrations = {}, {}

    def new_engine(url, options):
        if keeps_connections(url):
            # The engine is shared, so one user's end must not close its connections.
            engine = create_engine(url, **options | {"poolclass": QueuePool, "max_overflow": -1})
            engine.dispose = lambda: None
        else:
            engine = create_engine(url, **options)
        if str(url).startswith("sqlite"):
            event.listen(engine, "connect", lambda connection, _: connection.execute("PRAGMA synchronous=OFF").close())
        return engine

    def engine_for(url, **options):
        if options.get("poolclass") is not NullPool:
            return create_engine(url, **options)
        key = str(url), repr(options)
        return engines.get(key) or engines.setdefault(key, new_engine(url, options))

    def migrations_for(config):
        key = config.get_main_option("script_location")
        return migrations.get(key) or migrations.setdefault(key, read_migrations(config))

    sql.create_engine, sql.ScriptDirectory.from_config = engine_for, staticmethod(migrations_for)


def fork_runs(server):
    """Each run still has a process of its own and loads the definitions, but finds the libraries imported."""
    import multiprocessing

    start = server.DagsterApiServer.__init__

    def start_forking(self, *arguments, **options):
        start(self, *arguments, **options)
        self._mp_ctx = multiprocessing.get_context("forkserver")
        self._mp_ctx.set_forkserver_preload(["preloaded"])

    server.DagsterApiServer.__init__ = start_forking


def look_at_backfills_often(controller):
    controller.DEFAULT_DAEMON_INTERVAL_SECONDS = 3


def remember_user_agent(useragent):
    """botocore cleans each word of its name twice for each request, and a small build on S3 makes 500."""
    useragent.sanitize_user_agent_string_component = functools.cache(useragent.sanitize_user_agent_string_component)


AFTER_IMPORT = {
    "botocore.useragent": remember_user_agent,
    "dagster._core.storage.sql": reuse_engines,
    "dagster._grpc.server": fork_runs,
    "dagster._daemon.controller": look_at_backfills_often,
}


class AfterImport:
    """Changes a module once it is imported, since many processes must be seen not to import Dagster."""

    @staticmethod
    def find_spec(name, path=None, target=None):
        if name not in AFTER_IMPORT:
            return None
        spec = PathFinder.find_spec(name, path)
        run = spec.loader.exec_module

        def run_and_change(module):
            run(module)
            AFTER_IMPORT[name](module)

        spec.loader.exec_module = run_and_change
        return spec


if re.search(r"(-m |/bin/)dagster(-daemon)? ", " ".join(sys.orig_argv)):
    os.environ[IN_DAGSTER] = "1"
# At Python's own pace, the collector takes a third of the time of importing Dagster or torch.
gc.set_threshold(50_000, 10, 10)
# Python collects several times as it ends, which takes a second once those are imported.
atexit.register(gc.freeze)
os.fsync, os.nice = skip_sync, keep_priority
sys.meta_path.insert(0, AfterImport)
