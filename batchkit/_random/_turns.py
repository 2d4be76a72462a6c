"""Which source of a ``Mix`` has a place, and which of its rows it gives there.

The places are dealt down a binary tree. A node's left child takes ``count`` of every ``total``
places that reach the node, and the right child takes the rest. Nothing ends after ``total`` places,
so what rounding withholds from a source is made up later.

Saved loader states count places in these orders, so they must never change.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from batchkit._core._kernels import has_kernel
from batchkit._core._tensors import Array

from ._mixing import divided, hashed, permuted, short_key

_U = np.uint64


class Tree:
    """``nodes`` has a line of count, total, left and right for each node, with the root last.

    A child below 0 is the source ``~child``. A chain gives each source in turn its places, which
    takes a step for each source, but is the order that the first release had.
    """

    def __init__(self, counts: Sequence[int], *, scatters: bool, chain: bool) -> None:
        self.sources, self.scatters, self.chain = len(counts), scatters, chain
        level = [(count, ~source) for source, count in enumerate(counts) if count]
        if scatters:
            # The rarest goes first, since one with most of the places would have little choice.
            level.sort(key=lambda entry: entry[0])
        nodes: list[tuple[int, int, int, int]] = []

        def join(left: tuple[int, int], right: tuple[int, int]) -> tuple[int, int]:
            nodes.append((left[0], left[0] + right[0], left[1], right[1]))
            return left[0] + right[0], len(nodes) - 1

        if chain:
            level = [functools.reduce(lambda rest, first: join(first, rest), reversed(level))]
        while len(level) > 1:
            level.sort()
            level = [*map(join, level[::2], level[1::2]), *level[len(level) & ~1 :]]
        self.root, self.nodes = level[0][1], np.array(nodes, np.int64).reshape(-1, 4)
        self.parents = {node[at]: number for number, node in enumerate(nodes) for at in (2, 3)}


class Pattern:
    """A tree with its draws.

    If it scatters, a left child takes a drawn place from each of its even stretches. A strict
    pattern would fall in step with the ranks, which take every n-th place.
    """

    def __init__(self, tree: Tree, *key: int | str) -> None:
        self.tree = tree
        self.keys = hashed(np.arange(len(tree.nodes), dtype=_U) + short_key(*key, "tree"))
        if tree.chain and tree.scatters:
            lefts = tree.nodes[:, 2].tolist()
            self.keys = np.array([short_key(*key, "mix", ~left) for left in lefts], _U)

    def _chosen(self, nodes: Any, turns: Array) -> Array:
        """The place at which the left child has each turn."""
        count, total = self.tree.nodes[nodes, 0], self.tree.nodes[nodes, 1]
        if not self.tree.scatters:
            return divided(turns, total, total - total // 2 - 1, count)[0]
        start, rest = divided(turns, total, 0, count)
        drawn = hashed(turns.view(_U) + self.keys[nodes]) >> _U(1)
        chosen: Array = start + drawn.view(np.int64) % ((rest + total) // count)
        return chosen

    def _split(self, nodes: Array, places: Array) -> tuple[Array, Array]:
        """Whether the left child takes each place, and how many it has taken before."""
        count, total = self.tree.nodes[nodes, 0], self.tree.nodes[nodes, 1]
        if not self.tree.scatters:
            before, rest = divided(places, count, total // 2, total)
            return rest >= total - count, before
        stretch = divided(places, count, count - 1, total)[0]
        chosen = self._chosen(nodes, stretch)
        return places == chosen, stretch + (places > chosen)

    def __call__(self, places: Array) -> tuple[Array, Array]:
        """For each place: its source, and how many places that source has had before it."""
        nodes, turns = np.full_like(places, self.tree.root), places.copy()
        while len(at := np.flatnonzero(nodes >= 0)):
            taken, before = self._split(nodes[at], turns[at])
            turns[at] = np.where(taken, before, turns[at] - before)
            nodes[at] = self.tree.nodes[nodes[at], 3 - taken]
        return ~nodes, turns

    def before(self, place: int) -> Array:
        """How many of the places before this one each source has."""
        turns = np.zeros(self.tree.sources, np.int64)
        nodes, places = np.array([self.tree.root], np.int64), np.array([place], np.int64)
        while len(nodes):
            leaves = nodes < 0
            turns[~nodes[leaves]] = places[leaves]
            nodes, places = nodes[~leaves], places[~leaves]
            left = self._split(nodes, places)[1]
            nodes, places = self.tree.nodes[nodes, 2:].T.ravel(), np.append(left, places - left)
        return turns

    def places(self, source: int, turns: Array) -> Array:
        """The places at which a source has these turns."""
        child = ~source
        while (node := self.tree.parents.get(child)) is not None:
            count, total, left, _ = self.tree.nodes[node].tolist()
            if child == left:
                turns = self._chosen(node, turns)
            elif self.tree.scatters:
                stretch = divided(turns, count, count - 1, total - count)[0]
                turns = turns + stretch + (turns + stretch >= self._chosen(node, stretch))
            else:
                turns = divided(turns, total, total // 2, total - count)[0]
            child = node
        return turns


class Cursors(NamedTuple):
    """Where each source stands at its turn 0. Every field has an entry for each source."""

    lengths: Array
    cycles: Array
    places: Array
    shuffles: Array  # 1 if its cycles are permuted, and else 0.
    floors: Array  # The rows of this cycle that were read in turn. Only the others are permuted.
    keys: Array  # Of this cycle's permutation.
    bases: Array  # That of a later cycle is `hashed(base + cycle)`.


# From places and a number to add to them: each one's source, turn, cycle and row.
Dealer: TypeAlias = Callable[[Array, int], tuple[Array, Array, Array, Array]]


def deal_with_numpy(
    pattern: Pattern, at: Cursors, places: Array, offset: int
) -> tuple[Array, Array, Array, Array]:
    sources, turns = pattern(places + offset)
    later, rows = np.divmod(at.places[sources] + turns, at.lengths[sources])
    cycles = at.cycles[sources] + later
    own = np.flatnonzero(at.shuffles[sources])
    of, first = sources[own], later[own] == 0
    keys = np.where(first, at.keys[of], hashed(at.bases[of] + cycles[own].view(_U)))
    floors = at.floors[of] * first
    rows[own] = floors + permuted(rows[own] - floors, at.lengths[of] - floors, keys)
    return sources, turns, cycles, rows


def permute_with_numpy(places: Array, length: int, key: int, backwards: bool) -> Array:
    keys = np.full(len(places), key, _U)
    return permuted(places, np.full_like(places, length), keys, backwards=backwards)


_COMPILED = has_kernel("_random._turns_kernel")
if _COMPILED:
    from . import _turns_kernel


def dealer(pattern: Pattern, at: Cursors) -> Dealer:
    if not _COMPILED:
        return functools.partial(deal_with_numpy, pattern, at)
    tree, table = pattern.tree, np.stack([column.view(np.int64) for column in at], 1)
    return _turns_kernel.Dealer(tree.nodes, pattern.keys, tree.root, tree.scatters, table).deal


def permute(places: Array, length: int, key: int, backwards: bool = False) -> Array:
    """The rows at these places of one permutation, or ``backwards`` the places of these rows."""
    if backwards or not _COMPILED:
        return permute_with_numpy(places, length, key, backwards)
    return _turns_kernel.permute(places, length, key)
