"""Finding copies of one picture: resized, recompressed, mirrored, turned, cropped or recoloured.

Sketches of many views of each image propose its likeliest partners. A partner is a copy if, once
the two are aligned, their edges agree closely, and far better than the image agrees with the
crowd of its look-alikes. The crowd keeps digits apart, and the edges keep textures apart.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from convnetlab.data.grouping.alignment import align, detail_similarity, grains_differ
from convnetlab.data.grouping.graph import NO_LINKS, components, nearest
from convnetlab.data.grouping.sketches import SIDE, TURNS, mirrored, sketch, view
from convnetlab.data.mapped import gather

_PLACES = -0.75, 0, 0.75
_CROPS = torch.stack(
    [view(z, x * (1 - z), y * (1 - z)) for z in (0.88, 0.75) for x in _PLACES for y in _PLACES]
    + [view(0.88, degrees=degrees) for degrees in (-11, 11)]
    + [view(0.8, degrees=degrees) for degrees in (-38, -24, 24, 38)]
)
_VIEWS = torch.cat([TURNS, _CROPS, mirrored(_CROPS)])
_MIRROR = 4  # its place among them

_ALWAYS_EVERY_VIEW = 5000  # images. A larger set gets every view only if a sample finds edits.
_SAMPLE, _EDITS_IN_THE_SAMPLE = 100, 8
_CANDIDATES, _TRIED_A_ROUND, _ROUNDS = 16, 2, 4
_CROWD = 5  # the rank of the neighbour that shows how alike different pictures are
_LEAST_SIMILARITY, _SHARE_OF_CROWD = 0.92, 0.3
_USUAL_CROWD = 0.2
_AUGMENTED, _SHARE_IF_AUGMENTED = 0.3, 0.5  # where so many have copies, less evidence will do
# Sketches and edges that are this alike need no crowd, which may consist of further copies.
_EQUAL_SKETCHES, _EQUAL_DETAILS = 0.9995, 0.996


class Candidates(NamedTuple):
    """For some images, the others that are most like a view of it, best first: each (Q, K)."""

    similarities: Tensor
    rows: Tensor
    """-1 where there are fewer."""
    views: Tensor


def copy_links(images: Tensor, sketches: Tensor, neighbours: tuple[Tensor, Tensor]) -> Tensor:
    """Links (L, 2) between the miniatures that are copies. `neighbours` are the sketches' own."""
    everyone = torch.arange(len(images))
    if len(images) <= _ALWAYS_EVERY_VIEW or _holds_edited_copies(images, sketches):
        return _confirmed(images, everyone, _candidates(images, sketches, everyone), gate=1)
    mirror_images = nearest(sketch(images, views=_VIEWS[_MIRROR, None])[:, 0], sketches, 2)
    similarities, rows = (
        torch.cat(both, 1) for both in zip(neighbours, mirror_images, strict=True)
    )
    views = torch.tensor([0] * neighbours[1].shape[1] + [_MIRROR] * 2)
    plain = _distinct(everyone, similarities, rows, views)
    return _confirmed(images, everyone, plain, gate=_SHARE_OF_CROWD)


def _holds_edited_copies(images: Tensor, sketches: Tensor) -> bool:
    sample = torch.arange(_SAMPLE)  # the rows are in the order of their hashes
    links = _confirmed(images, sample, _candidates(images, sketches, sample), gate=1)
    is_edited = sketches[links].prod(1).sum(1) < _LEAST_SIMILARITY
    return len(links[is_edited, 0].unique()) >= _EDITS_IN_THE_SAMPLE


def _candidates(images: Tensor, sketches: Tensor, rows: Tensor) -> Candidates:
    parts = []
    for some in rows.split(4096):
        queries = sketch(gather(images, some), views=_VIEWS).flatten(0, 1)
        similarities, found = (t.view(len(some), -1) for t in nearest(queries, sketches, 3))
        views = torch.arange(len(_VIEWS)).repeat_interleave(3)
        parts.append(_distinct(some, similarities, found, views))
    return Candidates(*map(torch.cat, zip(*parts, strict=True)))


def _distinct(rows: Tensor, similarities: Tensor, found: Tensor, views: Tensor) -> Candidates:
    """Keep each other image once, with the view that fits it best."""
    similarities, order = similarities.where(found != rows[:, None], -1).sort(descending=True)
    found = found.gather(1, order)
    is_new = _is_first(found) & (similarities > -1)
    kept = (~is_new).byte().argsort(stable=True)[:, :_CANDIDATES]
    columns = similarities.where(is_new, -1), found.where(is_new, -1), views[order]
    return Candidates(*(column.gather(1, kept) for column in columns))


def _confirmed(images: Tensor, rows: Tensor, candidates: Candidates, gate: float) -> Tensor:
    """Links to the candidates that prove to be copies.

    Only those are examined whose distance is under `gate` times the crowd's. As a family of copies
    grows it leaves the crowd, so its members look again.
    """
    similarities, partners, views = candidates
    links, families = NO_LINKS, torch.arange(len(images))
    details, active = torch.full_like(similarities, torch.nan), torch.arange(len(rows))
    crowds, share = torch.full((len(images),), 2.0), _SHARE_OF_CROWD
    for _ in range(_ROUNDS):
        own, alike, others = rows[active], similarities[active], partners[active]
        is_outside = (others >= 0) & (families[others] != families[own, None])
        ranks = (is_outside & _is_first(families[others])).cumsum(1)
        crowds[own] = 1 - alike.where(is_outside & (ranks <= _CROWD), 1).amin(1)
        crowds[own[ranks[:, -1] < 3]] = _USUAL_CROWD  # it sees little but one or two families
        crowd = torch.minimum(crowds[own, None], crowds[others])

        is_close = alike > _EQUAL_SKETCHES
        is_due = is_outside & details[active].isnan() & ((1 - alike < gate * crowd) | is_close)
        at, place = (is_due & (is_due.cumsum(1) <= _TRIED_A_ROUND)).nonzero().T
        pairs = torch.stack([own[at], others[at, place]], 1)
        allowed = (share * crowd).clamp(max=1 - _LEAST_SIMILARITY)
        allowed = allowed.where(~is_close, allowed.clamp_min(1 - _EQUAL_DETAILS))
        first_views = _VIEWS[views[active[at], place]]
        details[active[at], place] = _details(images, pairs, first_views, allowed[at, place])

        at, place = (is_outside & (1 - details[active] < allowed)).nonzero().T
        if not len(at):
            break
        new = torch.stack([own[at], others[at, place]], 1)
        links = torch.cat([links, new])
        families = components(len(images), links)
        has_grown = torch.isin(families, families[new])
        if (families.bincount()[families] > 1).float().mean() > _AUGMENTED:
            share, has_grown = _SHARE_IF_AUGMENTED, torch.ones_like(has_grown)
        active = (has_grown[rows] | has_grown[partners[:, 0]]).nonzero()[:, 0]
    return links


def _details(images: Tensor, pairs: Tensor, views: Tensor, allowed: Tensor) -> Tensor:
    """How well each pair's edges agree. Aligning stops once a pair has passed or cannot."""
    found = torch.zeros(len(pairs))
    for part in torch.arange(len(pairs)).split(256) if len(pairs) else ():
        moving, fixed = (gather(images, rows) for rows in pairs[part].T)
        guesses = align(moving, fixed, views[part], SIDE // 2, steps=4)
        is_hopeful = 1 - detail_similarity(moving, fixed, guesses, SIDE // 2) < allowed[part] + 0.02
        if is_hopeful.any():
            pair = moving[is_hopeful], fixed[is_hopeful]
            final = align(*pair, guesses[is_hopeful], SIDE, steps=2)
            found[part[is_hopeful]] = detail_similarity(*pair, final, SIDE) * ~grains_differ(
                *pair, final
            )
    return found


def _is_first(keys: Tensor) -> Tensor:
    """Whether each entry is the first of its value in its row."""
    values, order = keys.sort(stable=True)
    is_new = torch.cat([torch.ones(len(keys), 1, dtype=torch.bool), values.diff() != 0], 1)
    return is_new.scatter(1, order, is_new)
