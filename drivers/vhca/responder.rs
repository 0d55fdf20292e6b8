// SPDX-License-Identifier: GPL-2.0

//! Memory regions, and the responding half of RDMA READ and WRITE.

use crate::{
    adapter::Adapter,
    qp::{Sends, Work},
    receive::{Answer, Sequence},
    state::Shared,
    violation::Violation,
    wire::Header,
};
use rdma_provider::{Access, Id, Payload, QpEvent, RegionId, Remote, Status};

pub(crate) enum Transfer<'a> {
    Write(&'a Payload<'a>),
    /// The READ at that place in that queue.
    Read(&'a Sends, u32),
    /// A READ that is checked now, and answered when it is repeated.
    LateRead {
        reads_before: u8,
    },
}

pub(crate) struct Request<'a> {
    pub(crate) transfer: Transfer<'a>,
    pub(crate) remote: Remote,
    pub(crate) len: usize,
}

impl Adapter {
    /// Carries out the registration or invalidation at the front of queue pair `id`'s `sends`.
    pub(crate) fn change_region(
        &mut self,
        shared: &mut Shared,
        id: Id,
        sends: &mut Sends,
    ) -> Option<Status> {
        let region = sends.region().and_then(|id| self.regions.get_mut(&id));
        if region.and_then(|region| sends.apply_to(region)).is_none() {
            self.qp_violation(shared, Violation::BadRegistration, id);
            return Some(Status::MemoryBind);
        }
        let counters = &mut self.ports.get_mut(self.qps.get(id)?.port_index())?.counters;
        match sends.front()?.work {
            Work::Register => counters.registrations += 1,
            _ => counters.invalidations += 1,
        }
        Some(Status::Success)
    }

    /// Takes in a READ or WRITE of `packets` packets from port `index`, and answers unless it is
    /// dropped.
    pub(crate) fn respond(
        &mut self,
        shared: &mut Shared,
        index: usize,
        header: &Header,
        packets: u32,
        request: &Request<'_>,
    ) -> Option<Answer> {
        let is_read = !matches!(request.transfer, Transfer::Write(_));
        let id = self.connected_addressee(index, header)?;
        let sequence = self.with_qp(shared, id, |view| view.admit_connected(header, is_read))?;
        match (sequence, &request.transfer) {
            (Sequence::Early(expected), _) => return Some(Answer::OutOfSequence(expected)),
            (Sequence::Repeat, Transfer::Write(_)) => return Some(Answer::Ack),
            _ => {}
        }
        let result = self.transfer(id, request)?;

        let qp = self.qps.get_mut(id)?;
        let counters = &mut self.ports.get_mut(index)?.counters;
        if let Err(status) = result {
            counters.rdma_refused += 1;
            qp.handle.raise(match status {
                Status::RemoteAccess => QpEvent::AccessError,
                Status::RemoteInvalidRequest => QpEvent::RequestError,
                _ => QpEvent::Fatal,
            });
            self.fail_qp(shared, id);
            return Some(Answer::Failed(status));
        }
        if sequence == Sequence::Next {
            qp.pass_request(header.psn, packets);
        }
        match request.transfer {
            Transfer::Write(_) => counters.rdma_write.add(request.len),
            Transfer::Read(..) => counters.rdma_read.add(request.len),
            Transfer::LateRead { .. } => {}
        }
        Some(Answer::Ack)
    }

    /// Checks a request to queue pair `id`, and moves its bytes. An error is the sender's status.
    fn transfer(&self, id: Id, request: &Request<'_>) -> Option<Result<(), Status>> {
        let (qp, remote) = (self.qps.get(id)?, request.remote);
        let (access, reads) = match request.transfer {
            Transfer::Write(_) => (Access::REMOTE_WRITE, 0),
            Transfer::Read(..) => (Access::REMOTE_READ, 1),
            Transfer::LateRead { reads_before } => (Access::REMOTE_READ, reads_before + 1),
        };
        if !qp.attrs.access_flags.has(access) || reads > qp.attrs.max_dest_rd_atomic {
            return Some(Err(Status::RemoteInvalidRequest));
        }
        // The specification has the key of an empty transfer go unchecked.
        if request.len == 0 {
            return Some(Ok(()));
        }
        let region = self.regions.get(&RegionId::of_key(remote.key));
        let Some(window) = region.and_then(|it| it.window(qp.pd, remote, request.len, access))
        else {
            return Some(Err(Status::RemoteAccess));
        };
        let moved = match request.transfer {
            Transfer::Write(payload) => window.write(payload),
            Transfer::Read(sends, place) => sends.fill_at(place, &window),
            Transfer::LateRead { .. } => Ok(()),
        };
        Some(moved.map_err(|_| Status::RemoteOperation))
    }
}
