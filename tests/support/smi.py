"""nvidia-smi reports made to order, and the verdict that the real parser and rules give them."""

import io

from fleetwatch.guest import nvidia, saved
from fleetwatch.model.health import ProbeResult
from fleetwatch.model.machine import Machine, Power
from fleetwatch.model.machine_record import MachineRecord
from fleetwatch.policy.diagnose import diagnose, diagnose_alone
from fleetwatch.policy.situation import Situation
from tests.support.fake_world import fleet

RECORD = MachineRecord("tiles", Machine("id", "a", "static", "id", Power.RUNNING))


def card(
    volatile=0, lifetime=0, remapped=0, pending="No", extra="", uuid="GPU-1", bus="00000000:00:1E.0"
):
    return f"""<gpu id="{bus}"><uuid>{uuid}</uuid>
    <ecc_mode><current_ecc>Enabled</current_ecc></ecc_mode>
    <ecc_errors>
        <volatile><dram_uncorrectable>{volatile}</dram_uncorrectable></volatile>
        <aggregate><dram_uncorrectable>{lifetime}</dram_uncorrectable></aggregate>
    </ecc_errors>
    <remapped_rows>
        <remapped_row_unc>{remapped}</remapped_row_unc>
        <remapped_row_pending>{pending}</remapped_row_pending>
    </remapped_rows>{extra}</gpu>"""


def xml(*cards):
    return (
        '<?xml version="1.0" ?>\n<nvidia_smi_log>\n'
        f"<attached_gpus>{len(cards)}</attached_gpus>{''.join(cards)}\n</nvidia_smi_log>"
    )


def findings(output, status=0, record=RECORD, **keys):
    return diagnose(nvidia.read(output, status, ProbeResult()), record, Situation(fleet(**keys), 0))


def codes(*arguments, **keys):
    return [finding.code for finding in findings(*arguments, **keys)]


def inspected(content, columns=()):
    data = content.encode(errors="replace") if isinstance(content, str) else content
    return diagnose_alone(saved.read_saved_file(io.BytesIO(data), columns))


def text_card(bus="00000000:19:00.0", volatile=0, lifetime=0, remapped=0, extra=""):
    return f"""GPU {bus}
    Product Name                          : NVIDIA A10
    MIG Mode
        Current                           : Disabled
        Pending                           : Disabled
{extra}
    ECC Mode
        Current                           : Enabled
        Pending                           : Enabled
    ECC Errors
        Volatile
            DRAM Uncorrectable            : {volatile}
        Aggregate
            DRAM Uncorrectable            : {lifetime}
    Remapped Rows
        Uncorrectable Error               : {remapped}
        Pending                           : No
        Remapping Failure Occurred        : No
    Processes                             : None
"""


def text(*cards):
    return f"=====NVSMI LOG=====\n\nAttached GPUs    : {len(cards)}\n" + "\n".join(cards)
