"""Carry out a plan. Each step can be done again, so an installation that died can be finished."""

import getpass
import os
import pwd
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from fleetwatch.model.exit_code import ExitCode
from fleetwatch.services import UsageError
from fleetwatch.services.service.plan import File, Plan
from fleetwatch.services.service.units import PROGRAM, SERVICE_USER, Service
from fleetwatch.store import moving, sqlite
from fleetwatch.util.shipped import shipped
from fleetwatch.util.text import plain

Tell = Callable[[str], None]


def describe(plan: Plan) -> Iterator[str]:
    """What `install` would do. Only the units are shown, since other files may hold secrets."""
    service = plan.service
    if not service.for_user:
        yield f"Would add the user {SERVICE_USER}, if there is none."
    if plan.moves_state:
        yield f"Would move the state from {plan.config.state_dir} to {plan.state_dir}."
    for file in plan.files:
        yield f"Would write {file.path}: {file.summary}."
        if not file.is_private:
            yield f"\n{file.content.decode()}"
    yield f"Would run `{shlex.join(_enable(service))}`, and then `doctor` as the service."
    yield from (f"It would refuse, because {conflict}." for conflict in plan.conflicts())
    yield "Nothing was changed."


def check_host(service: Service) -> None:
    if not Path("/run/systemd/system").is_dir():
        raise UsageError(
            f"systemd is not running on this host. For cron, see {shipped('docs/service.md')}"
        )
    if not service.for_user and os.geteuid() != 0:
        raise UsageError(
            "a system service needs root. Run this with `sudo -E`, which keeps your credentials, "
            "or add --user for a service that runs as you."
        )
    if service.for_user and os.geteuid() == 0 and os.environ.get("SUDO_USER", "root") != "root":
        raise UsageError("--user installs a service for whoever runs it. Run it without sudo.")


def install(plan: Plan, tell: Tell) -> ExitCode:
    """Raises LeaseHeld if the state is in use. Returns `doctor`'s exit code."""
    service = plan.service
    if conflicts := list(plan.conflicts()):
        advice = (
            "Nothing was changed. Move that aside, or go on with the installed config by adding "
            f"--config {service.config_file}"
        )
        raise UsageError("\n".join([*conflicts, advice]))
    if plan.moves_state:
        moving.refuse_if_in_use(plan.config.state_dir)
    account = None if service.for_user else _service_account(service, tell)
    _check_program(plan)
    _settle_state(plan, account, tell)
    for file in plan.files:
        if not file.path.exists():
            _write(file, service, account)
            tell(f"Wrote {file.path}: {file.summary}.")
    if all(file.path != service.env_file for file in plan.files):
        tell(f"Kept {service.env_file} as it is.")
    is_started = _start(service, tell)
    code = _run_doctor(service, tell)
    if code is not ExitCode.OK:
        restart = shlex.join(["systemctl", *service.scope, "restart", service.unit])
        tell(
            f"The service is installed, but cannot do all of its job. Correct {service.config_file}"
            f" or {service.env_file}, and run `{restart}`."
        )
    sudo = "" if service.for_user else "sudo "
    tell(
        f"From now on, the config is {service.config_file}. Try:\n"
        f"  {sudo}fleetwatch status --config {service.config_file}\n"
        f"  {sudo}{shlex.join(['journalctl', *service.scope, '-f', '-u', service.unit])}"
    )
    return code if is_started or code is not ExitCode.OK else ExitCode.ATTENTION


def _service_account(service: Service, tell: Tell) -> pwd.struct_passwd:
    with suppress(KeyError):
        return pwd.getpwnam(SERVICE_USER)
    options = ["--system", "--user-group", "--no-create-home", "--shell", "/usr/sbin/nologin"]
    if problem := _try("/usr/sbin/useradd", *options, f"-d{service.state_dir}", SERVICE_USER):
        raise UsageError(f"cannot add the user {SERVICE_USER}: {problem}. Add it, and try again.")
    tell(f"Added the user {SERVICE_USER}.")
    return pwd.getpwnam(SERVICE_USER)


def _check_program(plan: Plan) -> None:
    """Before the state moves, make sure that there will be a service to act on it."""
    if not (problem := _try(*plan.service.command_as_service(plan.unit_text, "--version"))):
        return
    hint = (
        "Run this from a full login, where `systemctl --user status` works."
        if plan.service.for_user
        else "Install fleetwatch and its Python outside /tmp and the home folders, as in "
        "/opt/fleetwatch, or add --user."
    )
    raise UsageError(
        f"the service could not run {PROGRAM[0]} ({problem}), so it was not installed. {hint}"
    )


def _settle_state(plan: Plan, account: pwd.struct_passwd | None, tell: Tell) -> None:
    old, new = plan.config.state_dir, plan.state_dir
    if plan.moves_state:
        moving.move(old, new, plan.config.event_log, plan.service.config_file)
        tell(f"Moved the state and the event log to {new}. {old} is kept, but cannot be used.")
    elif plan.config.store:
        tell("The state stays in PostgreSQL.")
    elif sqlite.state_exists(new):
        tell(f"The state is in {new}.")
    else:
        tell(f"There is no state in {old}, so the service begins a new one in {new}.")
    if not plan.config.store:
        moving.close_unused(old, new, plan.service.config_file)
    new.mkdir(mode=0o700, parents=True, exist_ok=True)
    if account:
        names = ["state.db*", "lease-*.lock", "events.jsonl*", "commands"]
        if not (new / "commands").is_symlink():  # the service's user could point it anywhere
            names.append("commands/*")
        for path in (new, *(path for name in names for path in new.glob(name))):
            os.lchown(path, account.pw_uid, account.pw_gid)


def _write(file: File, service: Service, account: pwd.struct_passwd | None) -> None:
    """The file appears whole or not at all, and never in place of another."""

    def protect(path: Path, mode: int) -> None:
        if account:
            shutil.chown(path, group=account.pw_gid)
        path.chmod(mode if account else mode & 0o700)

    if file.is_private:
        for folder in (service.config_file.parent, file.path.parent):
            if not folder.exists():
                folder.mkdir(parents=True)
                protect(folder, 0o750)
    file.path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=file.path.parent, prefix=".") as draft:
        draft.write(file.content)
        draft.flush()
        os.fsync(draft.fileno())
        if file.is_private:
            protect(Path(draft.name), 0o640)
        else:
            os.chmod(draft.name, 0o644)
        os.link(draft.name, file.path)


def _enable(service: Service) -> list[str]:
    return ["systemctl", *service.scope, "enable", "--now", service.enabled_unit]


def _start(service: Service, tell: Tell) -> bool:
    if problem := _try("systemctl", *service.scope, "daemon-reload") or _try(*_enable(service)):
        tell(f"{service.enabled_unit} did not start, so nothing watches your machines: {problem}")
        return False
    tell(f"Enabled and started {service.enabled_unit}.")
    lingers = Path("/var/lib/systemd/linger", getpass.getuser()).exists()
    if service.for_user and not lingers and _try("loginctl", "--no-ask-password", "enable-linger"):
        tell("It will stop when you log out, unless you run `sudo loginctl enable-linger $USER`.")
    return True


def _run_doctor(service: Service, tell: Tell) -> ExitCode:
    tell("\nThis is `doctor`, with the service's user, variables and sandbox:\n")
    with_drop_ins = _run("systemctl", *service.scope, "cat", service.unit)
    if with_drop_ins.returncode:
        tell(f"It could not be run: {plain(with_drop_ins.stdout)}")
        return ExitCode.ATTENTION
    arguments = ("doctor", "--config", str(service.config_file))
    doctor = _run(*service.command_as_service(with_drop_ins.stdout, *arguments))
    tell(doctor.stdout)
    is_ours = doctor.returncode in list(ExitCode)
    return ExitCode(doctor.returncode) if is_ours else ExitCode.ATTENTION


def _run(*command: str) -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        command,
        input="",
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    )


def _try(*command: str) -> str | None:
    """What went wrong with a command, or None if it succeeded."""
    try:
        result = _run(*command)
    except OSError as error:
        return f"{command[0]}: {error.strerror}"
    if result.returncode == 0:
        return None
    return plain(result.stdout).strip() or f"exit {result.returncode}"
