from fleetwatch.config.fleets.static import StaticFleet

__all__ = ["StaticFleet"]
