from fleetwatch.config.fleets.ec2 import Ec2Fleet

__all__ = ["Ec2Fleet"]
