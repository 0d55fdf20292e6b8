#!/usr/bin/env python3
# SPDX-License-Identifier: GPL-2.0
"""vhca's captures, and what our driver puts on the wire, with Wireshark's dissectors as the judge.

tshark is slow to start, so most cases look at one capture of a fabric's whole life.
"""

import errno
import functools
import ipaddress
import os
import re
import signal
import subprocess
import tempfile

from lib import mad, vhca
from lib.cases import case, main
from lib.fabric import SCRIPT, fabric, run
from lib.host import CONNECTED_MTU
from lib.kernel import Log, errno_of_write
from lib.kselftest import KsftFailEx, defer, ksft_eq, ksft_ge, ksft_gt, ksft_in
from lib.traffic import RC, UDP_HEADERS, Flow
from lib.wait import DEADLINE, settle, wait_for

LAYOUT = "ours intree"
CONTROL = vhca.CONTROLS / "capture"
STREAM = vhca.CONTROLS / "capture.pcapng"

GROUPS = {4: "239.255.47.55", 6: "ff02::4755:1"}
BROADCAST_MGID = "ff12:401b:ffff::ffff:ffff"
MGIDS = {4: "ff12:401b:ffff::fff:2f37", 6: "ff12:601b:ffff::4755:1"}
# Wireshark guesses a protocol from any other port, and then finds random bytes malformed.
DISCARD = 9
# These need padding, fragments on UD, and several packets on RC.
FRAGMENTED, LARGE = 9001, 60001
IPOIB_HEADER = 4
RC_MTU = 4096

SEND_FIRST, SEND_MIDDLE, SEND_LAST, ACKNOWLEDGE = 0, 1, 2, 17
METHOD_SET, METHOD_RESPONSE = 0x02, 0x81

IB_FIELDS = """
    lrh.vl lrh.slid lrh.dlid lrh.pktlen grh.paylen grh.sgid grh.dgid
    bth.opcode bth.destqp bth.psn bth.padcnt deth.srcqp deth.q_key aeth.syndrome.opcode
    mad.mgmtclass mad.method mad.status mad.transactionid nodeinfo.portguid portinfo.lid
    mcmemberrecord.mgid mcmemberrecord.portgid mcmemberrecord.mlid mcmemberrecord.q_key
    cm.req cm.req.serviceid cm.req.localqpn cm.req.prim_remotegid cm.req.private
    cm.rep cm.rep.remotecommid cm.rep.localqpn cm.rep.private
    cm.rtu.localcommid cm.rtu.remotecommid cm.rtu.private
""".split()
OTHER_FIELDS = """
    frame.number frame.len erf.lctr _ws.malformed _ws.expert.message _ws.expert.severity
    arp.opcode arp.hw.type arp.src.hw arp.src.proto_ipv4 arp.dst.proto_ipv4
    ip.dst ipv6.dst ip.fragment.count ipv6.fragment.count udp.length udp.checksum.status
""".split()
SEVERITY_WARNING = 0x600000
# Wireshark takes the first packet of a long SEND for the whole, and misses the rest.
CUT_SHORT = re.compile(r"|IPv4 total length exceeds packet length .*|Bad length value \d+ > IP .*")


def decode(path):
    """A dictionary for each packet, of the fields that tshark found in it."""
    names = [f"infiniband.{name}" for name in IB_FIELDS] + OTHER_FIELDS
    command = ["tshark", "-n", "-r", str(path), "-o", "udp.check_checksum:TRUE", "-T", "fields"]
    lines = run(*command, *(f"-e{name}" for name in names)).stdout.splitlines()
    rows = (zip(IB_FIELDS + OTHER_FIELDS, line.split("\t"), strict=True) for line in lines)
    return [{name: parse(value) for name, value in row if value} for row in rows]


def parse(value):
    """Only what tshark shows as one number. Bytes have no prefix, and may be all digits."""
    return int(value, 0) if re.fullmatch(r"0x[0-9a-f]+|\d{1,9}", value) else value


def send_large(flow):
    """Not of random bytes, which Wireshark might take for the header of another protocol."""
    flow.tx.sendto(b"x" * LARGE, flow.destination)
    flow.expect([b"x" * LARGE])


def stop_first_capture():
    run(str(SCRIPT), "stop_capture")


@functools.cache
def recording(ours, peer):
    for sender, receiver in (ours, peer), (peer, ours):
        flow = Flow(sender, receiver, ports=(0, DISCARD)).warm(RC)
        send_large(flow)
        flow.rx.close()
    for version, group in GROUPS.items():
        flow = Flow(ours, peer, version, to=group, ports=(0, DISCARD)).warm()
        flow.expect(flow.send([FRAGMENTED]))
        flow.rx.close()
    for host in ours, peer:
        wait_for(f"{host}'s RTU", lambda host=host: int(host.port.read("cm_rx_msgs/rtu")))
    stop_first_capture()
    counts = vhca.read_counts(CONTROL)
    packets = decode(os.environ["FABRIC_CAPTURE"])
    ksft_eq((len(packets), 0), (counts["packets"], counts["dropped"]))
    return packets


def having(packets, fields):
    """There must be some. A field that is given as `...` may have any value."""
    found = [
        packet
        for packet in packets
        if all(name in packet and value in (..., packet[name]) for name, value in fields.items())
    ]
    if not found:
        raise KsftFailEx(f"no packet has {fields}")
    return found


def sent_by(host, packets):
    return having(packets, {"lrh.slid": host.port.lid()})


def gid(host):
    return str(ipaddress.IPv6Address(host.port.gid()))


def check_private_data(data, host):
    """The QP number and the receive size of RFC 4755, section 6."""
    ksft_eq(int(data[2:8], 16), mad.ud_qp_number(host))
    ksft_eq(int(data[8:16], 16), CONNECTED_MTU + IPOIB_HEADER)


@case(layout=LAYOUT)
def nothing_is_malformed(ours, peer):
    for packet in recording(ours, peer):
        ksft_eq(packet["frame.len"], packet["lrh.pktlen"] * 4 + 2, packet)
        if "grh.paylen" in packet:
            ksft_eq(packet["frame.len"], 8 + 40 + packet["grh.paylen"] + 2, packet)
        if packet["bth.opcode"] == SEND_FIRST:
            complaints = packet.get("_ws.expert.message", "").split(",")
            ksft_eq([text for text in complaints if not CUT_SHORT.fullmatch(text)], [], packet)
        else:
            severities = str(packet.get("_ws.expert.severity", 0)).split(",")
            ksft_gt(SEVERITY_WARNING, max(map(int, severities)), packet)
            ksft_eq(packet.get("_ws.malformed"), None, packet)


@case(layout=LAYOUT)
def opensm_finds_a_port_and_gives_it_a_lid(ours, peer):
    smps = having(recording(ours, peer), {"bth.destqp": 0})
    ksft_eq({(smp["lrh.vl"], smp["deth.srcqp"]) for smp in smps}, {(15, 0)})
    directed = having(smps, {"mad.mgmtclass": 0x81, "lrh.dlid": 0xFFFF})
    having(directed, {"mad.method": METHOD_RESPONSE, "nodeinfo.portguid": int(peer.port.guid(), 0)})
    setting = {"portinfo.lid": peer.port.lid()}
    request = having(directed, setting | {"mad.method": METHOD_SET})[0]
    reply = {"mad.method": METHOD_RESPONSE, "mad.transactionid": request["mad.transactionid"]}
    having(directed, setting | reply)


@case(layout=LAYOUT)
def joins_lead_to_the_groups_that_are_sent_to(ours, peer):
    packets = recording(ours, peer)
    for mgid in BROADCAST_MGID, *MGIDS.values():
        member = {"mcmemberrecord.mgid": mgid, "mcmemberrecord.portgid": gid(ours)}
        joins = having(packets, member | {"bth.destqp": 1})
        having(joins, {"mad.method": METHOD_SET})
        reply = having(joins, {"mad.method": METHOD_RESPONSE, "mad.status": 0})[0]
        datagram = having(packets, {"grh.sgid": gid(ours), "grh.dgid": mgid})[0]
        ksft_eq(datagram["lrh.dlid"], reply["mcmemberrecord.mlid"])
        ksft_eq(datagram["deth.q_key"], reply["mcmemberrecord.q_key"])
        ksft_eq(datagram["bth.destqp"], 0xFFFFFF)


@case(layout=LAYOUT)
def arp_asks_the_broadcast_group(ours, peer):
    packets = recording(ours, peer)
    asking = {"arp.opcode": 1, "arp.dst.proto_ipv4": peer.addresses[4]}
    request = having(sent_by(ours, packets), asking)[0]
    ksft_eq(request["grh.dgid"], BROADCAST_MGID)
    ksft_eq(request["deth.srcqp"], mad.ud_qp_number(ours))
    ksft_eq((request["arp.hw.type"], request["arp.src.hw"]), (32, ours.link_address().hex()))
    reply = having(packets, {"arp.opcode": 2, "arp.src.proto_ipv4": peer.addresses[4]})[0]
    ksft_eq((reply["lrh.dlid"], reply["bth.destqp"]), (ours.port.lid(), mad.ud_qp_number(ours)))


def handshake(active, passive, packets):
    """The REQ, REP and RTU of a connection."""
    rtu = having(sent_by(active, packets), {"cm.rtu.localcommid": ...})[0]
    req = having(sent_by(active, packets), {"cm.req": rtu["cm.rtu.localcommid"]})[0]
    rep = having(sent_by(passive, packets), {"cm.rep": rtu["cm.rtu.remotecommid"]})[0]
    ksft_eq(rep["cm.rep.remotecommid"], req["cm.req"])
    ksft_gt(rep["frame.number"], req["frame.number"])
    ksft_gt(rtu["frame.number"], rep["frame.number"])
    return req, rep, rtu


@case(layout=LAYOUT)
def our_req_and_rtu(ours, peer):
    req, _, rtu = handshake(ours, peer, recording(ours, peer))
    ksft_eq(req["cm.req.serviceid"], mad.LINUX_SERVICE | mad.ud_qp_number(peer))
    ksft_eq(req["cm.req.prim_remotegid"], gid(peer))
    check_private_data(req["cm.req.private"], ours)
    check_private_data(rtu["cm.rtu.private"], ours)


@case(layout=LAYOUT)
def our_rep(ours, peer):
    _, rep, _ = handshake(peer, ours, recording(ours, peer))
    check_private_data(rep["cm.rep.private"], ours)


@case(layout=LAYOUT)
def large_send_is_cut_at_the_path_mtu_and_acknowledged(ours, peer):
    packets = recording(ours, peer)
    first = having(sent_by(ours, packets), {"bth.opcode": SEND_FIRST})[0]
    rep = having(sent_by(peer, packets), {"cm.rep.localqpn": first["bth.destqp"]})[0]
    req = having(packets, {"cm.req": rep["cm.rep.remotecommid"]})[0]
    whole, rest = divmod(IPOIB_HEADER + UDP_HEADERS[4] + LARGE, RC_MTU)
    *parts, ack = packets[first["frame.number"] - 1 :][: whole + 2]

    opcodes = [SEND_FIRST, *[SEND_MIDDLE] * (whole - 1), SEND_LAST]
    ksft_eq([part["bth.opcode"] for part in parts], opcodes)
    sizes = [part["frame.len"] - 26 - part["bth.padcnt"] for part in parts]
    ksft_eq(sizes, [RC_MTU] * whole + [rest])
    steps = [(part["bth.psn"] - first["bth.psn"]) % (1 << 24) for part in parts]
    ksft_eq(steps, list(range(whole + 1)))
    ksft_eq((ack["bth.opcode"], ack["aeth.syndrome.opcode"]), (ACKNOWLEDGE, 0))
    ksft_eq((ack["bth.destqp"], ack["bth.psn"]), (req["cm.req.localqpn"], parts[-1]["bth.psn"]))


@case(layout=LAYOUT)
def fragments_make_up_their_datagram(ours, peer):
    packets = sent_by(ours, recording(ours, peer))
    for version, ip in (4, "ip"), (6, "ipv6"):
        to_group = having(packets, {f"{ip}.dst": GROUPS[version], "grh.dgid": MGIDS[version]})
        (last,) = having(to_group, {f"{ip}.fragment.count": ...})
        ksft_eq(last[f"{ip}.fragment.count"], FRAGMENTED // vhca.UD_MTU + 1)
        ksft_eq((last["udp.length"], last["udp.checksum.status"]), (8 + FRAGMENTED, 1))


def start_capture(words):
    stop_first_capture()
    CONTROL.write_text(words)
    defer(CONTROL.write_text, "off")


@case(layout=LAYOUT)
def full_buffer_drops_whole_packets_and_says_so(ours, peer):
    flow = Flow(ours, peer, ports=(0, DISCARD)).warm(RC)
    log = Log()
    start_capture("on 8")
    with tempfile.NamedTemporaryFile() as file, open(STREAM, "rb", buffering=0) as stream:
        # The second round goes past the buffer's end.
        for _ in range(2):
            send_large(flow)
            counts = vhca.read_counts(CONTROL)
            ksft_ge(8 << 10, counts["unread_bytes"])
            while vhca.read_counts(CONTROL)["unread_bytes"]:
                file.write(stream.read(1000))
        flow.expect(flow.send([64]))
        CONTROL.write_text("off")
        file.write(stream.read())
        file.flush()
        packets = decode(file.name)

    totals = vhca.read_counts(CONTROL)
    ksft_ge(counts["dropped"], 2 * (LARGE // RC_MTU - 1))
    ksft_eq(len(packets), totals["packets"] - totals["dropped"])
    ksft_ge(sum(packet["erf.lctr"] for packet in packets), counts["dropped"])
    ksft_eq({packet["frame.len"] - packet["lrh.pktlen"] * 4 for packet in packets}, {2})
    report = f"ib_vhca: the capture dropped {totals['dropped']} of {totals['packets']} packets"
    ksft_in(report, log.lines_with("capture"))

    flow.expect(flow.send([64]))
    ksft_eq(vhca.read_counts(CONTROL), totals, "it is off")


@case(layout=LAYOUT)
def control_refuses_bad_values(*_hosts):
    start_capture("1 64\n")
    ksft_eq(errno_of_write(CONTROL, b"on"), errno.EBUSY)
    for words in b"\n", b"maybe", b"on 7", b"on 262145", b"on -8", b"on 8 8", b"off 8":
        ksft_eq(errno_of_write(CONTROL, words), errno.EINVAL, words)
    ksft_eq(vhca.read_counts(CONTROL)["on"], 1)


@case(layout=LAYOUT)
def waiting_reader_can_be_interrupted(*hosts):
    # Any packet would end the read too.
    defer(fabric.spoil)
    for host in hosts:
        host.port.set_cable("down")
    start_capture("ON")
    with subprocess.Popen(["cat", STREAM], stdout=subprocess.DEVNULL) as reader:
        wait_for("the reader", lambda: vhca.read_counts(CONTROL)["unread_bytes"] == 0)
        settle()
        reader.terminate()
        try:
            ksft_eq(reader.wait(DEADLINE), -signal.SIGTERM)
        finally:
            CONTROL.write_text("off")


if __name__ == "__main__":
    with tempfile.NamedTemporaryFile(suffix=".pcapng") as capture:
        os.environ["FABRIC_CAPTURE"] = capture.name
        main()
