"""Limits each request's size, and counts its time."""

import time

from fastapi import HTTPException
from prometheus_client import Histogram
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from autotune.protocol import PROTOCOL, PROTOCOL_HEADER
from autotune.spec.text import MAX_BYTES

_HEADERS = ((b"x-content-type-options", b"nosniff"), (PROTOCOL_HEADER.lower().encode(), str(PROTOCOL).encode()))


class Guard:
    def __init__(self, app: ASGIApp, requests: Histogram) -> None:
        self.app, self.requests = app, requests

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self.app(scope, receive, send)
            return
        started, received = time.perf_counter(), 0

        async def limited() -> Message:
            nonlocal received
            message = await receive()
            received += len(message.get("body", b""))
            if received > MAX_BYTES:
                raise HTTPException(413, f"the request is larger than {MAX_BYTES:,} bytes, which is the limit")
            return message

        async def counted(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], *_HEADERS]
                route = getattr(scope.get("route"), "name", "unknown")
                self.requests.labels(route, message["status"]).observe(time.perf_counter() - started)
            await send(message)

        await self.app(scope, limited, counted)
