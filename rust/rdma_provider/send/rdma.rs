// SPDX-License-Identifier: GPL-2.0

//! The requests of a send queue that work on memory regions: its own adapter's, or the peer's.

use super::{SendList, SendQueue};
use crate::{
    bindings,
    cq::Opcode,
    dma::{Fault, Payload, Scatter},
    region::{Grant, Mr},
    Access, PdId, Region, RegionId, Remote, Window,
};
use kernel::prelude::*;

/// What such a request names, apart from its gather entries.
#[derive(Clone, Copy)]
pub(crate) enum Operands {
    None,
    Transfer {
        remote: Remote,
        len: u32,
    },
    Register(PdId, Grant),
    /// It becomes `None` when it has been carried out.
    Invalidate(PdId, u32),
}

impl SendList<'_> {
    /// What the next request's completion will call it, and what has to be kept of it.
    #[cold]
    pub(super) fn operands(&self) -> Option<(Opcode, Operands)> {
        use bindings::*;

        // SAFETY: By the invariant, which also covers the QP.
        let (raw, qp) = unsafe { (self.next.as_ref()?, self.qp) };
        // SAFETY: As above.
        let (pd, device) = unsafe { (PdId((*qp).pd as usize), (*qp).device) };
        let transfer = || {
            // SAFETY: By the invariant; the request is the first member.
            let rdma = unsafe { &*self.next.cast::<ib_rdma_wr>() };
            let remote = Remote {
                key: rdma.rkey,
                address: rdma.remote_addr,
            };
            Operands::Transfer { remote, len: 0 }
        };
        Some(match raw.opcode {
            bindings::ib_wr_opcode_IB_WR_LSO => (Opcode::LargeSend, Operands::None),
            _ if self.datagrams => return None,
            bindings::ib_wr_opcode_IB_WR_RDMA_WRITE => (Opcode::Write, transfer()),
            bindings::ib_wr_opcode_IB_WR_RDMA_READ => (Opcode::Read, transfer()),
            bindings::ib_wr_opcode_IB_WR_LOCAL_INV => {
                // SAFETY: Both members of the union are plain integers.
                let key = unsafe { raw.ex.invalidate_rkey };
                (Opcode::Invalidate, Operands::Invalidate(pd, key))
            }
            bindings::ib_wr_opcode_IB_WR_REG_MR => {
                // SAFETY: By the invariant. A region of our own device is an `Mr`.
                let grant = unsafe {
                    let &ib_reg_wr {
                        mr, key, access, ..
                    } = &*self.next.cast();
                    if mr.is_null() || (*mr).device != device {
                        return None;
                    }
                    Grant {
                        region: (*mr.cast::<Mr>()).id,
                        key,
                        access: Access(access),
                        start: (*mr).iova,
                        len: (*mr).length,
                    }
                };
                (Opcode::Register, Operands::Register(pd, grant))
            }
            _ => return None,
        })
    }
}

/// A `place` counts the requests that wait, with 0 for the front. Those behind it can be carried
/// out early, but are finished in their turn.
impl<M: Copy + Default> SendQueue<M> {
    fn operands(&self, place: u32) -> Option<(Opcode, Operands)> {
        let opcode = self.ring.waiting_at(place)?.opcode;
        let index = self.ring.index(self.position().wrapping_add(place));
        // A send leaves those of its slot's last user in place.
        (opcode != Opcode::Send).then_some((opcode, *self.operands.get(index)?))
    }

    fn set_operands(&mut self, position: u32, operands: Operands) {
        if let Some(kept) = self.operands.get_mut(self.ring.index(position)) {
            *kept = operands;
        }
    }

    /// Keeps the operands of the request that was queued last.
    #[cold]
    pub(super) fn keep(&mut self, mut operands: Operands) {
        if let Operands::Transfer { len, .. } = &mut operands {
            let entries = self.ring.entries_at(self.ring.waiting().wrapping_sub(1));
            *len = (entries.into_iter().flatten())
                .fold(0, |sum, entry| entry.length.saturating_add(sum));
        }
        self.set_operands(self.last_position(), operands);
    }

    /// The `byte_len` of the request at the front, which has succeeded.
    #[cold]
    pub(super) fn vouch(&self) -> u32 {
        match self.operands(0) {
            Some((Opcode::Read, Operands::Transfer { len, .. })) => len,
            // The consumer would take back memory that peers can still reach.
            Some((_, Operands::Invalidate(..))) => panic!("provider skipped an invalidation"),
            _ => 0,
        }
    }

    /// The notes of the request at `place`.
    pub fn notes_at(&self, place: u32) -> Option<&M> {
        self.ring.waiting_at(place).map(|slot| &slot.notes)
    }

    /// The memory of the request at `place`.
    #[inline(always)]
    pub fn payload_at(&self, place: u32) -> Result<Payload<'_>, Fault> {
        let entries = self.ring.entries_at(place).ok_or(Fault::Length)?;
        // SAFETY: The request stays posted while `self` is borrowed.
        unsafe { Payload::posted(&self.dma, entries) }
    }

    /// What the READ or WRITE at `place` names at the peer.
    pub fn remote_at(&self, place: u32) -> Option<Remote> {
        match self.operands(place)?.1 {
            Operands::Transfer { remote, .. } => Some(remote),
            _ => None,
        }
    }

    /// Copies `window` to the memory of the READ at `place`.
    pub fn fill_at(&self, place: u32, window: &Window<'_>) -> Result<(), Fault> {
        let is_read = matches!(self.operands(place), Some((Opcode::Read, _)));
        let entries = self.ring.entries_at(place).filter(|_| is_read);
        // SAFETY: A READ lends its memory for writing, and stays posted while `self` is borrowed.
        window.read(&mut unsafe { Scatter::posted(&self.dma, entries.ok_or(Fault::Length)?) })
    }

    /// The region that the request at the front is to register or invalidate.
    pub fn region(&self) -> Option<RegionId> {
        match self.operands(0)?.1 {
            Operands::Register(_, grant) => Some(grant.region),
            Operands::Invalidate(_, key) => Some(RegionId::of_key(key)),
            _ => None,
        }
    }

    /// Carries that out, once, if the request is right for `region` and its state.
    ///
    /// To finish an invalidation as a success without this panics.
    pub fn apply_to(&mut self, region: &mut Region) -> Option<()> {
        match self.operands(0)?.1 {
            // SAFETY: The request is posted, and `pd` was its queue pair's.
            Operands::Register(pd, grant) => unsafe { region.register(pd, grant) },
            Operands::Invalidate(pd, key) => region.invalidate(pd, key),
            _ => None,
        }?;
        self.set_operands(self.position(), Operands::None);
        Some(())
    }
}
