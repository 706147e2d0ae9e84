"""The built-in column `caption` on an endpoint that speaks OpenAI's chat completions, such as vLLM's."""

from __future__ import annotations

import asyncio
import base64
import json
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

import aiohttp
import simplejpeg

from mm_assets.columns.captions import NO_PICTURE, as_caption, prompt_for
from mm_assets.items import Failure, Item, Reject

_LONGEST_WAIT = 60

Result = str | Reject | Failure


@dataclass(frozen=True)
class EndpointCaption:
    model: str
    endpoint: str
    prompt: str | None
    max_tokens: int
    key_variable: str
    concurrency: int
    retries: int
    timeout: float

    def __call__(self, items: list[Item]) -> list[Result]:
        # The caller's thread may have an event loop already, as a notebook's has.
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(asyncio.run, self._all(items)).result()

    @property
    def _key(self) -> str:
        return os.environ.get(self.key_variable, "").strip()

    async def _all(self, items: list[Item]) -> list[Result]:
        places, failures = asyncio.Semaphore(self.concurrency), list[Failure]()

        async def one(item: Item) -> Result:
            async with places:
                # After a failure the requests under way are heard out, and no other is sent.
                result = failures[0] if failures else await self._asked(session, item)
            failures.extend([result] if isinstance(result, Failure) else [])
            return result

        async with aiohttp.ClientSession(
            headers={"Authorization": f"Bearer {self._key}"} if self._key else {},
            timeout=aiohttp.ClientTimeout(self.timeout),
            connector=aiohttp.TCPConnector(limit=0),
            trust_env=True,
        ) as session:
            return await asyncio.gather(*map(one, items))

    async def _asked(self, session: aiohttp.ClientSession, item: Item) -> Result:
        if not len(item.frames):
            return NO_PICTURE
        url, request, wait = urlsplit(self.endpoint), self._request(item), 0.0
        url = url._replace(path=f"{url.path.rstrip('/').removesuffix('/chat/completions')}/chat/completions")
        for attempt in range(self.retries + 1):
            await asyncio.sleep(min(wait, _LONGEST_WAIT))
            wait = 2.0**attempt / 2
            try:
                # A redirect could take the pictures and the key to another host.
                async with session.post(url.geturl(), json=request, allow_redirects=False) as response:
                    text = await response.text(errors="replace")
            except TimeoutError:
                fault = f"gave no answer within {self.timeout:g} s. Check the server, or raise `timeout`"
            except (aiohttp.ClientError, ValueError) as error:
                fault = f"cannot be reached ({type(error).__name__}). Check the server and `endpoint`"
            else:
                if response.status == 200 and (caption := _caption_in(text)):
                    return caption
                quoted = " ".join((text.replace(self._key, "…") if self._key else text).split())[:300]
                fault = f"answered HTTP {response.status} with no caption: {quoted!r}. {self._advice(response.status)}"
                if response.status not in (200, 408, 429) and response.status < 500:
                    break
                if (asked := response.headers.get("Retry-After", "")).isdecimal():
                    wait = max(wait, int(asked))
        return Failure(f"The endpoint at {url.hostname}{f':{url.port}' if url.port else ''} {fault}.")

    def _request(self, item: Item) -> dict[str, Any]:
        jpegs = (base64.b64encode(simplejpeg.encode_jpeg(frame, 90)).decode() for frame in item.frames)
        content: list[object] = [
            *({"type": "image_url", "image_url": {"url": f"data:image/jpeg;base64,{jpeg}"}} for jpeg in jpegs),
            {"type": "text", "text": prompt_for(item, self.prompt)},
        ]
        messages = [{"role": "user", "content": content}]
        return {"model": self.model, "messages": messages, "temperature": 0, "max_tokens": self.max_tokens}

    def _advice(self, status: int) -> str:
        if status in (401, 403):
            return f"Put its key into the environment variable {self.key_variable}"
        if status == 429 or status >= 500:
            return "Check the server, or lower `concurrency`"
        return "Check `model`, `frames`, and that `endpoint` ends as its API does, such as in /v1"


def _caption_in(answer: str) -> str | Reject | None:
    """None for what is not a chat completion."""
    try:
        choice = json.loads(answer)["choices"][0]
        message, ending = choice["message"], choice.get("finish_reason")
        if ending == "content_filter" or message.get("refusal"):
            return Reject("the model refused to describe it")
        text = message["content"] or ""
    except (ValueError, LookupError, TypeError, AttributeError):
        return None
    # A reasoning model may spend all its tokens before it begins to answer.
    is_answer = isinstance(text, str) and ending not in ("abort", "error") and (text.strip() or ending != "length")
    return as_caption(text, ending == "length") if is_answer else None
