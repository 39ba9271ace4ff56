"""A job survives the form's inputs."""

import json
import re

from hypothesis import given
from hypothesis import strategies as st

from autotune.jobs.parse import parse_job
from autotune_server.dashboard.form.hardware import hardware_presets
from autotune_server.dashboard.form.inputs import INPUTS
from autotune_server.dashboard.form.reading import pasted_warnings, read_job, spread_out
from autotune_server.dashboard.form.values import as_yaml, cloned, read, read_document, write
from tests.support.config_files import ZERO3
from tests.support.forms import SMALLEST

line = st.text(st.characters(codec="utf-8", categories=("L", "N", "P", "S", "Zs")), min_size=1, max_size=20)
scalars = st.one_of(st.booleans(), st.integers(0, 10**15), st.floats(allow_nan=False, allow_infinity=False), line)
# Hypothesis also draws the source's own words, and some of those are keys with rules of their own.
free_key = line.filter(lambda key: not any(word in key for word in ("layer", "position", "quantization")))
sizes = st.lists(st.integers(1, 10**12), min_size=1, max_size=3)
jobs = st.fixed_dictionaries(
    {
        "model": st.fixed_dictionaries(
            {
                "config": st.dictionaries(free_key, scalars | st.lists(scalars)).map(
                    lambda d: d | {"model_type": "llama"}
                )
            },
            optional={
                "lora": st.fixed_dictionaries({}, optional={"targets": st.lists(line.map(re.escape), min_size=1)})
            },
        ),
        "training": st.fixed_dictionaries(
            {"seq_len": st.integers(2, 4096), "global_batch": st.sampled_from([64, {"min": 32, "max": 96}])},
            optional={"gradient_clipping": st.floats(0, 10), "precision": st.sampled_from(["bf16", "fp32"])},
        ),
    },
    optional={
        "name": line.map(str.strip).filter(bool) | st.sampled_from(["true", "1.10", "null", "[a]", "a: b", "007"]),
        "hardware": st.fixed_dictionaries({}, optional={"device": st.just("cpu"), "memory_gib": st.floats(1e-6, 1e9)}),
        "search": st.fixed_dictionaries(
            {},
            optional={
                "engines": st.sampled_from([["deepspeed"], ["fsdp", "deepspeed"]]),
                "space": st.fixed_dictionaries(
                    {}, optional={"reduce_bucket_size": sizes, "leaf_blocks": st.booleans()}
                ),
                "headroom": st.floats(0, 0.9),
                "screen": st.booleans(),
            },
        ),
    },
)


@given(jobs)
def test_any_job_survives_the_form(data):
    job = parse_job(data)
    assert read_job(cloned(job, job.assumed("cuda")), "cuda").model_dump() == job.model_dump()
    assert read_job(spread_out({"job": json.dumps(data)}, "cuda"), "cuda").model_dump() == job.model_dump()
    assert parse_job(read_document(as_yaml(job), "job")).model_dump() == job.model_dump()


word = st.text(st.characters(min_codepoint=1, max_codepoint=127), max_size=8) | st.just("{config}") | line


@given(st.lists(word))
def test_the_users_own_code_survives_the_form(words):
    command = ["train.py", "--deepspeed", "{config}", "--batch={micro_batch}", *words]
    assert read(INPUTS["model.command"], write(INPUTS["model.command"], command)) == command


def test_a_clone_leaves_defaults_to_a_new_baseline():
    job = parse_job({"model": {"preset": "gpt2"}, "training": {"seq_len": 128, "global_batch": 32}})
    values = cloned(job, job.assumed("cuda"))
    assert values == SMALLEST
    with_baseline = read_job(values | {"baseline.text": ZERO3}, "cuda")
    assert (with_baseline.precision, with_baseline.search.engines) == ("fp16", ("deepspeed",))


def test_every_hardware_preset_makes_a_job():
    presets = [preset for group in hardware_presets([]).values() for preset in group.values()]
    made = [read_job(SMALLEST | preset, "cuda").hardware for preset in presets]
    assert len(set(made)) == len(presets) and any(hardware.emulated for hardware in made)


def test_a_pasted_job_with_a_blank_lora_is_warned_of():
    text = "model:\n  preset: tiny\n  lora:\ntraining: {seq_len: 8, global_batch: 8}\n"
    assert ["model.lora is blank" in each for each in pasted_warnings({"job": text})] == [True]
