// SPDX-License-Identifier: GPL-2.0

//! An adapter's port: its cable, its counters, and the faults that a test has asked for.

use std::fmt;
use subnet::{
    agent::{Agent, MAX_GUIDS},
    bits,
    faults::{
        Action, Kind, Menu, Named, Rules, SentMads, GROUPS, MADS, QP_EVENTS, SA_REPLIES, SENDS,
    },
    header::Header,
    kinds,
    port_info::PortState,
    Mad,
};

kinds! {
    pub enum Cable {
        Up: "up",
        Down: "down",
        Stalled: "stalled",
    }
}

kinds! {
    /// They mean what vhca's do.
    pub enum Count {
        UdTxPackets: "ud_tx_packets",
        UdTxBytes: "ud_tx_bytes",
        UdRxPackets: "ud_rx_packets",
        UdRxBytes: "ud_rx_bytes",
        McastTxPackets: "mcast_tx_packets",
        McastTxBytes: "mcast_tx_bytes",
        McastRxPackets: "mcast_rx_packets",
        McastRxBytes: "mcast_rx_bytes",
        RcTxPackets: "rc_tx_packets",
        RcTxBytes: "rc_tx_bytes",
        RcRxPackets: "rc_rx_packets",
        RcRxBytes: "rc_rx_bytes",
        MadTxPackets: "mad_tx_packets",
        MadTxBytes: "mad_tx_bytes",
        MadRxPackets: "mad_rx_packets",
        MadRxBytes: "mad_rx_bytes",
        CsumInserted: "csum_inserted",
        CsumIgnored: "csum_ignored",
        CsumVerified: "csum_verified",
        LsoSends: "lso_sends",
        LsoSegments: "lso_segments",
        SendDoorbells: "send_doorbells",
        SendWrs: "send_wrs",
        SendWrsInline: "send_wrs_inline",
        SendCompletions: "send_completions",
        RecvCompletions: "recv_completions",
        Interrupts: "interrupts",
        CommEstEvents: "comm_est_events",
        LastWqeEvents: "last_wqe_events",
        RnrNaksSent: "rnr_naks_sent",
        RnrNaksReceived: "rnr_naks_received",
        AckTimeouts: "ack_timeouts",
        RetryExceeded: "retry_exceeded",
        RnrRetryExceeded: "rnr_retry_exceeded",
        DropNoBuffer: "drop_no_buffer",
        DropNoQp: "drop_no_qp",
        DropPkey: "drop_pkey",
        DropQkey: "drop_qkey",
        DropPsn: "drop_psn",
        DropNoRoute: "drop_no_route",
    }
}

/// By [`Action`].
static MENUS: [Menu; Action::ALL.len()] = [
    Menu {
        struck: "dropped",
        counted: MADS | SENDS | QP_EVENTS | bits!(Kind: Ack PortEvent),
        switched: 0,
        groups: GROUPS,
    },
    Menu {
        struck: "held",
        counted: MADS,
        switched: SENDS,
        groups: GROUPS,
    },
    Menu {
        struck: "repeated",
        counted: MADS,
        switched: 0,
        groups: GROUPS,
    },
    Menu {
        struck: "failed",
        counted: SA_REPLIES | SENDS | bits!(Kind: PathDgid RepQpn RepSize Rnr Runt Bit),
        switched: 0,
        groups: &[],
    },
];

pub(super) struct HeldMad {
    pub kind: Kind,
    pub from: super::PortRef,
    pub header: Header,
    pub mad: Mad,
}

pub struct Port {
    pub agent: Agent,
    pub cable: Cable,
    /// Whether the card lets the link come up.
    pub is_open: bool,
    /// The switch's port at the other end of the cable.
    pub(super) socket: u8,
    /// Whether the switch has the link up.
    pub(super) is_trained: bool,
    /// The subnet manager has asked for the link to go down and come up again.
    pub(super) wants_training: bool,
    pub(super) sent_mads: SentMads,
    pub(super) held: Vec<HeldMad>,
    /// How many messages [`Port::damage`] has had.
    damaged: usize,
    counts: [u64; Count::ALL.len()],
    rules: [Rules<Kind>; Action::ALL.len()],
}

impl Port {
    pub(super) fn new(guid: u64, socket: u8) -> Self {
        Self {
            agent: Agent::new(guid, MAX_GUIDS),
            cable: Cable::Up,
            is_open: true,
            socket,
            is_trained: false,
            wants_training: false,
            sent_mads: SentMads::default(),
            held: Vec::new(),
            damaged: 0,
            counts: [0; Count::ALL.len()],
            rules: MENUS.each_ref().map(Rules::new),
        }
    }

    /// Ends every fault.
    pub(super) fn mend(&mut self) {
        self.cable = Cable::Up;
        self.held.clear();
        for rules in &mut self.rules {
            rules.set("none");
        }
    }

    /// A copy of a message with one bit wrong. Any 256 in a row have each of the first and the last
    /// 128 bits wrong once.
    pub(super) fn damage(&mut self, message: &[u8]) -> Vec<u8> {
        self.damaged += 1;
        let (bit, mut copy) = (self.damaged / 2 % 128, message.to_vec());
        let byte = match self.damaged % 2 {
            0 => copy.get_mut(bit / 8),
            _ => copy.iter_mut().nth_back(bit / 8),
        };
        byte.into_iter().for_each(|byte| *byte ^= 1 << (bit % 8));
        copy
    }

    pub(super) fn carries_data(&self) -> bool {
        self.agent.info.has_reached(PortState::Armed) && self.cable == Cable::Up
    }

    pub fn count(&mut self, count: Count) {
        self.counts[count.index()] += 1;
    }

    /// Counts a message in `packets`, and its bytes in the counter after that.
    pub(super) fn count_message(&mut self, packets: Count, len: usize) {
        self.count(packets);
        self.counts[packets.index() + 1] += len as u64;
    }

    pub fn counted(&self, count: Count) -> u64 {
        self.counts[count.index()]
    }

    pub(super) fn rules(&mut self, action: Action) -> &mut Rules<Kind> {
        &mut self.rules[action as usize]
    }

    pub(super) fn strikes(&mut self, action: Action, kind: Kind) -> bool {
        self.rules(action).strikes(kind)
    }
}

/// The file `counters`.
impl fmt::Display for Port {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names = Count::ALL.iter().map(|(_, name)| name);
        f.write_str(&crate::control::lines(names.zip(self.counts)))?;
        self.sent_mads.show_counts(f)?;
        self.rules.iter().try_for_each(|rules| rules.show_counts(f))
    }
}
