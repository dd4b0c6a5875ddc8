"""Which of a fleet's resource groups a listing may go on without."""

from collections.abc import Mapping, Sequence

from fleetwatch.clouds.azure.fleet import AzureFleet
from fleetwatch.clouds.protocol import CloudError
from fleetwatch.clouds.reporting import Notices
from fleetwatch.model.operation import Failure, Trouble


def groups_of(fleet: AzureFleet) -> Sequence[str | None]:
    """Where its lists are read. None is the whole subscription."""
    return list(dict.fromkeys(group.lower() for group in fleet.resource_group)) or [None]


class Groups:
    """Azure answers 404 for a deleted group, or 403 if our role on it went with it.

    A mistyped name and a missing role get the same answers, and those must fail the listing.
    """

    def __init__(self, notices: Notices) -> None:
        self.known: set[str | None] = set()  # to have been readable
        self.denied: set[str | None] = set()  # at their latest listing
        self._notices = notices

    def present(self, refusals: Mapping[str | None, Failure | None]) -> list[str | None]:
        """Those of one fleet that answered. Raises unless the rest can be done without."""
        present = [group for group, refusal in refusals.items() if refusal is None]
        self.known.update(present)
        self.denied.difference_update(present)
        missing = {group: refusal for group, refusal in refusals.items() if refusal}
        for group, refusal in missing.items():
            if refusal.kind is Trouble.DENIED:
                if not (present and group in self.known):
                    raise CloudError(refusal)
                self.denied.add(group)
            elif self.known.isdisjoint(refusals):
                raise CloudError(refusal)
        for group, refusal in missing.items():
            self._notices.warn(
                f"The resource group {group} is left out (if it was deleted, take it out of "
                "the fleet's resource_group)",
                refusal,
            )
        return present
