// SPDX-License-Identifier: GPL-2.0

//! The packets that carry a message, and those that answer it.

use super::{
    packet::{Packet, RETH_LEN},
    Capture,
};
use crate::{
    port::PortRef,
    port_info::mtu_bytes,
    qp::{Qp, MASK_24},
    receive::Answer,
    smp::put,
    state::State,
    wire::{self, Header},
};
use rdma_provider::{Payload, Remote, Status};

/// The opcodes of an operation's only packet, and of its first, middle and last.
type Opcodes = [u8; 4];

const SEND: Opcodes = [0x04, 0x00, 0x01, 0x02];
const WRITE: Opcodes = [0x0a, 0x06, 0x07, 0x08];
const READ_RESPONSE: Opcodes = [0x10, 0x0d, 0x0e, 0x0f];
const READ_REQUEST: u8 = 0x0c;
const ACKNOWLEDGE: u8 = 0x11;
const UD_SEND: u8 = 0x64;

/// What an RC request asks of its peer.
#[derive(Clone, Copy)]
pub(crate) enum Ask {
    Send,
    Write(Remote),
    Read(Remote),
    /// A READ that is answered only when it is repeated.
    LateRead(Remote),
}

/// An RC request and its own memory, which holds a READ's data once that has been answered.
#[derive(Clone, Copy)]
pub(crate) struct Message<'a> {
    pub(crate) ask: Ask,
    pub(crate) payload: &'a Payload<'a>,
}

fn reth(remote: Remote, len: usize) -> [u8; RETH_LEN] {
    let mut reth = [0; RETH_LEN];
    put(&mut reth, 0, &remote.address.to_be_bytes());
    put(&mut reth, 8, &remote.key.to_be_bytes());
    put(&mut reth, 12, &(len as u32).to_be_bytes());
    reth
}

fn aeth(answer: Answer, responder: &Qp) -> [u8; 4] {
    let syndrome = match answer {
        // With no credit count.
        Answer::Ack => 0x1f,
        Answer::NotReady(timer) => 0x20 | (timer % 32),
        Answer::OutOfSequence(_) => 0x60,
        Answer::Failed(Status::RemoteInvalidRequest) => 0x61,
        Answer::Failed(Status::RemoteAccess) => 0x62,
        Answer::Failed(_) => 0x63,
    };
    ((u32::from(syndrome) << 24) | (responder.msn & MASK_24)).to_be_bytes()
}

impl Capture {
    #[inline(always)]
    pub(crate) fn see_datagram(&mut self, header: &Header, payload: &Payload<'_>) {
        if self.is_on {
            self.save_datagram(header, payload);
        }
    }

    #[cold]
    #[inline(never)]
    fn save_datagram(&mut self, header: &Header, payload: &Payload<'_>) {
        let deth = (u64::from(header.qkey) << 32) | u64::from(header.src_qpn);
        self.save(&Packet {
            header: *header,
            opcode: UD_SEND,
            wants_ack: false,
            extension: &deth.to_be_bytes(),
            payload: *payload,
            part: 0..payload.len(),
        });
    }

    /// Saves a packet that has no payload.
    fn save_bare(&mut self, header: Header, opcode: u8, extension: &[u8]) {
        self.save(&Packet {
            header,
            opcode,
            wants_ack: opcode == READ_REQUEST,
            extension,
            payload: Payload::from(&[][..]),
            part: 0..0,
        });
    }

    /// Saves the packets that carry `payload` on a path with that `mtu` code.
    fn save_in_parts(
        &mut self,
        header: Header,
        opcodes: Opcodes,
        extension: &[u8],
        payload: &Payload<'_>,
        mtu: u8,
    ) {
        let [only, first, middle, last] = opcodes;
        let (count, is_response) = (wire::packets(payload.len(), mtu), opcodes == READ_RESPONSE);
        for number in 0..count {
            let (is_first, is_last) = (number == 0, number + 1 == count);
            let is_extended = is_first || (is_last && is_response);
            let start = number as usize * mtu_bytes(mtu);
            self.save(&Packet {
                header: Header {
                    psn: header.psn.wrapping_add(number),
                    solicited: header.solicited && is_last && opcodes == SEND,
                    ..header
                },
                opcode: match (is_first, is_last) {
                    (true, true) => only,
                    (true, false) => first,
                    (false, false) => middle,
                    (false, true) => last,
                },
                wants_ack: is_last && !is_response,
                extension: if is_extended { extension } else { &[] },
                payload: *payload,
                part: start..payload.len().min(start + mtu_bytes(mtu)),
            });
        }
    }

    fn save_request(&mut self, mut header: Header, message: Message<'_>, mtu: u8) {
        let payload = message.payload;
        match message.ask {
            Ask::Send => self.save_in_parts(header, SEND, &[], payload, mtu),
            Ask::Write(remote) => {
                self.save_in_parts(header, WRITE, &reth(remote, payload.len()), payload, mtu);
            }
            Ask::Read(remote) | Ask::LateRead(remote) => {
                header.solicited = false;
                self.save_bare(header, READ_REQUEST, &reth(remote, payload.len()));
            }
        }
    }

    fn save_answer(
        &mut self,
        request: &Header,
        message: Message<'_>,
        mtu: u8,
        answer: Answer,
        responder: &Qp,
    ) {
        let (aeth, expected) = (aeth(answer, responder), responder.attrs.rq_psn);
        let mut header = Header {
            slid: request.dlid,
            dlid: request.slid,
            src_qpn: request.dest_qpn,
            dest_qpn: request.src_qpn,
            solicited: false,
            ..*request
        };
        header.psn = match (answer, message.ask) {
            (Answer::Ack, Ask::LateRead(_)) => return,
            (Answer::Ack, Ask::Read(_)) => {
                return self.save_in_parts(header, READ_RESPONSE, &aeth, message.payload, mtu);
            }
            (Answer::Ack, _) => expected.wrapping_sub(1),
            (Answer::OutOfSequence(_), _) => expected,
            (Answer::NotReady(_) | Answer::Failed(_), _) => request.psn,
        };
        self.save_bare(header, ACKNOWLEDGE, &aeth);
    }
}

impl State {
    /// Saves an RC request that went between those ports, and its `answer` if one came back.
    #[cold]
    #[inline(never)]
    pub(crate) fn save_exchange(
        &mut self,
        (from, to): (PortRef, PortRef),
        header: &Header,
        message: Message<'_>,
        answer: Option<Answer>,
    ) -> Option<()> {
        let qp = |at: PortRef, number| self.adapters.get(at.adapter)?.qps.get(Qp::id_of(number));
        let mtu = qp(from, header.src_qpn)?.attrs.path_mtu as u8;
        let capture = &mut self.shared.capture;
        capture.save_request(*header, message, mtu);
        capture.save_answer(header, message, mtu, answer?, qp(to, header.dest_qpn)?);
        Some(())
    }
}
