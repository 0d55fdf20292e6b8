// SPDX-License-Identifier: GPL-2.0

//! Send queues: from a doorbell to the fabric's requests, and from their ends to CQEs.

use super::{capabilities::MAX_SEND_WQE, check_key, receive::cqe, Objects};
use crate::{
    fabric::{Address, Count, Hca, Path, Piece, QpKind, Request, Status},
    queues::{
        send::{self, opcode, take, SendQueue, Sent},
        SEGMENT,
    },
    require, violation,
    violation::Checked,
};
use subnet::{
    agent::{Agent, MAX_GUIDS},
    header::{GlobalRoute, GRH_LEN},
    smp::{get16, get32},
};

/// The segment with which every WQE starts.
mod control {
    pub const OPCODE: usize = 3;
    pub const SEGMENTS: usize = 7;
    pub const FLAGS: usize = 11;

    /// Beside the opcode: the LSO headers are longer than a cache line.
    pub const BIG_HEADER: u8 = 0x40;
    pub const CHECKSUMS: u8 = 0x30;
    pub const SIGNALED: u8 = 0x0c;
    pub const SOLICITED: u8 = 0x02;
}

/// The address of a datagram.
mod av {
    pub const LEN: usize = 48;
    pub const PORT_AND_PD: usize = 0;
    pub const PATH_BITS: usize = 5;
    pub const LID: usize = 6;
    pub const GID_INDEX: usize = 9;
    pub const HOP_LIMIT: usize = 11;
    pub const SL_CLASS_AND_FLOW: usize = 12;
    pub const GID: usize = 16;
    pub const QPN: usize = 32;
    pub const QKEY: usize = 36;
}

const CACHE_LINE: usize = 64;

/// The next WQE, if its owner bit shows that the driver has written it in this pass.
fn fetch(queue: &mut SendQueue, hca: &Hca, qpn: u32) -> Checked<Option<Vec<u8>>> {
    let mut wqe = queue.shape.read(hca, queue.fetched)?;
    if (wqe[0] >> 7 != 0) != (usize::from(queue.fetched) & queue.shape.entries != 0) {
        return Ok(None);
    }
    require!(
        queue.sent.len() < queue.shape.entries,
        SendQueueFull,
        "QP {qpn:#x}"
    );
    let len = usize::from(wqe[control::SEGMENTS] & 0x3f) * SEGMENT;
    let fits = (1..=MAX_SEND_WQE.min(queue.shape.stride)).contains(&len);
    require!(
        fits,
        BadRequest,
        "a WQE of {len} bytes, in a slot of {}",
        queue.shape.stride
    );
    wqe.truncate(len);
    queue.fetched = queue.fetched.wrapping_add(1);
    Ok(Some(wqe))
}

/// What decides the form of a QP's WQEs.
struct Parser<'a> {
    kind: QpKind,
    /// What an address must have in its first word.
    port_and_pd: u32,
    longest: usize,
    agent: &'a Agent,
}

fn length(pieces: &[Piece]) -> usize {
    let lens = pieces.iter().map(|piece| match piece {
        Piece::Inline(bytes) => bytes.len(),
        Piece::Memory { len, .. } => *len,
    });
    lens.sum()
}

impl Parser<'_> {
    fn address(&self, av: &[u8]) -> Checked<Address> {
        let owner = get32(av, av::PORT_AND_PD);
        require!(
            owner == self.port_and_pd,
            BadRequest,
            "an AH of port and PD {owner:#x}"
        );
        let class = get32(av, av::SL_CLASS_AND_FLOW);
        let global = GlobalRoute {
            dgid: av[av::GID..av::QPN].try_into().unwrap_or_default(),
            sgid_index: av[av::GID_INDEX],
            flow_label: class,
            hop_limit: av[av::HOP_LIMIT],
            traffic_class: (class >> 20) as u8,
        };
        Ok(Address {
            path: Path {
                dlid: get16(av, av::LID),
                sl: (class >> 28) as u8,
                path_bits: av[av::PATH_BITS] & 0x7f,
                global: (av[av::PATH_BITS] & 0x80 != 0).then_some(global),
            },
            qpn: get32(av, av::QPN) & 0xff_ffff,
            qkey: get32(av, av::QKEY),
            pkey: None,
        })
    }

    /// A packet of QP0 or QP1 starts with the headers that the driver has built, inline, and ends with
    /// room for its CRC.
    fn parse_raw(&self, mut pieces: Vec<Piece>) -> Checked<Request> {
        const LRH_LEN: usize = 8;
        const TRANSPORT_LEN: usize = 12 + 8;
        const HAS_GRH: u8 = 3;
        const UD_SEND_ONLY: u8 = 0x64;
        const MANAGEMENT_LANE: u8 = 15;

        let words = length(&pieces).div_ceil(4);
        let has_crc = matches!(pieces.pop(), Some(Piece::Inline(crc)) if crc.len() == 4);
        let mut headers = Vec::new();
        while let Some(Piece::Inline(part)) = pieces.first() {
            headers.extend(part);
            pieces.remove(0);
        }
        let grh_len = if headers.get(1).is_some_and(|it| it & 3 == HAS_GRH) {
            GRH_LEN
        } else {
            0
        };
        let is_whole = has_crc && headers.len() == LRH_LEN + grh_len + TRANSPORT_LEN;
        require!(
            is_whole,
            BadRequest,
            "a packet with the headers {headers:02x?}"
        );
        let (lrh, rest) = headers.split_at(LRH_LEN);
        let (grh, transport) = rest.split_at(grh_len);
        let is_sound = usize::from(get16(lrh, 4) & 0x7ff) == words
            && (lrh[0] >> 4 == MANAGEMENT_LANE) == (self.kind == QpKind::Smi)
            && transport[0] == UD_SEND_ONLY;
        require!(
            is_sound,
            BadRequest,
            "a packet of {words} words with {headers:02x?}"
        );
        let source =
            |grh: &[u8]| (0..MAX_GUIDS).find(|index| self.agent.gid((*index).into()) == grh[8..24]);
        let global = grh.last_chunk().map(|dgid| GlobalRoute {
            dgid: *dgid,
            sgid_index: source(grh).unwrap_or(0),
            flow_label: get32(grh, 0),
            hop_limit: grh[7],
            traffic_class: (get32(grh, 0) >> 20) as u8,
        });
        let address = Address {
            path: Path {
                dlid: get16(lrh, 2),
                sl: lrh[1] >> 4,
                path_bits: lrh[7] & 0x7f,
                global,
            },
            qpn: get32(transport, 4) & 0xff_ffff,
            qkey: get32(transport, 12),
            pkey: Some(get16(transport, 2)),
        };
        let solicited = transport[1] & 0x80 != 0;
        Ok(Request {
            pieces: Some(pieces),
            address,
            solicited,
            ..Request::default()
        })
    }

    fn parse(&self, mut wqe: &[u8]) -> Checked<Request> {
        let control = take(&mut wqe, SEGMENT)?;
        let (mut request, mut pieces) = (Request::default(), Vec::new());
        let is_lso = match (control[control::OPCODE] & 0x1f, self.kind) {
            (opcode::SEND, QpKind::Smi | QpKind::Gsi) => {
                return self.parse_raw(send::pieces(wqe, check_key)?)
            }
            (opcode::SEND, _) => false,
            (opcode::LSO, QpKind::Ud) => true,
            (opcode, kind) => {
                return Err(violation!(
                    BadRequest,
                    "opcode {opcode:#x} on a {kind:?} QP"
                ))
            }
        };
        request.solicited = control[control::FLAGS] & control::SOLICITED != 0;
        request.wants_checksums = control[control::FLAGS] & control::CHECKSUMS != 0;
        match self.kind {
            QpKind::Ud => request.address = self.address(take(&mut wqe, av::LEN)?)?,
            _ => require!(
                !request.wants_checksums,
                BadOffload,
                "checksums on an RC QP"
            ),
        }
        if is_lso {
            let sizes = take(&mut { wqe }, 4)?;
            let (mss, headers_len) = (get16(sizes, 0).into(), get16(sizes, 2).into());
            let is_big = control[control::OPCODE] & control::BIG_HEADER != 0;
            require!(
                is_big || 4 + headers_len <= CACHE_LINE,
                BadOffload,
                "headers of {headers_len} bytes"
            );
            pieces.push(Piece::Inline(
                take(&mut wqe, 4 + headers_len)?[4..].to_vec(),
            ));
            request.segments = Some((headers_len, mss));
        }
        pieces.extend(send::pieces(wqe, check_key)?);
        let len = length(&pieces);
        require!(
            len <= self.longest,
            OversizedSend,
            "{len} bytes, on a QP for {}",
            self.longest
        );
        request.pieces = Some(pieces);
        Ok(request)
    }
}

impl Objects {
    /// Takes a send doorbell, which names only the QP.
    pub(super) fn fetch_sends(&mut self, hca: &mut Hca, uar: u32, qpn: u32) -> Checked {
        let queues = self
            .qps
            .objects
            .get_mut(&qpn)
            .filter(|it| it.sends.uar == uar);
        let queues =
            queues.ok_or_else(|| violation!(BadDoorbell, "UAR {uar} has no QP {qpn:#x}"))?;
        let (kind, port) = hca.qp(qpn).map(|qp| (qp.kind, qp.context.port))?;
        hca.count(qpn, Count::SendDoorbells);
        while let Some(wqe) =
            fetch(&mut queues.sends, hca, qpn).inspect_err(|_| hca.break_qp(qpn))?
        {
            let parser = Parser {
                kind,
                port_and_pd: ((port as u32 + 1) << 24) | queues.pd,
                longest: queues.longest,
                agent: &hca.ports[port].agent,
            };
            let parsed = parser.parse(&wqe);
            // The QP's state is checked first, since one that is not ready has no longest message.
            let request = match queues.longest {
                0 => Request::default(),
                _ => send::or_failing(hca, parsed),
            };
            hca.post(qpn, request)?;
            queues.sends.sent.push_back(Sent {
                counter: queues.sends.fetched.wrapping_sub(1),
                opcode: wqe[control::OPCODE] & 0x1f,
                is_signaled: wqe[control::FLAGS] & control::SIGNALED != 0,
            });
        }
        Ok(())
    }

    pub(super) fn complete_send(&mut self, hca: &mut Hca, qpn: u32, status: Status) -> Checked {
        let queue = &mut self.qps.get(qpn)?.sends;
        let Some(sent) = queue.sent.pop_front().filter(|sent| sent.completes(status)) else {
            return Ok(());
        };
        let entry = cqe::new(cqe::IS_SEND, sent.opcode, qpn, sent.counter, status);
        hca.count(qpn, Count::SendCompletions);
        self.events
            .complete(hca, queue.cqn, entry, status != Status::Success)
    }
}
