"""Output is cut to a length, and no part of a secret survives the cut."""

import pickle
from types import SimpleNamespace

import pytest

from autotune.masking import scrub
from autotune.protocol import MAX_LOG_CHARS
from autotune_worker.launch.output import TAIL_CHARS, read_logs, tail
from autotune_worker.launch.rank import deliver

SECRET = "QZ" * 20


@pytest.fixture(autouse=True)
def secret(monkeypatch):
    monkeypatch.setenv("AUTOTUNE_SECRET_1", SECRET)


@pytest.mark.parametrize("length", [TAIL_CHARS, MAX_LOG_CHARS // 2, 2 * MAX_LOG_CHARS])
@pytest.mark.parametrize("shift", [0, 15, 30])
def test_a_log_is_not_cut_inside_a_secret(tmp_path, length, shift):
    (file := tmp_path / "stderr").write_text(f"{SECRET} " * (length // len(SECRET)) + "." * shift + "the end")
    log = read_logs([[file]])
    for text in (log, tail(log, {})):
        assert "QZ" not in scrub(text, [SECRET]) and text.endswith("the end")


def test_an_error_is_not_cut_inside_a_secret(tmp_path):
    def work():
        raise ValueError("." * 470 + SECRET)

    deliver(rank := SimpleNamespace(result_file=tmp_path / "result"), work)
    assert pickle.loads(rank.result_file.read_bytes()).summary.endswith(".***")
