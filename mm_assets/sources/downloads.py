"""One HTTP download: redirects, retries, and the limits that keep a bad server from holding up a build."""

from __future__ import annotations

import asyncio
import errno
import math
import random
import re
import time
import urllib.request
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import KW_ONLY, dataclass
from http.client import responses
from typing import Self, TypeVar

import aiohttp
from yarl import URL

from mm_assets.errors import BadSample, BuildError, Reason
from mm_assets.sources.hosts import HostQueue, host_name
from mm_assets.sources.hub import QUOTA_SECONDS, HubFile
from mm_assets.sources.opt_out import USER_AGENT
from mm_assets.sources.pace import Turn, retry_after
from mm_assets.urls import public_url

T = TypeVar("T")
Address = str | HubFile
Consume = Callable[[aiohttp.ClientResponse], Awaitable[T]]
Waiting = AbstractAsyncContextManager[None]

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
LEAST_PATIENCE_SECONDS = 15.0  # with a host that answers only 429
_PATIENCE = 1.1  # at the most, times the longest wait, so that a limit for each minute is outlasted
# A URL that is refused so many times, with so many answers to others between each two, is itself at fault.
_STRIKES, _STRIKE_ANSWERS = 6, 10


@dataclass
class Host:
    failures: int = 0
    resting_until: float = 0.0


@dataclass(eq=False)
class Failure(Exception):
    """`problem` completes a sentence about the URL. It never quotes the server or a library, which may echo a token."""

    problem: str
    _: KW_ONLY
    reason: Reason = "download"
    lasting: bool = False
    silent: bool = False
    unanswered: bool = False
    wrong_body: bool = False
    wait: float = 0.0
    status: int = 0


class Refusal(Failure):
    """The host will not take the request now."""


_SILENT = "stalled, or came too slowly"


class Client:
    """A pool of connections, for use within one event loop."""

    def __init__(self, hosts: dict[str, Host], user_agent: str | None = None, most_seconds: float = math.inf) -> None:
        self.user_agent = user_agent or USER_AGENT
        self._hosts, self._most_seconds = hosts, most_seconds
        self._queues: dict[str, HostQueue] = {}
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

    async def get(
        self, address: Address, consume: Consume[T], waiting: Callable[[], Waiting] = nullcontext
    ) -> T | BadSample:
        """What `consume` makes of the answer. It is called again for each attempt.

        `waiting()` is entered while the download waits for its host.
        """
        name = host_name(url_of(address))
        host = self._hosts.setdefault(name, Host())
        if name not in self._queues:
            self._queues[name] = HostQueue(name)
        queue = self._queues[name]
        queue.urls += 1
        try:
            return await self._persist(address, consume, waiting, host, queue)
        except Failure as failure:
            return download_fault(address, failure)
        finally:
            queue.urls -= 1

    async def _persist(
        self, address: Address, consume: Consume[T], waiting: Callable[[], Waiting], host: Host, queue: HostQueue
    ) -> T:
        """Asks again after a fault that may pass, a few times."""
        faults: list[Failure] = []
        while time.monotonic() >= host.resting_until:
            try:
                result = await self._admitted(address, consume, waiting, host, queue)
            except Refusal:
                raise
            except Failure as failure:
                faults.append(failure)
                attempts = 2 if failure.silent or failure.wrong_body else ATTEMPTS
                alike = sum(fault.problem == failure.problem for fault in faults)
                hopeless = failure.lasting or alike >= attempts or failure.wait > RETRY_AFTER_SECONDS
                # A server that says when to come back is alive, however often it says so.
                if hopeless or len(faults) == ATTEMPTS or (host.failures >= HOST_FAILURES and not failure.wait):
                    host.failures = 0 if failure.lasting else host.failures + 1
                    if failure.silent and host.failures >= HOST_FAILURES:
                        host.resting_until = time.monotonic() + HOST_REST_SECONDS
                    raise
                await asyncio.sleep(max(failure.wait, _backoff(len(faults))))
            else:
                host.failures, host.resting_until = 0, 0.0
                return result
        raise Failure(_SILENT)

    async def _admitted(
        self, address: Address, consume: Consume[T], waiting: Callable[[], Waiting], host: Host, queue: HostQueue
    ) -> T:
        """One attempt at the host's pace, repeated while the host refuses to take it and there is hope."""
        longest = min(QUOTA_SECONDS if isinstance(address, HubFile) else RETRY_AFTER_SECONDS, self._most_seconds)
        losses, answers = queue.losses, queue.answers
        refusals, strikes, sleep = 0, 0, 0.0
        earlier = None
        while True:
            turn = None if earlier else queue.turn_at_once()
            try:
                if turn is None:
                    async with waiting():
                        await asyncio.sleep(sleep)
                        turn = await queue.turn(losses, is_retry=bool(earlier))
                    if turn is None:
                        raise Refusal(queue.problem)
                    if time.monotonic() < host.resting_until:
                        raise Failure(_SILENT)
                answer = await self._answer(address, consume, queue, turn)
            finally:
                queue.pace.active.discard(turn)
            if not isinstance(answer, Refusal):
                return answer
            # A wait that is too long to keep may be one URL's alone.
            wait = answer.wait if answer.wait <= longest else 0.0
            queue.refused(turn, wait, earlier)
            refusals, earlier, sleep = refusals + 1, turn, wait + _backoff(refusals + 1)
            if queue.answers >= answers + _STRIKE_ANSWERS:
                strikes, answers = strikes + 1, queue.answers
            if refusals >= ATTEMPTS or queue.pace.pauses >= ATTEMPTS:
                least = LEAST_PATIENCE_SECONDS if answer.status == 429 else 0.0
                most = longest * _PATIENCE if wait == answer.wait else 0.0
                if queue.give_up_if_due(answer.problem, wait, least, most):
                    raise answer
            is_broken = refusals >= ATTEMPTS and answer.status != 429 and not queue.pace.is_limited
            if is_broken or strikes == _STRIKES or wait < answer.wait:
                raise answer

    async def _answer(self, address: Address, consume: Consume[T], queue: HostQueue, turn: Turn) -> T | Refusal:
        try:
            result = await self._attempt(address, consume)
        except Failure as failure:
            if isinstance(failure, Refusal):
                return failure
            # Some hosts drop a connection that is one too many, without a word.
            if failure.unanswered and len(queue.pace.active) > 1:
                return Refusal(failure.problem)
            queue.answered(turn)
            raise
        queue.answered(turn)
        return result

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

    async def _attempt(self, address: Address, consume: Consume[T]) -> T:
        response = None
        try:
            first = target = _parsed(url_of(address))
            for _ in range(_MAX_REDIRECTS + 1):
                # The hub redirects to other hosts, which are not to see its token.
                on_hub = address if isinstance(address, HubFile) and target.origin() == first.origin() else None
                async with asyncio.timeout(STALL_SECONDS):
                    response = await self._session.get(
                        target,
                        allow_redirects=False,
                        proxy=self._proxy(target),
                        headers=on_hub.headers if on_hub else None,
                    )
                async with response:
                    if response.status not in _REDIRECTS or "Location" not in response.headers:
                        if on_hub:
                            _check_hub_status(response, on_hub)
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
            raise Failure("broke off before its end", unanswered=response is None) from None

    def _proxy(self, target: URL) -> str | None:
        proxy = self._proxies.get(target.scheme)
        if proxy is None:
            return None
        address = f"{target.host}:{target.port}"
        if address not in self._bypassed:
            self._bypassed[address] = bool(urllib.request.proxy_bypass(address))
        return None if self._bypassed[address] else proxy if "://" in proxy else f"http://{proxy}"


def url_of(address: Address) -> str:
    return address if isinstance(address, str) else address.url


def download_fault(address: Address, failure: Failure) -> BadSample:
    name = public_url(address if isinstance(address, str) else address.name)
    return BadSample(failure.reason, f"{name[:300]} {failure.problem}.", failure.lasting)


def _parsed(url: str) -> URL:
    # Quoting a signed URL again would break its signature.
    return URL(url, encoded=_ENCODED.fullmatch(url) is not None)


def _backoff(attempt: int) -> float:
    return BACKOFF_SECONDS * 2.0 ** min(attempt - 1, 3) * random.uniform(1, 1.5)


def _check_status(response: aiohttp.ClientResponse) -> None:
    status = response.status
    if status not in (200, 203):
        passing = status >= 500 or status in (202, 204, 206, 407, 408, 425)
        problem, wait = f"answered {status} {responses.get(status, '')}".rstrip(), retry_after(response.headers)
        if status in (429, 503):
            raise Refusal(problem, wait=wait, status=status)
        raise Failure(problem, lasting=not passing, wait=wait)


def _check_hub_status(response: aiohttp.ClientResponse, file: HubFile) -> None:
    # Without a token, the hub answers 401 for a repository that is not there.
    if response.status == 404 or response.headers.get("X-Error-Code") == "RepoNotFound":
        raise Failure("is not on the hub", lasting=True, reason="missing")
    if response.status in (401, 403):
        raise BuildError(
            f"Cannot read {public_url(file.name)}: the hub's credentials are missing or were refused. "
            "Set HF_TOKEN, for an account that has been given access."
        )
