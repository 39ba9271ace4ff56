"""Lets a proxy serve everything under a path, whether or not it strips that path from its requests."""

import re
from urllib.parse import unquote

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from autotune_server.settings import PATH_PREFIX


class Prefix:
    def __init__(self, app: ASGIApp, configured: str) -> None:
        self.app, self.configured = app, configured

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            prefix = (self.configured or Headers(scope=scope).get("x-forwarded-prefix", "")).rstrip("/")
            prefix = prefix if re.fullmatch(PATH_PREFIX, prefix) else ""
            # Links and cookies need it as the browser spells it, and routing needs it decoded.
            scope.setdefault("state", {})["prefix"], root, path = prefix, unquote(prefix), scope["path"]
            if root:
                inner = path.removeprefix(root) if f"{path}/".startswith(f"{root}/") else path
                scope["root_path"], scope["path"] = root, root + (inner or "/")
        await self.app(scope, receive, send)
