"""Prompt lookup and the choice of a tree, against plain Python."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jgdn.device.candidates import Candidates, best_tree, name_part, with_branch
from jgdn.device.lookup import FOLLOWED, LONGEST_MATCH, continuation
from jgdn.pallas import tree
from tests.pallas.conftest import TREE, paths_of


def test_ancestors_give_back_the_parents_paths_and_predecessors():
    paths, ancestors = paths_of(TREE), tree.ancestors_from(jnp.array([TREE]))
    assert tree.parents_of(ancestors)[0].tolist() == [-1, *TREE]
    assert [[node for node in path if node >= 0] for path in tree.paths(ancestors)[0].tolist()] == paths
    assert np.stack(tree.predecessors(ancestors, 3), -1)[0].tolist() == [[-3, -2, -1, *path][-4:-1] for path in paths]
    assert tree.ancestors_from(jnp.arange(30)[None])[0].tolist() == tree.chain(31).tolist()


def looked_up(tokens, count):
    def matched(end):
        pairs = zip(tokens[end::-1][:LONGEST_MATCH], tokens[::-1], strict=False)
        return len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)))

    length, end = max(((matched(end), end) for end in range(len(tokens) - 1)), default=(0, 0))
    return list(itertools.islice(itertools.cycle(tokens[end + 1 :]), count)) if length else [-1] * count


def test_lookup_continues_the_latest_longest_match():
    rng = np.random.default_rng(0)
    texts = [rng.integers(rng.choice([1, 2, 3, 50]), size=rng.integers(1, 129)).tolist() for _ in range(200)]
    history = np.int32([text + [-1] * (128 - len(text)) for text in texts])
    tokens, chances = jax.jit(continuation, static_argnums=2)(history, np.int32(list(map(len, texts))) - 1, 15)
    assert tokens.tolist() == [looked_up(text, 15) for text in texts]
    assert (np.diff(chances) >= 0).all() and chances.min() == np.float32(FOLLOWED[0]) and chances.max() < 1


def test_lookup_follows_a_prediction_to_its_end():
    history = jnp.array([[5, 1, 2, 9, 1, 2, -1, -1, 1, 2, 3, 4]])
    assert continuation(history, jnp.array([5]), 4)[0].tolist() == [[3, 4, -1, -1]]


def candidates(chances):
    """From the chance of each path of tokens."""

    def name(path):
        return sum(int(name_part(jnp.int32(token), depth)) for depth, token in enumerate(path, 1)) % 2**32

    names, parents = (np.uint32([[name(path[:end]) for path in chances]]) for end in (None, -1))
    return Candidates(np.int32([[path[-1] for path in chances]]), names, parents, np.float32([list(chances.values())]))


def chosen(found, count):
    tokens, parents = (x[0].tolist() for x in jax.jit(best_tree, static_argnums=1)(found, count))
    return [tuple(tokens[node - 1] for node in path[1:]) for path in paths_of(parents)[1:] if tokens[path[-1] - 1] >= 0]


KNOWN = {(1,): 0.9, (2,): 0.08, (0,): 0, (1, 3): 0.9, (1, 4): np.nan, (2, 3): 0.07, (1, 3, 1): 0.5}


@pytest.mark.parametrize("count", [1, 3, 9])
def test_the_likeliest_candidates_form_the_tree(count):
    assert chosen(candidates(KNOWN), count) == [(1,), (1, 3), (1, 3, 1), (2,), (2, 3)][:count]


def test_a_branch_shares_the_nodes_that_agree_with_it_and_gains_by_them():
    found = with_branch(candidates(KNOWN), jnp.array([[1, 3, 7, 8, -1, 9]]), jnp.array([[0.2, 0.3, 0.6, 0.5, 1, 1]]))
    assert chosen(found, 9) == [(1,), (1, 3), (1, 3, 7), (1, 3, 1), (1, 3, 7, 8), (2,), (2, 3)]
