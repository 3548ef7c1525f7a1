"""A list that compresses all but its last items, so that an undo of half a million files fits in memory."""

import pickle
from collections.abc import Collection, Iterable, Iterator
from compression import zstd

BATCH_SIZE = 12_288


class PackedList[T](Collection[T]):
    def __init__(self, items: Iterable[T] = ()) -> None:
        self._packed: list[bytes] = []
        self._tail: list[T] = []
        for item in items:
            self.append(item)

    def append(self, item: T) -> None:
        if len(self._tail) == BATCH_SIZE:
            self._packed.append(zstd.compress(pickle.dumps(self._tail), level=1))
            self._tail = []
        self._tail.append(item)

    def drop_last(self) -> None:
        self._tail.pop()
        if not self._tail and self._packed:
            self._tail = _unpack_batch(self._packed.pop())

    def __iter__(self) -> Iterator[T]:
        for packed in self._packed:
            yield from _unpack_batch(packed)
        yield from self._tail

    def __len__(self) -> int:
        return len(self._packed) * BATCH_SIZE + len(self._tail)

    def __contains__(self, item: object) -> bool:
        return any(item == element for element in self)

    def __repr__(self) -> str:
        return repr(list(self))


def _unpack_batch[T](packed: bytes) -> list[T]:
    items: list[T] = pickle.loads(zstd.decompress(packed))
    return items
