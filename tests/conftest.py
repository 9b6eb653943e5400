import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def test_data():
    """The folder of real speech and NeMo reference outputs, which is not part of the project."""
    folder = os.environ.get("ASRKIT_TEST_DATA")
    if not folder:
        pytest.skip("set ASRKIT_TEST_DATA to a folder that holds an4/, digits/ and nemo/")
    assert Path(folder).is_dir(), f"ASRKIT_TEST_DATA={folder} is not a folder"
    return Path(folder).resolve()
