#!/usr/bin/env python3
# SPDX-License-Identifier: GPL-2.0
"""Loading the module: its parameters, its log, and the SRQ that it makes for each port.

Every case loads the module for itself, and serves spare adapters with it.
"""

import errno
import mmap
import re
from pathlib import Path

from lib import netlink
from lib.cases import case, main
from lib.fabric import MODULE, fabric, run
from lib.host import CONNECTED_MTU, FLAG_RC
from lib.kernel import Log, errno_of_write, free_bytes
from lib.kselftest import defer, ksft_eq, ksft_ge, ksft_in, ksft_ne, ksft_true
from lib.traffic import MULTICAST, RC, SIZES, UD, Flow
from lib.vhca import UD_MTU, Port, spare_adapter
from lib.wait import settle, wait_for

LAYOUT = "intree"
LOADED = Path("/sys/module") / MODULE


def unload():
    if LOADED.exists():
        run("rmmod", MODULE)


def load(*parameters, fail=True):
    defer(unload)
    return run("modprobe", MODULE, *parameters, fail=fail)


def attach(ports, mode="connected"):
    for number in ports:
        defer(fabric.forget, number)
    return fabric.attach(ports, mode)


def served(*adapters):
    return [len(adapter.interfaces()) for adapter in adapters]


@case(layout=LAYOUT)
def refuses_to_load_beside_in_tree(intree):
    adapter = spare_adapter("vhca1")
    log = Log()
    ksft_ne(load(fail=False).ret, 0)
    ksft_true(not LOADED.exists())
    ksft_eq(len(log.lines_with("hcas=")), 1, "the log says what to do")
    ksft_eq(served(adapter), [0])
    ksft_eq(intree.adapter.objects()["qp_ud"], 1)


@case(layout=LAYOUT)
def hcas_chooses_the_adapters(intree):
    """A name that begins another does not match it, and an adapter may come later."""
    adapters = [spare_adapter(name) for name in ("vhca1", "vhca10", "vhca2", "vhca20")]
    load("hcas=vhca1,vhca20,vhca3")
    ksft_eq(served(*adapters), [1, 0, 0, 1])
    ksft_eq(served(spare_adapter("vhca3"), spare_adapter("vhca4")), [1, 0])
    ksft_eq(intree.adapter.objects()["qp_ud"], 1)


@case(
    (),
    {
        "default": ([], "datagram"),
        "0": (["connected=0"], "datagram"),
        "1": (["connected=1"], "connected"),
        "y": (["connected=Y"], "connected"),
    },
    layout=LAYOUT,
)
def connected_sets_the_first_mode(_intree, setting):
    parameters, mode = setting
    adapter = spare_adapter("vhca1")
    load("hcas=vhca1", *parameters)
    (interface,) = adapter.interfaces()
    ksft_eq((interface / "mode").read_text(), f"{mode}\n")
    ksft_eq(int((interface / "mtu").read_text()) == CONNECTED_MTU, mode == "connected")


@case((), {"connected": "connected=maybe", "queue": "recv_queue_size=many"}, layout=LAYOUT)
def bad_parameter_is_refused(_intree, parameter):
    ksft_ne(load("hcas=vhca1", parameter, fail=False).ret, 0)
    ksft_true(not LOADED.exists())


@case(layout=LAYOUT)
def log_says_that_connected_mode_is_available(_intree):
    spare_adapter("vhca1", "ports=2")
    log = Log()
    load("hcas=vhca1")
    ksft_eq(len(log.lines_with("connected mode available")), 2, "one line for each port")
    ksft_eq(log.lines_with("connected mode unavailable"), [])


@case(layout=LAYOUT)
def adapter_without_srq_has_connected_mode(intree):
    adapter = spare_adapter("vhca1", "srq=0")
    log = Log()
    load("hcas=vhca1", "recv_queue_size=32")
    (line,) = log.lines_with("connected mode")
    ksft_in("connected mode available without a shared receive queue", line)

    (ours,) = attach({2: Port(adapter)})
    ksft_eq((ours.link_address()[0], ours.mtu()), (FLAG_RC, CONNECTED_MTU))
    fabric.restart_links()
    for sender, receiver in (ours, intree), (intree, ours):
        Flow(sender, receiver).warm(RC).check(RC, SIZES * 4)
    adapter.wait_objects(srq=0, qp_rc=2)


@case(layout=LAYOUT)
def adapter_without_rc_stays_in_datagram_mode(intree):
    adapter = spare_adapter("vhca1", "rc=0")
    log = Log()
    load("hcas=vhca1", "connected=1")
    (line,) = log.lines_with("connected mode")
    ksft_true(re.search(r"connected mode unavailable: \w", line), line)
    ksft_eq((adapter.interfaces()[0] / "mode").read_text(), "datagram\n")

    (ours,) = attach({2: Port(adapter)}, mode="datagram")
    ksft_eq(ours.link_address()[0], 0, "RC is not advertised")
    ksft_eq(errno_of_write(ours.attribute("mode"), b"connected\n"), errno.EINVAL)
    ksft_eq((ours.read("mode"), ours.mtu()), ("datagram", UD_MTU))
    fabric.restart_links()
    Flow(ours, intree).warm().check(UD, [1400, 60000])
    Flow(intree, ours).warm().check(UD, [1400])


@case(
    (),
    {
        "default": ([], "", [256]),
        "chosen": (["recv_queue_size=64"], "", [64]),
        # Some adapters refuse an SRQ as large as the limit that they report.
        "clamped": (["recv_queue_size=1024"], "max_srq_wr=40", [39, 40]),
    },
    layout=LAYOUT,
)
def srq_is_filled_when_first_needed(intree, setting):
    parameters, options, sizes = setting
    adapter = spare_adapter("vhca1", options)
    load("hcas=vhca1", *parameters)
    (ours,) = attach({2: Port(adapter)})
    fabric.restart_links()
    Flow(intree, ours, to="255.255.255.255").warm().check(MULTICAST, [1400])
    settle()
    ksft_eq(adapter.objects()["srq_receives"], 0)

    # The REP waits, so that no packet takes a buffer before they are counted.
    intree.pin_neighbour(ours)
    flow = Flow(intree, ours)
    passive = ours.port.tally()
    ours.port.hold("rep")
    datagrams = flow.send([60000])
    passive.wait("cm_tx_rep")
    ksft_ge(adapter.objects()["srq_receives"], 1, "ready to receive before the REP")
    wait_for(f"an SRQ filled to {sizes}", lambda: adapter.objects()["srq_receives"] in sizes)
    ksft_eq(adapter.objects()["srq"], 1)
    ours.port.release()
    flow.expect(datagrams)
    flow.check(RC, [9000] * (sizes[0] + 8 if sizes[0] < 100 else 8))


@case(layout=LAYOUT)
def peers_share_one_srq(intree):
    adapters = [spare_adapter("vhca1"), spare_adapter("vhca2")]
    load("hcas=vhca1,vhca2", "recv_queue_size=32")
    ours, other = attach({2: Port(adapters[0]), 3: Port(adapters[1])})
    fabric.restart_links()
    for peer in other, intree:
        Flow(peer, ours).warm(RC).check(RC, [60000])
    objects = ours.adapter.objects()
    ksft_ge(objects["qp_rc"], 2)
    ksft_eq((objects["srq"], objects["srq_capacity"]), (1, 32))


@case(layout=LAYOUT)
def serves_every_adapter_when_alone(intree):
    fabric.spoil()
    # The in-tree driver leaks a CQ if it is unloaded while it has a connection.
    intree.set_link(up=False)
    intree.adapter.wait_objects(qp_rc=0)
    run("rmmod", "ib_ipoib")
    adapter = spare_adapter("vhca1", "ports=2")
    load()
    ksft_eq(served(intree.adapter, adapter), [1, 2])


@case(layout=LAYOUT)
def in_tree_driver_refuses_to_make_a_child_of_ours(_intree):
    adapter, log = spare_adapter("vhca1"), Log()
    load("hcas=vhca1")
    (ours,) = attach({2: Port(adapter)})
    for settings in {}, {"pkey": 0x8001}:
        ksft_eq(netlink.add_child(ours, "stray", **settings).errno, errno.EINVAL)
    ksft_eq(len(log.lines_with("ib_ipoib_rs: child creation disallowed")), 2)


@case(layout=LAYOUT)
def queue_size_that_memory_cannot_fill_is_refused(_intree):
    """The guest's memory is taken until less is available than 8192 buffers need."""
    log, spare = Log(), 400 << 20
    with mmap.mmap(-1, max(free_bytes() - spare, 1), mmap.MAP_PRIVATE | mmap.MAP_POPULATE):
        ksft_ne(load("hcas=vhca1", "recv_queue_size=8192", fail=False).ret, 0)
    ksft_eq(len(log.lines_with("too little memory for recv_queue_size=8192")), 1)


if __name__ == "__main__":
    main()
