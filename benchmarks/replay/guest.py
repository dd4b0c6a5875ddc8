"""A guest that shows a trace's faults as text, which the real parsers then read."""

import asyncio
import re
import zlib
from dataclasses import replace

from benchmarks.replay.causes import signs_of
from fleetwatch.guest import nvidia
from fleetwatch.guest.logs import kernel_log
from fleetwatch.model.health import ProbeResult, TripwireEnd
from tests.support import smi
from tests.support.simulated_guest import HUNG_DRIVER, SimulatedGuest

_IN_USE = (
    "<utilization><gpu_util>90 %</gpu_util></utilization>"
    "<processes><process_info><type>C</type></process_info></processes>"
)


class TraceGuest(SimulatedGuest):
    """One boot. Its worker always holds the cards, so fleetwatch never finds it idle."""

    def __init__(self, *arguments, **keywords):
        super().__init__(*arguments, **keywords)
        self._shown = []  # (a fault's signs, its card's index)
        self._report = None
        self._has_ended = asyncio.Event()
        self._on_trip = None

    def show(self, fault):
        """The trace does not say which card, so the fault's time picks one."""
        signs, card = signs_of(fault), zlib.crc32(repr(fault.at).encode()) % self.vm.size.gpus
        self._shown.append((signs, card))
        self._report = None
        self.is_cut_off |= signs.is_silent
        if signs.smi_hangs:
            self.faults.append(HUNG_DRIVER)
        lines = [line.format(bus=_bus(card)) for line in signs.kernel]
        self.log += kernel_log.kernel_symptoms(lines)
        if self._on_trip and any(re.search(kernel_log.URGENT_PREFILTER, line) for line in lines):
            self._on_trip()

    def close(self):
        super().close()
        self._has_ended.set()

    async def follow(self, on_trip, on_armed):
        """The tripwire."""
        self._on_trip = on_trip
        on_armed()
        await self._has_ended.wait()
        return TripwireEnd.DROPPED

    async def probe(self, bookmarks, fleet, *, had_gpus):
        result = await super().probe(bookmarks, fleet, had_gpus=had_gpus)
        symptoms = [symptom for signs, _ in self._shown for symptom in signs.symptoms]
        if result.gpus == ():
            symptoms += self.smi_report().symptoms
        self.probed_states.clear()
        return replace(
            result,
            gpus=result.gpus or None,
            cuda_in_use=True,
            symptoms=(*result.symptoms, *symptoms),
        )

    def smi_report(self):
        self._report = self._report or nvidia.read(*self._run_smi(), ProbeResult())
        return self._report

    def _cards(self):
        return self.smi_report().gpus or ()

    def _run_smi(self):
        """Its output and exit status."""
        for signs, card in self._shown:
            if signs.smi_error:
                return signs.smi_error[0].format(bus=_bus(card)), signs.smi_error[1]
        return smi.xml(*filter(None, map(self._card_xml, range(self.vm.size.gpus)))), 0

    def _card_xml(self, index):
        faults = [signs for signs, card in self._shown if card == index]
        if any(signs.is_card_missing for signs in faults):
            return None
        errors, vm = sum(signs.ecc_errors for signs in faults), self.vm
        extra = _IN_USE + "".join(signs.card for signs in faults)
        uuid = f"GPU-{vm.name}-{vm.hosts}-{index}"
        return smi.card(errors, errors, extra=extra, uuid=uuid, bus=f"0000{_bus(index)}.0")


def _bus(card):
    return f"0000:{0x10 + card:02x}:00"
