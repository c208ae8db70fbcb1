"""The choices that table kernels make, with the reason for each number.

Those that shape a sum depend on the problem's sizes alone, so the thread count never changes a bit.
"""

from __future__ import annotations

from dataclasses import dataclass

from poolkit.spec.sizes import CACHE_LINE, ceil_div, floor_log2, power_of_two_at_most

# Rows

REGISTER_VECTORS = 16  # a row's running state stays in registers up to this size, and then moves to scratch
BLOCK_COLUMNS = 1024  # of a wide row at a time: the state, at up to twice this, still fits the first cache
STRIDED_LANES = 8  # columns that lie far apart each hold cache lines of their own, so take few at a time
FEWEST_HEAD_LANES = 4  # a head that does not divide into such vectors is a plane of its own

PREFETCH_LINES = 128  # asked for ahead: they keep memory busy even if most hit, and fit the first cache
COPY_PREFETCH_LINES = 64  # a plain gather's stores need line buffers too

CACHED_BYTES = 256 << 10  # stay in the second cache, so a prefetch would cost more than it hides
STREAM_LINKS = 256  # how far ahead ids and narrow rows are asked for
# The processor's own prefetcher follows several streams at once, and one alone leaves half of memory idle.
LINKS_TOGETHER = 4  # rows that are read side by side
ELEMENTS_TOGETHER = 8  # the same for rows of one element: a cache line of ids
STREAMS = 4  # places in a chunk that a sum of narrow rows reads by turns

TASK_BYTES = (64 << 10, 512 << 10)  # of rows, in one task
TASKS = 1024  # enough to balance any number of threads; more only repeat the search for a first row
CHECKED_TOGETHER = 4096  # ids or offsets in a task
LINK_BYTES = 32  # as many could be moved in the time that a link's bookkeeping takes
STREAM_BYTES = 8 << 20  # a larger result would only push the table out of the cache

# Sums

PIECE_LINKS = 256  # the most terms that are added one after another
LONG_BAG_LINKS = 2 * PIECE_LINKS  # from here a bag is cut into pieces, which any thread may take
PIECES_TASK_BYTES = 1 << 20  # of rows, which hides the search for a task's first bag

# Scatters

SAMPLES = 8192  # enough to notice a row that has a thousandth of the links
FEWEST_SAMPLED_LINKS = 4096  # fewer are sorted sooner than sampled
CHANCE_HITS = 4  # unless some row is sampled more often than chance would give, no row counts as frequent
SLOT_BITS = 16
FREQUENT_STATE_BYTES = 256 << 10  # the frequent rows' running states share the second cache with the stream
LINKS_PER_SLOT = 32  # in a chunk, which keeps partial results to a small part of the rows read
CHUNK_BYTES = 4 << 20
CHUNK_LINKS = (1024, 16384)
BUCKET_LINKS = 4096  # sorted inside the second cache
MOST_BUCKET_BITS = 9  # more places than this to write to at once overflow the first cache
DIGIT_BITS = (4, 11)
SORT_SCRATCH_LINKS = 4 * BUCKET_LINKS

# A direct scatter gives every row of a small table a slot, and so needs no sample and no sort.
DIRECT_STATE_BYTES = 2 << 20  # misses in the second cache still cost less than grouping does
DIRECT_BYTES_PER_LINK = 16  # of partial results, which is what grouping would write
FEWEST_DIRECT_CHUNKS = (2, 8)  # one for each line of a row: the wider it is, the less grouping matters
DIRECT_LINKS_PER_ROW = (4, LINKS_PER_SLOT)  # in a chunk, to repay clearing and merging its records

# A scatter in place has one thread for each chunk of each plane.
IN_PLACE_BYTES = 256 << 10  # of rows, which other threads would save less on than grouping costs
IN_PLACE_NARROW = 16  # bytes in a row, up to which grouping costs several times what folding does
IN_PLACE_NARROW_LINKS = 1 << 22  # a few milliseconds, which is all that many threads could save
IN_PLACE_CHUNKS_FORGONE = 8  # from so many, a direct scatter's threads repay its records
COPY_BYTES = 8 << 20  # each thread's private copy of a plane stays in the last cache
COPY_LINKS = 16384  # the fewest in a chunk: fewer are folded before another thread has joined in
COPY_LINKS_PER_ROW = (0.75, 4)  # in a chunk, to repay clearing and merging: for two chunks, and for more
MERGED_ELEMENTS = 2048  # of every copy, in a task
SAMPLED_STRETCH = 32  # links for each sample
ASIDE_HITS = PIECE_LINKS // SAMPLED_STRETCH  # in the sample, each time that a sum is set aside


def _clamp(number: int, bounds: tuple[int, int]) -> int:
    return min(max(number, bounds[0]), bounds[1])


def prefetch_links(row_bytes: int, *, copies: bool) -> int:
    lines = COPY_PREFETCH_LINES if copies else PREFETCH_LINES
    return max(LINKS_TOGETHER, lines // (ceil_div(row_bytes, CACHE_LINE) + 1))  # if unaligned


def task_links(row_bytes: int, links: int) -> int:
    size = row_bytes + LINK_BYTES
    return max(1, _clamp(links * size // TASKS, TASK_BYTES) // size)


def task_pieces(row_bytes: int) -> int:
    return max(1, PIECES_TASK_BYTES // (PIECE_LINKS * (row_bytes + LINK_BYTES)))


def in_place_chunks(
    links: int, rows: int, row_bytes: int, planes: int, *, is_new: bool, may_copy: bool
) -> int:
    """0 where another method is the quicker."""
    if not (planes and rows):  # no task would look at the ids
        return 0
    if row_bytes > IN_PLACE_NARROW:
        return int(max(links, rows * is_new) * row_bytes <= IN_PLACE_BYTES)
    pair, more = (int(links // max(rows * each, COPY_LINKS)) for each in COPY_LINKS_PER_ROW)
    chunks = min(max(min(pair, 2 // planes), more), PIECE_LINKS // planes)
    if chunks > 1 and may_copy and rows * row_bytes <= COPY_BYTES:
        return power_of_two_at_most(chunks)  # which most thread counts divide
    return int(links <= IN_PLACE_NARROW_LINKS and (planes > 1 or more < IN_PLACE_CHUNKS_FORGONE))


def _direct_chunks(links: int, rows: int, state_bytes: int, planes: int, chunk_links: int) -> int:
    """0 where grouping is the quicker."""
    # Rows without columns have no planes, and no stage but the split would look at their ids.
    if not (planes and 0 < rows * state_bytes <= DIRECT_STATE_BYTES):
        return 0
    row_bytes = state_bytes * planes
    shortest = rows * _clamp(row_bytes // DIRECT_BYTES_PER_LINK, DIRECT_LINKS_PER_ROW)
    chunks = power_of_two_at_most(links // max(shortest, chunk_links))  # which most thread counts divide
    if chunks >= _clamp(row_bytes // CACHE_LINE, FEWEST_DIRECT_CHUNKS):
        return chunks
    # Sorting a narrow row's links takes longer than folding them all on one thread.
    return int(state_bytes <= CACHE_LINE and rows <= links)


@dataclass(frozen=True)
class LinkGrouping:
    """How a scatter brings together the links of each row; see `grouping`."""

    is_direct: bool  # each row is its own slot
    slots: int  # the most frequent rows
    chunk_links: int
    chunks: int
    is_alone: bool = False  # a direct scatter's one task for each plane
    samples: int = 0
    cell_bits: int = 1  # of the table in which frequent rows are looked up
    least_hits: int = 0  # in the sample, for a row to be frequent
    link_bits: int = 0
    bucket_bits: int = 0
    digit_bits: int = 0
    passes: int = 0

    @property
    def merged_chunks(self) -> int:
        """Those that leave partial results."""
        return self.chunks if self.slots and not self.is_alone else 0

    @classmethod
    def of(
        cls, links: int, rows: int, row_bytes: int, state_bytes: int, planes: int, items: int
    ) -> LinkGrouping:
        chunk_links = _clamp(power_of_two_at_most(CHUNK_BYTES // row_bytes), CHUNK_LINKS)
        if chunks := _direct_chunks(links, rows, state_bytes, planes, chunk_links):
            is_alone = chunks == items == 1  # no item of a batch is written until all are checked
            return cls(True, rows, ceil_div(links, chunks), chunks, is_alone)
        samples = min(SAMPLES, links // 16) if links >= FEWEST_SAMPLED_LINKS else 0
        slots = min(
            chunk_links // LINKS_PER_SLOT, max(8, FREQUENT_STATE_BYTES // max(state_bytes, 1)), samples // 4
        )
        return cls.sorting(links, rows, chunk_links, samples, slots)

    @classmethod
    def sorting(
        cls, links: int, rows: int, chunk_links: int, samples: int = 0, slots: int = 0
    ) -> LinkGrouping:
        """Without slots, every link is sorted."""
        row_bits = max(rows - 1, 1).bit_length()
        bucket_bits = min(
            floor_log2(min(links // BUCKET_LINKS, chunk_links // 16)), MOST_BUCKET_BITS, row_bits
        )
        passes = ceil_div(row_bits - bucket_bits, _clamp(floor_log2(links >> bucket_bits), DIGIT_BITS))
        return cls(
            is_direct=False,
            samples=samples,
            cell_bits=max(1, floor_log2(samples) - 1),
            least_hits=max(2, 2 * samples // chunk_links),
            slots=slots,
            chunk_links=min(chunk_links, max(links, 1)),
            chunks=ceil_div(links, chunk_links),
            link_bits=max(links - 1, 1).bit_length(),
            bucket_bits=bucket_bits,
            digit_bits=ceil_div(row_bits - bucket_bits, max(passes, 1)),  # none if each row has a bucket
            passes=passes,
        )
