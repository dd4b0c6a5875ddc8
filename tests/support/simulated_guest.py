"""One boot of a simulated machine: its faults, its worker, and what a probe finds there."""

import asyncio
import math
from collections import Counter
from dataclasses import dataclass, field, replace

from fleetwatch.model.health import EccCounts, Gpu, ProbeResult, Symptom
from tests.support.fake_world import HOUR, MINUTE, now

BUS_ID = "0000:10:00"  # of the first card, which has all the faults
FAILS_AFTER = 18  # seconds, for a job on a card that spoils work
_SMI_TIMEOUT = 20  # seconds for which one probe waits for nvidia-smi
_SMI_HUNG, _SMI_FRESH = 5 * MINUTE, 3 * MINUTE
_ECC_LINE = "RuntimeError: CUDA error: uncorrectable ECC error encountered"


@dataclass(frozen=True, eq=False)
class Fault:
    """Something wrong with a card, a driver or a host."""

    name: str
    survivable: bool  # by a running job
    card: dict = field(default_factory=dict)  # what nvidia-smi shows of it
    xids: tuple = ()  # logged once, when it appears
    on_host: bool = False  # a reboot leaves it as it is
    after_reboot: "Fault | None" = None
    fails_jobs: bool = False
    needs_repair: bool = True

    @property
    def needs_a_move(self):
        return self.on_host or self.after_reboot is not None or 79 in self.xids


_ONE, _OLD_COUNTS = EccCounts(1), {"lifetime": EccCounts(28)}
OLD_ERRORS = Fault("28 old errors", True, _OLD_COUNTS, on_host=True)
OLD_SRAM_ERROR = Fault("old SRAM errors", True, {"lifetime": EccCounts(0, 5)}, on_host=True)
FAILING = Fault("28 old errors, and fails jobs", False, _OLD_COUNTS, on_host=True, fails_jobs=True)
PENDING_REMAP = Fault("a pending remap", True, {"repair_pending": True})
REMAPPED = Fault(
    "a remapped row", True, {"lifetime": _ONE, "repaired": 1}, on_host=True, needs_repair=False
)
CONTAINED = Fault(
    "a contained error",
    True,
    {"volatile": _ONE, "lifetime": _ONE, "repair_pending": True},
    xids=(94,),
    after_reboot=REMAPPED,
)
UNCONTAINED = Fault(
    "an uncontained error",
    False,
    {"volatile": EccCounts(2), **_OLD_COUNTS},
    xids=(48, 95),
    after_reboot=FAILING,
    fails_jobs=True,
)
OFF_THE_BUS = Fault("a card off the bus", False, {"lost": True}, xids=(79,))
FIRMWARE_TIMEOUT = Fault("a firmware time-out", False, xids=(119,))
OLD_XID = Fault("an Xid 119 that work has outlived", True, xids=(119,), needs_repair=False)
CLEARED_XID = replace(OLD_XID, name="an Xid 119 that the driver has cleared")
DRIVER_MISMATCH = Fault("a driver mismatch", True)
HUNG_DRIVER = Fault("a hung driver", False)
FAILED_HOST = Fault("a host that fails EC2's check", True, on_host=True)


@dataclass(frozen=True)
class Job:
    began: float
    use: int  # percent of the card
    fails: bool = False


@dataclass(frozen=True)
class Workload:
    """The jobs that one machine is given. No other machine draws from its `random`."""

    random: object
    shortest: float = 3 * MINUTE
    longest: float = 48 * HOUR
    longest_gap: float = 15 * MINUTE
    light_share: float = 0.05  # of jobs that hold the card open and hardly use it

    def length(self):
        return self.shortest * (self.longest / self.shortest) ** self.random.random()

    def gap(self):
        return self.longest_gap * self.random.random() ** 3

    def use(self):
        return 2 if self.random.random() < self.light_share else self.random.randint(40, 100)


@dataclass(frozen=True)
class ProbedState:
    """What was true at a probe that the guest answered."""

    at: float
    job: Job | None
    use: int | None  # as reported
    is_whole: bool  # nvidia-smi had an answer, even if that was an error
    faults: tuple


@dataclass(frozen=True)
class _SmiRun:
    began: float
    ends: float
    cards: tuple | None  # as they were when it began


class SimulatedGuest:
    """One boot. Once opened, it runs jobs one after another until it is closed."""

    def __init__(self, vm, began, faults, *, is_dead=False):
        self.vm, self.began, self.up_at = vm, began, began + vm.boot_takes
        self.id = f"boot-{vm.boots}"
        self.faults = list(faults)
        self.is_dead = is_dead  # it never finishes booting
        self.is_cut_off = False  # it works, but offers no SSH for now
        self.takes_work = False
        self.job = None
        self.probed_states = []
        self.log = []  # a symptom for each line, the kernel's or a job's
        self._timer = None
        self._smi_run = self._smi_saved = None

    @property
    def is_up(self):
        return now() >= self.up_at and not self.is_dead

    @property
    def answers(self):
        return self.is_up and self.vm.kind.offers_ssh and not self.is_cut_off

    @property
    def is_sound(self):
        """Whether a job can come to a good end here."""
        return all(fault.survivable for fault in self.faults)

    @property
    def has_shared_line(self):
        return any(line.evidence.get("local") is False for line in self.log)

    def open(self):
        if not self.takes_work:
            self.takes_work = True
            self.vm.on_open(self.vm)
            self._next_job()

    def open_when_up(self):
        if not self.is_dead:
            self._after(self.up_at - now(), self.open)

    def close(self):
        self.takes_work, self.job = False, None
        if self._timer:
            self._timer.cancel()

    def end_job_and_take_another(self):
        if self.takes_work:
            self._next_job()

    def inject_fault(self, fault):
        self.faults.append(fault)
        for xid in fault.xids:
            evidence = {"line": f"NVRM: Xid (PCI:{BUS_ID}): {xid}", "bus_id": BUS_ID}
            self.log.append(Symptom(f"xid.{xid}", f"the kernel logged Xid {xid}", evidence))
        if not fault.survivable:
            self.end_job_and_take_another()

    def write(self, line=_ECC_LINE, *, file="/var/log/worker.log", local=True, relayed=False):
        """A line about an ECC error comes into a job's log."""
        evidence = {"line": line, "file": file, "local": local, "relayed": relayed}
        message = "a job logged that CUDA met an uncorrectable ECC error"
        self.log.append(Symptom("job.ecc", message, evidence))

    def finish_job_within(self, seconds):
        if self.job and not self.job.fails:
            self._after(seconds, self._end_job)

    def _after(self, seconds, step):
        if self._timer:
            self._timer.cancel()
        self._timer = asyncio.get_running_loop().call_later(seconds, step)

    def _next_job(self):
        workload, self.job = None if self.vm.cordoned else self.vm.workload, None
        if workload and any(fault.fails_jobs for fault in self.faults):
            self.job = Job(now(), 0, fails=True)
            self._after(FAILS_AFTER, self._fail_job)
        elif workload and self.is_sound:
            self.job = Job(now(), workload.use())
            self._after(workload.length(), self._end_job)
        elif self._timer:
            self._timer.cancel()
        if self.job:
            self.vm.jobs.append(self.job)

    def _end_job(self):
        self.job = None
        self._after(self.vm.workload.gap() if self.vm.workload else 0, self._next_job)

    def _fail_job(self):
        self.write(f"{now():.0f} {_ECC_LINE}")
        self._next_job()

    async def probe(self, bookmarks, fleet, *, had_gpus):
        """`had_gpus`: the last probe by this process read them, so this one waits longer."""
        has_new_lines = self._lines_after(bookmarks, fleet)
        run = await self._ask_smi(waits_longer=had_gpus and not has_new_lines)
        is_whole, symptoms = now() >= run.ends, []
        cards = run.cards if is_whole else None
        if not is_whole:
            evidence = {"running_s": now() - run.began}
            symptoms.append(Symptom("smi.timeout", "nvidia-smi has yet to finish", evidence))
            if now() >= run.began + _SMI_HUNG:
                symptoms.append(Symptom("smi.hung", "nvidia-smi has hung", evidence))
        elif cards is None:
            symptoms.append(Symptom("driver.mismatch", "the driver and its libraries differ"))
        use = cards[0].utilization if cards else None
        self.probed_states.append(ProbedState(now(), self.job, use, is_whole, tuple(self.faults)))
        logged = self._lines_after(bookmarks, fleet)
        is_recovered = bool(logged) and self.faults == [CLEARED_XID]
        if is_recovered:  # its parser withdraws the line
            logged = tuple(symptom for symptom in logged if symptom.code != "xid.119")
        return ProbeResult(
            boot_id=self.id,
            uptime=now() - self.began,
            gpus=cards,
            gpus_age=int(now() - run.ends) if cards else 0,
            cuda_in_use=self.job is not None,
            symptoms=tuple(symptoms),
            logged=logged,
            recovered=(BUS_ID,) if is_recovered else (),
            bookmarks={"log": f"{self.id}/{len(self.log)}"} if self.log else {},
        )

    async def _ask_smi(self, waits_longer):
        """Returns the run to report. A slow one goes on in the background, and is saved."""
        usual = self.vm.smi_takes
        if self._smi_run and now() >= self._smi_run.ends:
            self._smi_saved, self._smi_run = self._smi_run, None
        if not self._smi_run:
            takes = math.inf if HUNG_DRIVER in self.faults else usual
            self._smi_run = _SmiRun(now(), now() + takes, self._cards())
        run, saved = self._smi_run, self._smi_saved
        is_slow = usual > _SMI_TIMEOUT
        if is_slow and saved and now() < saved.ends + _SMI_FRESH:
            await asyncio.sleep(2)
            return saved
        gives_up_at = now() + _SMI_TIMEOUT
        if is_slow and waits_longer:
            gives_up_at = max(gives_up_at, run.began + 2 * usual)
        await asyncio.sleep(min(run.ends, gives_up_at) - now() + 0.01)
        return run

    def _cards(self):
        if DRIVER_MISMATCH in self.faults:
            return None
        vm, job = self.vm, self.job
        cards = [
            Gpu(
                index=index,
                name="A10",
                uuid=f"GPU-{vm.machine.name}-{vm.hosts}-{index}",
                bus_id=f"00000000:{0x10 + index:02x}:00.0",
                ecc_enabled=True,
                volatile=EccCounts(0),
                lifetime=EccCounts(0),
                busy=job is not None,
                utilization=job.use if job else 0,
            )
            for index in range(vm.size.gpus)
        ]
        for fault in self.faults:
            cards[0] = replace(cards[0], **fault.card)
        return tuple(cards)

    def _lines_after(self, bookmarks, fleet):
        """One symptom for all the lines of a kind: the first of them, with their count."""
        boot, _, read = bookmarks.get("log", "").partition("/")
        firsts, counts = {}, Counter()
        for line in self.log[int(read) if boot == self.id else 0 :]:
            if fleet.logs or not line.code.startswith("job."):
                kind = line.code, line.evidence.get("file"), line.evidence.get("relayed")
                firsts.setdefault(kind, line)
                counts[kind] += 1
        return tuple(
            replace(line, evidence={**line.evidence, "count": counts[kind]})
            for kind, line in firsts.items()
        )
