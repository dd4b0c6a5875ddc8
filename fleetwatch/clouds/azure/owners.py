"""The controllers that own a VM, by the tags that each puts on it or on its scale set."""

from collections.abc import Mapping

# A tag that anyone might set, such as `ClusterName` or `Vendor`, never counts alone.
# A key that ends in "*" is a prefix, and a value of None is any. The first match decides.
_SIGNS: tuple[tuple[str, Mapping[str, str | None]], ...] = (
    ("Karpenter", {"karpenter.sh_nodepool": None}),
    ("Karpenter", {"karpenter.azure.com_cluster": None}),
    ("Azure Kubernetes Service", {"aks-managed-*": None}),
    ("Azure Kubernetes Service", {"compute.aks.billing": None}),
    ("Azure Kubernetes Service", {"orchestrator": None, "poolname": None}),
    ("Cluster API", {"sigs.k8s.io_cluster-api-provider-azure_cluster_*": "owned"}),
    ("Cluster Autoscaler", {"cluster-autoscaler-enabled": "true"}),
    ("Azure Batch", {"batchaccountname": None, "poolname": None}),
    ("Azure CycleCloud", {"cyclecloudcluster": None}),
    ("Azure CycleCloud", {"cycleowner": None}),
    ("Databricks", {"vendor": "databricks", "clusterid": None}),
    ("Databricks", {"databricksinstancepoolid": None}),
    ("SkyPilot", {"skypilot-cluster-name": None}),  # which sets Ray's tags too
    ("Ray", {"ray-cluster-name": None}),
)


def owner_of(tags: Mapping[str, str]) -> str:
    """Empty if there is none."""
    if not tags:
        return ""
    lower = {key.lower(): str(value).lower() for key, value in tags.items()}
    for owner, sign in _SIGNS:
        if all(_has(lower, key, value) for key, value in sign.items()):
            return owner
    return ""


def _has(tags: Mapping[str, str], wanted: str, value: str | None) -> bool:
    if wanted.endswith("*"):
        return any(key.startswith(wanted[:-1]) and value in (None, tags[key]) for key in tags)
    return wanted in tags and value in (None, tags[wanted])
