"""The comparison of cards and counts, by REST and in a browser."""

import pytest

from autotune.errors import BadInput
from benchmarks.service import ProtocolWorker, gpt2_job
from tests.support.api import drive
from tests.support.browser import visit


def test_a_probed_job_is_planned_by_rest_and_on_its_page(start_server, card, page):
    server = start_server()
    job_id = server.client.submit(gpt2_job(card, max_trials=1)).id
    asked = {"job_id": job_id, "gpus": {"H100": 2.5, "L4": 0.4}, "counts": [1, 8]}
    with pytest.raises(BadInput, match="not been probed"):
        server.client.request("POST", "/plan", asked)
    drive(server, ProtocolWorker(server.client, card, card), job_id)
    options = server.client.request("POST", "/plan", asked).json()["options"]
    assert len(options) == 4 and all(each["fits"] for each in options)

    visit(page, server, f"/jobs/{job_id}")
    page.click("#plan")
    page.fill("#gpus", "H100=2.5, L4=0.4")
    page.fill("#counts", "1, 8")
    page.get_by_role("button", name="Compare").click()
    page.wait_for_selector("#figure-plan .point")
    clusters = page.locator("#options tbody th").all_inner_texts()
    assert [each.removesuffix(" unbeaten") for each in clusters] == [
        f"{each['gpus']} x {each['gpu']}" for each in options
    ]
