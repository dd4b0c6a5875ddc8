"""The systemd units of one kind of service, and where its files go."""

import os
import re
import sys
from dataclasses import dataclass
from pathlib import Path

from fleetwatch.config.load import default_state_dir
from fleetwatch.util.shipped import shipped

SERVICE_USER = "fleetwatch"
# With -P, a folder named fleetwatch in the working folder is not taken for the package.
PROGRAM = (sys.executable, "-P", "-m", "fleetwatch")

_TIMER = "fleetwatch-sweep.timer"
# These say how the service is started and stopped. The rest say what it can see and do.
_LIFECYCLE = re.compile(r"Type|Exec|Watchdog|Timeout|Kill|Restart|SuccessExit|Syslog|Standard")


@dataclass(frozen=True, slots=True, kw_only=True)
class Service:
    """A daemon or a timer, of the system or of this user."""

    for_user: bool
    on_timer: bool

    @property
    def config_file(self) -> Path:
        return self._config_home / "fleetwatch/config.toml"

    @property
    def env_file(self) -> Path:
        return self.config_file.with_name("env")

    @property
    def state_dir(self) -> Path:
        return default_state_dir(self.config_file)

    @property
    def unit(self) -> str:
        return "fleetwatch-sweep.service" if self.on_timer else "fleetwatch.service"

    @property
    def enabled_unit(self) -> str:
        return _TIMER if self.on_timer else self.unit

    @property
    def scope(self) -> list[str]:
        """The option that systemd's commands need for this service."""
        return ["--user"] if self.for_user else []

    def unit_files(self, writable: list[Path]) -> dict[Path, str]:
        """The shipped units, made to run this installation of fleetwatch."""
        folder = self._config_home / ("systemd/user" if self.for_user else "systemd/system")
        text = shipped(f"systemd/{'user/' * self.for_user}{self.unit}").read_text()
        text = text.replace("/usr/bin/env fleetwatch", " ".join(map(_word, PROGRAM)))
        text = text.replace("%E/fleetwatch/config.toml", _word(self.config_file))
        text = text.replace("%E/fleetwatch/env", str(self.env_file).replace("%", "%%"))
        more = "".join(f"ReadWritePaths={_word(f'-{path}')}\n" for path in writable)
        files = {folder / self.unit: text.replace("UMask=", f"{more}UMask=")}
        if self.on_timer:
            files[folder / _TIMER] = shipped(f"systemd/{_TIMER}").read_text()
        return files

    def command_as_service(self, unit_text: str, *arguments: str) -> list[str]:
        """A command that runs fleetwatch with the user, variables and sandbox of this unit."""
        specifiers = {"%%": "%", "%h": str(Path.home()), "%E": str(self._config_home)}
        properties, section = [], ""
        for line in map(str.strip, unit_text.replace("\\\n", " ").splitlines()):
            if line.startswith("["):
                section = line
            elif section == "[Service]" and line[:1].isalpha() and not _LIFECYCLE.match(line):
                expanded = re.sub("%[%hE]", lambda match: specifiers[match[0]], line)
                properties.append(f"--property={expanded}")
        options = ["--quiet", "--wait", "--pipe", "--collect", *properties]
        return ["systemd-run", *self.scope, *options, "--", *PROGRAM, *arguments]

    @property
    def _config_home(self) -> Path:
        if not self.for_user:
            return Path("/etc")
        return Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config").absolute()


def _word(value: object) -> str:
    """One word of a unit's line."""
    text = str(value).replace("%", "%%")
    return (
        text if re.fullmatch(r"[\w/.%-]+", text) else '"' + re.sub(r'(["\\])', r"\\\1", text) + '"'
    )
