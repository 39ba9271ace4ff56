"""Card names as people write them."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from autotune.cards import CARDS, exact_card, find_card, names_card
from autotune.errors import BadInput


@pytest.mark.parametrize(
    ("name", "memory_gib"),
    [
        *((name, 39.4) for name in ("A100 40 GB", "A100-40G", "a100_40gb", "A100 (40 GiB)", "NVIDIA A100-PCIE-40GB")),
        *((name, 79.1) for name in ("A100", "A100-SXM4-80GB", "A100 80G")),
        *((name, 15.8) for name in ("V100 16G", "Tesla V100-SXM2-16GB")),
        ("NVIDIA H100 80GB HBM3", 79.2),
        ("H100 NVL", 93.1),
        ("NVIDIA GeForce RTX 4090", 23.5),
    ],
)
def test_a_name_that_is_understood_gives_its_own_memory(name, memory_gib):
    assert exact_card(name).memory_gib == memory_gib


@pytest.mark.parametrize(
    ("name", "word"),
    [
        ("A100 MIG 1g.10gb", "1g.10gb"),
        ("NVIDIA A100-SXM4-40GB MIG 3g.20gb", "mig"),
        ("A100 20GB", "20gb"),
        ("A100 40", "40"),
        ("A100 40GB 80GB", "gb"),
        ("RTX 4090 Laptop GPU", "laptop"),
        ("A100D-20C", "not known"),
        ("Z9000", "not known"),
    ],
)
def test_any_other_name_is_an_error_and_never_the_nearest_card(name, word):
    with pytest.raises(BadInput, match=r"add hardware\.memory_gib") as raised:
        exact_card(name)
    assert word in raised.value.message.partition(", whose")[2]


@given(
    entry=st.sampled_from(list(CARDS)),
    size=st.integers(1, 200),
    unit=st.sampled_from(["GB", "G", " GB", "gb", " GiB", " g"]),
    gap=st.sampled_from([" ", "-", "_"]),
)
def test_a_stated_size_is_never_exceeded(entry, size, unit, gap):
    kind, _, own = entry.rpartition(" ")
    try:
        assert 0.9 * size < exact_card(f"{kind}{gap}{size}{unit}").memory_gib <= size
    except BadInput:
        assert own != f"{size}GB"


def test_as_a_filter_any_word_serves_and_a_size_may_be_spelt_in_any_way():
    assert all(names_card(words, "NVIDIA A100-SXM4-40GB") for words in ("sxm4", "A100 40 GB", "A100-40G", "nvidia"))
    assert not any(names_card(words, "NVIDIA A100-SXM4-80GB") for words in ("A100 40 GB", "A10"))
    assert find_card("NVIDIA A100-SXM4-40GB MIG 3g.20gb") == CARDS["A100 40GB"]
