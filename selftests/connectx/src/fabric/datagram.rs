// SPDX-License-Identifier: GPL-2.0

//! The unreliable datagram transport, with multicast, checksums and LSO.

use super::{Count, Fabric, PortRef, QpKind, QpState, Refusal, Request, Status};
use crate::{require, violation::Checked};
use subnet::{
    agent::pkeys_match,
    faults::{Action, Kind},
    header::Header,
    ip::{self, Layout},
};

const MTU: usize = 4096;
const GSI_QKEY: u32 = 0x8001_0000;
/// In a send's Q_Key: use the QP's own.
const OWN_QKEY: u32 = 1 << 31;

/// The datagrams that a send makes of its `bytes`, without their checksums.
fn cut(request: &Request, bytes: Vec<u8>) -> Checked<Vec<Vec<u8>>> {
    let Some((headers, mss)) = request.segments else {
        require!(
            bytes.len() <= MTU,
            OversizedSend,
            "a datagram of {} bytes",
            bytes.len()
        );
        return Ok(vec![bytes]);
    };
    require!(
        headers + mss <= MTU,
        OversizedSend,
        "segments of {} bytes",
        headers + mss
    );
    let (headers, payload) = bytes.split_at(headers);
    require!(
        payload.len() <= 1 << 16,
        OversizedSend,
        "LSO of {} bytes",
        payload.len()
    );
    let is_tcp = Layout::of(headers).is_some_and(|layout| layout.is_tcp_headers(headers));
    require!(
        is_tcp && mss != 0,
        BadOffload,
        "LSO with an MSS of {mss} and {headers:02x?}"
    );
    let count = payload.len().div_ceil(mss).max(1);
    let frames = (0..count).map(|number| {
        let rest = &payload[number * mss..];
        let mut frame = [headers, &rest[..mss.min(rest.len())]].concat();
        ip::make_segment(&mut frame, number, mss, number + 1 == count);
        frame
    });
    Ok(frames.collect())
}

impl Fabric {
    /// Carries out the oldest send of a QP that is not RC.
    pub(super) fn send_datagrams(&mut self, from: PortRef, qpn: u32) -> Option<Status> {
        let hca = &mut self.adapters[from.0].hca;
        let queue = hca.qps.get(&qpn)?;
        let request = queue.sends.front()?;
        let sender = queue.context.sends_for.unwrap_or(qpn);
        let qp = hca.qps.get(&sender).filter(|qp| qp.state == QpState::Rts);
        let (Some(qp), Some(_), None) = (qp, &request.pieces, request.failure) else {
            return Some(request.failure.unwrap_or(Status::Success));
        };

        let (context, address) = (qp.context, request.address);
        let (is_lso, wants_checksums) = (request.segments.is_some(), request.wants_checksums);
        let agent = &hca.ports[from.1].agent;
        let mut header = Header {
            slid: agent.source_lid(address.path.path_bits),
            dlid: address.path.dlid,
            sl: address.path.sl,
            pkey: address.pkey.unwrap_or(agent.pkey(context.pkey_index)),
            src_qpn: match qp.kind {
                QpKind::Smi => 0,
                QpKind::Gsi => 1,
                _ => context.source_qpn.unwrap_or(sender),
            },
            dest_qpn: address.qpn,
            qkey: if address.qkey & OWN_QKEY == 0 {
                address.qkey
            } else {
                context.qkey
            },
            solicited: request.solicited,
            ..Header::default()
        };
        let route = address
            .path
            .global
            .map(|it| (it, agent.gid(it.sgid_index.into())));
        let frames = match request.gather(&hca.memory).map(|bytes| cut(request, bytes)) {
            Ok(Ok(frames)) => frames,
            Ok(Err(violation)) => return Some(hca.fail_with(violation, Status::LocalLength)),
            Err(violation) => return Some(hca.fail_with(violation, Status::LocalProtection)),
        };

        if is_lso {
            self.port(from).count(Count::LsoSends);
        }
        for mut frame in frames {
            header.grh = route.map(|(route, sgid)| route.header(&sgid, frame.len()));
            if header.src_qpn <= 1 {
                self.send_mad(from, &header, &frame);
                continue;
            }
            let port = self.port(from);
            match Layout::of(&frame) {
                _ if !wants_checksums => {}
                Some(layout) => {
                    layout.insert_checksums(&mut frame);
                    port.count(Count::CsumInserted);
                }
                None => port.count(Count::CsumIgnored),
            }
            if is_lso {
                port.count(Count::LsoSegments);
            }
            port.count_message(Count::UdTxPackets, frame.len());
            if header.is_multicast() {
                port.count_message(Count::McastTxPackets, frame.len());
            }
            if port.strikes(Action::Drop, Kind::Ud) {
                continue;
            }
            match header.is_multicast() {
                true => self.multicast(
                    from,
                    context.blocks_loopback.then_some(sender),
                    &header,
                    &frame,
                ),
                false => self.unicast(from, &header, &frame),
            }
        }
        Some(Status::Success)
    }

    pub(super) fn unicast(&mut self, from: PortRef, header: &Header, payload: &[u8]) {
        match self.route(from, header.dlid) {
            Some(to) => self.arrive(to, header.dest_qpn, header, payload),
            None => self.port(from).count(Count::DropNoRoute),
        }
    }

    /// `deaf` is a QP of the sending adapter that gets no copy.
    fn multicast(&mut self, from: PortRef, deaf: Option<u32>, header: &Header, payload: &[u8]) {
        let Some(&group) = header.group() else {
            return self.port(from).count(Count::DropNoRoute);
        };
        for to in self.members(from, header.dlid) {
            let hca = &self.adapters[to.0].hca;
            let members = hca
                .attached
                .range((group, 0)..=(group, u32::MAX))
                .map(|(_, qpn)| *qpn);
            let members: Vec<_> = members
                .filter(|qpn| hca.qps[qpn].context.port == to.1)
                .collect();
            for qpn in members
                .into_iter()
                .filter(|qpn| to != from || Some(*qpn) != deaf)
            {
                self.arrive(to, qpn, header, payload);
            }
        }
    }

    /// A datagram has reached a port, for the QP that peers know by `number`.
    pub(super) fn arrive(&mut self, to: PortRef, number: u32, header: &Header, payload: &[u8]) {
        let result = self.admit(to, number, header).and_then(|qpn| {
            self.deliver(to, qpn, header, payload)
                .map_err(|refusal| match refusal {
                    Refusal::NoBuffer => Count::DropNoBuffer,
                    Refusal::TooLong | Refusal::BadBuffer => Count::DropNoQp,
                })
        });
        let port = self.port(to);
        match result {
            Ok(()) if number <= 1 => port.count_message(Count::MadRxPackets, payload.len()),
            Ok(()) => {
                port.count_message(Count::UdRxPackets, payload.len());
                if header.is_multicast() {
                    port.count_message(Count::McastRxPackets, payload.len());
                }
            }
            Err(drop) => port.count(drop),
        }
    }

    /// The QP that takes such a datagram, or the reason for dropping it.
    fn admit(&self, to: PortRef, number: u32, header: &Header) -> Result<u32, Count> {
        let hca = &self.adapters[to.0].hca;
        let (kind, numbers) = match number {
            0 => (QpKind::Smi, 0..=u32::MAX),
            1 => (QpKind::Gsi, 0..=u32::MAX),
            _ => (QpKind::Ud, number..=number),
        };
        let (qpn, qp) = (hca.qps.range(numbers))
            .find(|(_, qp)| qp.kind == kind && qp.context.port == to.1)
            .filter(|(_, qp)| qp.can_receive() && qp.context.sends_for.is_none())
            .ok_or(Count::DropNoQp)?;
        let agent = &hca.ports[to.1].agent;
        let (has_pkey, qkey) = match kind {
            QpKind::Smi => return Ok(*qpn),
            QpKind::Gsi => (agent.find_pkey(header.pkey).is_some(), GSI_QKEY),
            _ => (
                pkeys_match(agent.pkey(qp.context.pkey_index), header.pkey),
                qp.context.qkey,
            ),
        };
        match (has_pkey, header.qkey == qkey) {
            (false, _) => Err(Count::DropPkey),
            (_, false) => Err(Count::DropQkey),
            _ => Ok(*qpn),
        }
    }
}
