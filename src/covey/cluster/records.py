"""What users asked for, as versioned records that any two nodes can merge in any order."""

import hashlib
from collections.abc import Iterable, Mapping

from msgspec import Struct

from covey.cluster.instances import Instance, NodeId


class Record(Struct, frozen=True):
    key: str
    generation: int  # raised when a deleted key is used again
    revision: int  # raised on every write
    author: NodeId
    value: Instance | None  # None is a tombstone
    gave_way: bool = False  # the cluster unloaded it, not a user, so a request may load the model again

    @property
    def precedence(self) -> tuple[int, bool, int, str]:
        """No clock takes part. A deletion beats every edit of its generation, even one made later in a partition."""
        return self.generation, self.value is None, self.revision, self.author


Records = Mapping[str, Record]


def merge(records: Records, incoming: Iterable[Record]) -> Records:
    """Commutative, associative and idempotent."""
    merged = dict(records)
    for record in incoming:
        if record.key not in merged or record.precedence > merged[record.key].precedence:
            merged[record.key] = record
    return merged


def revise(records: Records, key: str, value: Instance | None, author: NodeId, gave_way: bool = False) -> Record:
    """The record that sets `key` to `value`, or deletes it."""
    last = records.get(key)
    if last is None:
        return Record(key, 0, 0, author, value, gave_way)
    revived = last.value is None and value is not None
    return Record(key, last.generation + revived, last.revision + 1, author, value, gave_way)


def digest(records: Records) -> bytes:
    versions = sorted((key, record.precedence) for key, record in records.items())
    return hashlib.blake2b(repr(versions).encode(), digest_size=12).digest()
