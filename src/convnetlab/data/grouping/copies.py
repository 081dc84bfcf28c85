"""Finding copies of one picture: resized, recompressed, mirrored, turned, cropped or recoloured.

Sketches of many views of each image propose its likeliest partners. A partner is a copy if, once
the two are aligned, their edges agree closely, and far better than the image agrees with the
crowd of its look-alikes. The crowd keeps digits apart, and the edges keep textures apart.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from convnetlab.data.chunked import gather
from convnetlab.data.grouping.alignment import align, edge_similarity, grains_differ, without_fill
from convnetlab.data.grouping.graph import NO_LINKS, components, nearest
from convnetlab.data.grouping.sketches import IDENTITY, SIDE, TURNS, mirrored, sketch, view

_PLACES = -0.75, 0, 0.75
_CROPS = torch.stack(
    [view(z, x * (1 - z), y * (1 - z)) for z in (0.88, 0.75) for x in _PLACES for y in _PLACES]
    + [view(0.88, degrees=degrees) for degrees in (-11, 11)]
    + [view(0.8, degrees=degrees) for degrees in (-38, -24, 24, 38)]
    + [view(0.62, x / 4, y / 4) for x, y in ((0, 0), (-1, -1), (-1, 1), (1, -1), (1, 1))]
    + [view(1, x / 4, y / 4) for x in _PLACES for y in _PLACES if x or y]
)
_LETTERBOXES = IDENTITY * torch.tensor([[[1], [0.72]], [[0.72], [1]]])
_VIEWS = torch.cat([TURNS, _CROPS, mirrored(_CROPS), _LETTERBOXES])
_MIRROR = 4  # its place among them

_ALWAYS_EVERY_VIEW = 5000  # images. A larger set gets every view only if a sample finds edits.
_SAMPLE, _EDITS_IN_THE_SAMPLE = 100, 8
_CANDIDATES, _TRIED_A_ROUND, _ROUNDS = 16, 2, 4
_CROWD = 5  # the rank of the neighbour that shows how alike different pictures are
_USUAL_CROWD = 0.2  # the distance to it, for an image whose candidates do not show it

# How far the edges of two copies may differ, as one less their correlation: at most,
_MOST_DIFFERENCE = 0.08
# and as a share of the distance to the crowd. Where many images have copies, less evidence will do.
_SHARE_OF_CROWD, _SHARE_IF_AUGMENTED, _AUGMENTED = 0.3, 0.5, 0.3
# Sketches that are far nearer than the crowd's vouch for edges that compression has blurred.
_FAR_FROM_CROWD = 0.05
# Sketches and edges that are nearly equal need no crowd, which may consist of further copies.
_EQUAL_SKETCHES, _EQUAL_EDGES = 0.0005, 0.004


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
        painted = without_fill(images)
        return _confirmed(images, everyone, _candidates(painted, sketch(painted), everyone), gate=1)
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
    is_edited = sketches[links].prod(1).sum(1) < 1 - _MOST_DIFFERENCE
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
    distances, partners, views = 1 - candidates.similarities, candidates.rows, candidates.views
    links, families, share = NO_LINKS, torch.arange(len(images)), _SHARE_OF_CROWD
    differences = torch.full_like(distances, torch.nan)  # of the pairs that have been examined
    crowds, active = torch.full((len(images),), torch.inf), torch.arange(len(rows))
    for _ in range(_ROUNDS):
        own, others, apart = rows[active], partners[active], distances[active]
        is_outside = (others >= 0) & (families[others] != families[own, None])
        crowds[own] = _distance_to_crowd(apart, families[others], is_outside)
        crowd = torch.minimum(crowds[own, None], crowds[others])
        allowed = _allowed_difference(apart, crowd, share)

        is_near = (apart < gate * crowd) | (apart < _EQUAL_SKETCHES)
        is_due = is_outside & is_near & differences[active].isnan()
        at, place = (is_due & (is_due.cumsum(1) <= _TRIED_A_ROUND)).nonzero().T
        pairs, guesses = torch.stack([own[at], others[at, place]], 1), views[active[at], place]
        found = _edge_differences(images, pairs, _VIEWS[guesses], allowed[at, place])
        differences[active[at], place] = found

        at, place = (is_outside & (differences[active] < allowed)).nonzero().T
        if not len(at):
            break
        links = torch.cat([links, new := torch.stack([own[at], others[at, place]], 1)])
        families = components(len(images), links)
        has_grown = torch.isin(families, families[new])
        if (families.bincount()[families] > 1).float().mean() > _AUGMENTED:
            share, has_grown = _SHARE_IF_AUGMENTED, torch.ones_like(has_grown)
        active = (has_grown[rows] | has_grown[partners[:, 0]]).nonzero()[:, 0]
    return links


def _distance_to_crowd(distances: Tensor, families: Tensor, is_outside: Tensor) -> Tensor:
    """For each row of candidates, the distance to the fifth family that is not its own."""
    ranks = (is_outside & _is_first(families)).cumsum(1)
    crowd = distances.where(is_outside & (ranks <= _CROWD), 0).amax(1)
    return crowd.where(ranks[:, -1] >= 3, _USUAL_CROWD)


def _allowed_difference(distances: Tensor, crowd: Tensor, share: float) -> Tensor:
    allowed = (share * crowd).clamp(max=_MOST_DIFFERENCE)
    allowed = allowed.where(distances >= _EQUAL_SKETCHES, allowed.clamp_min(_EQUAL_EDGES))
    return allowed.where(distances >= _FAR_FROM_CROWD * crowd, _MOST_DIFFERENCE)


def _edge_differences(images: Tensor, pairs: Tensor, views: Tensor, allowed: Tensor) -> Tensor:
    """Align each pair and compare its edges: at half size, and then in full if it may pass."""
    found = torch.ones(len(pairs))
    for part in torch.arange(len(pairs)).split(256) if len(pairs) else ():
        moving, fixed = (gather(images, rows) for rows in pairs[part].T)
        guesses = align(moving, fixed, views[part], SIDE // 2, steps=4)
        is_hopeful = 1 - edge_similarity(moving, fixed, guesses, SIDE // 2) < allowed[part] + 0.04
        if is_hopeful.any():
            pair = moving[is_hopeful], fixed[is_hopeful]
            final = align(*pair, guesses[is_hopeful], SIDE, steps=2)
            similarity = edge_similarity(*pair, final, SIDE) * ~grains_differ(*pair, final)
            found[part[is_hopeful]] = 1 - similarity
    return found


def _is_first(keys: Tensor) -> Tensor:
    """Whether each entry is the first of its value in its row."""
    values, order = keys.sort(stable=True)
    is_new = torch.cat([torch.ones(len(keys), 1, dtype=torch.bool), values.diff() != 0], 1)
    return is_new.scatter(1, order, is_new)
