#!/usr/bin/env python3
# SPDX-License-Identifier: GPL-2.0
"""What an operator tunes on a running interface: coalescing, rings, channels and the log."""

import os
from pathlib import Path

from lib import ethtool, links, mad
from lib.cases import FROM_OURS, case, main
from lib.fabric import MODULE, fabric, run
from lib.kernel import Log
from lib.kselftest import defer, deferring, ksft_eq, ksft_in, ksft_ne, ksft_true
from lib.traffic import RC, Background, Flow, Stream, check_both_ways, check_recovery, new_group
from lib.wait import wait_equal, wait_for

# The second adapter cannot moderate.
LAYOUT = "ours:cq_moderation=1 ours:vectors=16 intree"
PARAMETERS = Path("/sys/module") / MODULE / "parameters"


def tune(host, option, settings, fail=True):
    return host.run(f"ethtool {option} {host.interface} {settings}", fail=fail)


def check_refused(host, option, settings):
    result = tune(host, option, settings, fail=False)
    ksft_ne(result.ret, 0, settings)
    ksft_in("Invalid argument", result.stderr, settings)


def restore_afterwards(host):
    defer(fabric.restart_links)
    defer(tune, host, "-G", "rx {} tx {}".format(*ethtool.rings(host)))
    defer(tune, host, "-L", f"combined {ethtool.channels(host)[0]}")


def check_under_traffic(ours, peer, changes):
    """TCP runs both ways throughout, and must deliver every byte."""
    streams = [Stream(ours, peer), Stream(peer, ours)]
    traffic = [Background(stream.move_chunk) for stream in streams]
    for change in *changes, lambda: None:
        for background in traffic:
            background.wait_progress()
        change()
    for background in traffic:
        background.stop()
    check_recovery(ours, peer)


@case(layout=LAYOUT)
def speed_is_the_ports_while_there_is_a_carrier(first, second, _intree):
    for host in first, second:
        ksft_eq(int(host.read("speed")), 1000 * int(host.port.read("rate").split()[0]))
    defer(fabric.restart_links)
    defer(second.port.set_cable, "up")
    second.port.set_cable("down")
    second.wait_carrier(present=False)
    ksft_eq((second.read("speed"), second.read("duplex")), ("-1", "unknown"))


@case(layout=LAYOUT)
def coalescing_reaches_the_adapter_and_is_kept(ours, peer, _intree):
    def in_force():
        return {setting for setting in ours.adapter.moderation() if setting[1]}

    restore_afterwards(ours)
    defer(tune, ours, "-C", "rx-frames 0 rx-usecs 0")
    check_both_ways(ours, peer)
    tune(ours, "-C", "rx-frames 16 rx-usecs 50")
    moderated = ours.adapter.moderation()
    ksft_eq(in_force(), {(16, 50)})
    for settings in "rx-usecs 65536", "rx-frames 65536":
        check_refused(ours, "-C", settings)
    ksft_eq((ethtool.coalescing(ours), ours.adapter.moderation()), ((16, 50), moderated))

    for restart in ours.restart, lambda: tune(ours, "-G", "rx 64"):
        restart()
        check_recovery(ours, peer)
        ksft_eq((ethtool.coalescing(ours), ours.adapter.moderation()), ((16, 50), moderated))

    ours.set_link(up=False)
    tune(ours, "-C", "rx-frames 4")
    ours.restart()
    ksft_eq(in_force(), {(4, 50)})
    tune(ours, "-C", "rx-frames 0 rx-usecs 0")
    ksft_eq(in_force(), set())


@case(layout=LAYOUT)
def coalescing_is_stored_where_the_adapter_has_none(peer, ours, _intree):
    defer(tune, ours, "-C", "rx-frames 0 rx-usecs 0")
    tune(ours, "-C", "rx-frames 65535 rx-usecs 65535")
    ours.restart()
    ksft_eq((ethtool.coalescing(ours), ours.adapter.moderation()), ((65535, 65535), []))
    check_recovery(ours, peer)


def is_adaptive(host):
    return "Adaptive RX: on" in tune(host, "-c", "").stdout


def moderated_queues(host):
    return [setting for setting in host.adapter.moderation() if setting[1]]


@case(layout=LAYOUT)
def adaptive_coalescing_follows_the_load_until_values_are_set(ours, peer, _intree):
    def moderation_changes():
        flow.check(RC, [1400] * 128)
        seen.update(moderated_queues(ours))
        return len(seen) > 1

    restore_afterwards(ours)
    defer(tune, ours, "-C", "adaptive-rx off rx-frames 0 rx-usecs 0")
    ksft_eq((is_adaptive(ours), moderated_queues(ours)), (False, []))
    tune(ours, "-C", "adaptive-rx on")
    ours.restart()
    flow, seen = Flow(peer, ours).warm(RC), set()
    wait_for("two settings of the moderation", moderation_changes)
    ksft_true(is_adaptive(ours))
    tune(ours, "-C", "rx-frames 3 rx-usecs 7")
    flow.check(RC, [1400] * 256)
    ksft_eq((is_adaptive(ours), set(moderated_queues(ours))), (False, {(3, 7)}))


@case(layout=LAYOUT)
def adaptive_coalescing_is_the_adapters_default_and_needs_its_help(ours, plain, _intree):
    defer(run, "rdma", "dev", "set", ours.adapter.name, "adaptive-moderation", "off")
    run("rdma", "dev", "set", ours.adapter.name, "adaptive-moderation", "on")
    ksft_true(is_adaptive(links.by_sysfs(ours, links.RED)))
    ksft_in("not supported", tune(plain, "-C", "adaptive-rx on", fail=False).stderr)
    ksft_eq(is_adaptive(plain), False)


@case(FROM_OURS, layout=LAYOUT)
def rings_change_under_traffic(ours, peer):
    def resize(asked, given):
        def change():
            old = mad.ud_qp_number(ours)
            tune(ours, "-G", "rx {} tx {}".format(*asked))
            ksft_eq(ethtool.rings(ours), given)
            wait_for("a new QP number", lambda: mad.ud_qp_number(ours) != old)
            ours.adapter.wait_objects(srq=1, srq_capacity=given[0])

        return change

    restore_afterwards(ours)
    check_under_traffic(ours, peer, [resize((33, 3), (64, 4)), resize((512, 300), (512, 512))])


@case(layout=LAYOUT)
def rings_have_the_chosen_size(peer, ours, _intree):
    def holds(sends):
        with deferring():
            sent = ours.port.tally()
            ours.port.hold("ud")
            flow.send([64] * sends)
            return sent["send_wrs"] >= sends

    restore_afterwards(ours)
    ours.set_link(up=False)
    posted = ours.port.tally()
    tune(ours, "-G", "rx 1024 tx 512")
    ours.restart()
    posted.wait("recv_wrs", 1024)
    flow = Flow(ours, peer, to="255.255.255.255").warm().allow_bursts()
    flow.discard()
    wait_for("a send queue that holds 400 packets", lambda: holds(400))


@case(layout=LAYOUT)
def childs_rings_are_its_own(peer, ours, _intree):
    links.require_partitions()
    other, child = (links.by_sysfs(host, links.RED).start(1, host.number) for host in (peer, ours))
    check_both_ways(ours, peer)

    def parent():
        return ethtool.rings(ours), ours.link_address(), ours.adapter.objects()["srq_capacity"]

    before = parent()
    tune(child, "-G", "rx 16 tx 256")
    ksft_eq(ethtool.rings(child), (16, 256))
    check_recovery(child, other)
    ksft_eq(parent(), before)

    restore_afterwards(ours)
    tune(ours, "-G", "rx 64")
    ours.adapter.wait_objects(srq=1, srq_capacity=64)
    check_recovery(child, other)
    ksft_eq(ethtool.rings(child), (16, 256))


def queues(host):
    return sorted(path.name for path in host.attribute("queues").glob("tx-*"))


@case(FROM_OURS, layout=LAYOUT)
def channels_change_under_traffic(ours, peer):
    def use(count):
        def change():
            tune(ours, "-L", f"combined {count}")
            ksft_eq(ethtool.channels(ours)[0], count)
            ksft_eq(queues(ours), [f"tx-{number}" for number in range(count)])

        return change

    restore_afterwards(ours)
    log = Log()
    check_under_traffic(ours, peer, [use(1), use(4), use(3), use(1)])
    ksft_eq(log.lines_with("selects TX queue"), [])


@case(layout=LAYOUT)
def channels_are_limited_by_vectors_and_processors(first, second, _intree):
    for host, most in (first, 4), (second, 8):
        ksft_eq(ethtool.channels(host), (min(most, os.cpu_count()), most))


@case(layout=LAYOUT)
def bad_rings_and_channels_change_nothing(ours, peer, _intree):
    def state():
        return ethtool.rings(ours), ethtool.channels(ours), ours.link_address(), queues(ours)

    before = state()
    for settings in "rx 8193", "tx 8193", "rx 64 tx 4294967295", "rx-jumbo 1":
        check_refused(ours, "-G", settings)
    for settings in "combined 0", "combined 5", "rx 1", "other 1":
        check_refused(ours, "-L", settings)
    ksft_eq(state(), before)
    check_both_ways(ours, peer)


@case(layout=LAYOUT)
def srq_that_the_adapter_refuses_changes_nothing(peer, ours, _intree):
    before = ethtool.rings(ours), ours.link_address()
    ours.adapter.refuse("create_srq")
    ksft_ne(tune(ours, "-G", "rx 64", fail=False).ret, 0)
    ksft_eq((ethtool.rings(ours), ours.link_address()), before)
    check_both_ways(ours, peer)


@case((), {"qp": "create_qp", "cq": "create_cq"}, layout=LAYOUT)
def link_outlives_new_rings_that_the_adapter_refuses(peer, ours, _intree, verb):
    """Whether the command fails or the driver tries again, the interface must come back."""
    restore_afterwards(ours)
    refusal = ours.adapter.refuse(verb, 1)
    tune(ours, "-G", "rx 64", fail=False)
    refusal.wait()
    check_recovery(ours, peer)
    wait_equal("the SRQ", lambda: ours.adapter.objects()["srq_capacity"], ethtool.rings(ours)[0])


@case(
    (),
    {
        "debug_level": ("debug_level", "path resolved"),
        "mcast_debug_level": ("mcast_debug_level", "group joined"),
    },
    layout=LAYOUT,
)
def debug_level_makes_it_talk(ours, peer, _intree, setting):
    parameter, word = setting

    def lines_at(level):
        (PARAMETERS / parameter).write_text(f"{level}\n")
        log = Log()
        ours.restart()
        Flow(ours, peer).warm(RC)
        Flow(peer, ours, to=new_group(4)).warm()
        return log.lines_with(word)

    defer((PARAMETERS / parameter).write_text, "0")
    ksft_true(lines_at(1), f"a line with: {word}")
    ksft_eq(lines_at(0), [])


if __name__ == "__main__":
    main()
