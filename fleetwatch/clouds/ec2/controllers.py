"""Controllers that own their instances, and the tags that they put on them.

Each would take a stop or a reboot of ours for a failure, and may terminate the instance.
"""

from collections.abc import Mapping
from dataclasses import dataclass

Tags = Mapping[str, str]

_ANY = "*"
# Wherever one of these has another value, the instance may be its cluster's head.
_WORKER_ROLES = {
    "parallelcluster:node-type": "Compute",
    "aws-parallelcluster-node-type": "Compute",
    "sigs.k8s.io/cluster-api-provider-aws/role": "node",
    "ray-node-type": "worker",
    "aws:elasticmapreduce:instance-group-role": "TASK",
}
_HEAD_KEYS = ("k8s.io/role/master", "k8s.io/role/control-plane")


@dataclass(frozen=True, slots=True)
class Controller:
    name: str
    keys: tuple[str, ...]  # of the tags that show it, any one being enough
    value: str = _ANY
    # Tags of the instances that it is documented to make up for, once they are terminated.
    replaces: tuple[str, ...] = ()

    def owns(self, tags: Tags) -> bool:
        return any(key in tags and self.value in (_ANY, tags[key]) for key in self.keys)

    def replaces_terminated(self, tags: Tags) -> bool:
        return any(key in tags for key in self.replaces)


# Not karpenter.sh/discovery, which people put on all of a cluster's resources.
_KARPENTER = ("karpenter.sh/nodepool", "karpenter.sh/nodeclaim", "karpenter.sh/provisioner-name")
_PARALLELCLUSTER = ("parallelcluster:node-type", "aws-parallelcluster-node-type")

# One that is built on another comes before it.
_CONTROLLERS = (
    Controller("Karpenter", _KARPENTER, replaces=_KARPENTER),
    Controller(
        "ParallelCluster",
        (*_PARALLELCLUSTER, "parallelcluster:cluster-name"),
        replaces=_PARALLELCLUSTER,
    ),
    Controller("AWS PCS", ("aws:pcs:cluster-id", "aws:pcs:compute-node-group-id")),
    Controller("AWS Batch", ("AWSBatchServiceTag",)),
    Controller(
        "EMR", ("aws:elasticmapreduce:job-flow-id", "aws:elasticmapreduce:instance-group-role")
    ),
    Controller("Databricks", ("Vendor",), "Databricks"),
    Controller("SkyPilot", ("skypilot-cluster-name", "skypilot-head-node")),
    Controller("Ray", ("ray-cluster-name", "ray-node-type")),
    Controller("Cluster API", ("sigs.k8s.io/cluster-api-provider-aws/role",)),
    Controller("EKS", ("eks:nodegroup-name",)),
    Controller("kOps", ("kops.k8s.io/instancegroup",)),
    Controller("Cluster Autoscaler", ("k8s.io/cluster-autoscaler/enabled",)),
    Controller("ECS", ("AmazonECSManaged",)),
    Controller("Elastic Beanstalk", ("elasticbeanstalk:environment-id",)),
    Controller("Spot Elastigroup", ("spotinst:aws:ec2:group:id",)),
)


def controller_of(tags: Tags) -> Controller | None:
    return next((controller for controller in _CONTROLLERS if controller.owns(tags)), None)


def may_be_head(tags: Tags) -> bool:
    has_other_role = any(tags.get(key, role) != role for key, role in _WORKER_ROLES.items())
    return has_other_role or any(key in tags for key in _HEAD_KEYS)
