"""Many downloads at once, handed over in order, within a memory budget.

The event loop runs in a thread of its own, so the caller may be any thread, or be inside a loop itself.
"""

from __future__ import annotations

import asyncio
import queue
import threading
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, contextmanager, suppress

import aiohttp

from mm_assets.errors import BadSample
from mm_assets.recipe.model import Limits, Recipe
from mm_assets.sources.bodies import body_problem
from mm_assets.sources.downloads import Address, Client, Failure, Host, download_fault, url_of
from mm_assets.sources.hosts import host_name
from mm_assets.sources.opt_out import OptedOut, opts_out

CONNECTIONS = 64
STORE_READS = 16
AHEAD_ITEMS = 2048
AHEAD_BYTES = 256 * 1024**2
# Small results change threads a few dozen at a time: a switch for each costs as much as its download.
_HANDED_BYTES, _HANDOVER_SECONDS = 4 * 1024**2, 0.02

# Something to download, or a blocking call.
Job = Address | Callable[[], bytes | BadSample]
Result = bytes | BadSample


def prefetch(jobs: Sequence[Job], recipe: Recipe, hosts: dict[str, Host]) -> Iterator[Result]:
    client = Client(hosts, recipe.downloads.user_agent, recipe.limits.download_seconds)
    fetcher = _Fetcher(jobs, recipe.limits, client)
    loop = asyncio.new_event_loop()
    # Name look-ups run there too, and the default pool has only a few threads.
    loop.set_default_executor(ThreadPoolExecutor(CONNECTIONS, "mm-assets-fetch"))
    task = loop.create_task(fetcher.run())

    def serve() -> None:
        try:
            loop.run_until_complete(task)
        except BaseException as error:
            fetcher.finished.put(error)
        finally:
            loop.close()

    def tell(callback: Callable[..., object], *arguments: object) -> None:
        with suppress(RuntimeError):  # The loop has closed, with every job done.
            loop.call_soon_threadsafe(callback, *arguments)

    thread = threading.Thread(target=serve, name="mm-assets-fetch", daemon=True)
    thread.start()
    ready: dict[int, Result] = {}
    taken = 0
    try:
        for number in range(len(jobs)):
            while number not in ready:
                finished = fetcher.finished.get()
                if isinstance(finished, BaseException):
                    raise finished
                ready |= finished
                finished.clear()
            result = ready.pop(number)
            yield result
            taken += _size(result)
            if number + 1 not in ready or taken >= _HANDED_BYTES or not number % CONNECTIONS:
                tell(fetcher.advance, number + 1, taken)
                taken = 0
    finally:
        tell(task.cancel)
        if thread is not threading.current_thread():
            thread.join(5)


def _size(result: Result) -> int:
    return len(result) if isinstance(result, bytes) else 0


@contextmanager
def _suspended(deadline: asyncio.Timeout) -> Iterator[None]:
    """Waiting for the caller or for a turn is not the server's time."""
    if deadline.expired():
        yield
        return
    loop = asyncio.get_running_loop()
    left = (deadline.when() or 0) - loop.time()
    deadline.reschedule(None)
    yield
    deadline.reschedule(loop.time() + left)


class _Fetcher:
    """Apart from `finished`, all of this belongs to the loop's thread.

    A worker whose download has to wait for its host is replaced, so that other hosts do not wait with it.
    """

    def __init__(self, jobs: Sequence[Job], limits: Limits, client: Client) -> None:
        self.finished: queue.SimpleQueue[dict[int, Result] | BaseException] = queue.SimpleQueue()
        self._gathered: dict[int, Result] = {}
        self._jobs = enumerate(jobs)
        self._workers = min(CONNECTIONS, len(jobs))
        self._limits = limits
        self._client = client
        self._places = asyncio.Semaphore(AHEAD_ITEMS)
        self._store_reads = asyncio.Semaphore(STORE_READS)
        self._moved = asyncio.Event()
        self._head = 0
        self._held = 0
        self._group = asyncio.TaskGroup()
        self._replaced: set[int] = set()
        self._waiting: dict[int, str] = {}  # with the host that each waits for
        self._resumed: set[int] = set()

    async def run(self) -> None:
        try:
            async with self._client, self._group:
                for _ in range(self._workers):
                    self._group.create_task(self._work())
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        finally:
            self._hand_over()

    def advance(self, head: int, size: int) -> None:
        """The caller is done with the results before `head`, of which `size` bytes are news."""
        for _ in range(head - self._head):
            self._places.release()
        self._head = head
        self._held -= size
        self._moved.set()

    def _hand_over(self) -> None:
        gathered, self._gathered = self._gathered, {}
        self.finished.put(gathered)

    async def _work(self) -> None:
        while await self._places.acquire():
            number, job = next(self._jobs, (0, None))
            if job is None:
                self._places.release()
                return
            await self._room(number)
            if callable(job):
                async with self._store_reads:
                    result = await asyncio.to_thread(job)
                self._held += _size(result)
            else:
                result = await self._download(number, job)
            self._gathered[number] = result
            if self._held > AHEAD_BYTES:
                self._hand_over()
            elif len(self._gathered) == 1:
                asyncio.get_running_loop().call_later(_HANDOVER_SECONDS, self._hand_over)
            if number in self._replaced:
                self._replaced.remove(number)
                self._resumed.discard(number)
                self._moved.set()
                return

    def _full(self, number: int, host: str | None = None) -> bool:
        """The item that the caller waits for always has room, and so has a connection to a `host` that it waits for."""
        return self._held > AHEAD_BYTES and number > self._head and self._waiting.get(self._head, "") != host

    async def _room(self, number: int, host: str | None = None) -> None:
        while self._full(number, host):
            self._moved.clear()
            await self._moved.wait()

    @asynccontextmanager
    async def _aside(self, number: int, host: str, deadline: asyncio.Timeout) -> AsyncIterator[None]:
        if number not in self._replaced:
            self._replaced.add(number)
            self._group.create_task(self._work())
        self._waiting[number] = host
        if number in self._resumed or number == self._head:
            self._resumed.discard(number)
            self._moved.set()
        with _suspended(deadline):
            try:
                yield
            finally:
                del self._waiting[number]
            while len(self._resumed) >= CONNECTIONS and number > self._head:
                self._moved.clear()
                await self._moved.wait()
            self._resumed.add(number)

    async def _download(self, number: int, address: Address) -> Result:
        most, seconds = self._limits.download_bytes, self._limits.download_seconds
        too_large = f"is larger than limits.download_bytes ({most:,})"
        host = host_name(url_of(address))

        async def body(response: aiohttp.ClientResponse) -> bytes:
            if (response.content_length or 0) > most:
                raise Failure(too_large, lasting=True)
            blocks: list[bytes] = []
            size = 0

            async def take(block: bytes) -> None:
                nonlocal size
                blocks.append(block)
                size += len(block)
                self._held += len(block)
                if size > most:
                    raise Failure(too_large, lasting=True)
                if self._full(number, host):
                    with _suspended(deadline):
                        await self._room(number, host)

            try:
                await self._client.read(response, take)
                content = b"".join(blocks)
                has_length = "Content-Length" in response.headers or "Transfer-Encoding" in response.headers
                # A file on the hub is what its listing said, so asking again would change nothing.
                if isinstance(address, str) and (problem := body_problem(content, response.content_type, has_length)):
                    raise Failure(problem, wrong_body=True)
            except BaseException:
                self._held -= size
                self._moved.set()
                raise
            tags = response.headers.getall("X-Robots-Tag", ())
            return OptedOut(content) if opts_out(tags, self._client.user_agent) else content

        try:
            async with asyncio.timeout(seconds) as deadline:
                return await self._client.get(address, body, lambda: self._aside(number, host, deadline))
        except TimeoutError:
            return download_fault(address, Failure(f"took longer than limits.download_seconds ({seconds:g})"))
