"""The states that instances have been in, for listings that lag."""

from copy import copy

from fleetwatch.lab.vm import Vm


class History:
    def __init__(self) -> None:
        self._states: dict[Vm, list[Vm]] = {}

    def begin(self, vm: Vm) -> None:
        """It has just been launched, and has no earlier state."""
        self._states[vm] = [copy(vm)]

    def note(self, vm: Vm) -> None:
        """Call it at least once in each state. The state carries its own time."""
        states = self._states.setdefault(vm, [])
        if not states or states[-1].changed_at != vm.changed_at:
            states.append(copy(vm))

    def as_of(self, vm: Vm, at: float) -> Vm | None:
        """None if it had not been launched by then."""
        states = (vm, *reversed(self._states.get(vm, ())))
        return next((state for state in states if state.changed_at <= at), None)
