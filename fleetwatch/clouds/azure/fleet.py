"""The config of a fleet of Azure VMs and scale set members, and which VMs it selects."""

from collections.abc import Hashable
from fnmatch import fnmatchcase
from typing import Annotated, Literal

from fleetwatch.config.settings import CloudFleet, Lags
from fleetwatch.config.values import BaseUrl, OneOrMore, Text, matching
from fleetwatch.model.machine import Action, Machine

Subscription = Annotated[
    Text, matching(r"[\w-]+", "is not a subscription id; `az account show --query id` prints it")
]
Tenant = Annotated[
    Text,
    matching(
        r"[A-Za-z0-9][A-Za-z0-9.-]*",
        "is not a tenant's id or domain; `az account show --query tenantId` prints the id",
    ),
]
ResourceGroup = Annotated[Text, matching(r"[\w.()-]+", "is not the name of a resource group")]

_SIZES_BY_GPUS = {
    2: r"standard_(nc12s_v3|nc48ads_a100_v4|nc80adis_h100_v5|nv72ads_a10_v5)",
    4: r"standard_(nc24r?s_v3|nc64as_t4_v3|nc96ads_a100_v4)",
    8: r"standard_nd(40rs_v2|96asr_v4|96amsr_a100_v4|96isr_h[12]00_v5)",
}


class AzureFleet(CloudFleet):
    """A [[fleet]] with cloud = "azure"."""

    selectors = ("resource_group", "names", "tags")
    sizes_by_gpus = _SIZES_BY_GPUS
    lags = Lags(
        audit_log=32 * 60,  # the Activity Log can be 30 minutes late, plus our time to read it
        audit_log_usually=20 * 60,
        between_reads=10,  # our half of the limit per VM: a burst of 18 reads, then one every 10 s
    )

    cloud: Literal["azure"]
    subscription: Subscription
    tenant: Tenant | None = None
    authority: BaseUrl | None = None
    resource_group: Annotated[tuple[ResourceGroup, ...], OneOrMore] = ()

    @property
    def account(self) -> Hashable:
        return (
            self.cloud,
            self.endpoint_url,
            self.ca_file,
            self.authority,
            self.tenant,
            self.subscription.lower(),
        )

    def selects(self, machine: Machine) -> bool:
        # Azure ignores case in names and tag keys, but not in tag values.
        groups = [group.lower() for group in self.resource_group]
        name = machine.name.lower()
        tags = {key.lower(): value for key, value in machine.tags.items()}
        return (
            machine.ref.lower().startswith(f"/subscriptions/{self.subscription.lower()}/")
            and (not groups or machine.scope in groups)
            and (not self.names or any(fnmatchcase(name, glob.lower()) for glob in self.names))
            and all(tags.get(key.lower()) == value for key, value in self.tags.items())
        )


def why_not_evict(machine: Machine) -> str:
    """Why a simulated eviction is refused, or "". `allow_replace` makes no difference."""
    if not machine.spot:
        return "it is not a spot VM; leave out --evict"
    if machine.owner:
        return machine.why_not
    if Action.STOP not in machine.can:
        return f"an eviction would delete it ({machine.why_not}); leave out --evict"
    return ""
