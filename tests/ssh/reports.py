from pathlib import Path


def codes(report):
    return [symptom.code for symptom in report.symptoms]


def worked(report):
    return report.symptoms == () and report.boot_id is not None


def public(key):
    return " ".join(Path(f"{key}.pub").read_text().split()[:2])


def message(report):
    [symptom] = report.symptoms
    return symptom.message
