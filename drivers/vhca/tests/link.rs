// SPDX-License-Identifier: GPL-2.0

//! A connection between two adapters, on which the near one uses the far one's memory.

use super::rig::*;
use core::ops::Range;
use kernel::prelude::*;
use rdma_provider::{
    testing::{Entry, Mr, Send, Task, Wc},
    Access, QpAttrs, QpKind, QpState, Remote, Status,
};

pub(super) const ANY: Access = Access::LOCAL_WRITE
    .and(Access::REMOTE_READ)
    .and(Access::REMOTE_WRITE);

/// What the far side usually lends, and where the near side puts what it reads.
pub(super) const LENT: Range<usize> = 4100..4200;
pub(super) const FETCHED: Range<usize> = 24576..24676;

pub(super) fn read(id: u64, remote: Remote) -> Send<'static> {
    Send {
        task: Task::Read(remote),
        entries: &[Entry::Good(FETCHED)],
        ..send(id)
    }
}

pub(super) fn write(id: u64, remote: Remote) -> Send<'static> {
    Send {
        task: Task::Write(remote),
        ..send(id)
    }
}

/// What a consumer's buffer holds in `range` at first.
pub(super) fn original(range: Range<usize>) -> impl Iterator<Item = u8> {
    pattern().take(range.end).skip(range.start)
}

pub(super) struct Side {
    pub(super) rig: Rig,
    pub(super) end: End,
}

impl Side {
    fn new(mut rig: Rig) -> Result<Self> {
        let end = rig.end(QpKind::Rc, 1, None)?;
        Ok(Self { rig, end })
    }

    pub(super) fn post(&self, send: Send<'_>) -> Result {
        self.rig.post_send(self.end.qp, send)
    }

    pub(super) fn expect(&self, id: u64, status: Status) -> Result<Wc> {
        self.rig.expect(&self.end, id, status)
    }

    pub(super) fn is_quiet(&self) -> bool {
        self.rig.is_quiet(&self.end)
    }

    /// Posts a request, and fails unless it ends with `status`.
    pub(super) fn run(&self, send: Send<'_>, status: Status) -> Result<Wc> {
        self.post(send)?;
        let wc = self.expect(send.id, status)?;
        check!(status != Status::Success || wc.is_of(send.task));
        Ok(wc)
    }

    /// The same, for one that has no memory of its own.
    pub(super) fn change(&self, task: Task, status: Status) -> Result {
        let send = Send {
            task,
            ..Send::default()
        };
        self.run(send, status).map(drop)
    }

    pub(super) fn mapped(&mut self, parts: &[Range<usize>], foreign: bool) -> Result<(Mr, Remote)> {
        let mr = self.rig.alloc_mr(3, foreign)?;
        check!(self.rig.map_mr(mr, parts)? == parts.len());
        Ok((mr, self.rig.start_of(mr)?))
    }

    pub(super) fn lend(&mut self, parts: &[Range<usize>], access: Access) -> Result<(Mr, Remote)> {
        let (mr, remote) = self.mapped(parts, false)?;
        self.change(Task::Register(mr, remote.key, access), Status::Success)?;
        Ok((mr, remote))
    }
}

pub(super) struct Link {
    pub(super) near: Side,
    pub(super) far: Side,
}

impl Link {
    /// Each side allows everything, and two READs at a time.
    pub(super) fn new() -> Result<Self> {
        let (near, far) = Rig::two()?;
        let (near, far) = (Side::new(near)?, Side::new(far)?);
        let mut this = Self { near, far };
        this.connect(|_, _| {})?;
        Ok(this)
    }

    /// Resets both queue pairs, and connects them again after a `change` to their attributes.
    pub(super) fn connect(&mut self, change: impl FnOnce(&mut QpAttrs, &mut QpAttrs)) -> Result {
        let attrs = |own: &Side, peer: &Side, dlid| {
            let mut attrs = own.end.attrs;
            (attrs.path.dlid, attrs.dest_qpn) = (dlid, peer.rig.number(peer.end.qp));
            (attrs.max_rd_atomic, attrs.max_dest_rd_atomic) = (2, 2);
            attrs.access_flags = ANY;
            attrs
        };
        let mut near = attrs(&self.near, &self.far, 2);
        let mut far = attrs(&self.far, &self.near, 1);
        change(&mut near, &mut far);
        for (side, attrs) in [(&self.near, near), (&self.far, far)] {
            side.rig.set_state(side.end.qp, QpState::Reset)?;
            side.rig.start(&End { attrs, ..side.end }, QpState::Rts)?;
        }
        Ok(())
    }

    pub(super) fn is_clean(&self) -> bool {
        self.near.rig.is_clean() && self.far.rig.is_clean()
    }
}
