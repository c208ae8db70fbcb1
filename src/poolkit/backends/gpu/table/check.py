"""The bounds check of ids and offsets, as a kernel of its own."""

from __future__ import annotations

import math

from poolkit.backends.gpu.program import Check
from poolkit.backends.gpu.table.operands import TableOperands
from poolkit.formulas.emitter import I64
from poolkit.formulas.table import named_row
from poolkit.spec.index_map import Bags, Ids, Side

SIDES: tuple[Side, ...] = ("source", "target")


def link_check(table: TableOperands, *, holds_last: bool = False) -> Check | None:
    index_map = table.index_map
    ends = {side: index_map.end(side) for side in SIDES}
    ids = {side: end for side, end in ends.items() if isinstance(end, Ids)}
    if index_map.check == "none" or any(end.invalid == "skip" for end in ids.values()):
        return None
    bags = next((end for end in ends.values() if isinstance(end, Bags) and end.dtype), None)
    offsets = math.prod(index_map.inputs["offsets"].shape) if bags else 0
    threads = max(table.total if ids else 0, offsets)
    if not threads:
        return None

    site = table.kernel("check_links")
    k = site.k
    with k.when(k.item < k.size(table.total)):
        for side, end in ids.items():
            stored = site.scalar(end.name, site.link(k.item), k.fixed(0))
            k.report(~named_row(k, end, stored, site.rows(side).to(I64))[1])
    if bags:
        with k.when(k.item < k.size(offsets)):
            entries = k.size(index_map.inputs["offsets"].shape[-1])
            batch, bag = site.unbatch(k.item, entries)
            here, earlier = (
                site.scalar("offsets", site.in_batch(batch), at) for at in (bag, k.maximum(bag - 1, 0))
            )
            misses_start = bag.eq(0) & here.ne(0)
            last, count = here.to(I64), site.count.to(I64)
            may_end_early = bags.open_ended or index_map.check == "trap"  # as PyTorch's GPU kernels allow
            misses_end = bag.eq(entries - 1) & (last > count if may_end_early else last.ne(count))
            k.report((here < earlier) | misses_start | misses_end)
    return Check(k.launch_items(threads), index_map.check == "wait", holds_last)
