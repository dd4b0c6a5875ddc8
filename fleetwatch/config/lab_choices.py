"""The choices for `lab` and `demo`. They are here so that --help need not import the lab."""

from enum import StrEnum


class LabClouds(StrEnum):
    """Which of the lab's clouds have machines."""

    AZURE = "azure"
    EC2 = "ec2"
    BOTH = "both"


class DemoCloud(StrEnum):
    """The cloud that a demo pretends to be."""

    AZURE = "azure"
    EC2 = "ec2"


class Scenario(StrEnum):
    """The demos."""

    NIGHT = "night"
    LOST_HEAD = "lost-head"
    LOST_NODE = "lost-node"
    STRAGGLER = "straggler"
    BATCH = "batch"


DEFAULT_LAB_CLOUDS = LabClouds.AZURE
DEFAULT_DEMO_CLOUD = DemoCloud.AZURE
