"""A stand-in for the hub on loopback, which the hub's real client talks to."""

import json
import threading
import types
from contextlib import ExitStack, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest.mock import patch

from huggingface_hub import constants
from huggingface_hub.utils import _http

from autotune.spec.presets import PRESETS

REASON = "the hub's own words"


@contextmanager
def hub_answering(statuses, cache, code=""):
    """Answers with each status in turn, and then with the last one. The client does not wait between its tries."""
    left, body = list(statuses), json.dumps(PRESETS["tiny"]).encode()

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(left.pop(0) if left[1:] else left[0])
            headers = {"X-Error-Message": REASON, "X-Error-Code": code, "X-Repo-Commit": "a" * 40, "ETag": '"b"'}
            for name, value in (headers | {"Content-Length": len(body)}).items():
                self.send_header(name, value)
            self.end_headers()

        def do_GET(self):
            self.do_HEAD()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server, ExitStack() as stack:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        stack.callback(server.shutdown)
        url = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, url)
        settings = {"ENDPOINT": url, "HUGGINGFACE_CO_URL_TEMPLATE": template, "HF_HUB_CACHE": str(cache)}
        stack.enter_context(patch.multiple(constants, **settings, HF_HUB_OFFLINE=False))
        stack.enter_context(patch.object(_http, "time", types.SimpleNamespace(**vars(_http.time) | {"sleep": float})))
        yield
