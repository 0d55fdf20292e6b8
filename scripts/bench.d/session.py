# SPDX-License-Identifier: GPL-2.0
"""One ssh connection to the agent on a real host."""

import contextlib
import shlex
import signal
import subprocess
from pathlib import Path

HOST_CODE = Path(__file__).parent / "host"
AGENT = [HOST_CODE / f"{name}.sh" for name in ("guard", "driver", "state", "agent")]
END_OF_ANSWER = "@@ "
INTERRUPTIONS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
# Without the probes, a connection that has died would be waited on for ever.
SSH = ("ssh", "-T", "-oServerAliveInterval=20")

# Any login shell can start this. The agent's text comes first on its input, up to a NUL.
BOOTSTRAP = (
    'test "$(id -u)" = 0 || set -- sudo -n; exec "$@" env SSH_CONNECTION="$SSH_CONNECTION" '
    """bash -c 'IFS= read -rd "" agent; eval "$agent"'"""
)


class HostError(Exception):
    """A host refused, or failed."""


def ignore_interruptions() -> None:
    """For what has to outlast a Ctrl-C."""
    for number in INTERRUPTIONS:
        signal.signal(number, signal.SIG_IGN)


class Session:
    """Closing it, or losing it, makes the agent restore its host."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.greeted = False
        # The first answer is the agent's greeting.
        self._answers_due = 1
        try:
            self._ssh = subprocess.Popen(
                [*SSH, "--", name, f"sh -c {shlex.quote(BOOTSTRAP)}"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
                errors="replace",
                preexec_fn=ignore_interruptions,
            )
        except OSError as error:
            raise HostError(f"cannot run ssh: {error.strerror}") from None

    def start(self) -> None:
        """Sends the agent, and waits until it runs."""
        self._send("".join(path.read_text() for path in AGENT) + "\0")
        self._receive()
        self.greeted = True

    def _send(self, text: str) -> None:
        assert self._ssh.stdin
        # Reading reports a lost connection.
        with contextlib.suppress(BrokenPipeError):
            self._ssh.stdin.write(text)
            self._ssh.stdin.flush()

    def _receive(self) -> str:
        """Returns the last answer that is due, passing over those to interrupted commands."""
        assert self._ssh.stdout
        answer = ""
        for line in self._ssh.stdout:
            if not line.startswith(END_OF_ANSWER):
                answer += line
                continue
            self._answers_due -= 1
            if self._answers_due > 0:
                answer = ""
            elif line.split()[1] == "0":
                return answer.strip()
            else:
                raise HostError(f"{self.name}: {answer.strip() or 'a command failed'}")
        if self.greeted:
            raise HostError(f"{self.name}: the connection is lost; the host restores itself")
        raise HostError(f"{self.name}: cannot run bash as root, by ssh or by 'sudo -n'")

    def run(self, *words: object) -> str:
        """Runs one of the agent's commands, and returns its output."""
        self._send(" ".join(map(str, words)) + "\n")
        self._answers_due += 1
        return self._receive()

    def ask(self, *words: object) -> dict[str, str]:
        """The same, for output in lines of NAME=VALUE."""
        lines = (line.partition("=") for line in self.run(*words).splitlines())
        return {name: value for name, equals, value in lines if equals}

    def close(self) -> None:
        """Waits for the agent to end."""
        assert self._ssh.stdin
        with contextlib.suppress(BrokenPipeError):
            self._ssh.stdin.close()
        if not self.greeted:
            self._ssh.kill()
        self._ssh.wait()
