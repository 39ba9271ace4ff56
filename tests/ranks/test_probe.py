"""Today's probe, against peaks that were recorded on an H100. The quick tier holds the estimate to kept facts."""

import pytest

from tests.support.recordings import CASE_ERROR, case_errors, case_job


@pytest.mark.parametrize("name", ["bart-fp16", "bert", "mixtral", "opt-offload"])
def test_a_fresh_trace_still_gives_the_recorded_peaks(rig, name):
    assert max(case_errors(name, rig.probe(case_job(name)).facts.model)) < CASE_ERROR
