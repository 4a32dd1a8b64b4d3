"""Searches in a large cloud, through a k-d tree whose nodes have 32 lanes: points in a leaf, boxes in a branch.

A box's distance is summed like a point's, so rounding never makes it the larger, and pruning changes no result.
"""

from typing import Any, NamedTuple

import numpy as np

from expt.ops.cpu import lanes
from expt.ops.cpu.lanes import INFINITY, WIDTH
from expt.ops.cpu.scan import GIVEN_UP, in_blocks
from expt.ops.cpu.threads import Array, kernel

_DEPTH = 8  # enough for 2**31 points
_NONE = 2**31 - 1
_INDEX = 2**32 - 1  # a sort key is a value in its upper half and a point's index in its lower


class Tree(NamedTuple):
    """Nodes are numbered from the leaves to the root, which is the last."""

    leaves: Array  # (leaves, 3, 32)
    boxes: Array  # (branches, 6, 32)
    children: Array  # (branches,), the node in each branch's first lane
    places: Array  # (nodes,), each node's lane, counted through all nodes
    lowest: Array  # (nodes * 32,), the lowest index of a point in each lane, or _NONE where it has none


@kernel
def _key_by_widest_axis(points: Array, bits: Array, width: int, keys: Array) -> None:
    for low in range(0, len(keys), width):
        high, widest, largest = min(low + width, len(keys)), 0, 0.0
        for axis in range(3):
            least, most = np.inf, -np.inf
            for j in range(low, high, 1 + (high - low) // 16):  # a sample tells well enough
                value = points[keys[j] & _INDEX, axis]
                least, most = value if value < least else least, value if value > most else most
            if most - least > largest:
                widest, largest = axis, most - least
        for j in range(low, high):
            index = keys[np.uint64(j)] & _INDEX
            value = bits[index, widest]
            keys[np.uint64(j)] = (value ^ (value >> 31 & 0x7FFFFFFF)) << 32 | index  # negative floats count down


def _spatial_order(points: Array) -> Array:
    """Halves at powers of two, so that every node of the tree is a cell of the splitting."""
    keys, width = np.arange(len(points)), 1 << (len(points) - 1).bit_length()
    while width > WIDTH:
        _key_by_widest_axis(points, points.view(np.int32), width, keys)
        whole, half = len(keys) // width * width, width // 2
        keys[:whole].reshape(-1, width).partition(half)
        if len(keys) - whole > half:
            keys[whole:].partition(half)
        width = half
    return keys & _INDEX


@kernel
def _enclose(leaves: Array, boxes: Array, places: Array, lowest: Array) -> None:
    for node in range(len(places) - 1):
        parent, lane = divmod(places[node] - len(leaves) * WIDTH, WIDTH)
        corners = leaves[node] if node < len(leaves) else boxes[node - len(leaves)]
        lowest[places[node]] = lanes.least(lanes.load(lowest, node))
        for axis in range(3):
            least, most = np.float32(np.inf), np.float32(-np.inf)
            for j in range(WIDTH):  # NaN is left out
                low, high = corners[axis, j], corners[len(corners) - 3 + axis, j]
                least, most = low if low < least else least, high if high > most else most
            boxes[parent, axis, lane], boxes[parent, 3 + axis, lane] = least, most


def build(points: Array, is_sorted: bool = True) -> Tree:
    """Without sorting, the tree prunes little but is quick to build."""
    order = _spatial_order(points) if is_sorted else np.arange(len(points))
    leaves = in_blocks(points.take(order, axis=0))
    children: list[int] = []
    places, low, high = [], 0, len(leaves)
    while high - low > 1 or not children:
        places.append(np.arange(high * WIDTH, high * WIDTH + high - low))
        children += range(low, high, WIDTH)
        low, high = high, len(leaves) + len(children)
    boxes, lowest = np.full((len(children), 6, WIDTH), np.nan, np.float32), np.full(high * WIDTH, _NONE, np.int32)
    lowest[: len(order)] = order
    tree = Tree(leaves, boxes, np.array(children), np.concatenate([*places, [high * WIDTH]]), lowest)
    _enclose(leaves, boxes, tree.places, lowest)
    return tree


@kernel
def _farthest(tree: Tree, points: Array, gaps: Array, holders: Array, queue: Array, chosen: Array) -> None:
    leaves, boxes, children, places, _ = tree
    latest = 0
    for i in range(len(chosen)):
        chosen[i] = latest
        x, y, z = points[latest, 0], points[latest, 1], points[latest, 2]
        queue[0], done, queued = len(places) - 1, 0, 1
        while done < queued:
            node, done = queue[done], done + 1
            if node < len(leaves):
                lanes.store(gaps, node, lanes.minimum(lanes.load(gaps, node), lanes.to_points(leaves, node, x, y, z)))
                continue
            closer = lanes.below(lanes.to_boxes(boxes, node - len(leaves), x, y, z), lanes.load(gaps, node))
            while closer:
                queue[queued], queued = children[node - len(leaves)] + lanes.first(closer), queued + 1
                closer &= closer - 1
        while queued:
            queued -= 1
            node = queue[queued]
            gap = lanes.most(lanes.load(gaps, node))
            latest = lanes.least(lanes.where_equal(lanes.load(gaps, node), gap, lanes.load(holders, node)))
            gaps[places[node]], holders[places[node]] = gap, latest


def farthest(points: Array, chosen: Array) -> None:
    """Each lane knows its farthest point. A new sample revisits only the nodes that it can come closer to."""
    tree = build(points)
    holders = np.append(tree.lowest, np.int32(0))  # the root's place
    _farthest(tree, points, (holders != _NONE) * np.int32(INFINITY), holders, np.empty_like(tree.places), chosen)


@kernel
def _insert(ranked: Array, total: int, key: Any) -> int:
    """Keeps the smallest keys in order, and returns their number."""
    slot = min(total, len(ranked) - 1)
    while slot and key < ranked[np.uint64(slot - 1)]:
        ranked[np.uint64(slot)] = ranked[np.uint64(slot - 1)]
        slot -= 1
    ranked[np.uint64(slot)] = key
    return min(total + 1, len(ranked))


@kernel
def ball(start: int, stop: int, tree: Tree, centres: Array, found: Array, limit: float) -> None:
    """Finishes the rows that a scan has given up."""
    leaves, boxes, children, places, lowest = tree
    stack = np.empty(_DEPTH * WIDTH, np.int64)
    for centre in range(start, stop):
        x, y, z, hits = centres[centre, 0], centres[centre, 1], centres[centre, 2], found[centre]
        if hits[0] != GIVEN_UP:
            continue
        stack[0], depth, total, hits[-1] = len(places) - 1, 1, 0, _NONE
        while depth:
            depth -= 1
            node = stack[depth]
            branch = node - len(leaves)
            distances = lanes.to_points(leaves, node, x, y, z) if branch < 0 else lanes.to_boxes(boxes, branch, x, y, z)
            inside = lanes.within(distances, limit) & lanes.below(lanes.load(lowest, node), hits[-1])
            while inside:
                lane, inside = lanes.first(inside), inside & (inside - 1)
                if branch >= 0:
                    stack[depth], depth = children[branch] + lane, depth + 1
                elif lowest[node * WIDTH + lane] < hits[-1]:
                    total = _insert(hits, total, np.int64(lowest[node * WIDTH + lane]))
        for k in range(total, len(hits)):
            hits[k] = hits[0] if total else 0


@kernel
def nearest(start: int, stop: int, tree: Tree, queries: Array, found: Array) -> None:
    """Takes each node's lanes nearest first, until one is farther than the last neighbour so far."""
    leaves, boxes, children, places, lowest = tree
    path, waiting = np.empty(_DEPTH, np.int64), np.empty(_DEPTH * WIDTH, np.int32)
    for query in range(start, stop):
        x, y, z, best = queries[query, 0], queries[query, 1], queries[query, 2], found[query]
        node, depth, total, best[-1] = len(places) - 1, 0, 0, INFINITY << 32 | _NONE
        distances = lanes.minimum(lanes.to_boxes(boxes, node - len(leaves), x, y, z), INFINITY)
        while depth >= 0:
            distance = lanes.least(distances)
            if distance > best[-1] >> 32:
                depth -= 1
                node, distances = path[depth], lanes.load(waiting, max(depth, 0))
                continue
            lane = lanes.first(lanes.equal(distances, distance))
            key, distances = distance << 32 | lowest[node * WIDTH + lane], lanes.without(distances, lane)
            if key >= best[-1]:
                continue
            if node < len(leaves):
                total = _insert(best, total, key)
                continue
            lanes.store(waiting, depth, distances)
            path[depth], depth, node = node, depth + 1, children[node - len(leaves)] + lane
            branch = node - len(leaves)
            distances = lanes.to_points(leaves, node, x, y, z) if branch < 0 else lanes.to_boxes(boxes, branch, x, y, z)
            distances = lanes.minimum(distances, INFINITY)  # NaN counts as infinity
        for k in range(len(best)):
            best[k] &= _INDEX
