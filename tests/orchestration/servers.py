"""Dagster's UI and daemon as real processes on loopback, and a browser that can reach nothing else."""

import json
import os
import shutil
import signal
import socket
import subprocess
import time
import urllib.request
from contextlib import contextmanager, suppress
from urllib.parse import urlsplit

import psutil

BROWSER_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
LAUNCH = """mutation ($run: ExecutionParams!) { launchRun(executionParams: $run) {
  __typename ... on LaunchRunSuccess { run { id } } ... on PythonError { message }
} }"""


def wait_for(condition, seconds=240):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "it never came about"
        time.sleep(0.7)
    return found


class Server:
    """`command` is given `--port`. Whatever it started is ended on leaving."""

    def __init__(self, command, folder, environment):
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        self.url, self.log = f"http://127.0.0.1:{port}", folder / f"server-{port}.log"
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                [*command, "--port", str(port)],
                cwd=folder,
                env=environment,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def __enter__(self):
        return self

    def __exit__(self, *error):
        for process in self.family():
            with suppress(psutil.Error):
                process.send_signal(signal.SIGKILL)
        self.process.wait()

    def family(self):
        """The processes of its session, whether or not their parent lives."""
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error, ProcessLookupError):
                if os.getsid(process.pid) == self.process.pid and process.status() != psutil.STATUS_ZOMBIE:
                    found += [process, *process.children(recursive=True)]
        return set(found)

    def wait_until_up(self):
        def answers():
            assert self.process.poll() is None, self.log.read_text()
            with suppress(OSError):
                return self.ask("{ version }")

        wait_for(answers)

    def ask(self, query, **variables):
        body = json.dumps({"query": query, "variables": variables}).encode()
        request = urllib.request.Request(f"{self.url}/graphql", body, {"Content-Type": "application/json"})
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=60) as response:
            answer = json.load(response)
        assert "errors" not in answer, answer
        return answer["data"]

    def launch(self, job="__ASSET_JOB", assets=None, shard=None, location="mm_assets.definitions"):
        """The request that the UI's buttons send. Gives the run's id."""
        selector = {"repositoryLocationName": location, "repositoryName": "__repository__", "jobName": job}
        selector |= {"assetSelection": [{"path": path} for path in assets]} if assets else {}
        tags = [{"key": "dagster/partition", "value": shard}] if shard else []
        answer = self.ask(LAUNCH, run={"selector": selector, "executionMetadata": {"tags": tags}})["launchRun"]
        assert "run" in answer, answer
        return answer["run"]["id"]


@contextmanager
def browser_page():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=BROWSER_FLAGS)
        context = browser.new_context(viewport={"width": 1500, "height": 900}, reduced_motion="reduce")
        context.route(lambda url: urlsplit(url).hostname != "127.0.0.1", lambda route: route.abort())
        # Dagster greets a new user with a dialog.
        context.add_init_script("localStorage.setItem('communityNux', '1')")
        context.set_default_timeout(90_000)
        yield context.new_page()
        browser.close()
