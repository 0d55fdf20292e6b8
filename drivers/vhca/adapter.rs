// SPDX-License-Identifier: GPL-2.0

//! One adapter, and the objects that consumers have made on it.

use crate::{
    ah::AddressHandles,
    counters::Objects,
    cq::Cq,
    faults::{Rules, Verb},
    options::{Options, MAX_CQS, MAX_QPS, MAX_SRQS, MAX_VECTORS},
    port::Port,
    qp::Qp,
    state::Shared,
    table::Table,
    vf::Vf,
    violation::{Violation, Violations},
};
use kernel::{
    fmt,
    prelude::*,
    rbtree::{RBTree, RBTreeNode},
};
use rdma_provider::{Gid, Id, PortEvents, QpKind, RecvQueue, Region, RegionId};

pub(crate) type Qps = Table<Qp, { MAX_QPS as usize }>;
pub(crate) type Cqs = Table<Cq, { MAX_CQS as usize }>;
pub(crate) type Srqs = Table<Srq, { MAX_SRQS as usize }>;

pub(crate) struct Srq {
    pub(crate) queue: RecvQueue,
    /// An event is due when fewer receives than this are left.
    pub(crate) limit: u32,
    pub(crate) failed: bool,
}

/// A group, as a number so that it compares quickly, and a queue pair that is attached to it.
pub(crate) type Attachment = (u128, Id);

pub(crate) fn attachment(group: &Gid, qp: Id) -> Attachment {
    (u128::from_ne_bytes(*group), qp)
}

pub(crate) struct Adapter {
    /// Its place in the fabric's table.
    pub(crate) id: Id,
    pub(crate) options: Options,
    pub(crate) ports: KVec<Port>,
    pub(crate) vfs: KVec<Vf>,
    pub(crate) pds: u32,
    pub(crate) qps: Qps,
    /// Counts the queue pairs that are made, and gives their numbers' high bits.
    pub(crate) qp_serial: u32,
    pub(crate) cqs: Cqs,
    pub(crate) srqs: Srqs,
    pub(crate) ahs: AddressHandles,
    pub(crate) regions: RBTree<RegionId, Region>,
    pub(crate) region_count: u32,
    /// How often each attachment was made, as the core expects each to be undone.
    attachments: RBTree<Attachment, u32>,
    attachment_count: u32,
    pub(crate) interrupts: [u64; MAX_VECTORS as usize],
    pub(crate) violations: Violations,
    pub(crate) refused: Rules<Verb>,
    /// One of the ports holds some kind of completion.
    pub(crate) holds_completions: bool,
    /// It has had a fatal error.
    pub(crate) dead: bool,
    /// It is being removed, and takes no more SMPs: the IB core frees the agent that answers them
    /// without waiting for an answer that is under way. That makes the race rare, not impossible.
    pub(crate) is_leaving: bool,
}

impl Adapter {
    pub(crate) fn new(options: Options, events: &PortEvents) -> Result<KBox<Self>> {
        let mut ports = KVec::with_capacity(options.ports.into(), GFP_KERNEL)?;
        for number in 1..=options.ports {
            ports.push_within_capacity(Port::new(number, &options, events.clone()))?;
        }
        let adapter = try_init!(Self {
            id: 0,
            options,
            ports,
            vfs: KVec::from_elem(Vf::default(), options.features.vfs.into(), GFP_KERNEL)?,
            pds: 0,
            qps: Table::new()?,
            qp_serial: options.qpn_seed,
            cqs: Table::new()?,
            srqs: Table::new()?,
            ahs: AddressHandles::new(),
            regions: RBTree::new(),
            region_count: 0,
            attachments: RBTree::new(),
            attachment_count: 0,
            interrupts: [0; MAX_VECTORS as usize],
            violations: Violations::default(),
            refused: crate::faults::refusals(),
            holds_completions: false,
            dead: false,
            is_leaving: false,
        });
        KBox::init(adapter, GFP_KERNEL)
    }

    /// The port that the IB core calls `number`.
    pub(crate) fn port(&mut self, number: u32) -> Result<&mut Port> {
        let index = number.checked_sub(1).ok_or(EINVAL)?;
        self.ports.get_mut(index as usize).ok_or(EINVAL)
    }

    pub(crate) fn vf(&mut self, index: usize) -> Result<&mut Vf> {
        self.vfs.get_mut(index).ok_or(EINVAL)
    }

    /// Counts and logs a violation, and returns the error for a verb that is refused for it.
    #[cold]
    pub(crate) fn violation(
        &mut self,
        shared: &mut Shared,
        kind: Violation,
        of: fmt::Arguments<'_>,
    ) -> Error {
        self.violations.add(kind, 1);
        shared.violations.add(self.options.number, kind, 1, of);
        kind.error()
    }

    /// The same, for a violation on a queue pair.
    #[cold]
    pub(crate) fn qp_violation(&mut self, shared: &mut Shared, kind: Violation, qp: Id) -> Error {
        let (number, state) = self
            .qps
            .get(qp)
            .map_or((0, 0), |qp| (qp.number, qp.attrs.state as u32));
        self.violation(shared, kind, fmt!("QP {:#x} in state {}", number, state))
    }

    pub(crate) fn attach(&mut self, key: Attachment, node: RBTreeNode<Attachment, u32>) -> Result {
        if let Some(times) = self.attachments.get_mut(&key) {
            *times = times.checked_add(1).ok_or(ENOMEM)?;
        } else if self.attachment_count < self.options.limits().max_mcast_grp {
            self.attachments.insert(node);
            self.attachment_count += 1;
        } else {
            return Err(ENOMEM);
        }
        Ok(())
    }

    pub(crate) fn detach(&mut self, key: Attachment) -> Result {
        let times = self.attachments.get_mut(&key).ok_or(EINVAL)?;
        *times -= 1;
        if *times == 0 {
            self.attachments.remove(&key);
            self.attachment_count -= 1;
        }
        Ok(())
    }

    /// The first queue pair, from number `from` on, that is attached to `group`.
    pub(crate) fn attached(&self, group: &Gid, from: Id) -> Option<Id> {
        let key = attachment(group, from);
        let cursor = self.attachments.cursor_lower_bound(&key)?;
        let (&(found, qp), _) = cursor.current();
        (found == key.0).then_some(qp)
    }

    pub(crate) fn objects(&self) -> Objects {
        let mut objects = Objects {
            pd: self.pds.into(),
            cq: self.cqs.iter().count() as u64,
            ah: self.ahs.count().into(),
            mr: self.region_count.into(),
            mr_registered: self
                .regions
                .values()
                .filter(|it| it.is_registered())
                .count() as u64,
            mcast_attachments: self.attachment_count.into(),
            ..Default::default()
        };
        for qp in self.qps.iter() {
            match qp.kind {
                QpKind::Ud => objects.qp_ud += 1,
                QpKind::Rc => objects.qp_rc += 1,
                QpKind::Smi | QpKind::Gsi => objects.qp_mad += 1,
            }
            objects.qp_remote_access += u64::from(qp.attrs.allows_remote_access());
        }
        for srq in self.srqs.iter() {
            objects.srq += 1;
            objects.srq_capacity += u64::from(srq.queue.capacity());
            objects.srq_receives += u64::from(srq.queue.waiting());
        }
        objects
    }

    /// Counts a violation for each object that is left.
    pub(crate) fn report_leaks(&mut self, shared: &mut Shared) {
        let left = self.objects();
        for (what, count) in [
            ("QPs", left.qp_ud + left.qp_rc + left.qp_mad),
            ("SRQs", left.srq),
            ("CQs", left.cq),
            ("address handles", left.ah),
            ("memory regions", left.mr),
            ("PDs", left.pd),
        ] {
            if count != 0 {
                let (number, kind) = (self.options.number, Violation::LeakedObject);
                self.violations.add(kind, count);
                shared
                    .violations
                    .add(number, kind, count, fmt!("{} {}", count, what));
            }
        }
    }
}
