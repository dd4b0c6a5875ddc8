"""nvidia-smi reports made to order, and the verdict that the real parser and rules give them."""

from fleetwatch.guest import smi
from fleetwatch.model.machine import Machine, Power
from fleetwatch.model.record import Record
from fleetwatch.model.report import Report
from fleetwatch.policy.diagnose import diagnose
from tests.support.virtual import fleet

RECORD = Record("tiles", Machine("id", "a", "static", "id", Power.RUNNING))


def card(volatile=0, lifetime=0, remapped=0, pending="No", extra=""):
    return f"""<gpu id="00000000:00:1E.0"><uuid>GPU-1</uuid>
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
    return diagnose(smi.parse(f"exit {status}\n{output}", Report()), record, fleet(**keys))


def codes(*arguments, **keys):
    return [finding.code for finding in findings(*arguments, **keys)]
