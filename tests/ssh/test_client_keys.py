import subprocess
from pathlib import Path

import pytest

from fleetwatch.config.source import ConfigError
from fleetwatch.ssh.errors import SshError
from tests.ssh.reports import codes, worked
from tests.support.sshd import make_key


@pytest.fixture
def sign(sshd):
    """Makes the server take certificates, and nothing else."""
    authority = make_key(sshd.folder / "authority")
    (sshd.folder / "authorized_keys").write_text("")
    sshd.restart(f'TrustedUserCAKeys "{authority}.pub"')

    def sign(key, validity="-1h:+1h"):
        options = ["-q", "-s", authority, "-I", "test", "-n", sshd.user, "-V", validity]
        subprocess.run(["ssh-keygen", *options, f"{key}.pub"], check=True)
        return Path(f"{key}-cert.pub")

    return sign


@pytest.mark.parametrize("kind", ["ed25519", "rsa"])
async def test_a_certificate_beside_the_key_is_renewed_as_we_run(run, sshd, sign, kind):
    sign(make_key(sshd.key, kind), "-2h:-1h")
    with pytest.raises(SshError, match=r"client_key-cert\.pub has expired; renew it"):
        await run("true")
    sign(make_key(sshd.key, kind))  # some tools replace the key too
    for machine_id in ("m1", "m2"):
        assert (await run("echo in", machine_id)).text == "in\n"


async def test_a_named_certificate_must_be_one_and_fit_the_key(probe, sshd, sign, tmp_path):
    named = sign(sshd.key).rename(tmp_path / "elsewhere")
    assert codes(await probe()) == ["ssh.login_refused"]
    assert worked(await probe(certificate=named))
    for wrong, words in (
        (f"{sshd.key}.pub", "is not an OpenSSH certificate"),
        (sign(make_key(tmp_path / "other")), "does not certify"),
    ):
        (symptom,) = (await probe(certificate=wrong)).symptoms
        assert symptom.code == "ssh.config"
        assert words in symptom.message


async def test_the_agent_may_hold_the_key_alone_or_its_certificate_too(probe, sshd, sign, agent):
    certificate = sign(sshd.key)
    assert codes(await probe(key=None)) == ["ssh.login_refused"]
    assert worked(await probe(key=None, certificate=certificate))
    subprocess.run(["ssh-add", "-q", sshd.key], check=True)
    assert worked(await probe(key=None))

    subprocess.run(["ssh-add", "-qD"], check=True)
    sign(sshd.key, "-2h:-1h")
    subprocess.run(["ssh-add", "-q", sshd.key], check=True)
    assert "in the agent has expired" in (await probe(key=None)).symptoms[0].message


async def test_a_server_that_tires_of_our_keys_has_answered(probe, sshd, sign, agent):
    sshd.restart("MaxAuthTries 1")
    report = await probe(key=None)
    assert report.answered
    assert codes(report) == ["ssh.login_refused"]


async def test_the_agent_logs_in_and_is_never_forwarded(probe, sshd, agent, ssh_config):
    ssh_config.write_text("ForwardAgent yes\n")
    sshd.on_login('echo "${SSH_AUTH_SOCK:-none}" >"$HOME/forwarded"')
    assert worked(await probe(key=None))
    assert (sshd.folder / "forwarded").read_text() == "none\n"


@pytest.mark.parametrize("name", ["id_ed25519", "id_ed25519.pub", "missing"])
async def test_an_unusable_identity_file_leaves_it_to_the_agent(probe, agent, ssh_config, name):
    make_key(ssh_config.with_name("id_ed25519"), passphrase="open sesame")
    ssh_config.write_text(f"IdentityFile ~/.ssh/{name}\n")
    assert worked(await probe(key=None))


def test_a_key_that_cannot_log_in_is_refused_with_the_config(probe, sshd, tmp_path):
    with pytest.raises(ConfigError, match=r"has a passphrase.*ssh-add"):
        probe(key=make_key(tmp_path / "locked", passphrase="open sesame"))
    with pytest.raises(ConfigError, match="private half"):
        probe(key=f"{sshd.key}.pub")
