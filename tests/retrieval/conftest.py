import pytest

from dermray.retrieval.vectors import threads_for


@pytest.fixture(autouse=True)
def _one_thread():
    """On a busy machine, FAISS's threads spend longer waiting for each other than working."""
    with threads_for(1):
        yield
