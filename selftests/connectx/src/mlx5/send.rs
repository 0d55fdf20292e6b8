// SPDX-License-Identifier: GPL-2.0

//! Send queues: from a doorbell to the fabric's requests, and from their ends to CQEs.

use super::{capabilities::MAX_SEND_WQE, queues::Mkey, receive::cqe, Objects};
use crate::{
    fabric::{Address, Count, Hca, Path, Piece, QpKind, Request, Status},
    queues::{
        send::{self, opcode, take, SendQueue, Sent},
        SEGMENT,
    },
    require,
    table::Table,
    violation,
    violation::Checked,
};
use subnet::{
    header::GlobalRoute,
    smp::{get16, get32},
};

/// A WQE takes whole blocks, and the queue's counts are of blocks.
pub const BLOCK: usize = 64;

/// The segment with which every WQE starts.
mod control {
    pub const COUNTER: usize = 1;
    pub const OPCODE: usize = 3;
    pub const QPN: usize = 4;
    pub const SEGMENTS: usize = 7;
    pub const FLAGS: usize = 11;

    pub const SIGNALED: u8 = 0x08;
    pub const SOLICITED: u8 = 0x02;
}

/// The address of a datagram.
mod av {
    pub const LEN: usize = 48;
    pub const QKEY: usize = 0;
    pub const QPN: usize = 8;
    pub const SL: usize = 12;
    pub const PATH_BITS: usize = 13;
    pub const LID: usize = 14;
    pub const TRAFFIC_CLASS: usize = 26;
    pub const HOP_LIMIT: usize = 27;
    pub const GRH: usize = 28;
    pub const GID: usize = 32;

    pub const HAS_GRH: u32 = 1 << 30;
}

/// The Ethernet segment, counted from the padding in front of it.
mod eth {
    pub const CHECKSUMS: usize = 20;
    pub const MSS: usize = 22;
    pub const HEADERS_LEN: usize = 28;
    pub const HEADERS: usize = 30;

    pub const OUTER_CHECKSUMS: u8 = 0xc0;
}

/// The next WQE, which must end by the count that the driver has `posted`.
fn fetch(queue: &mut SendQueue, hca: &Hca, qpn: u32, posted: u16) -> Checked<Vec<u8>> {
    let mut wqe = queue.shape.read(hca, queue.fetched)?;
    let len = usize::from(wqe[control::SEGMENTS] & 0x3f) * SEGMENT;
    let blocks = len.div_ceil(BLOCK) as u16;
    let is_sound = (
        get16(&wqe, control::COUNTER),
        get32(&wqe, control::QPN) >> 8,
    ) == (queue.fetched, qpn)
        && (1..=MAX_SEND_WQE as usize).contains(&len)
        && blocks <= posted.wrapping_sub(queue.fetched);
    require!(
        is_sound,
        BadRequest,
        "WQE {} of QP {qpn:#x}: {wqe:02x?}",
        queue.fetched
    );
    for block in 1..blocks {
        wqe.extend(queue.shape.read(hca, queue.fetched.wrapping_add(block))?);
    }
    wqe.truncate(len);
    queue.fetched = queue.fetched.wrapping_add(blocks);
    Ok(wqe)
}

fn address(av: &[u8]) -> Address {
    let grh = get32(av, av::GRH);
    let global = GlobalRoute {
        dgid: av[av::GID..].try_into().unwrap_or_default(),
        sgid_index: (grh >> 20) as u8,
        flow_label: grh,
        hop_limit: av[av::HOP_LIMIT],
        traffic_class: av[av::TRAFFIC_CLASS],
    };
    Address {
        path: Path {
            dlid: get16(av, av::LID),
            sl: av[av::SL] & 0xf,
            path_bits: av[av::PATH_BITS] & 0x7f,
            global: (grh & av::HAS_GRH != 0).then_some(global),
        },
        qpn: get32(av, av::QPN) & 0xff_ffff,
        qkey: get32(av, av::QKEY),
        pkey: None,
    }
}

/// What decides the form of a queue's WQEs.
struct Parser<'a> {
    kind: QpKind,
    has_offloads: bool,
    pd: u32,
    mkeys: &'a Table<Mkey>,
}

impl Parser<'_> {
    fn parse(&self, mut wqe: &[u8]) -> Checked<Request> {
        let control = take(&mut wqe, SEGMENT)?;
        let (mut request, mut pieces) = (Request::default(), Vec::new());
        let is_lso = match control[control::OPCODE] {
            opcode::NOP => return Ok(request),
            opcode::SEND => false,
            opcode::LSO if self.has_offloads => true,
            opcode::LSO => return Err(violation!(BadOffload, "LSO on a QP without offloads")),
            opcode => return Err(violation!(BadRequest, "a WQE with opcode {opcode:#x}")),
        };
        request.solicited = control[control::FLAGS] & control::SOLICITED != 0;
        if self.kind != QpKind::Rc {
            request.address = address(take(&mut wqe, av::LEN)?);
        }
        if self.has_offloads {
            let headers_len = get16(take(&mut { wqe }, eth::HEADERS)?, eth::HEADERS_LEN).into();
            let segment = take(&mut wqe, eth::HEADERS + headers_len)?;
            request.wants_checksums = segment[eth::CHECKSUMS] & eth::OUTER_CHECKSUMS != 0;
            request.segments = is_lso.then_some((headers_len, get16(segment, eth::MSS).into()));
            pieces.push(Piece::Inline(segment[eth::HEADERS..].to_vec()));
        }
        pieces.extend(send::pieces(wqe, |key| {
            self.mkeys.check(key, self.pd, false)
        })?);
        request.pieces = Some(pieces);
        Ok(request)
    }
}

impl Objects {
    /// Takes a send doorbell. The count of what has been posted is in the QP's record.
    pub(super) fn fetch_sends(&mut self, hca: &mut Hca, uar: u32, qpn: u32) -> Checked {
        let no_queue = || violation!(BadDoorbell, "UAR {uar} has no send queue {qpn:#x}");
        let queues = self.qps.objects.get_mut(&qpn).ok_or_else(no_queue)?;
        let queue = queues
            .sends
            .as_mut()
            .filter(|it| it.uar == uar)
            .ok_or_else(no_queue)?;
        let parser = Parser {
            kind: hca.qp(qpn)?.kind,
            has_offloads: queues.has_offloads,
            pd: queues.pd,
            mkeys: &self.mkeys,
        };
        hca.count(qpn, Count::SendDoorbells);
        let posted = hca.memory.read_record(queue.shape.record)? as u16;
        let oldest = queue
            .sent
            .front()
            .map_or(queue.fetched, |sent| sent.counter);
        let blocks = usize::from(posted.wrapping_sub(oldest));
        require!(
            blocks <= queue.shape.entries,
            SendQueueFull,
            "QP {qpn:#x} has {blocks} blocks"
        );

        while queue.fetched != posted {
            let counter = queue.fetched;
            let wqe = fetch(queue, hca, qpn, posted).inspect_err(|_| hca.break_qp(qpn))?;
            let request = send::or_failing(hca, parser.parse(&wqe));
            if let Some([.., Piece::Inline(_)]) = request.pieces.as_deref() {
                hca.count(qpn, Count::SendWrsInline);
            }
            hca.post(qpn, request)?;
            queue.sent.push_back(Sent {
                counter,
                opcode: wqe[control::OPCODE],
                is_signaled: wqe[control::FLAGS] & control::SIGNALED != 0,
            });
        }
        Ok(())
    }

    pub(super) fn complete_send(&mut self, hca: &mut Hca, qpn: u32, status: Status) -> Checked {
        let Some(queue) = &mut self.qps.get(qpn)?.sends else {
            return Ok(());
        };
        let has_failed = status != Status::Success;
        let Some(sent) = queue.sent.pop_front().filter(|sent| sent.completes(status)) else {
            return Ok(());
        };
        let kind = if has_failed {
            cqe::SEND_ERROR
        } else {
            cqe::SENT
        };
        let mut entry = cqe::new(kind, qpn, sent.counter, status);
        entry[cqe::SEND_OPCODE] = sent.opcode;
        hca.count(qpn, Count::SendCompletions);
        self.events.complete(hca, queue.cqn, entry, has_failed)
    }
}
