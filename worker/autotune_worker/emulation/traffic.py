"""Sums up one step's collectives."""

from collections import Counter, defaultdict

from autotune.links import CollectiveKind, Links, Span
from autotune.trial import Collective
from autotune_worker.emulation.peers import Sent


def summarise(sent: Counter[Sent], links: Links, exposed_s: float) -> tuple[Collective, ...]:
    """Return the collectives by kind and group, the longest on the link first."""
    groups: dict[tuple[CollectiveKind, Span], Counter[int]] = defaultdict(Counter)
    for (kind, span, size), count in sent.items():
        groups[kind, span][size] += count
    link_s = {
        (kind, span): sum(count * links.seconds(kind, size, span) for size, count in sizes.items())
        for (kind, span), sizes in groups.items()
    }
    return tuple(
        Collective(
            kind=kind,
            ranks=span.ranks,
            nodes=span.nodes,
            count=groups[kind, span].total(),
            bytes=sum(size * count for size, count in groups[kind, span].items()),
            link_s=round(seconds, 6),
            exposed_s=round(exposed_s * seconds / sum(link_s.values()), 6),
        )
        for (kind, span), seconds in sorted(link_s.items(), key=lambda item: -item[1])
    )
