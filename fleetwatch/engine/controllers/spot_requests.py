"""Find the untagged successors that persistent spot requests launch."""

from dataclasses import replace

from fleetwatch.clouds.protocol import CloudError
from fleetwatch.engine.controllers.base import Controller
from fleetwatch.engine.fleet_state import FleetUpdate
from fleetwatch.model.machine import Machine
from fleetwatch.policy import spot_requests


class SpotRequestController(Controller):
    """Each interval, reads the requests that have outlived an instance of the fleet."""

    @property
    def is_wanted(self) -> bool:
        return super().is_wanted and self.context.cloud.spot_request_source is not None

    async def run_once(self) -> None:
        source = self.context.cloud.spot_request_source
        assert source
        stored = self.fleet_state.fleet_record.spot_requests
        requests = spot_requests.to_follow(stored, self.fleet_state.unwatched)
        if not requests:
            return
        try:
            successors = await source.successors(requests)
        except CloudError:  # the listing makes the same reads, and reports their failure
            return
        kept, events = spot_requests.review(
            requests, successors, self._is_selected, self.fleet.name
        )
        await self.fleet_state.commit_update(
            lambda fleet_record, _: FleetUpdate(
                (), replace(fleet_record, spot_requests=kept), events
            )
        )

    def _is_selected(self, machine: Machine) -> bool:
        situation = replace(self.fleet_state.fleet_situation(), machine=machine)
        return self.fleet.selects(machine) or bool(situation.overlapping_fleets)
