from fleetwatch.config.fleets.batch import JOBS_TAG, BatchFleet, matches

__all__ = ["JOBS_TAG", "BatchFleet", "matches"]
