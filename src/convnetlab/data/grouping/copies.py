"""Finding copies of one image: resized, recompressed, mirrored, turned, cropped or recoloured.

Sketches of many views of each image propose its likeliest partners. A partner is a copy if, once
the two are aligned, their edges differ little, and far less than the image's *baseline*: its
distance to look-alikes that are not copies. The baseline keeps digits apart, and the edges keep
textures apart.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from convnetlab.data.chunked import gather
from convnetlab.data.grouping.alignment import align, edge_similarity, noise_differs, without_fill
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
_BASELINE_RANK = 5  # the rank of the neighbour that shows how alike different images are
_DEFAULT_BASELINE = 0.2  # for an image whose candidates do not show it

# How far the edges of two copies may differ, as one less their correlation: at most,
_MOST_DIFFERENCE = 0.08
# and as a share of the baseline. Where many images have copies, less evidence will do.
_SHARE_OF_BASELINE, _SHARE_IF_AUGMENTED, _AUGMENTED = 0.3, 0.5, 0.3
# Sketches that are far nearer than the baseline vouch for edges that compression has blurred.
_FAR_BELOW_BASELINE = 0.05
# Sketches and edges that are nearly equal need no baseline, which may come from further copies.
_EQUAL_SKETCHES, _EQUAL_EDGES = 0.0005, 0.004


class Candidates(NamedTuple):
    """For some images, the others that are most like a view of each, best first: all (Q, K)."""

    similarities: Tensor
    rows: Tensor
    """-1 where there are fewer."""
    views: Tensor


def copy_links(images: Tensor, sketches: Tensor, neighbours: tuple[Tensor, Tensor]) -> Tensor:
    """Link the miniatures that are copies, (L, 2). `neighbours` are those of the sketches."""
    all_rows = torch.arange(len(images))
    if len(images) <= _ALWAYS_EVERY_VIEW or _holds_edited_copies(images, sketches):
        painted = without_fill(images)
        return _confirmed(images, all_rows, _candidates(painted, sketch(painted), all_rows), gate=1)
    mirror_images = nearest(sketch(images, views=_VIEWS[_MIRROR, None])[:, 0], sketches, 2)
    similarities, rows = (
        torch.cat(both, 1) for both in zip(neighbours, mirror_images, strict=True)
    )
    views = torch.tensor([0] * neighbours[1].shape[1] + [_MIRROR] * 2)
    plain = _distinct(all_rows, similarities, rows, views)
    return _confirmed(images, all_rows, plain, gate=_SHARE_OF_BASELINE)


def _holds_edited_copies(images: Tensor, sketches: Tensor) -> bool:
    sample = torch.arange(_SAMPLE)  # the rows are in the order of their hashes
    links = _confirmed(images, sample, _candidates(images, sketches, sample), gate=1)
    is_edited = sketches[links].prod(1).sum(1) < 1 - _MOST_DIFFERENCE
    return len(links[is_edited, 0].unique()) >= _EDITS_IN_THE_SAMPLE


def _candidates(images: Tensor, sketches: Tensor, rows: Tensor) -> Candidates:
    parts = []
    for chunk in rows.split(4096):
        queries = sketch(gather(images, chunk), views=_VIEWS).flatten(0, 1)
        similarities, found = (t.view(len(chunk), -1) for t in nearest(queries, sketches, 3))
        views = torch.arange(len(_VIEWS)).repeat_interleave(3)
        parts.append(_distinct(chunk, similarities, found, views))
    return Candidates(*map(torch.cat, zip(*parts, strict=True)))


def _distinct(rows: Tensor, similarities: Tensor, found: Tensor, views: Tensor) -> Candidates:
    """Keep each other image once, with the view that fits it best."""
    similarities, order = similarities.where(found != rows[:, None], -1).sort(descending=True)
    found = found.gather(1, order)
    is_new = _is_first(found) & (similarities > -1)
    best = (~is_new).byte().argsort(stable=True)[:, :_CANDIDATES]
    columns = similarities.where(is_new, -1), found.where(is_new, -1), views[order]
    return Candidates(*(column.gather(1, best) for column in columns))


def _confirmed(images: Tensor, rows: Tensor, candidates: Candidates, gate: float) -> Tensor:
    """Link the candidates that prove to be copies.

    Only those are examined whose distance is under `gate` times the baseline. A family of copies
    does not count towards its own baseline, so its members are examined again when it grows.
    """
    distances, partners, views = 1 - candidates.similarities, candidates.rows, candidates.views
    links, families, share = NO_LINKS, torch.arange(len(images)), _SHARE_OF_BASELINE
    differences = torch.full_like(distances, torch.nan)  # of the pairs that have been examined
    baselines, active = torch.full((len(images),), torch.inf), torch.arange(len(rows))
    for _ in range(_ROUNDS):
        own, others, apart = rows[active], partners[active], distances[active]
        is_outside = (others >= 0) & (families[others] != families[own, None])
        baselines[own] = _baseline_distance(apart, families[others], is_outside)
        baseline = torch.minimum(baselines[own, None], baselines[others])
        allowed = _allowed_difference(apart, baseline, share)

        is_near = (apart < gate * baseline) | (apart < _EQUAL_SKETCHES)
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


def _baseline_distance(distances: Tensor, families: Tensor, is_outside: Tensor) -> Tensor:
    """Return for each row of candidates the distance to the fifth family that is not its own."""
    ranks = (is_outside & _is_first(families)).cumsum(1)
    baseline = distances.where(is_outside & (ranks <= _BASELINE_RANK), 0).amax(1)
    return baseline.where(ranks[:, -1] >= 3, _DEFAULT_BASELINE)


def _allowed_difference(distances: Tensor, baseline: Tensor, share: float) -> Tensor:
    allowed = (share * baseline).clamp(max=_MOST_DIFFERENCE)
    allowed = allowed.where(distances >= _EQUAL_SKETCHES, allowed.clamp_min(_EQUAL_EDGES))
    return allowed.where(distances >= _FAR_BELOW_BASELINE * baseline, _MOST_DIFFERENCE)


def _edge_differences(images: Tensor, pairs: Tensor, views: Tensor, allowed: Tensor) -> Tensor:
    """Align each pair and compare its edges: at half size, and then in full if it may pass."""
    found = torch.ones(len(pairs))
    for part in torch.arange(len(pairs)).split(256) if len(pairs) else ():
        moving, fixed = (gather(images, rows) for rows in pairs[part].T)
        guesses = align(moving, fixed, views[part], SIDE // 2, steps=4)
        may_pass = 1 - edge_similarity(moving, fixed, guesses, SIDE // 2) < allowed[part] + 0.04
        if may_pass.any():
            pair = moving[may_pass], fixed[may_pass]
            final = align(*pair, guesses[may_pass], SIDE, steps=2)
            similarity = edge_similarity(*pair, final, SIDE) * ~noise_differs(*pair, final)
            found[part[may_pass]] = 1 - similarity
    return found


def _is_first(keys: Tensor) -> Tensor:
    """Mark each entry that is the first of its value in its row."""
    values, order = keys.sort(stable=True)
    is_new = torch.cat([torch.ones(len(keys), 1, dtype=torch.bool), values.diff() != 0], 1)
    return is_new.scatter(1, order, is_new)
