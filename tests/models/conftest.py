import pytest

from engine.models.profiles import PROFILES


@pytest.fixture(autouse=True)
def clear_provider_variables(monkeypatch):
    for profile in PROFILES.values():
        for name in filter(None, [profile.key_variable, profile.url_variable]):
            monkeypatch.delenv(name, raising=False)
