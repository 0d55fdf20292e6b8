# SPDX-License-Identifier: GPL-2.0
---
name: ipoib-rs
protocol: genetlink

doc: |
  The state of the IPoIB interfaces that ib_ipoib_rs drives, in the caller's
  network namespace. Reading needs no privilege. Documentation/diagnostics.md
  says what the values mean.

definitions:
  -
    type: enum
    name: origin
    doc: How an interface was created.
    entries:
      - port
      - sysfs
      - netlink
  -
    type: enum
    name: mode
    doc: The IPoIB mode.
    entries:
      - datagram
      - connected
  -
    type: enum
    name: no-carrier
    doc: Why there is no carrier.
    entries:
      - adapter-failed
      - interface-down
      - port-down
      - no-sm
      - no-pkey
      - no-gid
      - no-broadcast-group
      - rate-or-mtu-mismatch
      - join-refused
      - joining
  -
    type: enum
    name: sm-state
    doc: What the latest request to the subnet manager has shown.
    entries:
      - answers
      - silent
  -
    type: enum
    name: resource
    doc: What a cap limits. tx-memory is in bytes.
    entries:
      - peers
      - unused-paths
      - groups
      - send-only-groups
      - outgoing-connections
      - incoming-connections
      - connections-from-one-peer
      - half-open-connections
      - waiting-reqs
      - reqs-in-flight
      - path-queries-in-flight
      - joins-in-flight
      - tx-memory
  -
    type: enum
    name: transport
    doc: How unicast IP goes to a peer.
    entries:
      - none
      - ud
      - rc
  -
    type: enum
    name: peer-state
    doc: How far a peer's path and connections have come.
    entries:
      - resolving
      - unreachable
      - resolved
      - connecting
      - connected
      - receiving
  -
    type: enum
    name: ud-reason
    doc: Why a peer's packets go by UD.
    entries:
      - datagram-mode
      - peer-has-no-rc
      - connecting
      - refused
      - failed
      - idle
  -
    type: enum
    name: error
    doc: Why a path query, a connection or a join has failed.
    entries:
      - sa-refused
      - sa-silent
      - bad-reply
      - no-listener
      - stale
      - peer-full
      - rejected
      - no-answer
      - retries-exceeded
      - rnr-retries-exceeded
      - queue-failed
      - forgotten
      - own-limit
      - local-error
  -
    type: enum
    name: membership
    doc: Whether the host receives from a group.
    entries:
      - full
      - send-only
  -
    type: enum
    name: group-state
    doc: How far a group's join has come.
    entries:
      - joining
      - joined
      - refused
  -
    type: enum
    name: subject
    doc: What has changed.
    entries:
      - port
      - path
      - connection
      - group

attribute-sets:
  -
    name: link
    attributes:
      -
        name: ifindex
        doc: The interface's index.
        type: u32
      -
        name: sm-max-age-ms
        doc: |
          Has the subnet manager probed if sm-state is older than this, which is
          raised to 1000. The reply does not wait; see sm-probing.
        type: u32
      -
        name: adapter
        doc: The name of the RDMA device.
        type: string
      -
        name: port
        doc: The port's number, from 1.
        type: u32
      -
        name: pkey
        doc: The P_Key, with the bit for full membership.
        type: u32
      -
        name: limited-member
        doc: The port is only a limited member of the partition.
        type: flag
      -
        name: origin
        type: u32
        enum: origin
      -
        name: mode
        type: u32
        enum: mode
      -
        name: lanes
        doc: The channels in use.
        type: u32
      -
        name: no-carrier
        doc: Absent while there is a carrier.
        type: u32
        enum: no-carrier
      -
        name: sm-state
        doc: Absent unless the interface is up and the port active.
        type: u32
        enum: sm-state
      -
        name: sm-probing
        doc: The probe that sm-max-age-ms has asked for is under way.
        type: flag
      -
        name: peers
        doc: The rows of peer-get.
        type: u32
      -
        name: peers-ud
        doc: The peers that are reached by UD.
        type: u32
      -
        name: peers-stuck
        doc: Those whose connection was refused or has failed.
        type: u32
      -
        name: peers-unreachable
        doc: The peers to which the subnet manager has no path.
        type: u32
      -
        name: connections-out
        doc: Open connections to peers.
        type: u32
      -
        name: connections-in
        doc: Connections from peers.
        type: u32
      -
        name: srq-level
        doc: |
          The buffers that the port's SRQ is kept filled with, once a peer has
          connected. Absent without an SRQ.
        type: u32
      -
        name: srq-size
        doc: The highest level that the SRQ can have.
        type: u32
      -
        name: cap
        doc: One for each cap that applies.
        type: nest
        nested-attributes: cap
        multi-attr: true
  -
    name: cap
    attributes:
      -
        name: resource
        type: u32
        enum: resource
      -
        name: used
        doc: How much is in use.
        type: uint
      -
        name: limit
        doc: How much may be.
        type: uint
  -
    name: peer
    attributes:
      -
        name: ifindex
        doc: The interface's index.
        type: u32
      -
        name: gid
        doc: The GID in the peer's link address.
        type: binary
        display-hint: ipv6
        checks:
          exact-len: 16
      -
        name: qpn
        doc: The QP number in it.
        type: u32
      -
        name: lid
        doc: The peer's LID, or 0.
        type: u32
      -
        name: transport
        type: u32
        enum: transport
      -
        name: state
        type: u32
        enum: peer-state
      -
        name: mtu
        doc: The largest IP packet that reaches the peer unfragmented.
        type: u32
      -
        name: lanes
        doc: Our connections to the peer.
        type: u32
      -
        name: accepted
        doc: The peer's connections to us.
        type: u32
      -
        name: age
        doc: Seconds since the peer was added.
        type: uint
      -
        name: tx-packets
        doc: Packets that the stack has sent to the peer.
        type: uint
      -
        name: rx-packets
        doc: Packets received on its current connections.
        type: uint
      -
        name: reconnects
        doc: Connections opened after each channel's first.
        type: u32
      -
        name: last-error
        doc: The latest error, even if it has cleared.
        type: u32
        enum: error
      -
        name: ud-reason
        doc: Present if the transport is ud.
        type: u32
        enum: ud-reason
  -
    name: group
    attributes:
      -
        name: ifindex
        doc: The interface's index.
        type: u32
      -
        name: gid
        doc: The group's GID.
        type: binary
        display-hint: ipv6
        checks:
          exact-len: 16
      -
        name: lid
        doc: Its multicast LID, or 0.
        type: u32
      -
        name: membership
        type: u32
        enum: membership
      -
        name: state
        type: u32
        enum: group-state
      -
        name: mtu
        doc: The largest IP packet that is not fragmented.
        type: u32
      -
        name: age
        doc: Seconds since the group was added.
        type: uint
      -
        name: tx-packets
        doc: Packets that the stack has sent to the group.
        type: uint
      -
        name: rejoins
        doc: Joins after the first.
        type: u32
      -
        name: last-error
        doc: The latest error, even if it has cleared.
        type: u32
        enum: error
  -
    name: change
    attributes:
      -
        name: ifindex
        doc: The interface's index.
        type: u32
      -
        name: subject
        type: u32
        enum: subject
      -
        name: gid
        doc: The GID of the peer, the group or the port.
        type: binary
        display-hint: ipv6
        checks:
          exact-len: 16
      -
        name: qpn
        doc: The QP number in the peer's link address.
        type: u32
      -
        name: lid
        doc: The LID, or 0.
        type: u32
      -
        name: lane
        doc: A connection's channel.
        type: u32
      -
        name: event
        doc: What has happened, as the tracepoints name it.
        type: string
      -
        name: cause
        doc: Why, if there is a cause.
        type: string

operations:
  list:
    -
      name: link-get
      doc: An interface's state and gauges.
      attribute-set: link
      do: &link-get
        request:
          attributes:
            - ifindex
            - sm-max-age-ms
        reply:
          attributes:
            - ifindex
            - adapter
            - port
            - pkey
            - limited-member
            - origin
            - mode
            - lanes
            - no-carrier
            - sm-state
            - sm-probing
            - peers
            - peers-ud
            - peers-stuck
            - peers-unreachable
            - connections-out
            - connections-in
            - srq-level
            - srq-size
            - cap
      dump: *link-get
    -
      name: peer-get
      doc: |
        The peers of one interface, or of all. A peer that comes, goes or is
        first sent to during the dump may be missing.
      attribute-set: peer
      dump:
        request:
          attributes:
            - ifindex
        reply:
          attributes:
            - ifindex
            - gid
            - qpn
            - lid
            - transport
            - state
            - mtu
            - lanes
            - accepted
            - age
            - tx-packets
            - rx-packets
            - reconnects
            - last-error
            - ud-reason
    -
      name: group-get
      doc: The multicast groups of one interface, or of all.
      attribute-set: group
      dump:
        request:
          attributes:
            - ifindex
        reply:
          attributes:
            - ifindex
            - gid
            - lid
            - membership
            - state
            - mtu
            - age
            - tx-packets
            - rejoins
            - last-error
    -
      name: peer-forget
      doc: |
        Closes the connections to and from the peers with this GID, and with
        this QP number if one is given. Their path is not used until the subnet
        manager has given it again, by any of the port's interfaces in that
        partition.
      attribute-set: peer
      flags: [admin-perm]
      do:
        request:
          attributes:
            - ifindex
            - gid
            - qpn
    -
      name: change-ntf
      doc: A change of a port, a path, a connection or a group.
      attribute-set: change
      mcgrp: monitor
      event:
        attributes:
          - ifindex
          - subject
          - gid
          - qpn
          - lid
          - lane
          - event
          - cause

mcast-groups:
  list:
    -
      name: monitor
