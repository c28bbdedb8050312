import os

import pytest

os.environ["LAMPWORK_VERIFY"] = "1"


@pytest.fixture(autouse=True, scope="session")
def private_compile_cache(tmp_path_factory):
    os.environ["LAMPWORK_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))
