"""A table at an HTTP URL. It is copied to a temporary file, since many servers cannot send a range."""

from __future__ import annotations

import asyncio
import hashlib
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import BinaryIO

from aiohttp import ClientResponse

from mm_assets.errors import BadSample, BuildError, RecipeError
from mm_assets.sources.downloads import Client


def download_to(url: str, file: BinaryIO) -> None:
    async def save(client: Client, response: ClientResponse) -> str:
        async def take(block: bytes) -> None:
            file.write(block)

        file.seek(0)
        file.truncate()
        await client.read(response, take)
        return ""

    _get(url, save)


def url_stamp(url: str) -> str:
    """The ETag; without one, the date and size; without those, a digest. Signed URLs refuse HEAD, so this is a GET."""

    async def stamp(client: Client, response: ClientResponse) -> str:
        if version := response.headers.get("ETag") or response.headers.get("Last-Modified"):
            return f"{response.content_length}:{version}"
        digest = hashlib.sha256()

        async def take(block: bytes) -> None:
            digest.update(block)

        await client.read(response, take)
        return digest.hexdigest()

    return _get(url, stamp)


def _get(url: str, consume: Callable[[Client, ClientResponse], Awaitable[str]]) -> str:
    async def get() -> str | BadSample:
        async with Client({}) as client:
            return await client.get(url, lambda response: consume(client, response))

    try:
        asyncio.get_running_loop()
    except RuntimeError:
        result = asyncio.run(get())
    else:
        with ThreadPoolExecutor(1) as pool:
            result = pool.submit(asyncio.run, get()).result()
    if isinstance(result, str):
        return result
    if result.lasting:
        raise RecipeError(f"The source {result.detail} Check source.path.")
    raise BuildError(f"The source {result.detail} Try again later.")
