#!/usr/bin/env python3
# SPDX-License-Identifier: GPL-2.0
"""Changing the mode and the MTU."""

import errno

from lib import netlink
from lib.cases import FROM_OURS, OURS_TO_OURS, case, main
from lib.fabric import OURS_ONLY, fabric
from lib.host import CONNECTED_MTU, FLAG_RC
from lib.kernel import errno_of_write
from lib.kselftest import defer, ksft_eq, ksft_ge, ksft_ne
from lib.traffic import RC, UD, Background, Flow, Stream
from lib.vhca import UD_MTU

MTUS = {"datagram": UD_MTU, "connected": CONNECTED_MTU}
MODES = {mode: mode for mode in MTUS}


def by_sysfs(host, mode):
    host.write("mode", f"{mode}\n")


def by_netlink(host, mode):
    host.run(f"ip link set ib0 type ipoib mode {mode}")


def restore_afterwards(host):
    defer(fabric.restart_links)
    defer(netlink.set_mtu, host, CONNECTED_MTU)
    defer(by_sysfs, host, "connected")


def state(host):
    return host.read("mode"), host.mtu()


def check_switching(ours, peer, switch):
    restore_afterwards(ours)
    outward, inward = Flow(ours, peer), Flow(peer, ours)
    for mode, transport in ("datagram", UD), ("connected", RC):
        switch(ours, mode)
        ksft_eq(state(ours), (mode, MTUS[mode]))
        ksft_eq(ours.link_address()[0], FLAG_RC, "RC is advertised in both modes")
        outward.warm(transport).check(transport, [1400, 60000])
        inward.warm(RC).check(RC, [1400, 60000])


def check_under_traffic(ours, peer, changes):
    """TCP runs both ways throughout, and must deliver every byte."""
    restore_afterwards(ours)
    streams = [Stream(ours, peer), Stream(peer, ours)]
    traffic = [Background(stream.move_chunk) for stream in streams]
    for change, expected in changes:
        for background in traffic:
            background.wait_progress()
        change()
        ksft_eq(state(ours), expected)
    for background in traffic:
        background.wait_progress()
        background.stop()
    for stream in streams:
        stream.check(RC, chunks=1)


def mode_changes(host, switch):
    return [(lambda mode=mode: switch(host, mode), (mode, MTUS[mode])) for mode in [*MTUS] * 2]


@case(FROM_OURS)
def sysfs_switches_the_mode(ours, peer):
    check_switching(ours, peer, by_sysfs)


@case(FROM_OURS)
def sysfs_switches_under_traffic(ours, peer):
    check_under_traffic(ours, peer, mode_changes(ours, by_sysfs))


@case(FROM_OURS)
def datagram_mode_accepts_a_new_connection(ours, peer):
    restore_afterwards(ours)
    by_sysfs(ours, "datagram")
    fabric.restart_links()
    sent = ours.port.tally()
    Flow(peer, ours).warm(RC).check(RC, [60000])
    Stream(ours, peer).check(UD, chunks=1)
    ksft_eq(sent["cm_tx_req"], 0, "datagram mode opens no connection")


@case()
def sysfs_takes_what_people_type(ours, *_peers):
    restore_afterwards(ours)
    for text in "datagram", "connected", "DATAGRAM\n", "Connected\n", "Datagram", "CONNECTED":
        ours.write("mode", text)
        ksft_eq(ours.attribute("mode").read_text(), text.strip().lower() + "\n")


@case((), MODES)
def sysfs_refuses_a_bad_mode(ours, _other, _intree, mode):
    restore_afterwards(ours)
    by_sysfs(ours, mode)
    for data in b"\n", b"1\n", b"conn\n", b"connectedx\n", b"datagram connected\n", b"\xff" * 4000:
        ksft_eq(errno_of_write(ours.attribute("mode"), data), errno.EINVAL, repr(data[:20]))
        ksft_eq(state(ours), (mode, MTUS[mode]))


@case()
def switching_adjusts_the_mtu(ours, *_peers):
    restore_afterwards(ours)
    ours.run("ip link set ib0 mtu 1500")
    for mode, mtu in ("connected", 1500), ("datagram", 1500), ("connected", CONNECTED_MTU):
        by_sysfs(ours, mode)
        ksft_eq(state(ours), (mode, mtu))


@case(FROM_OURS, {"datagram": ("datagram", UD), "connected": ("connected", RC)})
def mtu_limits_what_is_sent(ours, peer, setting):
    mode, transport = setting
    restore_afterwards(ours)
    by_sysfs(ours, mode)
    flow = Flow(ours, peer).warm(transport)
    size = 60000
    for mtu in 1280, MTUS[mode]:
        ours.run(f"ip link set ib0 mtu {mtu}")
        ksft_eq(state(ours), (mode, mtu))
        sent = ours.port.tally()
        flow.check(transport, [size])
        sent.wait(f"{transport}_tx_packets", size // mtu + 1)
        Flow(peer, ours).warm(RC).check(RC, [size])


@case(FROM_OURS)
def mtu_changes_under_traffic(ours, peer):
    changes = [
        (lambda mtu=mtu: ours.run(f"ip link set ib0 mtu {mtu}"), ("connected", mtu))
        for mtu in (9000, 1500, CONNECTED_MTU)
    ]
    check_under_traffic(ours, peer, changes)


@case((), MODES)
def bad_mtu_is_refused(ours, _other, _intree, mode):
    restore_afterwards(ours)
    by_sysfs(ours, mode)
    too_large = {"datagram": [4093, CONNECTED_MTU], "connected": []}[mode]
    for mtu in 0, 67, *too_large, CONNECTED_MTU + 1, 0xFFFFFFFF:
        answer = netlink.set_mtu(ours, mtu)
        ksft_eq(answer.errno, errno.EINVAL, f"MTU {mtu}")
        ksft_ne(answer.message, "", f"extack for MTU {mtu}")
        ksft_eq(state(ours), (mode, MTUS[mode]))


@case()
def datagram_mtu_never_exceeds_the_groups(ours, *_peers):
    """The port could carry this size, but the broadcast group cannot."""
    restore_afterwards(ours)
    by_sysfs(ours, "datagram")
    netlink.set_mtu(ours, UD_MTU + 1)
    ksft_ge(UD_MTU, ours.mtu())


# Only one driver can own the link kind, so the rest runs with the in-tree one unloaded.


@case([OURS_TO_OURS], layout=OURS_ONLY, brief=False)
def netlink_switches_the_mode(ours, peer):
    check_switching(ours, peer, by_netlink)


@case([OURS_TO_OURS], layout=OURS_ONLY, brief=False)
def netlink_switches_under_traffic(ours, peer):
    check_under_traffic(ours, peer, mode_changes(ours, by_netlink))


@case((), MODES, layout=OURS_ONLY, brief=False)
def netlink_reports_the_mode(ours, _peer, mode):
    restore_afterwards(ours)
    by_sysfs(ours, mode)
    information = ours.query("link show ib0")[0]["linkinfo"]
    ksft_eq(information["info_kind"], "ipoib")
    ksft_eq(information["info_data"]["mode"], mode)


@case((), MODES, layout=OURS_ONLY, brief=False)
def netlink_refuses_a_bad_mode(ours, _peer, mode):
    restore_afterwards(ours)
    by_sysfs(ours, mode)
    for value in 2, 0x100, 0xFFFF:
        answer = netlink.set_mode(ours, value)
        ksft_eq(answer.errno, errno.EINVAL, f"mode {value}")
        ksft_ne(answer.message, "", f"extack for mode {value}")
        ksft_eq(state(ours), (mode, MTUS[mode]))


if __name__ == "__main__":
    main()
