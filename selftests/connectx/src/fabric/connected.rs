// SPDX-License-Identifier: GPL-2.0

//! The reliable connected transport, for SENDs. A requester has one message on its way at a time.

use super::{qp::Attempts, Count, Event, Fabric, PortRef, QpKind, QpState, Refusal, Status};
use std::time::{Duration, Instant};
use subnet::{
    agent::pkeys_match,
    faults::{Action, Kind},
    header::{packets, Header},
};

const PSN_MASK: u32 = 0xff_ffff;
const RNR_FOR_EVER: u8 = 7;

enum Answer {
    Ack,
    /// With the code of the time to wait.
    NotReady(u8),
    Nak(Status),
}

/// The times run 0.01, 0.02, 0.03, 0.04, 0.06, 0.08 ms and so on, and code 0 is the longest.
fn rnr_wait(code: u8) -> Duration {
    Duration::from_micros(match code {
        0 => 655_360,
        1 => 10,
        _ => (10 + 5 * u64::from(code % 2)) << (code / 2),
    })
}

/// Code 0 is no limit, for which a day will do.
fn ack_timeout(code: u8) -> Duration {
    match code {
        0 => Duration::from_secs(86_400),
        _ => Duration::from_nanos(4096 << code),
    }
}

impl Fabric {
    /// Transmits the oldest send of an RC QP. Returns its status, unless it is to be tried again.
    pub(super) fn send_connected(
        &mut self,
        from: PortRef,
        qpn: u32,
        now: Instant,
    ) -> Option<Status> {
        let hca = &mut self.adapters[from.0].hca;
        let (qp, port) = (hca.qps.get_mut(&qpn)?, &mut hca.ports[from.1]);
        let (context, request) = (qp.context, qp.sends.front()?);
        if request.pieces.is_none() || request.failure.is_some() {
            return Some(request.failure.unwrap_or(Status::Success));
        }
        if std::mem::take(&mut qp.attempts.is_unanswered) {
            port.count(Count::AckTimeouts);
            qp.attempts.timeouts += 1;
            if qp.attempts.timeouts > context.retry_count {
                port.count(Count::RetryExceeded);
                return Some(Status::RetryExceeded);
            }
        }
        let payload = match request.gather(&hca.memory) {
            Ok(payload) => payload,
            Err(violation) => return Some(hca.fail_with(violation, Status::LocalProtection)),
        };
        if !std::mem::replace(&mut qp.attempts.was_sent, true) {
            port.count_message(Count::RcTxPackets, payload.len());
        }
        let header = Header {
            slid: port.agent.source_lid(context.path.path_bits),
            dlid: context.path.dlid,
            sl: context.path.sl,
            pkey: port.agent.pkey(context.pkey_index),
            src_qpn: qpn,
            dest_qpn: context.remote_qpn,
            psn: context.send_psn,
            solicited: request.solicited,
            ..Header::default()
        };
        let packets = packets(payload.len(), context.mtu);

        let answer = self.exchange(from, &header, packets, &payload);

        let hca = &mut self.adapters[from.0].hca;
        let (qp, port) = (hca.qps.get_mut(&qpn)?, &mut hca.ports[from.1]);
        let wait = match answer {
            Some(Answer::Ack) => {
                qp.context.send_psn = (context.send_psn + packets) & PSN_MASK;
                qp.attempts = Attempts::default();
                return Some(Status::Success);
            }
            Some(Answer::Nak(status)) => return Some(status),
            Some(Answer::NotReady(timer)) => {
                port.count(Count::RnrNaksReceived);
                if context.rnr_retry != RNR_FOR_EVER {
                    qp.attempts.rnr_naks += 1;
                }
                if qp.attempts.rnr_naks > context.rnr_retry {
                    port.count(Count::RnrRetryExceeded);
                    return Some(Status::RnrRetryExceeded);
                }
                rnr_wait(timer)
            }
            None => {
                qp.attempts.is_unanswered = true;
                ack_timeout(context.ack_timeout)
            }
        };
        qp.sends.front_mut()?.start = Some(now + wait);
        self.alarms.insert((now + wait, from.0, qpn));
        None
    }

    /// Carries a message, and returns the answer unless either of them is lost.
    fn exchange(
        &mut self,
        from: PortRef,
        header: &Header,
        packets: u32,
        payload: &[u8],
    ) -> Option<Answer> {
        if self.port(from).strikes(Action::Drop, Kind::Rc) {
            return None;
        }
        let Some(to) = self.route(from, header.dlid) else {
            self.port(from).count(Count::DropNoRoute);
            return None;
        };
        let answer = self.respond(to, header, packets, payload);
        let answer = answer.map_err(|drop| self.port(to).count(drop)).ok()?;
        // A message does not name its QP. The answer goes to the one that the responder knows.
        let peer = self.adapters[to.0]
            .hca
            .qps
            .get(&header.dest_qpn)?
            .context
            .remote_qpn;
        let returns = !self.port(to).strikes(Action::Drop, Kind::Ack)
            && self.route(to, header.slid) == Some(from)
            && peer == header.src_qpn;
        returns.then_some(answer)
    }

    /// Returns the responder's answer, or its reason for dropping the message without one.
    fn respond(
        &mut self,
        to: PortRef,
        header: &Header,
        packets: u32,
        payload: &[u8],
    ) -> Result<Answer, Count> {
        let (hca, qpn) = (&mut self.adapters[to.0].hca, header.dest_qpn);
        let qp = (hca.qps.get_mut(&qpn))
            .filter(|qp| qp.kind == QpKind::Rc && qp.can_receive())
            .filter(|qp| (qp.context.port, qp.context.path.dlid) == (to.1, header.slid))
            .ok_or(Count::DropNoQp)?;
        let (context, port) = (qp.context, &mut hca.ports[to.1]);
        if !pkeys_match(port.agent.pkey(context.pkey_index), header.pkey) {
            return Err(Count::DropPkey);
        }
        match header.psn.wrapping_sub(context.receive_psn) & PSN_MASK {
            0 => {}
            ahead if ahead <= PSN_MASK / 2 => return Err(Count::DropPsn),
            // A duplicate, whose first acknowledgement was lost.
            _ => {
                port.count(Count::DropPsn);
                return Ok(Answer::Ack);
            }
        }
        // The two ends have different path MTUs.
        if packets != self::packets(payload.len(), context.mtu) {
            return Ok(Answer::Nak(Status::RemoteInvalidRequest));
        }
        let is_refused = port.strikes(Action::Fail, Kind::Rnr);
        if !std::mem::replace(&mut qp.has_received, true) && qp.state == QpState::Rtr {
            hca.raise(
                qpn,
                Kind::CommEst,
                Count::CommEstEvents,
                Event::Established(qpn),
            );
        }

        let result = match is_refused {
            true => Err(Refusal::NoBuffer),
            false => self.deliver(to, qpn, header, payload),
        };
        let hca = &mut self.adapters[to.0].hca;
        Ok(match result {
            Ok(()) => {
                hca.ports[to.1].count_message(Count::RcRxPackets, payload.len());
                let qp = hca.qps.get_mut(&qpn).ok_or(Count::DropNoQp)?;
                qp.context.receive_psn = (header.psn + packets) & PSN_MASK;
                Answer::Ack
            }
            Err(Refusal::NoBuffer) => {
                hca.ports[to.1].count(Count::RnrNaksSent);
                Answer::NotReady(context.rnr_timer)
            }
            Err(Refusal::TooLong) => Answer::Nak(Status::RemoteInvalidRequest),
            Err(Refusal::BadBuffer) => Answer::Nak(Status::RemoteOperation),
        })
    }
}
