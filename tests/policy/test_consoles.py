"""What is kept of a serial console."""

from fleetwatch.policy import consoles
from tests.policy.builders import cases

KEY = "-----BEGIN OPENSSH PRIVATE KEY-----\n" + "b3BlbnNzaC1rZXk\n" * 500


@cases(
    "output, kept",
    {
        "nothing": ("", ""),
        "colours, blank lines and padding": (
            "[\x1b[0;31mFAILED\x1b[0m]\r\n\r\nx\0\0",
            "[FAILED]\nx",
        ),
        "other control characters": ("a\x1b]0;b\x07\u202ec", "a?]0;b??c"),
        "a secret that we know": ("echo our-own-secret", "echo ***"),
        "cloud-init's passwords": ("passwords\r\nubuntu:Xk3pQ9\r\n", "passwords\nubuntu:***"),
        "a key that begins before the part that is kept": (KEY, "***"),
        "a long line": ("x" * 5000, "x" * 197 + "..."),
        "only the end": ("early\n" + "123456789\n" * 10**5, "\n".join(["123456789"] * 200)),
    },
)
def test_what_is_kept(output, kept):
    assert consoles.end_of(output, ["our-own-secret"]) == kept
