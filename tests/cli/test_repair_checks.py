"""A check after a repair, and the report of that repair, by real processes over real SSH."""


async def test_a_moved_machine_passes_its_check_before_ready_and_its_card_is_reported(
    lab, fleetwatch
):
    vm = await lab.add("a", "ec2", bad=True)
    serial = vm.host.cards[0].serial
    check = '[[fleet.check]]\nname = "diag"\nevery = "repair"\ntimeout = "20m"\n'
    check += 'command = "sleep 2; echo checked >>steps"\n'
    fleetwatch.configure(lab.config(ready="echo ready >>steps") + check)
    assert (await fleetwatch("sweep")).code == 0
    assert (lab.sysroot("a") / "home/steps").read_text().split() == ["checked", "ready"]
    report = (await fleetwatch("report")).out
    assert f"Instance id: {vm.id}\n" in report
    assert f"GPU serial number: {serial}\n" in report
