"""Names the networks that commonly join nodes, and reads those names as people write them."""

import re
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator

FabricName = Literal["infiniband_200", "infiniband_400", "efa", "ethernet_100"]

# A name that leaves the rate unsaid, such as `infiniband`, is not understood.
_SPELLINGS: dict[FabricName, str] = {
    "infiniband_200": "hdr, ib hdr, ib 200, hdr 200, ib hdr 200",
    "infiniband_400": "ndr, ib ndr, ib 400, ndr 400, ib ndr 400",
    "efa": "efa, aws efa, amazon efa, elastic fabric adapter",
    "ethernet_100": "ethernet 100, roce 100, ethernet roce 100",
}
_NAMES = {frozenset(each.split()): name for name, spellings in _SPELLINGS.items() for each in spellings.split(",")}
_SAME_WORDS = {"infiniband": "ib", **dict.fromkeys(("eth", "gbe", "ge", "gige"), "ethernet")}
_UNITS = {"g", "gb", "gbit", "gbits", "gbps", "gigabit", "s"}


def _usual_name(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    words = {_SAME_WORDS.get(word, word) for word in re.findall(r"[a-z]+|[0-9.]+", value.lower())}
    return _NAMES.get(frozenset(words - _UNITS), value)


Fabric = Annotated[FabricName, BeforeValidator(_usual_name)]
