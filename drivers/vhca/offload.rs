// SPDX-License-Identifier: GPL-2.0

//! Checksums and segmentation on UD. They work on a copy: the sender's memory is only read.

use crate::{
    ip::{self, Layout, MAX_HEADERS_LEN},
    port::PortRef,
    qp::{Note, Work},
    schedule::QpRef,
    state::State,
    violation::Violation,
};
use core::num::NonZeroU16;
use rdma_provider::{LargeSend, Payload, Status};

/// The most that an LSO send can carry after its headers.
pub(crate) const MAX_LARGE_SEND: usize = 65536;

/// Room for the largest datagram.
pub(crate) const FRAME_LEN: usize = 4096;

/// The verbs promise offloads for IPv4 alone.
fn ipv4(frame: &[u8]) -> Option<Layout> {
    Layout::of(frame).filter(|layout| layout.is_ipv4)
}

/// What is copied from an LSO send when it is posted.
#[derive(Clone, Copy)]
pub(crate) struct Template {
    headers: [u8; MAX_HEADERS_LEN],
    len: u8,
    mss: NonZeroU16,
}

impl Template {
    pub(crate) const BLANK: Self = Self {
        headers: [0; MAX_HEADERS_LEN],
        len: 0,
        mss: NonZeroU16::MIN,
    };

    pub(crate) fn new(LargeSend { header, mss }: LargeSend<'_>) -> Option<Self> {
        let mut headers = [0; MAX_HEADERS_LEN];
        headers.get_mut(..header.len())?.copy_from_slice(header);
        let (len, mss) = (header.len() as u8, NonZeroU16::new(mss)?);
        ipv4(header)?
            .is_tcp_headers(header)
            .then_some(Self { headers, len, mss })
    }
}

/// Whether a datagram may get `IB_WC_IP_CSUM_OK`. It is copied to `frame`.
#[cold]
pub(crate) fn verify(payload: &Payload<'_>, frame: &mut [u8]) -> bool {
    (frame.get_mut(..payload.len())).is_some_and(|frame| {
        payload.read(frame).is_ok()
            && ipv4(frame).is_some_and(|layout| layout.has_good_checksums(frame))
    })
}

impl State {
    /// Sends a datagram that asks for checksums, or the LSO send at `position`.
    #[cold]
    pub(crate) fn send_offloaded(
        &mut self,
        at: QpRef,
        note: &Note,
        position: u32,
        payload: &Payload<'_>,
    ) -> Option<Status> {
        let qp = self.adapters.get_mut(at.adapter)?.qps.get_mut(at.qp)?;
        let templates = (qp.templates.as_mut()).filter(|_| note.work == Work::Segmented);
        let template = templates.map(|templates| *templates.at(position));
        let mut frame = core::mem::take(&mut self.outgoing_frame);
        let status = match &template {
            Some(template) => self.send_segments(at, note, template, payload, &mut frame),
            None => (frame.get_mut(..payload.len())).and_then(|frame| {
                payload.read_at(0, frame).ok()?;
                self.send_frame(at, note, frame)
            }),
        };
        self.outgoing_frame = frame;
        status
    }

    fn send_segments(
        &mut self,
        at: QpRef,
        note: &Note,
        template: &Template,
        payload: &Payload<'_>,
        frame: &mut [u8],
    ) -> Option<Status> {
        let (headers, mss) = (
            &template.headers[..template.len.into()],
            template.mss.get().into(),
        );
        if headers.len() + mss > FRAME_LEN {
            let adapter = self.adapters.get_mut(at.adapter)?;
            adapter.qp_violation(&mut self.shared, Violation::OversizedSend, at.qp);
            return Some(Status::LocalLength);
        }
        let from = self.port_of(at)?;
        self.port_mut(from)?.counters.lso_sends += 1;
        let segments = payload.len().div_ceil(mss).max(1);
        for number in 0..segments {
            let len = mss.min(payload.len() - number * mss);
            let frame = frame.get_mut(..headers.len() + len)?;
            let (start, rest) = frame.split_at_mut(headers.len());
            start.copy_from_slice(headers);
            payload.read_at(number * mss, rest).ok()?;
            ip::make_segment(frame, number, mss, number + 1 == segments)?;
            let status = self.send_frame(at, note, frame)?;
            if status != Status::Success {
                return Some(status);
            }
            self.port_mut(from)?.counters.lso_segments += 1;
        }
        Some(Status::Success)
    }

    fn send_frame(&mut self, at: QpRef, note: &Note, frame: &mut [u8]) -> Option<Status> {
        let adapter = self.adapters.get_mut(at.adapter)?;
        let qp = adapter.qps.get(at.qp)?;
        let counters = &mut adapter.ports.get_mut(qp.port_index())?.counters;
        if note.checksum {
            if let Some(layout) = ipv4(frame) {
                layout.insert_checksums(frame);
                counters.csum_inserted += 1;
            } else {
                counters.csum_ignored += 1;
            }
        }
        self.send_datagram(at, note, &frame[..].into())
    }

    fn port_of(&self, at: QpRef) -> Option<PortRef> {
        Some(PortRef {
            adapter: at.adapter,
            index: self.adapters.get(at.adapter)?.qps.get(at.qp)?.port_index(),
        })
    }
}
