import pytest

from tests.replicas.cluster import replica_cluster


@pytest.fixture
async def cluster(tmp_path, lab, postgres_url):
    """On a busy machine so short a lease may run out by itself, which no test may mind."""
    async with replica_cluster(tmp_path, lab, postgres_url, lease="3s") as cluster:
        yield cluster
    print((tmp_path / "said").read_text())
