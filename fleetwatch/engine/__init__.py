"""The tasks that watch and repair fleets. They hold no rules: every decision is made in `policy`.

An `Engine` lists each cloud account, and its `LeaseManager` runs a `FleetController` for each fleet
whose lease it holds. A `FleetController` has a `MachineReconciler` for each machine, and background
`controllers`. All of these write through the fleet's one `FleetState`. To follow a repair, begin in
`reconciler`.
"""
