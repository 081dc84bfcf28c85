"""Approximate nearest neighbours in about linear time, and connected components."""

import numpy as np
import torch
from torch import Tensor

from convnetlab.utils.seeding import stream

_MOST_COMPARED_IN_FULL = 2**24
_CELL, _LARGEST_CELL = 128, 2048
_CELLS_A_POINT = 3
_SCORES_AT_ONCE = 2**20

NO_LINKS = torch.empty(0, 2, dtype=torch.int64)


def nearest(queries: Tensor, points: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Find the unit vectors most like each query: their similarities and rows, (Q, count).

    Many points are searched through an inverted index: each is filed under its nearest random
    centres, and a query is compared only with those under its own. Missing neighbours are -1.
    """
    if len(queries) * len(points) <= _MOST_COMPARED_IN_FULL or len(points) <= _LARGEST_CELL:
        return _best(queries, points, count)
    order = torch.randperm(len(points), generator=stream(0, "cells"))
    centres = points[order[: len(points) // _CELL]]
    filed = _best(points, centres, _CELLS_A_POINT)[1]
    asked = filed[:, 0] if queries is points else _best(queries, centres, 1)[1][:, 0]
    similarities, rows = (torch.full((len(queries), count), value) for value in (-1.0, -1))
    members = rows_by_key(filed.T.flatten(), len(centres))
    for own, held in zip(rows_by_key(asked, len(centres)), members, strict=True):
        if len(own) and len(held):
            held = held[:_LARGEST_CELL] % len(points)
            similarities[own], places = _best(queries[own], points[held], count)
            rows[own] = held[places].where(places >= 0, -1)
    return similarities, rows


def components(count: int, links: Tensor) -> Tensor:
    """Label each of `count` rows with the first row that the links (L, 2) connect it to.

    SciPy has this too, but importing it would add a fifth to the time of loading a small set.
    """
    roots = torch.arange(count)
    while len(links := links[links[:, 0] != links[:, 1]]):
        first, last = links.aminmax(dim=1)
        roots.scatter_reduce_(0, last, first, "amin")
        while not roots[roots].equal(roots):
            roots = roots[roots]
        links = roots[links]
    return roots


def first_rows(keys: Tensor) -> Tensor:
    """Return for each row the first row with the same key."""
    _, first, kinds = np.unique(keys.numpy(), return_index=True, return_inverse=True)
    return torch.from_numpy(first[kinds])


def links_between_equal(keys: Tensor) -> Tensor:
    """Link all rows that have the same key, as (L, 2)."""
    links = torch.stack([torch.arange(len(keys)), first_rows(keys)], 1)
    return links[links[:, 0] != links[:, 1]]


def rows_by_key(keys: Tensor, count: int) -> tuple[Tensor, ...]:
    """List the rows that hold each key from 0 to `count` - 1."""
    return keys.argsort(stable=True).split(keys.bincount(minlength=count).tolist())


def _best(queries: Tensor, points: Tensor, count: int) -> tuple[Tensor, Tensor]:
    similarities, rows = (torch.full((len(queries), count), value) for value in (-1.0, -1))
    found, step = min(count, len(points)), max(1, _SCORES_AT_ONCE // max(1, len(points)))
    scratch = torch.empty(min(step, len(queries)), len(points))
    for start in range(0, len(queries), step):
        part = slice(start, start + step)
        scores = torch.mm(queries[part], points.T, out=scratch[: len(queries[part])]).numpy()
        every = np.arange(len(scores))
        for place in range(found):  # for a few, NumPy's argmax beats any top-k
            best = scores.argmax(1)
            rows.numpy()[part, place], similarities.numpy()[part, place] = best, scores[every, best]
            scores[every, best] = -2
    return similarities, rows
