import pytest

from fleetwatch.guest import hooks


@pytest.mark.parametrize(
    ("hook", "calls", "has_others"),
    [
        ("systemctl --user stop w; cat /etc/sudoers", [], False),
        ("sudo -n a 'b c' && /usr/bin/sudo d", ["a 'b c'", "d"], False),
        ("if sudo -n a >/dev/null 2>&1; then\n sudo -nu app -- b | c\nfi", ["a", "app: b"], False),
        ('sudo -n a "$X"', [], True),
        ("sudo -n a $(b)", [], True),
        ("sudo -n -i a", [], True),
        ("bash -c 'sudo -n a'; sudo b", ["b"], True),
        ("sudo a 'unclosed", [], True),
    ],
)
def test_the_calls_in_a_hook(hook, calls, has_others):
    found, others = hooks.sudo_calls_in(hook)
    assert [f"{call.user}: {call}" if call.user else str(call) for call in found] == calls
    assert others == has_others


@pytest.mark.parametrize(
    ("answer", "rules", "verdict"),
    [
        ("/bin/a", ["(ALL : ALL) ALL", "(ALL) NOPASSWD: ALL"], True),
        ("/bin/a", ["(root) NOPASSWD: /bin/*"], True),
        ("/bin/a", ["(ALL : ALL) ALL", "(root) NOPASSWD: /bin/b, /bin/a"], True),
        ("/bin/a", ["(ALL) NOPASSWD: ALL", "(ALL : ALL) ALL"], None),
        ("/bin/a", ["(ALL : ALL) ALL", "(root) NOPASSWD: /bin/b"], None),
        ("/bin/a", ["(ALL : ALL) ALL", "(app) NOPASSWD: ALL"], None),
        ("/bin/a", ["(ALL) NOPASSWD: /bin/b, PASSWD: /bin/a"], None),
        ("/bin/a", [], None),
        ("Sudoers entry: /etc/sudoers\n    Options: !authenticate\n    Matched: /bin/a", [], True),
        ("Sudoers entry: /etc/sudoers\n    Commands:\n\tALL\n    Matched: /bin/a", [], False),
    ],
)
def test_a_command_that_is_allowed_may_still_need_a_password(answer, rules, verdict):
    listing = "User u may run the following commands on h:\n" + "".join(
        f"    {rule}\n" for rule in rules
    )
    assert hooks.judge_sudo_rules(answer, listing, "root")[0] is verdict
