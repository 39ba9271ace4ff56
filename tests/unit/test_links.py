"""The link model, and what a job may say of its links."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from autotune.errors import BadInput
from autotune.jobs.parse import parse_job
from autotune.links import MEASURED_KINDS, Curve, LinkProfile, Links, Span
from autotune.report.scaling import resized
from tests.support.jobs import tiny_job

CURVES = [
    Curve(kind=kind, ranks=4, nodes=1, sizes=(10**3, 10**6, 10**8), seconds=(1e-4, 2e-4, 1e-2))
    for kind in MEASURED_KINDS
]
PROFILE = LinkProfile(device="cuda", name="H100", curves=CURVES)
MIXED = Links(nodes=4, devices_per_node=8, inter_node_gb_per_s=10, profile=PROFILE)


def test_a_large_collective_runs_at_the_bus_bandwidth():
    links = Links(nodes=2, devices_per_node=8, intra_node_gb_per_s=200, inter_node_gb_per_s=10)
    assert links.seconds("all_gather", 16e9, Span(8, 1)) == pytest.approx(14 / 200, rel=1e-3)
    assert links.seconds("all_reduce", 16e9, links.world) == pytest.approx(30 / 10, rel=1e-3)
    # Eight such groups share each node's adapters.
    assert links.seconds("all_reduce", 2e9, Span(2, 2)) == pytest.approx(16 / 10, rel=1e-3)


def test_every_rank_of_a_node_sends_through_its_adapters_in_an_all_to_all():
    links = Links(nodes=4, devices_per_node=8, intra_node_gb_per_s=200, inter_node_gb_per_s=10)
    assert links.seconds("all_to_all", 16e9, Span(8, 1)) == pytest.approx(14 / 200, rel=1e-3)
    assert links.seconds("all_to_all", 16e9, links.world) == pytest.approx(8 * 12 / 10, rel=1e-3)
    assert links.seconds("send", 16e9, Span(8, 1)) == pytest.approx(16 / 200, rel=1e-3)
    assert links.seconds("send", 16e9, links.world) == pytest.approx(8 * 16 / 10, rel=1e-3)
    assert [links.spaced(4, stride) for stride in (1, 2, 4, 8)] == [Span(4, 1), Span(4, 1), Span(4, 2), Span(4, 4)]


def test_a_profile_of_the_first_release_answers_for_all_to_all_and_send():
    assert MIXED.seconds("all_to_all", 10**9, Span(4, 1)) == pytest.approx(0.1)
    assert MIXED.seconds("send", 10**9, Span(2, 1)) == pytest.approx(0.1, rel=1e-3)


def test_a_profile_gives_back_what_was_measured_and_a_bandwidth_overrides_it():
    assert MIXED.seconds("all_gather", 10**6, Span(4, 1)) == pytest.approx(2e-4)
    assert MIXED.seconds("all_gather", 10**9, Span(4, 1)) == pytest.approx(0.1)
    assert MIXED.summary == "15 GB/s within a node (measured) and 10 GB/s between nodes (assumed)"
    assert MIXED.model_copy(update={"intra_node_gb_per_s": 1}).seconds("broadcast", 1e9, Span(4, 1)) > 1


@given(
    kind=st.sampled_from([*MEASURED_KINDS, "reduce", "barrier", "all_to_all", "send"]),
    span=st.sampled_from([Span(2, 1), Span(8, 1), Span(4, 4), Span(32, 4)]),
    sizes=st.lists(st.integers(0, 10**11), min_size=2, max_size=2).map(sorted),
)
def test_nothing_is_free_and_more_bytes_take_no_less(kind, span, sizes):
    small, large = (MIXED.seconds(kind, size, span) for size in sizes)
    assert 0 < small <= large * (1 + 1e-9)


@pytest.mark.parametrize(
    ("hardware", "search", "field", "words"),
    [
        ({"emulate": {}}, {}, "hardware.emulate.intra_node_gb_per_s", "bus bandwidth within a node"),
        ({"emulate": True}, {}, "hardware.emulate", "such as intra_node_gb_per_s"),
        ({"emulate": {"intra_node_gbps": 1}}, {}, "hardware.emulate.intra_node_gbps", "intra_node_gb_per_s?"),
        ({"emulate": {"intra_node_gb_per_s": 0}}, {}, "hardware.emulate.intra_node_gb_per_s", "0.001"),
        (
            {"nodes": 2, "emulate": {"profile": PROFILE.model_dump(mode="json")}},
            {},
            "hardware.emulate.inter_node_gb_per_s",
            "between",
        ),
        ({"emulate": {"profile": "links.json"}}, {}, "hardware.emulate.profile", "send the file's contents"),
        ({"emulate": {"profile": {"curves": []}}}, {}, "hardware.emulate.profile.device", "autotune-worker links"),
        ({"emulate": {"intra_node_gb_per_s": 1}}, {"screen": True}, "search.screen", "remove one"),
        ({}, {"space": {"shard_group_size": 3}}, "search.space.shard_group_size", "does not split 2 ranks"),
    ],
)
def test_bad_links_are_named(hardware, search, field, words):
    with pytest.raises(BadInput) as caught:
        parse_job(tiny_job(hardware=hardware, search=search))
    assert caught.value.field == field
    assert words in caught.value.message


def test_a_job_is_resized_in_whole_nodes():
    job = tiny_job(hardware={"devices_per_node": 4, "emulate": {"intra_node_gb_per_s": 1}})
    shapes = [resized(job, devices)["hardware"] for devices in (2, 8)]
    assert [(each["nodes"], each["devices_per_node"]) for each in shapes] == [(1, 2), (2, 4)]
    with pytest.raises(BadInput, match="no whole number of nodes"):
        resized(job, 6)
