import pytest


@pytest.fixture
def fast_stratification(monkeypatch):
    """Shorten class stratification, which dominates the time to split a tiny dataset and has its own tests."""
    monkeypatch.setattr("sa_yolo.data.curation.stratification._SWAP_ROUNDS", 10)
