"""The short form of `make soak`: every kind of cache with every feature, through one real server."""

from collections import Counter
from itertools import cycle

import pytest

from tests.support.replies import Client
from tests.support.soak.subjects import SUBJECTS, soak_server
from tests.support.soak.traffic import CROWDS, Traffic

ROUND, MOST_ROUNDS = 24, 15


@pytest.fixture(scope="module")
def soaked(tmp_path_factory):
    with soak_server(tmp_path_factory.mktemp("soak")) as server:
        yield server


@pytest.mark.parametrize("model", SUBJECTS)
def test_each_reply_in_a_crowd_is_that_of_its_request_alone(soaked, model):
    traffic, outcomes = Traffic(Client(soaked.port), model, 12), Counter()
    # Which requests meet depends on timing, so rounds go on until every feature has had its turn.
    for at, clients in zip(range(MOST_ROUNDS), cycle(CROWDS)):
        outcomes += traffic.send_and_count(range(at * ROUND, (at + 1) * ROUND), clients)
        if at and not any(traffic.unexercised()):
            break
    assert list(outcomes) == ["right"]
    assert not list(traffic.unexercised())
    assert "Traceback" not in soaked.log()
