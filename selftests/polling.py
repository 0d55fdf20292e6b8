#!/usr/bin/env python3
# SPDX-License-Identifier: GPL-2.0
"""For the benchmark: what the one CPU that polls UD spends, while RPS takes the rest elsewhere.

It prints a line of JSON for each case. The guest needs the model of ConnectX, and a clock that
counts instructions.
"""

import itertools
import json

from lib.fabric import fabric
from lib.ftrace import Trace
from lib.kselftest import deferring
from lib.packets import ETH_P_IP, HEADER_BYTES, Tap
from lib.segments import interleaved, send_together
from lib.traffic import Flow
from lib.vhca import UD_MTU

PACKETS = 1024
TOGETHER = 256
HEADERS = 40
SIZE = UD_MTU - HEADERS

# How many flows there are, and how many of them send at a time.
CASES = [(1, 1), (64, 16)]


def measure(sender, receiver, flows, at_once):
    # Nobody has this address, so the receiver does not answer.
    ends = sender.addresses[4], "192.0.2.99"
    packets = list(interleaved(ends, flows, at_once, PACKETS // flows, SIZE))
    tap, merged, left = Tap(receiver, ETH_P_IP), 0, 0
    trace = Trace("irq/softirq_entry", "napi/napi_poll")
    for first in range(0, PACKETS, TOGETHER):
        send_together(sender, b"\0" + receiver.link_address()[1:], packets[first:][:TOGETHER])
        left += TOGETHER * SIZE
        while left:
            left -= len(tap.sock.recv(1 << 17)) - HEADER_BYTES - HEADERS
            merged += 1
    trace.stop()
    # A poll starts at the event before its own.
    seconds = sum(
        poll.seconds - before.seconds
        for before, poll in itertools.pairwise(trace.read())
        if "device ib0 work" in poll.text
    )
    sizes = {"bytes": PACKETS * SIZE, "segments": PACKETS, "packets": merged}
    return {"instructions": round(1e9 * seconds)} | sizes


def main():
    try:
        fabric.require("enhanced:cq_moderation=0 ours:cq_moderation=0")
        sender, receiver = fabric.hosts()
        # The trace tells interfaces apart only by name.
        sender.set_link(up=False)
        sender.run("ip link set ib0 name sender up")
        sender.interface = "sender"
        sender.wait_carrier()
        # The guest has one CPU, so RPS's backlog is there too. It is another NAPI instance.
        receiver.write("queues/rx-0/rps_cpus", "1")
        for shape, state in itertools.product(CASES, ("on", "off")):
            with deferring():
                receiver.run(f"ethtool -K ib0 rxhash {state}")
                Flow(sender, receiver).warm()
                # The first round fills the page pool.
                for _ in range(2):
                    with deferring():
                        figures = measure(sender, receiver, *shape)
            record = {"kind": "polling", "flows": shape[0], "rxhash": state}
            print(json.dumps(record | figures), flush=True)
    finally:
        fabric.remove()


if __name__ == "__main__":
    main()
