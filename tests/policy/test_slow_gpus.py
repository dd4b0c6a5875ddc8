from dataclasses import replace

from fleetwatch.policy import slow_gpus
from tests.policy.builders import MINUTE, NOW, a_gpu, a_machine, a_probe_result, a_record, cases

FAST = a_gpu(busy=True, utilization=95, clock=2000)
SLOW = replace(FAST, clock=1000)
HOT = replace(FAST, clock=1700, slowdowns=("hardware thermal slowdown",))
PAUSED = replace(FAST, utilization=0, clock=300)
IDLE = replace(PAUSED, busy=False)


def warnings_after(readings, peers):
    """One card gives these readings, five minutes apart. Each peer is on a machine of its own."""
    record = a_record()
    others = [a_record(machine=a_machine(f"peer{number}")) for number in range(len(peers))]
    for step, gpu in enumerate(readings):
        clocks = {
            owner.machine.id: slow_gpus.read_clocks(
                a_probe_result(gpus=(card,)), NOW + step * 5 * MINUTE
            )
            for owner, card in zip([record, *others], [gpu, *peers], strict=True)
        }
        for change in slow_gpus.compare([record, *others], clocks):
            if change.record.machine == record.machine:
                record = change.record
    return [card.symptom for card in record.slow_cards if card.symptom]


@cases(
    ("readings", "peers", "warns"),
    {
        "far behind for ten minutes": ([SLOW] * 3, [FAST] * 2, True),
        "not yet for ten minutes": ([SLOW] * 2, [FAST] * 2, False),
        "one good reading starts the time again": ([SLOW, FAST, SLOW, SLOW], [FAST] * 2, False),
        "a little behind, and throttled": ([HOT] * 3, [FAST] * 2, True),
        "as far behind, with no reason": ([replace(HOT, slowdowns=())] * 3, [FAST] * 2, False),
        "an idle card has a low clock": ([IDLE] * 3, [FAST] * 2, False),
        "so has one that waits for data": ([PAUSED] * 3, [FAST] * 2, False),
        "a pause does not end the warning": ([SLOW] * 3 + [PAUSED], [FAST] * 2, True),
        "the end of its work does": ([SLOW] * 3 + [IDLE], [FAST] * 2, False),
        "so does catching up": ([SLOW] * 3 + [FAST], [FAST] * 2, False),
        "but not just passing the line": (
            [SLOW] * 3 + [replace(FAST, clock=1420)],
            [FAST] * 2,
            True,
        ),
        "all are equally slow": ([SLOW] * 3, [SLOW] * 2, False),
        "one peer is too few": ([SLOW] * 3, [FAST], False),
        "idle peers say nothing": ([SLOW] * 3, [FAST, IDLE, IDLE], False),
        "nor does another model": ([SLOW] * 3, [replace(FAST, name="H100")] * 2, False),
        "it shows no clock": ([replace(FAST, clock=None)] * 3, [FAST] * 2, False),
    },
)
def test_which_cards_are_slow(readings, peers, warns):
    assert bool(warnings_after(readings, peers)) == warns


def test_the_warning_gives_both_clocks_and_the_reason():
    (symptom,) = warnings_after([HOT] * 3, [FAST] * 2)
    assert symptom.message.endswith(
        "1700 MHz (hardware thermal slowdown), where others of its model run at 2000 MHz"
    )
