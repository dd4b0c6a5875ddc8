import pytest

from fleetwatch.util.anonymizer import Anonymizer


@pytest.mark.parametrize(
    ("text", "private"),
    [
        ("The client 'Build Robot' may not", "Build Robot"),
        ("User: arn:aws:sts::123456789012:assumed-role/ops/ann is not", "ops/ann"),
        ("in account 123456789012.", "123456789012"),
        ("volume vol-0abc1234def567890 failed", "0abc1234"),
        ("scope /subscriptions/s1/resourceGroups/Secret-RG/providers/A.B/c/d.", "Secret-RG"),
        ("on ip-10-1-2-3.ec2.internal", "10-1-2-3"),
        ("from 2001:db8::7 and 00:0d:3a:12:34:56", "3a:12"),
        ("from 2001:db8::7", "db8"),
        ("space filer.corp.example:/exports/ann 1 2", "corp"),
        ("space tmpfs 1 2 3% /home/ann", "ann"),
        ("<process_name>python train_gpt.py</process_name>", "train_gpt"),
        ("dial 2001:db8::7: refused", "db8"),
        ("peer=addr:2001:db8:1:2:3:4:5:6 left", "db8"),
        ("on acme-prod-worker0001 at noon", "acme"),
        ("GPU-NODE-7_disk is full", "NODE-7"),
    ],
)
def test_what_is_private_in_free_text_is_replaced(text, private):
    assert private not in Anonymizer((), ["gpu-node-7", "acme-prod-worker0001"]).text(text)


def test_times_versions_and_slots_are_kept():
    text = "at 14:28:02 driver 550.144.03 on 00000000:00:1E.0 says N/A"
    assert Anonymizer((), []).text(text) == text


def test_text_under_an_unknown_key_is_replaced_there_and_wherever_it_is_quoted():
    body = {
        "code": "Bad",
        "new": "Nightjar",
        "message": "no nightjar",
        "n": 2,
        "tags": {"code": "x"},
    }
    anonymizer = Anonymizer({"code"}, [])
    anonymizer.learn(body)
    assert anonymizer.data(body) == {
        "code": "Bad",
        "new": "{text-1}",
        "message": "no {text-1}",
        "n": 2,
        "tags": {"{text-2}": "{text-3}"},
    }
