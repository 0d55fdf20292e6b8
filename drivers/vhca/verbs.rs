// SPDX-License-Identifier: GPL-2.0

//! An adapter as the IB core sees it.
//!
//! Objects are allocated before the fabric's lock is taken, and dropped after it is released.

use crate::{
    adapter::{attachment, Adapter, Srq},
    agent::PKEYS,
    cq::Cq,
    fabric::Fabric,
    faults::Verb,
    moderation::Moderation,
    options::Options,
    port::PortRef,
    qp::Qp,
    state::Shared,
    violation::Violation,
};
use kernel::{
    prelude::*,
    rbtree::{RBTreeNode, RBTreeNodeReservation},
    str::CString,
};
use rdma_provider::{
    Address, AhId, Arm, Config, Gid, Id, Mad, NewCq, NewQp, NewRegion, NewSrq, PageList, PdId,
    Poll, PortAttrs, PortEvents, Provider, QpAttrs, QpCaps, QpChange, QpKind, RecvList, RegionId,
    Registration, SendList, VfSetting, VfSettings, VfStats,
};

/// Owns an adapter's place on the fabric.
pub(crate) struct Hca {
    pub(crate) fabric: Fabric,
    pub(crate) id: Id,
    pub(crate) options: Options,
}

impl Hca {
    /// Makes an adapter, hands it to the IB core, and then connects its cables.
    pub(crate) fn register(
        module: &'static ThisModule,
        fabric: &Fabric,
        options: Options,
        kernel_clients: bool,
    ) -> Result<Registration<Self>> {
        let name = CString::try_from_fmt(fmt!("vhca{}", options.number))?;
        let config = Config {
            module,
            name: &name,
            parent: (c"ib_vhca", options.number),
            guid: options.guid(0),
            ports: options.ports,
            vectors: options.vectors,
            virtual_dma: options.virtual_dma,
            refuses_netdevs: !options.intree,
            kernel_clients,
            limits: options.limits(),
            features: options.features,
        };
        let events = PortEvents::new()?;
        let mut adapter = Some(Adapter::new(options, &events)?);
        let id = fabric.with(|state| state.add_adapter(&mut adapter))?;
        let hca = Self {
            fabric: fabric.clone(),
            id,
            options,
        };
        let registration = Registration::new(&config, events, hca)?;
        for index in 0..options.ports.into() {
            fabric.with(|state| state.set_link(PortRef { adapter: id, index }, true));
        }
        Ok(registration)
    }

    #[inline]
    pub(crate) fn with<R>(
        &self,
        f: impl FnOnce(&mut Adapter, &mut Shared) -> Result<R>,
    ) -> Result<R> {
        self.fabric.with_adapter(self.id, f)
    }

    /// For verbs that cannot fail. What `f` returns is dropped outside the lock.
    fn dispose<R>(&self, f: impl FnOnce(&mut Adapter, &mut Shared) -> R) {
        drop(self.with(|adapter, shared| Ok(f(adapter, shared))));
    }
}

impl Drop for Hca {
    fn drop(&mut self) {
        drop(self.fabric.with(|state| {
            state.unplug_adapter(self.id);
            state.adapters.remove(self.id)
        }));
    }
}

impl Provider for Hca {
    fn query_port(&self, port: u32) -> Result<PortAttrs> {
        self.with(|adapter, _| Ok(adapter.port(port)?.attrs()))
    }

    fn out_of_buffer(&self, port: u32) -> Result<u64> {
        self.with(|adapter, _| Ok(adapter.port(port)?.counters.drop_no_buffer))
    }

    fn query_gid(&self, port: u32, index: usize) -> Result<Gid> {
        self.with(|adapter, _| Ok(adapter.port(port)?.agent.gid(index)))
    }

    fn query_pkey(&self, port: u32, index: u16) -> Result<u16> {
        if usize::from(index) >= PKEYS {
            return Err(EINVAL);
        }
        self.with(|adapter, _| Ok(adapter.port(port)?.agent.pkey(index)))
    }

    fn modify_port(&self, port: u32, set: u32, clear: u32) -> Result {
        self.with(|adapter, _| {
            adapter
                .port(port)?
                .agent
                .info
                .change_capabilities(set, clear);
            Ok(())
        })
    }

    fn process_mad(&self, port: u32, request: &Mad) -> Option<Mad> {
        let at = PortRef {
            adapter: self.id,
            index: port.checked_sub(1)? as usize,
        };
        self.fabric.with(|state| state.ask_adapter(at, request))
    }

    fn vf_settings(&self, vf: usize) -> Result<VfSettings> {
        self.with(|adapter, _| Ok(adapter.vf(vf)?.settings))
    }

    fn set_vf(&self, vf: usize, setting: VfSetting) -> Result {
        self.with(|adapter, _| adapter.vf(vf).map(|vf| vf.set(setting)))
    }

    fn vf_stats(&self, vf: usize) -> Result<VfStats> {
        self.with(|adapter, _| Ok(adapter.vf(vf)?.stats()))
    }

    fn alloc_pd(&self) -> Result {
        self.with(|adapter, _| {
            adapter.admit(Verb::AllocPd)?;
            if adapter.pds >= self.options.limits().max_pd {
                return Err(ENOMEM);
            }
            adapter.pds += 1;
            Ok(())
        })
    }

    fn dealloc_pd(&self) {
        self.dispose(|adapter, _| adapter.pds -= 1);
    }

    fn create_ah(&self, ah: AhId, pd: PdId, address: &Address, may_sleep: bool) -> Result {
        let node = RBTreeNodeReservation::new(if may_sleep { GFP_KERNEL } else { GFP_ATOMIC })?;
        self.with(|adapter, _| {
            adapter.admit_ah(pd)?;
            if adapter.ahs.count() >= self.options.limits().max_ah {
                return Err(ENOMEM);
            }
            adapter.ahs.insert(node, ah, pd, *address);
            Ok(())
        })
    }

    fn query_ah(&self, ah: AhId) -> Result<Address> {
        self.with(|adapter, _| adapter.ahs.query(ah))
    }

    fn destroy_ah(&self, ah: AhId) {
        self.dispose(|adapter, shared| {
            let sends = adapter.ahs.remove(ah);
            if sends != 0 {
                let kind = Violation::DeadAh;
                adapter.violation(
                    shared,
                    kind,
                    fmt!("destroyed while {} sends name it", sends),
                );
            }
        });
    }

    fn alloc_region(&self, new: NewRegion<'_>) -> Result {
        let limits = self.options.limits();
        if !(1..=limits.max_fast_reg_page_list_len).contains(&new.max_pages()) {
            return Err(EINVAL);
        }
        let mut node = Some(RBTreeNode::new(new.id(), new.build()?, GFP_KERNEL)?);
        self.with(|adapter, _| {
            adapter.admit(Verb::AllocMr)?;
            let node = node.take_if(|_| adapter.region_count < limits.max_mr);
            adapter.regions.insert(node.ok_or(ENOMEM)?);
            adapter.region_count += 1;
            Ok(())
        })
    }

    fn map_region(&self, region: RegionId, list: &mut PageList<'_>) -> Result {
        self.with(|adapter, _| adapter.regions.get_mut(&region).ok_or(EINVAL)?.map(list))
    }

    fn destroy_region(&self, region: RegionId) {
        self.dispose(|adapter, _| {
            (adapter.regions.remove_node(&region)).inspect(|_| adapter.region_count -= 1)
        });
    }

    fn create_cq(&self, new: NewCq<'_>) -> Result<Id> {
        let vector = new.vector();
        if new.entries() > self.options.limits().max_cqe || vector >= self.options.vectors.into() {
            return Err(EINVAL);
        }
        let mut cq = Some(KBox::new(Cq::new(new.build()?, vector), GFP_KERNEL)?);
        self.with(|adapter, _| {
            adapter.admit(Verb::CreateCq)?;
            Ok(adapter.cqs.insert(&mut cq)?.0)
        })
    }

    fn moderate_cq(&self, cq: Id, count: u16, period_us: u16) -> Result {
        if !self.options.cq_moderation {
            return Err(EOPNOTSUPP);
        }
        let mut moderation = Some(Moderation::new(count, period_us)?);
        self.with(|adapter, _| adapter.moderate_cq(cq, &mut moderation))
    }

    fn destroy_cq(&self, cq: Id) {
        self.dispose(|adapter, shared| adapter.remove_cq(shared, cq));
    }

    #[inline(always)]
    fn poll_cq(&self, cq: Id, poll: &mut Poll<'_>) -> Result {
        self.with(|adapter, _| adapter.poll_cq(cq, poll).ok_or(EINVAL))
    }

    #[inline(always)]
    fn arm_cq(&self, cq: Id, arm: Arm) -> Result<bool> {
        self.with(|adapter, _| adapter.arm_cq(cq, arm))
    }

    fn create_srq(&self, new: NewSrq<'_>) -> Result<Id> {
        let limits = self.options.limits();
        if !(1..=limits.max_srq_wr).contains(&new.max_wr()) || new.max_sge() > limits.max_srq_sge {
            return Err(EINVAL);
        }
        let srq = Srq {
            queue: new.build()?,
            limit: 0,
            failed: false,
        };
        let mut srq = Some(KBox::new(srq, GFP_KERNEL)?);
        self.with(|adapter, _| {
            adapter.admit(Verb::CreateSrq)?;
            Ok(adapter.srqs.insert(&mut srq)?.0)
        })
    }

    fn arm_srq(&self, srq: Id, limit: u32) -> Result {
        if !self.options.srq_limit {
            return Err(EOPNOTSUPP);
        }
        self.with(|adapter, _| {
            adapter.admit(Verb::ModifySrq)?;
            let srq = adapter.srqs.get_mut(srq);
            srq.filter(|srq| limit <= srq.queue.capacity())
                .ok_or(EINVAL)?
                .limit = limit;
            Ok(())
        })
    }

    fn destroy_srq(&self, srq: Id) {
        self.dispose(|adapter, _| adapter.srqs.remove(srq));
    }

    fn post_srq_recv(&self, srq: Id, list: &mut RecvList<'_>) -> Result {
        self.with(|adapter, shared| adapter.post_srq_recv(shared, srq, list))
    }

    fn create_qp(&self, new: NewQp<'_>) -> Result<(Id, u32)> {
        if new.kind() == QpKind::Rc && !self.options.rc {
            return Err(EOPNOTSUPP);
        }
        let mut qp = Some(Qp::new(new, &self.options)?);
        self.with(|adapter, _| {
            adapter.admit(Verb::CreateQp)?;
            adapter.add_qp(&mut qp)
        })
    }

    fn modify_qp(&self, qp: Id, change: &QpChange<'_>) -> Result {
        self.with(|adapter, shared| adapter.modify_qp(shared, qp, change))
    }

    fn query_qp(&self, qp: Id) -> Result<(QpAttrs, QpCaps)> {
        self.with(|adapter, _| {
            adapter.admit_on_qp(Verb::QueryQp, qp)?;
            adapter
                .qps
                .get(qp)
                .map(|qp| (qp.attrs, qp.caps))
                .ok_or(EINVAL)
        })
    }

    fn destroy_qp(&self, qp: Id) {
        self.dispose(|adapter, shared| adapter.remove_qp(shared, qp));
    }

    #[inline(always)]
    fn post_send(&self, qp: Id, list: &mut SendList<'_>) -> Result {
        self.with(|adapter, shared| adapter.post_send(shared, qp, list))
    }

    fn post_recv(&self, qp: Id, list: &mut RecvList<'_>) -> Result {
        self.with(|adapter, shared| adapter.post_recv(shared, qp, list))
    }

    fn attach_mcast(&self, qp: Id, group: &Gid) -> Result {
        let key = attachment(group, qp);
        let node = RBTreeNode::new(key, 1, GFP_KERNEL)?;
        self.with(|adapter, _| {
            adapter.admit(Verb::AttachMcast)?;
            adapter.attach(key, node)
        })
    }

    fn detach_mcast(&self, qp: Id, group: &Gid) -> Result {
        self.with(|adapter, _| adapter.detach(attachment(group, qp)))
    }

    fn unregistered(&self) {
        self.fabric.with(|state| state.unplug_adapter(self.id));
        self.dispose(|adapter, shared| adapter.report_leaks(shared));
    }
}
