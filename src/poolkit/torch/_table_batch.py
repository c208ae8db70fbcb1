"""The ids of many tables, given table by table, as the few table calls that serve them.

On the CPU each table is a call, on slices of the ids and of the result, so nothing is copied. On CUDA the
host cannot learn where a table's ids start without waiting, and launches cost more. There, neighbouring
tables of one width are *joined* into one table in memory, and their ids are moved to its rows.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from poolkit.backends.bad_indices import check_offsets


class BagGroup(NamedTuple):
    """The bags of some neighbouring tables.

    A joined part has all the ids, with -1 for those of other tables, which fill a first bag and a last.
    """

    tables: range
    columns: slice  # of the result
    ids: Tensor
    offsets: Tensor
    weights: Tensor | None
    is_joined: bool

    def bags_of(self, samples: Tensor) -> Tensor:
        """A row for each bag, from an array shaped like the result."""
        own = samples[:, self.columns]
        if not self.is_joined:
            return own
        by_table = torch.unflatten(own, 1, (len(self.tables), -1)).transpose(0, 1).flatten(0, 1)
        return torch.nn.functional.pad(by_table, (0, 0, 1, 1))

    def by_sample(self, bags: Tensor) -> Tensor:
        """A joined part's bags as (batch, tables, width)."""
        return torch.unflatten(bags[1:-1], 0, (len(self.tables), -1)).transpose(0, 1)

    def place(self, bags: Tensor, samples: Tensor) -> None:
        """The inverse of `bags_of`, for a joined part."""
        torch.unflatten(samples[:, self.columns], 1, (len(self.tables), -1)).copy_(self.by_sample(bags))


def joins(table: Tensor) -> bool:
    return table.is_cuda


def separate_parts(
    tables: Sequence[Tensor], ids: Tensor, offsets: Tensor, weights: Tensor | None
) -> list[BagGroup]:
    batch = (len(offsets) - 1) // len(tables)
    check_offsets(on_host := offsets.to("cpu", copy=True).numpy(), len(ids))
    starts = on_host[::batch] if batch else np.zeros(len(tables) + 1, int)
    counts, edges = np.diff(starts).tolist(), _edges(tables)
    windows = offsets.as_strided((len(tables), batch + 1), (batch * offsets.stride(0), offsets.stride(0)))
    own_weights = [None] * len(tables) if weights is None else weights.split_with_sizes(counts)
    own = zip(ids.split_with_sizes(counts), windows - windows[:, :1], own_weights, strict=True)
    return [BagGroup(range(n, n + 1), slice(*edges[n : n + 2]), *each, False) for n, each in enumerate(own)]


def joined_parts(
    tables: Sequence[Tensor], rows: Tensor, ids: Tensor, offsets: Tensor, weights: Tensor | None
) -> list[BagGroup]:
    """`rows` has the length of each table, on the device. A bad id or offset stops the device's stream."""
    batch, edges, count = (len(offsets) - 1) // len(tables), _edges(tables), len(ids)
    in_order = (offsets[0] == 0) & (offsets[-1] == count) & (offsets.diff() >= 0).all()
    torch._assert_async(in_order, "offsets must start at 0, never fall, and end at the number of ids.")
    links = torch.arange(count, device=ids.device, dtype=offsets.dtype)
    owners = torch.searchsorted(offsets[batch:-1:batch].contiguous(), links, right=True)
    torch._assert_async(((ids >= 0) & (ids < rows[owners])).all(), "an id is outside its table.")
    moved = ids + (rows.cumsum(0) - rows)[owners]

    parts, first, first_row = [], 0, 0
    for _, alike in itertools.groupby(tables, lambda table: (table.shape[1], table.requires_grad)):
        lengths = [len(table) for table in alike]
        end, own = first + len(lengths), moved
        if len(lengths) < len(tables):
            own = torch.where((owners >= first) & (owners < end), moved - first_row, -1)
        bags = torch.cat([offsets[:1], offsets[first * batch : end * batch + 1], offsets[-1:]])
        parts.append(BagGroup(range(first, end), slice(edges[first], edges[end]), own, bags, weights, True))
        first, first_row = end, first_row + sum(lengths)
    return parts


def joined(tensors: Sequence[Tensor]) -> Tensor:
    """One tensor with the rows of all, in their own memory. If they lie apart they are moved, once."""
    first, lengths = tensors[0], [len(each) for each in tensors]
    if len(tensors) == 1:
        return first
    if not all(itertools.starmap(_adjoin, itertools.pairwise(tensors))):
        with torch.inference_mode(False), torch.no_grad():
            for tensor, moved in zip(
                tensors, torch.cat(list(tensors)).split_with_sizes(lengths), strict=True
            ):
                tensor.data = moved
    return first.detach().as_strided((sum(lengths), first.shape[1]), (first.shape[1], 1))


def _adjoin(before: Tensor, after: Tensor) -> bool:
    is_next = after.data_ptr() == before.data_ptr() + before.nbytes
    shares = after.untyped_storage().data_ptr() == before.untyped_storage().data_ptr()
    return is_next and shares and before.is_contiguous() and after.is_contiguous()


def _edges(tables: Sequence[Tensor]) -> list[int]:
    return [0, *itertools.accumulate(table.shape[1] for table in tables)]
