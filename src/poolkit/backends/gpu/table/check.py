"""The bounds check of ids and offsets, as a kernel of its own."""

from __future__ import annotations

import math

from poolkit.backends.gpu.program import FLAG, Check
from poolkit.backends.gpu.table.operands import TableOperands
from poolkit.formulas.emitter import I64, U32
from poolkit.formulas.table import named_row
from poolkit.spec.index_map import Bags, Ids, Side

SIDES: tuple[Side, ...] = ("source", "target")


def link_check(table: TableOperands, *, holds_last: bool = False) -> Check | None:
    index_map = table.index_map
    ends = {side: index_map.end(side) for side in SIDES}
    strict = {side: end for side, end in ends.items() if isinstance(end, Ids) and end.invalid != "skip"}
    bags = next((end for end in ends.values() if isinstance(end, Bags) and end.dtype), None)
    offsets = math.prod(index_map.inputs["offsets"].shape) if bags else 0
    threads = max(table.total if strict else 0, offsets)
    if not threads:
        return None

    site = table.kernel("check_links")
    k = site.k
    flag, raised = k.buffer(FLAG, writable=True), k.constant(1, U32)
    with k.when(k.item < k.size(table.total)):
        for side, end in strict.items():
            stored = site.scalar(end.name, site.link(k.item), k.fixed(0))
            flag.store(raised, when=~named_row(k, end, stored, site.rows(side).to(I64))[1])
    if bags:
        with k.when(k.item < k.size(offsets)):
            entries = k.size(index_map.inputs["offsets"].shape[-1])
            batch, bag = site.unbatch(k.item, entries)
            here, earlier = (
                site.scalar("offsets", site.in_batch(batch), at) for at in (bag, k.maximum(bag - 1, 0))
            )
            misses_start = bag.eq(0) & here.ne(0)
            last, count = here.to(I64), site.count.to(I64)
            misses_end = bag.eq(entries - 1) & (last > count if bags.open_ended else last.ne(count))
            flag.store(raised, when=(here < earlier) | misses_start | misses_end)

    refusal = next(
        (
            f'invalid="{end.invalid}" cannot report a bad id while a CUDA graph is being captured. '
            'Pass invalid="skip".'
            for end in strict.values()
        ),
        None,
    )
    return Check(k.launch_items(threads), refusal, holds_last)
