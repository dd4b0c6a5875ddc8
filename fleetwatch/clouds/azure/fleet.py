from fleetwatch.config.fleets.azure import AzureFleet

__all__ = ["AzureFleet"]
