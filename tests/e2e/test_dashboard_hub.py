"""A model that is named by its hub id goes from the form, through a real worker, to an answer."""

from huggingface_hub import constants
from playwright.sync_api import expect

from tests.support.api import ended
from tests.support.browser import visit
from tests.support.commands import USER_ENV
from tests.support.hub import hub_answering

TRAINING_MS = 300_000


def test_a_hub_model_is_refused_corrected_in_a_copy_and_tuned(start_server, start_worker, page, tmp_path, monkeypatch):
    server = start_server()
    with hub_answering([200], tmp_path):
        for name, value in {"HF_ENDPOINT": constants.ENDPOINT, "HF_HOME": tmp_path, "HF_HUB_OFFLINE": 0}.items():
            monkeypatch.setitem(USER_ENV, name, str(value))
        # The hub's client reads its address when it is imported.
        start_worker(server, cold=True)
        visit(page, server, "/jobs/new")
        typed = {"model.hf": "some/model/main", "training.seq_len": "32", "training.global_batch": "2"}
        for path, text in (typed | {"search.max_trials": "1", "search.engines": "fsdp"}).items():
            page.fill(f"[name='{path}']", text)
        expect(page.locator("[name='hardware.device']")).to_contain_text("default: cpu", timeout=TRAINING_MS)
        page.get_by_role("button", name="Start the job").click()
        expect(page.locator("#answer")).to_contain_text("could not be fetched", timeout=TRAINING_MS)

        page.get_by_role("link", name="Correct it in a copy").click()
        page.fill("[name='model.hf']", "some/model")
        page.get_by_role("button", name="Start the job").click()
        expect(page.locator("#heading .badge")).to_contain_text("finished", timeout=TRAINING_MS)
    result = ended(server, page.url.rpartition("/")[2])
    assert (result.name, result.best.state, result.best.fidelity) == ("some/model", "ok", "measured")
    expect(page.locator("#trial-rows tr.best")).to_contain_text(result.best.config.label)
