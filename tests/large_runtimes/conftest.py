import itertools

import pytest

from support.nodes import Node


@pytest.fixture
def node(tmp_path):
    numbers = itertools.count()
    return lambda **variables: Node(tmp_path / f"node{next(numbers)}", **variables)
