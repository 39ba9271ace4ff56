"""Reads the dashboard's pages over plain HTTP."""

import html
import json
import re

import httpx

from benchmarks.service import ADMIN_TOKEN

BEARER = {"Authorization": f"Bearer {ADMIN_TOKEN}"}


def visitor(server, link="", **options):
    client = httpx.Client(base_url=server.url, trust_env=False, verify=False, **options)
    if link:
        client.get(link)
    return client


def logged_in(server, token=ADMIN_TOKEN):
    client = visitor(server, f"/login?token={token}")
    return client, {"csrf": re.search(r'name="csrf" value="(\w+)"', client.get("/").text)[1]}


def text_of(response):
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", response.text)).split())


def figures_of(response):
    return json.loads(re.search(r"data-figures='([^']*)'", response.text)[1])
