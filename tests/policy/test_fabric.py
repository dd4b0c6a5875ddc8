import pytest

from fleetwatch.model.health import FabricManager, Gpu, ProbeResult
from fleetwatch.policy import fabric
from tests.guest.probes.guest import fleet

DEAD, STARTING = {"fabric_manager": FabricManager.DEAD}, {"fabric_manager": FabricManager.STARTING}
WAITING = Gpu(0, fabric_fault="In Progress")
DOWN, NOT_YET = ["gpu.fabric_down"], ["gpu.fabric_starting"]


@pytest.mark.parametrize(
    ("seen", "codes"),
    [
        ({}, []),
        (DEAD, DOWN),
        (DEAD | {"uptime": 400}, NOT_YET),
        (DEAD | {"uptime": 700, "gpus_age": 150}, NOT_YET),
        (DEAD | {"uptime": 1800, "provisioning": True}, NOT_YET),
        (DEAD | {"provisioning": True}, DOWN),
        (DEAD | {"gpus": None}, []),
        (DEAD | {"all_nvlinks_down": True}, DOWN),
        (STARTING, NOT_YET),
        (STARTING | {"gpus": (WAITING,)}, NOT_YET),
        ({"gpus": (WAITING, WAITING)}, DOWN),
        ({"gpus": (WAITING, WAITING), "uptime": 60}, NOT_YET),
        ({"gpus": (WAITING, WAITING), "uptime": None}, []),
        ({"gpus": (WAITING, Gpu(1))}, []),
        ({"gpus": (Gpu(0, fabric_fault="In Progress", busy=True),)}, []),
        ({"all_nvlinks_down": True}, ["nvlink.all_down"]),
        ({"all_nvlinks_down": True, "uptime": 60}, NOT_YET),
    ],
)
def test_what_the_fabric_shows(seen, codes):
    result = ProbeResult(**{"uptime": 7200, "gpus": (Gpu(0), Gpu(1))} | seen)
    assert [symptom.code for symptom in fabric.find_symptoms(result, fleet())] == codes


def test_the_users_boot_grace_is_taken_as_it_is():
    result = ProbeResult(uptime=100, gpus=(Gpu(0),), **DEAD)
    (symptom,) = fabric.find_symptoms(result, fleet(boot_grace="90s"))
    assert symptom.code == "gpu.fabric_down"
