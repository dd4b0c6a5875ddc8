"""What a Batch fleet knows of its nodes."""

import pytest

from fleetwatch.clouds.batch.fleet import BatchFleet


@pytest.mark.parametrize(
    ("size", "gpus"),
    [
        ("standard_nc24s_v3", 4),
        ("STANDARD_ND96ASR_V4", 8),
        ("Standard_NV72ads_A10_v5", 2),
        ("standard_nc6s_v3", None),
        ("", None),
    ],
)
def test_a_node_has_the_gpus_of_its_azure_size(size, gpus):
    fleet = BatchFleet(name="f", cloud="azure-batch", account_url="https://127.0.0.1:1", all=True)
    assert fleet.gpus_of(size) == gpus
