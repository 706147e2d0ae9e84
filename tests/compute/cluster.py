"""A Ray cluster of two nodes, Postgres and S3, in a network namespace of their own that has only loopback.

Left to itself Ray asks the cloud metadata addresses where it is, reports its usage, and finds its own address by the
route to a public one. `Network.environment` switches off each of those; the namespace is for any that is missed.
"""

import contextlib
import glob
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

from tests.compute.watched import until
from tests.s3 import KEY, SECRET

ADDRESS = "127.0.0.1:6379"
_IS_ROOT = os.geteuid() == 0
_UNSHARE = ["unshare", "-n"] if _IS_ROOT else ["unshare", "-n", "--map-current-user", "--keep-caps"]
_REPORTS, _S3 = 8100, 8200
# Ray's own tool for several nodes on one machine, since `ray start` adds none while Ray is held to loopback.
# Each has one CPU, and one GPU that exists only in Ray's accounts.
_TWO_NODES = """
import signal
from ray.cluster_utils import Cluster

node = {"num_cpus": 1, "num_gpus": 1, "node_ip_address": "127.0.0.1"}
quick = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 500}
cluster = Cluster()
unwatched = {"include_dashboard": False, "include_log_monitor": False, "no_monitor": True}
cluster.add_node(gcs_server_port=6379, _system_config=quick, **unwatched, **node)
groups = cluster.add_node(**node).all_processes
print("second node:", *(started.process.pid for group in groups.values() for started in group), flush=True)
signal.pause()
"""


class Network:
    """Its first process, which keeps the namespace alive, is the server that Ray's usage report goes to."""

    def __init__(self):
        try:
            subprocess.run([*_UNSHARE, "ip", "link", "set", "lo", "up"], check=True, capture_output=True)
        except (OSError, subprocess.CalledProcessError) as error:
            pytest.skip(f"Ray runs only in a network namespace, and none can be made here: {error}")
        # Short, because Ray puts its sockets in it.
        self.folder = Path(tempfile.mkdtemp(prefix="ray-", dir="/tmp"))
        self.folder.chmod(0o755)
        (self.folder / "ray_bootstrap_config.yaml").write_text("{}")
        self.environment = {
            # These choose BLAS kernels, and the tests compare the cluster's bytes with this process's.
            **{name: value for name, value in os.environ.items() if name.startswith("OPENBLAS_")},
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
            "PYTHONPATH": os.pathsep.join(filter(None, (str(Path.cwd()), os.environ.get("PYTHONPATH")))),
            "HOME": str(self.folder),
            "RAY_TMPDIR": str(self.folder),
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": f"http://127.0.0.1:{_REPORTS}/",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            # Ray lowers its workers' priority, and beside other tests they would hardly run.
            "RAY_worker_niceness": "0",
            # Otherwise Ray starts workers that no one uses, and its agents keep measuring the machine.
            "RAY_enable_worker_prestart": "0",
            "RAY_enable_metrics_collection": "0",
            "OMP_NUM_THREADS": "1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{_S3}",
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_DEFAULT_REGION": "us-east-1",
            "HF_HUB_OFFLINE": "1",
            "DAGSTER_DISABLE_TELEMETRY": "1",
            "DAGSTER_HOME": str(self.folder / "dagster"),
        }
        serve = f"ip link set lo up && touch up && exec python -m http.server -b 127.0.0.1 {_REPORTS}"
        holder = subprocess.Popen([*_UNSHARE, "sh", "-c", serve], cwd=self.folder, env=self.environment)
        self._started = [holder]
        self._enter = ["nsenter", "-t", str(holder.pid), "-n", *([] if _IS_ROOT else ["-U", "--preserve-credentials"])]
        until((self.folder / "up").exists)

    def start(self, *command, cwd=None, **variables):
        """Its output goes to `process.log`."""
        log = self.folder / f"{len(self._started)}.log"
        with log.open("w") as stream:
            arguments = [*self._enter, *map(str, command)]
            environment = self.environment | variables
            process = subprocess.Popen(arguments, cwd=cwd or self.folder, env=environment, stdout=stream, stderr=stream)
        process.log = log
        self._started.append(process)
        return process

    def run(self, *command, status=0, **options):
        process = self.start(*command, **options)
        assert process.wait() == status, process.log.read_text()
        return process.log.read_text()

    def listens(self, port):
        table = Path(f"/proc/{self._started[0].pid}/net/tcp").read_text()
        return f":{port:04X} 00000000:0000 0A" in table

    def start_ray(self):
        """The processes of the node that is not the head."""
        cluster = self.start("python", "-c", _TWO_NODES)
        until(lambda: "second node:" in cluster.log.read_text() or cluster.poll() is not None)
        assert cluster.poll() is None, cluster.log.read_text()
        return [int(pid) for pid in cluster.log.read_text().partition("second node:")[2].splitlines()[0].split()]

    def start_s3(self, bucket):
        self.start("moto_server", "-H", "127.0.0.1", "-p", _S3)
        until(lambda: self.listens(_S3))
        request = f"Request('{self.environment['AWS_ENDPOINT_URL']}/{bucket}', method='PUT')"
        self.run("python", "-c", f"from urllib.request import *; urlopen({request})")

    def start_postgres(self, password):
        """On port 5432, with the user and the database `dagster`."""
        folder, programs = self.folder / "postgres", postgres_programs()
        folder.mkdir()
        (folder / "password").write_text(password)
        # Postgres refuses to run as root.
        as_user = ["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"] if _IS_ROOT else []
        if _IS_ROOT:
            shutil.chown(folder, 65534)
        making = ["-U", "dagster", "-A", "scram-sha-256", f"--pwfile={folder}/password", "-E", "UTF8", "--no-sync"]
        self.run(*as_user, programs / "initdb", "-D", folder / "data", *making)
        serving = ["-h", "127.0.0.1", "-k", "", "-F", "-c", "dynamic_shared_memory_type=mmap"]
        server = self.start(*as_user, programs / "postgres", "-D", folder / "data", *serving)
        until(lambda: "ready to accept" in server.log.read_text() or server.poll() is not None)

        def query(sql, database="dagster"):
            arguments = ["-h", "127.0.0.1", "-U", "dagster", "-Atc", sql, database]
            return self.run(programs / "psql", *arguments, PGPASSWORD=password).split()

        query("create database dagster", "postgres")
        return query

    def close(self):
        # By namespace, to find also the processes whose parent has gone.
        ours = os.readlink(f"/proc/{self._started[0].pid}/ns/net")
        assert ours != os.readlink("/proc/self/ns/net")
        kill(with_children(*(process.pid for process in self._started if process.poll() is None)))
        for process in self._started:
            process.wait()
        for process in psutil.process_iter():
            with contextlib.suppress(OSError, psutil.Error):
                if os.readlink(f"/proc/{process.pid}/ns/net") == ours:
                    process.kill()
        shutil.rmtree(self.folder, ignore_errors=True)


def with_children(*pids):
    parents = [psutil.Process(pid) for pid in pids if psutil.pid_exists(pid)]
    return [*parents, *(child for parent in parents for child in parent.children(recursive=True))]


def kill(processes):
    """As a power cut does: none of them gets to see another die."""
    for end in (psutil.Process.suspend, psutil.Process.kill):
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                end(process)


def postgres_programs():
    found = [*sorted(glob.glob("/usr/lib/postgresql/*/bin/postgres")), shutil.which("postgres")]
    if not any(found):
        pytest.skip("There is no `postgres` program. On Debian: apt-get install postgresql")
    return Path(next(filter(None, found))).resolve().parent
