import pytest


@pytest.fixture(autouse=True)
def verify_after_each_pass(monkeypatch):
    monkeypatch.setenv("LAMPWORK_VERIFY", "1")
