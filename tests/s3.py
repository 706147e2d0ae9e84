"""An empty S3 bucket on loopback: `from tests.s3 import s3`, and a test that takes `s3` gets `s3://BUCKET`.

The server is moto, started once. With MM_ASSETS_TEST_S3_ENDPOINT set it is the real one at that loopback address,
which must accept the keys below. The fixture sets the AWS variables, so child processes reach the same bucket.
"""

import functools
import logging
import os
import uuid
from urllib.parse import urlsplit

import pytest

KEY, SECRET = "made-up-key", "made-up/secret"
REQUESTS = []
"""The path of each request that moto has answered."""


@functools.cache
def s3_endpoint():
    if endpoint := os.environ.get("MM_ASSETS_TEST_S3_ENDPOINT"):
        if urlsplit(endpoint).hostname not in ("127.0.0.1", "localhost", "::1"):
            pytest.fail("MM_ASSETS_TEST_S3_ENDPOINT must be on loopback.")
        return endpoint
    import threading

    from moto.server import create_backend_app
    from werkzeug.serving import make_server

    # S3 alone: moto's whole server searches all of its services for each request.
    moto, turn = create_backend_app("s3"), threading.Lock()

    def one_at_a_time(environ, start_response):
        # moto checks a write's condition and then writes, which S3 does as one step.
        with turn:
            REQUESTS.append(environ["PATH_INFO"])
            return list(moto(environ, start_response))

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = make_server("127.0.0.1", 0, one_at_a_time, threaded=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return f"http://127.0.0.1:{server.port}"


def s3_environment():
    """With these, and no other AWS variable, a client has nowhere to go but the test's server."""
    return {
        "AWS_ENDPOINT_URL": s3_endpoint(),
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    }


@functools.cache
def s3_client():
    """A boto3 client, as an oracle that is independent of s3fs."""
    import boto3

    session = boto3.Session(aws_access_key_id=KEY, aws_secret_access_key=SECRET, region_name="us-east-1")
    return session.client("s3", endpoint_url=s3_endpoint())


def objects(url):
    """The size of each object under an `s3://` URL, by its path from there."""
    bucket, _, prefix = f"{url.removeprefix('s3://')}/".partition("/")
    pages = s3_client().get_paginator("list_objects_v2").paginate(Bucket=bucket, Prefix=prefix)
    return {item["Key"].removeprefix(prefix): item["Size"] for page in pages for item in page.get("Contents", [])}


@pytest.fixture
def s3(monkeypatch):
    for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_S3"))]:
        monkeypatch.delenv(name)
    for name, value in s3_environment().items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("no_proxy", ",".join(filter(None, ("127.0.0.1,localhost", os.environ.get("no_proxy")))))
    bucket = f"test-{uuid.uuid4().hex[:12]}"
    s3_client().create_bucket(Bucket=bucket)
    yield f"s3://{bucket}"
    # moto holds everything in memory, and a real server gives each bucket volumes of its own.
    for name in objects(f"s3://{bucket}"):
        s3_client().delete_object(Bucket=bucket, Key=name)
    s3_client().delete_bucket(Bucket=bucket)
