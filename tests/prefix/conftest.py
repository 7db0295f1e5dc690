import warnings

import pytest


@pytest.fixture
def warned():
    """The warnings of all threads. A test takes out those that it expects."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("ignore")
        warnings.simplefilter("always", RuntimeWarning)
        yield caught
    assert not [str(warning.message) for warning in caught]
