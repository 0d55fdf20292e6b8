# SPDX-License-Identifier: GPL-2.0
"""Boots the guest that lab.d/inside has staged, relays its output and judges the run."""

import argparse
import os
import selectors
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path
from typing import BinaryIO, NamedTuple

import model
from verdict import judge

TIMED_OUT = 124
LAB_FAILED = 125

OUT = Path("/out")
DEBUG_ARGUMENTS = (
    # A slab with debugging has no sheaves, whose stale pointers hide leaks from kmemleak.
    # guest/main looks for page pools among the owners of kmalloc-2k.
    "slab_debug=P;PU,kmalloc-2k "
    # Otherwise an idle CPU can keep a freed packet, and so its page pool, for ever.
    "sysctl.net.core.skb_defer_max=0 "
    # Routing interrupts without ACPI takes a third off the boot.
    "pci=noacpi"
)


class Machine(NamedTuple):
    """What QEMU emulates for one architecture."""

    program: str
    board: str
    cpu: str
    console: str


# Without RDRAND, the first program to want random bytes waits for seconds.
X86_64 = Machine("qemu-system-x86_64", "pc", "qemu64,+rdrand", "ttyS0")
# It has BTI and pointer authentication, the latter with an algorithm that is quick to emulate.
ARM64 = Machine("qemu-system-aarch64", "virt", "max,pauth-impdef=on,sve=off,sme=off", "ttyAMA0")


def machine(job: argparse.Namespace) -> Machine:
    """Returns the machine that the job's kernel runs on."""
    return ARM64 if job.kernel.endswith("-arm64") else X86_64


def parse_arguments() -> argparse.Namespace:
    """Reads the options, which scripts/lab has checked."""
    parser = argparse.ArgumentParser()
    for option in ("--kernel", "--drivers", "--cpus", "--memory", "--append", "--host-output"):
        parser.add_argument(option, required=True)
    parser.add_argument("--root", required=True)
    parser.add_argument("--timeout", type=int, required=True)
    parser.add_argument("--plugin")
    parser.add_argument("--capture-fd", type=int)
    parser.add_argument("--card", action="append", default=[], dest="cards")
    for option in ("--icount", "--lockstep", "--iommu", "--kunit"):
        parser.add_argument(option, action="store_true")
    parser.add_argument("command", nargs=argparse.REMAINDER)
    job = parser.parse_args()
    job.command = job.command[1:]  # drops the "--"
    return job


def write_settings(job: argparse.Namespace) -> None:
    """Leaves the job where guest/main reads it."""
    size = shutil.get_terminal_size()
    Path("/job/settings").write_bytes(
        os.fsencode(
            f"drivers=({job.drivers})\n"
            f"command=({shlex.join(job.command)})\n"
            f"capture={'true' if job.capture_fd else 'false'}\n"
            f"LINES={size.lines} COLUMNS={size.columns}\n"
            f"export TERM={shlex.quote(os.environ['TERM'])}\n"
            f"export FABRIC_HCA={job.cards[0].partition('_')[0] if job.cards else 'vhca'}\n"
            f"export LAB_LOCKSTEP={int(job.lockstep)}\n"
        )
    )


def kernel_arguments(job: argparse.Namespace) -> str:
    """Returns the kernel's command line."""
    return (
        f"console={machine(job).console} loglevel=5 "
        "panic=-1 oops=panic reboot=t nokaslr no_timer_check "
        "tsc=reliable printk.devkmsg=on sysctl.kernel.hung_task_timeout_secs=60 "
        f"kunit.enable={int(job.kunit)} {DEBUG_ARGUMENTS if 'debug' in job.kernel else ''} "
        f"{'intel_iommu=on iommu.strict=1' if job.iommu else ''} {job.append}"
    )


def qemu_command(job: argparse.Namespace, channels: dict[str, socket.socket]) -> list[str]:
    """Returns the command that runs the guest, with no network device."""
    share = "local,security_model=none,multidevs=remap"
    ports = [name for name in channels if name != "console"]
    options = [
        ("-accel", "tcg"),
        ("-machine", "q35" if job.iommu else machine(job).board),
        *(model.qemu_options(job.cards, job.memory, job.iommu) if job.cards else ()),
        ("-cpu", machine(job).cpu),
        ("-smp", job.cpus),
        ("-m", job.memory),
        ("-nic", "none"),
        ("-display", "none"),
        ("-kernel", "/run/kernel"),
        ("-initrd", "/run/initramfs.cpio"),
        ("-append", kernel_arguments(job)),
        ("-virtfs", f"{share},mount_tag=root,path={job.root},readonly=on"),
        ("-virtfs", f"{share},mount_tag=out,path={OUT}"),
        ("-device", f"virtio-serial-pci,max_ports={len(ports) + 1}"),
        *(("-chardev", f"socket,id={name},fd={end.fileno()}") for name, end in channels.items()),
        *(("-device", f"virtserialport,chardev={name},name={name}") for name in ports),
        ("-serial", "chardev:console"),
    ]
    if job.icount:
        # The model's timers run on the host's clock, which skipping idle time would leave behind.
        options.append(("-icount", f"shift=0,sleep={'on' if job.cards else 'off'}"))
    if job.plugin:
        options.append(("-plugin", job.plugin))
    if not job.command:
        options.append(("-chardev", "stdio,id=shell,signal=off"))
        options.append(("-device", "virtconsole,chardev=shell"))
    command = [*model.TIED, *(model.FIRST_IN_LINE if job.lockstep else ())]
    command += [machine(job).program, "-nodefaults", "-no-reboot"]
    return command + [word for option in options for word in option]


def relay(sinks: dict[socket.socket, list[BinaryIO]], timeout: int) -> bool:
    """Copies each channel to its files until QEMU ends. Returns False if time ran out."""
    deadline = time.monotonic() + timeout
    with selectors.DefaultSelector() as selector:
        for channel, files in sinks.items():
            selector.register(channel, selectors.EVENT_READ, files)
        while selector.get_map():
            if timeout and time.monotonic() > deadline:
                return False
            for key, _ in selector.select(1):
                data = os.read(key.fd, 1 << 16)
                if not data:
                    selector.unregister(key.fileobj)
                for file in key.data:
                    file.write(data)
                    file.flush()
    return True


def run_guest(job: argparse.Namespace) -> bool:
    """Runs QEMU to its end. Returns False if time ran out."""
    with (
        open(OUT / "console.log", "wb") as console,
        open(OUT / "output.log", "wb") as output,
        open("/job/reports", "wb") as reports,
        open(job.capture_fd or os.devnull, "wb") as capture,
    ):
        files: dict[str, list[BinaryIO]] = {
            "console": [console],
            "stdout": [output, sys.stdout.buffer],
            "stderr": [output, sys.stderr.buffer],
            "reports": [reports],
        }
        if job.capture_fd:
            files["capture"] = [capture]
        pairs = {name: socket.socketpair() for name in files}
        far_ends = {name: pair[1] for name, pair in pairs.items()}
        with subprocess.Popen(
            qemu_command(job, far_ends),
            stdin=subprocess.DEVNULL if job.command else None,
            pass_fds=[end.fileno() for end in far_ends.values()],
        ) as qemu:
            for end in far_ends.values():
                end.close()
            try:
                return relay({pairs[name][0]: files[name] for name in files}, job.timeout)
            finally:
                end_qemu(qemu)


def end_qemu(qemu: subprocess.Popen[bytes]) -> None:
    """Lets QEMU restore the terminal, if it can, and makes sure that it is gone."""
    for insist in (qemu.terminate, qemu.kill):
        try:
            qemu.wait(2)
        except subprocess.TimeoutExpired:
            insist()


def main() -> int:
    """Returns the job's status, unless the run failed for another reason."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    job = parse_arguments()
    job.lockstep = job.lockstep and model.enter_lockstep()
    write_settings(job)
    (OUT / "kmemleak.log").unlink(missing_ok=True)
    with model.serving(job.cards, OUT / "model.log") as model_failures:
        in_time = run_guest(job)

    verdict = judge(
        (OUT / "console.log").read_text(errors="replace"), Path("/job/reports").read_text()
    )
    verdict.failures += model_failures
    if not in_time:
        verdict.failures.append(f"stopped after {job.timeout} s; --timeout sets the limit")
    for line in verdict.excerpt:
        print(line, file=sys.stderr)
    for note in verdict.notes:
        print(f"lab: {note}", file=sys.stderr)
    for failure in verdict.failures:
        print(f"lab: FAILED: {failure}", file=sys.stderr)
    if verdict.failures or verdict.status:
        print(f"lab: the logs are in {job.host_output}", file=sys.stderr)

    if not in_time:
        return TIMED_OUT
    return LAB_FAILED if verdict.failures or verdict.status is None else verdict.status


if __name__ == "__main__":
    sys.exit(main())
