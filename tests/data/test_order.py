import numpy as np
import pytest
from data_helpers import id_pair, prepared

from preftune.core.errors import InputError
from preftune.data import default_holdout, epoch_order, shared_prompts, split_holdout


@pytest.fixture
def grouped():
    return prepared([id_pair([index % 20], [index], [99]) for index in range(60)])


@pytest.mark.parametrize("shuffle", ["prompts", "examples"])
def test_order_is_a_function_of_seed_and_epoch(grouped, shuffle):
    orders = [epoch_order(grouped, shuffle, *key).tolist() for key in ((0, 0), (0, 0), (0, 1), (1, 0))]
    assert all(sorted(order) == list(range(60)) for order in orders)
    assert orders[0] == orders[1]
    assert len(set(map(tuple, orders))) == 3
    changes = np.count_nonzero(np.diff(np.array(orders[0]) % 20))
    assert changes == 19 if shuffle == "prompts" else changes > 40


def test_file_order(grouped):
    assert epoch_order(grouped, "none", 5, 2).tolist() == list(range(60))


def test_holdout_is_split_by_prompt(grouped):
    train, held = split_holdout(grouped, 0.25, seed=0)
    assert (len(train), len(held), shared_prompts(train, held), shared_prompts(grouped, held)) == (
        45,
        15,
        0,
        5,
    )
    assert held.fingerprint == split_holdout(grouped, 0.25, 0)[1].fingerprint
    assert held.fingerprint != split_holdout(grouped, 0.25, 1)[1].fingerprint
    assert [len(split_holdout(grouped, fraction, 0)[1]) for fraction in (0, 0.001, 0.999)] == [0, 3, 57]
    with pytest.raises(InputError, match="only one prompt"):
        split_holdout(grouped.select([0, 20]), 0.5, 0)


@pytest.mark.parametrize(
    ("prompts", "each", "held"),
    [(99, 1, 0), (19, 9, 0), (59, 2, 3), (60, 2, 20), (147, 1, 20), (600, 1, 30), (99, 250, 20)],
)
def test_the_default_holdout_is_enough_for_a_verdict_where_the_data_allows(prompts, each, held):
    corpus = prepared([id_pair([index % prompts], [index], [0, 0]) for index in range(prompts * each)])
    assert len(split_holdout(corpus, default_holdout(corpus, 20), 0)[1]) == held * each
