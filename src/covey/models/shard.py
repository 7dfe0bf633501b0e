"""A shard: the part of a model that one runner holds."""

from msgspec import Struct


class Shard(Struct, frozen=True):
    """Layers [start, end) of a model with `layers` in all. In a tensor split, every rank has a share of every layer."""

    start: int
    end: int
    layers: int
    shares: tuple[int, ...] = ()  # of a tensor split, by rank
    rank: int = 0

    @property
    def has_output(self) -> bool:
        return self.end == self.layers

    @property
    def is_lead(self) -> bool:
        return self.has_output and self.rank >= len(self.shares) - 1

    @property
    def takes_tokens(self) -> bool:
        return self.is_lead if self.shares else self.start == 0

    @property
    def is_whole(self) -> bool:
        return self.start == 0 and self.has_output and not self.shares

    @property
    def name(self) -> str:
        if self.shares:
            return f"tensor-{self.rank}-of-{'-'.join(map(str, self.shares))}"
        return f"layers-{self.start}-{self.end}"

    @classmethod
    def named(cls, name: str, layers: int) -> "Shard":
        kind, first, *rest = name.split("-")
        if kind == "tensor":
            return cls(0, layers, layers, tuple(map(int, rest[1:])), int(first))
        return cls(int(first), int(rest[0]), layers)

    def own_units(self, units: int) -> tuple[int, int]:
        """This rank's range of `units` equal parts. Every rank gets at least one."""
        ranks, total = len(self.shares), sum(self.shares)
        start = end = reached = 0
        for rank in range(self.rank + 1):
            reached += self.shares[rank]
            ideal = (2 * units * reached + total) // (2 * total)
            start, end = end, min(max(ideal, end + 1), units - (ranks - rank - 1))
        return start, end
