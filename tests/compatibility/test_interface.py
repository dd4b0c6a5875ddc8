"""What a release let people type and import is still there. More may be added."""

from tests.compatibility import interface


def lost(release, kind, today):
    lines = (release / "interface.txt").read_text().splitlines()
    released = [line for line in lines if line.startswith(f"{kind} ")]
    assert released
    return [line for line in released if line not in today]


def test_no_command_or_flag_is_lost(release):
    assert lost(release, "command", interface.commands()) == []


def test_no_config_key_or_choice_is_lost(release):
    assert lost(release, "config", interface.config_keys()) == []


async def test_no_control_of_the_lab_is_lost(release, lab):
    assert lost(release, "lab", await interface.lab_controls(lab)) == []
