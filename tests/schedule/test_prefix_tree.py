import random
from itertools import takewhile
from operator import eq

import numpy as np

from jgdn.schedule.prefix_tree import PrefixTree


def common(first, second):
    return sum(takewhile(bool, map(eq, first, second)))


def nodes(node):
    return 1 + sum(map(nodes, node.children.values()))


def test_it_finds_what_a_scan_would_and_leaves_nothing_behind():
    rng, tree, held = random.Random(0), PrefixTree(), {}
    for _ in range(600):
        salt, base = rng.choice([None, "a"]), rng.choice([(), *(tokens for _, tokens in held)])
        tokens = (
            *base[: rng.choice([len(base), rng.randint(0, len(base))])],
            *rng.choices([0, 1], k=rng.randint(1, 70)),
        )
        want = sorted((key for key in held if key == (salt, tokens[: len(key[1])])), key=lambda key: len(key[1]))
        shared = max((common(tokens, other) for own, other in held if own == salt), default=0)
        assert tree.along(salt, np.int32(tokens)) == (want, shared)
        if (salt, tokens) not in held:
            held[salt, tokens] = tree.add(salt, np.int32(tokens), (salt, tokens))
        if rng.random() < 0.4:
            tree.remove(held.pop(rng.choice(list(held))))
        assert nodes(tree._root) <= 3 + 2 * len(held)
    for place in held.values():
        tree.remove(place)
    assert not tree._root.children
