import time

import pytest

from fleetwatch.util.redaction import known_secrets, redact, redact_with, remember_secrets


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("'https://h:8/a/b?c=d' failed", "'https://h:8/***' failed"),
        ("https://h?c=d", "https://h?***"),
        ("https://aka.ms/quota?sig=abc", "https://aka.ms/quota?***"),
        ("https://aka.ms.example/hook", "https://aka.ms.example/***"),
        ("at https://ada:p@ss@proxy:8080/x", "at https://***@proxy:8080/***"),
        ("redis://:p@ss@[::1]:6379", "redis://***@[::1]:6379"),
        ("redis://me:12/ss@host/0", "redis://***"),
        ("GET /vms?sig=abc&b=2 failed", "GET /vms?*** failed"),
        ("authorization: bearer abcdefgh1", "authorization: bearer ***"),
        ("Bearer%20cut", "Bearer%20***"),
        ("Authorization: Basic bWU6aHVzaA==", "Authorization: Basic ***"),
        ("Proxy-Authorization: Basic YWRhOnB3", "Proxy-Authorization: Basic ***"),
        ("Credential=key/2026/ec2, Signature=0a1b2c", "Credential=***, Signature=***"),
        ("{'X-Amz-Security-Token': 'Fw/oG+=='}", "{'X-Amz-Security-Token': ***}"),
        ("a=1&client_secret=cut-sh", "a=1&client_secret=***"),
        ("password: hush", "password: ***"),
        ("+ export HF_TOKEN='a b' X=1", "+ export HF_TOKEN=*** X=1"),
        ('{"password": "hush", "n": 1}', '{"password": ***, "n": 1}'),
        ("AccountName=a;AccountKey=hush==;b", "AccountName=a;AccountKey=***;b"),
        ("/open?api_key='a b' failed", "/open?*** failed"),
        ("AKIAIOSFODNN7EXAMPLE or eyJhbGciOiJub25l", "*** or ***"),
        ("a -----BEGIN RSA PRIVATE KEY-----\nMII\n-----END RSA PRIVATE KEY----- b", "a *** b"),
        ("a -----BEGIN PRIVATE KEY-----\nMII, cut short", "a ***"),
    ],
)
def test_a_secret_is_known_by_its_shape(text, shown):
    assert redact_with([], text) == shown


@pytest.mark.parametrize(
    "text",
    [
        "sudo: a password is required",
        "tokens=512 key=7",
        "surveyJob-01 wrote keyJSON",
        "no job-??.log; status=$?; exit",
        "Read more at https://aka.ms/allocation-guidance",
        "EnvironmentCredential: no Basic SKU? Retry.",
        'Could not connect to "https://ec2.example.com/"',
    ],
)
def test_other_text_is_kept(text):
    assert redact_with([], text) == text


@pytest.mark.parametrize(
    ("secrets", "text", "shown"),
    [
        (["hush-hush", "hush-hush-and-more"], "hush-hush-and-more hush-hush", "*** ***"),
        (["hush <&> hush"], "hush%20%3C%26%3E%20hush", "***"),
        (["hush <&> hush"], "hush+%3C%26%3E+hush", "***"),
        (["hush <&> hush"], "hush &lt;&amp;&gt; hush", "***"),
        (['hush "x" hush'], r"hush \"x\" hush", "***"),
        (["password"], "password=hush", "***=***"),
        (["test"], "a test", "a test"),
    ],
)
def test_a_known_secret_is_hidden_however_it_is_escaped(secrets, text, shown):
    assert redact_with(secrets, text) == shown


@pytest.mark.parametrize(
    "name", ["A_TOKEN", "AZURE_CLIENT_SECRET", "AWS_ACCESS_KEY_ID", "PGPASSWORD", "WANDB_API_KEY"]
)
def test_a_variable_named_like_a_secret_is_known(name, monkeypatch):
    monkeypatch.setenv(name, "hush-hush")
    assert redact("it is hush-hush") == "it is ***"


def test_another_variable_is_no_secret(monkeypatch):
    monkeypatch.setenv("KEYBOARD", "dvorak-left")
    assert "dvorak-left" not in known_secrets()


def test_a_remembered_secret_is_known():
    remember_secrets(None, "from-a-sign-in")
    assert redact("it is from-a-sign-in") == "it is ***"


@pytest.mark.parametrize(
    "piece",
    ["a", "?", "eyJ", "://", "://a:", "a@", 'token="', "Bearer ", "-----BEGIN ", "-----END A"],
)
@pytest.mark.parametrize("start", ["x://", "-----BEGIN PRIVATE KEY-----"])
def test_hostile_text_takes_linear_time(start, piece):
    text = start + piece * (200_000 // len(piece))

    began = time.process_time()
    redact_with(["a" * 8], text)

    assert time.process_time() - began < 2  # quadratic time would be minutes
