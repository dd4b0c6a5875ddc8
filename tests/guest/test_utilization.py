import io
import re

import pytest

from fleetwatch.guest import saved


def uses(text):
    return [gpu.utilization for gpu in saved.read_saved_file(io.BytesIO(text.encode())).gpus]


@pytest.mark.parametrize("name", ["smi-xml/t4-595-one-corrected.xml", "smi-text/h100-590.txt"])
def test_a_saved_report_gives_it(captures, name):
    text = (captures / "gpu" / name).read_text()
    busy = re.sub(r"(<gpu_util>|Utilization\s+GPU +: )\d+", r"\g<1>61", text)
    assert set(uses(busy)) == {61}


def test_a_card_that_does_not_say_is_not_idle(captures):
    assert set(uses((captures / "gpu/smi-xml/a100-40gb-mig-510.xml").read_text())) == {None}


def test_a_csv_gives_it_with_or_without_its_unit():
    rows = ["index, utilization.gpu [%]", "0, 97 %", "1, 4", "2, [N/A]", "3, 250 %"]
    assert uses("\n".join(rows) + "\n") == [97, 4, None, None]
