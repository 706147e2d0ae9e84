"""One HTTP download: redirects, retries, and the limits that keep a bad server from holding up a build."""

from __future__ import annotations

import asyncio
import errno
import random
import re
import time
import urllib.request
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from http.client import responses
from typing import Self, TypeVar

import aiohttp
from yarl import URL

from mm_assets.errors import BadSample, BuildError
from mm_assets.sources.opt_out import USER_AGENT
from mm_assets.urls import public_url

T = TypeVar("T")

_REDIRECTS = (301, 302, 303, 307, 308)
_MAX_REDIRECTS = 10
_ENCODED = re.compile(r"(?:[A-Za-z0-9._~:/?#@!$&'()*+,;=\[\]-]|%[0-9A-Fa-f]{2})*")
_OUR_FAULT = (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ENOSPC)

ATTEMPTS = 4
BACKOFF_SECONDS = 0.25  # doubles with each attempt
RETRY_AFTER_SECONDS = 60  # a server that asks for a longer wait is left to the next build
STALL_SECONDS = 15.0  # for the headers, and then for each LEAST_BYTES of the body
LEAST_BYTES = 8192
HOST_FAILURES = 16  # URLs in a row, after which a host gets no retries
HOST_REST_SECONDS = 120  # and is not asked at all, if they failed by silence


@dataclass
class Host:
    failures: int = 0
    resting_until: float = 0.0


class Failure(Exception):
    """`problem` completes a sentence about the URL. It never quotes the server or a library, which may echo a token."""

    def __init__(self, problem: str, *, lasting: bool = False, silent: bool = False, wait: float = 0.0) -> None:
        super().__init__(problem)
        self.problem = problem
        self.lasting = lasting
        self.silent = silent
        self.wait = wait


_SILENT = "stalled, or came too slowly"


class Client:
    """A pool of connections, for use within one event loop."""

    def __init__(self, hosts: dict[str, Host], user_agent: str | None = None) -> None:
        self.user_agent = user_agent or USER_AGENT
        self._hosts = hosts
        # aiohttp's own `trust_env` goes through a thread twice for each request.
        self._proxies = urllib.request.getproxies()
        self._bypassed: dict[str, bool] = {}

    async def __aenter__(self) -> Self:
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, ttl_dns_cache=300, keepalive_timeout=2),
            timeout=aiohttp.ClientTimeout(total=None),
            cookie_jar=aiohttp.DummyCookieJar(),
            headers={"User-Agent": self.user_agent, "Accept-Encoding": "identity"},
            max_field_size=65536,
        )
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._session.close()

    async def get(self, url: str, consume: Callable[[aiohttp.ClientResponse], Awaitable[T]]) -> T | BadSample:
        """What `consume` makes of the answer. It is called again for each attempt."""
        host = self._hosts.setdefault(url.partition("://")[2].partition("/")[0], Host())
        failure = Failure(_SILENT)
        if time.monotonic() >= host.resting_until:
            silences = 0
            for attempt in range(1, ATTEMPTS + 1):
                try:
                    result = await self._attempt(url, consume)
                except Failure as error:
                    failure = error
                else:
                    host.failures, host.resting_until = 0, 0.0
                    return result
                silences += failure.silent
                hopeless = failure.lasting or silences == 2 or failure.wait > RETRY_AFTER_SECONDS
                # A server that says when to come back is alive, however often it says so.
                if hopeless or attempt == ATTEMPTS or (host.failures >= HOST_FAILURES and not failure.wait):
                    break
                backoff = BACKOFF_SECONDS * 2 ** (attempt - 1) * random.uniform(1, 1.5)
                await asyncio.sleep(max(failure.wait, backoff))
            host.failures = 0 if failure.lasting else host.failures + 1
            if failure.silent and host.failures >= HOST_FAILURES:
                host.resting_until = time.monotonic() + HOST_REST_SECONDS
        return download_fault(url, failure)

    async def read(self, response: aiohttp.ClientResponse, take: Callable[[bytes], Awaitable[None]]) -> None:
        """Pass the body to `take`, whose own time does not count as a stall."""
        seconds, owed = STALL_SECONDS, LEAST_BYTES
        while not response.content.at_eof():
            block = response.content.read_nowait()
            if not block:
                began = time.monotonic()
                async with asyncio.timeout(seconds):
                    block = await response.content.readany()
                seconds -= time.monotonic() - began
            owed -= len(block)
            if owed <= 0:
                seconds, owed = STALL_SECONDS, LEAST_BYTES
            await take(block)

    async def _attempt(self, url: str, consume: Callable[[aiohttp.ClientResponse], Awaitable[T]]) -> T:
        try:
            target = _parsed(url)
            for _ in range(_MAX_REDIRECTS + 1):
                async with asyncio.timeout(STALL_SECONDS):
                    response = await self._session.get(target, allow_redirects=False, proxy=self._proxy(target))
                async with response:
                    if response.status not in _REDIRECTS or "Location" not in response.headers:
                        _check_status(response)
                        return await consume(response)
                    target = target.join(_parsed(response.headers["Location"]))
                    if target.scheme not in ("http", "https"):
                        raise Failure("redirects to a URL that is not HTTP", lasting=True)
            raise Failure(f"redirects more than {_MAX_REDIRECTS} times", lasting=True)
        except TimeoutError:
            raise Failure(_SILENT, silent=True) from None
        except aiohttp.ClientSSLError:
            raise Failure("has a TLS certificate or handshake that is not accepted") from None
        except aiohttp.ClientProxyConnectionError:
            raise BuildError("The proxy cannot be reached. Check HTTP_PROXY, HTTPS_PROXY and NO_PROXY.") from None
        except aiohttp.ClientConnectorError as error:
            if error.errno in _OUR_FAULT:
                raise
            unknown = isinstance(error, aiohttp.ClientConnectorDNSError)
            raise Failure(
                "names a host that is not known" if unknown else "is on a host that cannot be reached"
            ) from None
        except ValueError:
            raise Failure("is not a valid URL, or redirects to one that is not", lasting=True) from None
        except (aiohttp.ClientError, aiohttp.http.HttpProcessingError, ConnectionError):
            raise Failure("broke off before its end") from None

    def _proxy(self, target: URL) -> str | None:
        proxy = self._proxies.get(target.scheme)
        if proxy is None:
            return None
        address = f"{target.host}:{target.port}"
        if address not in self._bypassed:
            self._bypassed[address] = bool(urllib.request.proxy_bypass(address))
        return None if self._bypassed[address] else proxy if "://" in proxy else f"http://{proxy}"


def download_fault(url: str, failure: Failure) -> BadSample:
    return BadSample("download", f"{public_url(url)[:300]} {failure.problem}.", failure.lasting)


def _parsed(url: str) -> URL:
    # Quoting a signed URL again would break its signature.
    return URL(url, encoded=_ENCODED.fullmatch(url) is not None)


def _check_status(response: aiohttp.ClientResponse) -> None:
    status = response.status
    if status not in (200, 203):
        passing = status >= 500 or status in (202, 206, 407, 408, 425, 429)
        problem = f"answered {status} {responses.get(status, '')}".rstrip()
        raise Failure(problem, lasting=not passing, wait=_retry_after(response.headers.get("Retry-After", "")))


def _retry_after(header: str) -> float:
    try:
        return max(0.0, float(header))
    except ValueError:
        try:
            return max(0.0, parsedate_to_datetime(header).timestamp() - time.time())
        except (ValueError, OverflowError):
            return 0.0
