// SPDX-License-Identifier: GPL-2.0

//! A mock verbs provider, whose device is never registered. It records the posted WRs, and
//! generates the CQEs that a test asks for.
//!
//! The safety contract of its operations: only the IB core calls them, with valid arguments, for
//! the device of an [`Adapter`].

#![expect(
    clippy::missing_safety_doc,
    reason = "it is the same for all, and given above"
)]

use crate::{bindings, Device, Pd};
use core::{mem, ptr, slice};
use kernel::{
    error::from_err_ptr,
    prelude::*,
    sync::{Arc, Completion},
    types::Opaque,
};
use sync_ext::{new_spinlock_bh, SpinLockBh, SpinLockBhGuard};

const OWNER: &CStr = c"kunit";

pub(super) const LKEY: u32 = 0x1234;
pub(super) const MAX_DEPTH: u32 = 1024;
pub(super) const MAX_SGE: u32 = 8;

/// A work request that was accepted.
#[derive(Clone, Copy, Default)]
pub(super) struct Request {
    pub(super) id: u64,
    pub(super) flags: u32,
    /// The address and the length of each SGE. Unused entries are zero.
    pub(super) entries: [(u64, u32); MAX_SGE as usize],
}

/// The mock's record of calls, and the settings that control its answers. The test and the provider
/// share it under a spinlock.
#[derive(Default)]
pub(super) struct Script {
    pub(super) posted: KVec<Request>,
    pub(super) doorbells: u32,
    /// Requests are refused while `posted` has this many.
    pub(super) room: Option<usize>,
    /// If set, a post accepts all its WRs but returns an error without setting `bad_wr`.
    pub(super) fails_vaguely: bool,
    /// Creating a QP with a deeper send queue fails.
    pub(super) deepest_send_queue: Option<u32>,
    /// Each QP gets this much inline data, and asking for more fails.
    pub(super) max_inline: u32,
    /// The return value of `req_notify_cq`.
    pub(super) missed: c_int,
    /// Destroying a QP or an SRQ fails.
    pub(super) keeps_queues: bool,
    /// Changing a QP's state fails.
    pub(super) keeps_state: bool,
    pub(super) qps: u32,
    /// The address of the last chain, by which kmemleak finds the requests of a kept queue.
    chain: usize,
    /// The `wr_id`, the status and the length of each pending CQE.
    completions: KVec<(u64, bindings::ib_wc_status, u32)>,
    /// The address of the CQ that was armed last, while it exists.
    armed: usize,
    /// The address of the CQ that was made last, while it exists.
    newest_cq: usize,
}

impl Script {
    fn causes_leaks(&self) -> bool {
        self.keeps_queues || self.keeps_state
    }
}

pub(super) type SharedScript = Arc<SpinLockBh<Script>>;

/// The mock's `struct ib_device`, followed by its private data.
#[repr(C)]
struct Allocation {
    core: Opaque<bindings::ib_device>,
    script: *const SpinLockBh<Script>,
}

/// A mock adapter, which owns a `struct ib_device`.
///
/// Dropping it waits until every object created from its [`Pd`] is dropped. If the script makes
/// destroys or resets fail, the device stays allocated along with everything that its queues point
/// to, and kmemleak is told that this is not a leak.
///
/// # Invariants
///
/// `raw` is an [`Allocation`] that points to `script` and `_ports`.
pub(super) struct Adapter {
    raw: *mut bindings::ib_device,
    pub(super) script: SharedScript,
    _ports: KBox<[bindings::ib_port_data; 2]>,
    released: Arc<Completion>,
}

impl Adapter {
    pub(super) fn new() -> Result<(Self, Arc<Pd>)> {
        let script = Arc::pin_init(new_spinlock_bh!(Script::default()), GFP_KERNEL)?;
        let released = Arc::pin_init(Completion::new(), GFP_KERNEL)?;
        let mut ports =
            KBox::<[bindings::ib_port_data; 2]>::init(pin_init::init_zeroed(), GFP_KERNEL)?;
        ports[1].immutable.core_cap_flags = bindings::RDMA_CORE_CAP_PROT_IB;
        // SAFETY: The size is at least that of an `ib_device`.
        let raw = unsafe { bindings::testing_alloc_device(size_of::<Allocation>()) };
        if raw.is_null() {
            return Err(ENOMEM);
        }
        // SAFETY: The allocation is ours alone, and is freed only after `released`.
        let device = unsafe {
            (*raw.cast::<Allocation>()).script = Arc::as_ptr(&script);
            (*raw).port_data = ports.as_mut_ptr();
            describe(&mut *raw);
            Device::new(raw, OWNER, released.clone())
        };
        let this = Self {
            raw,
            script,
            _ports: ports,
            released,
        };
        let device = Arc::new(device, GFP_KERNEL)?;
        let port = crate::Port::all_of(&device).next().ok_or(ENODEV)?;
        let pd = Pd::new(port)?;
        Ok((this, pd))
    }

    pub(super) fn script(&self) -> SpinLockBhGuard<'_, Script> {
        self.script.lock()
    }

    /// The accepted WR with this index, counted from 0.
    pub(super) fn request(&self, index: usize) -> Result<Request> {
        self.script().posted.get(index).copied().ok_or(ENOENT)
    }

    /// How many requests have been accepted, and how many posts made.
    pub(super) fn posts(&self) -> (usize, u32) {
        let script = self.script();
        (script.posted.len(), script.doorbells)
    }

    /// Queues a CQE, which the next poll of any CQ returns.
    pub(super) fn complete(&self, id: u64, status: bindings::ib_wc_status, len: u32) -> Result {
        Ok(self
            .script()
            .completions
            .push((id, status, len), GFP_ATOMIC)?)
    }

    /// The address of the completion handler of the queue that was made last.
    pub(super) fn comp_handler(&self) -> Option<usize> {
        let script = self.script();
        // SAFETY: The queue cannot be destroyed while we hold the script's lock.
        let cq = unsafe { (script.newest_cq as *const bindings::ib_cq).as_ref() }?;
        Some(cq.comp_handler? as usize)
    }

    /// How many PDs, CQs, QPs and SRQs the core lists under a name that is in this module.
    pub(super) fn resources(&self) -> u32 {
        let kinds = [
            bindings::rdma_restrack_type_RDMA_RESTRACK_PD,
            bindings::rdma_restrack_type_RDMA_RESTRACK_CQ,
            bindings::rdma_restrack_type_RDMA_RESTRACK_QP,
            bindings::rdma_restrack_type_RDMA_RESTRACK_SRQ,
        ];
        // SAFETY: The device is allocated, and an entry that is found is held until it is put.
        let is_ours = |kind, id| unsafe {
            from_err_ptr(bindings::rdma_restrack_get_byid(self.raw, kind, id)).is_ok_and(|entry| {
                let name = CStr::from_char_ptr((*entry).kern_name);
                bindings::rdma_restrack_put(entry);
                name == OWNER
            })
        };
        let count = |kind| (0..4).filter(|&id| is_ours(kind, id)).count() as u32;
        kinds.into_iter().map(count).sum()
    }

    /// Calls the completion handler or the error handler of the queue that was armed last.
    pub(super) fn interrupt(&self, is_error: bool) -> Result {
        let script = self.script();
        let raw = script.armed as *mut bindings::ib_cq;
        let mut event: bindings::ib_event = pin_init::zeroed();
        event.event = bindings::ib_event_type_IB_EVENT_CQ_ERR;
        // SAFETY: The queue cannot be destroyed while we hold the script's lock.
        unsafe {
            let cq = raw.as_ref().ok_or(ENOENT)?;
            match is_error {
                true => cq.event_handler.ok_or(ENOENT)?(&mut event, cq.cq_context),
                false => cq.comp_handler.ok_or(ENOENT)?(raw, cq.cq_context),
            }
        }
        Ok(())
    }
}

impl Drop for Adapter {
    fn drop(&mut self) {
        self.released.wait_for_completion();
        // SAFETY: Nothing uses the device any more. The ports' data is not the core's to free.
        unsafe {
            (*self.raw).port_data = ptr::null_mut();
            if self.script().causes_leaks() {
                mem::forget(self.script.clone());
                return bindings::kmemleak_not_leak(self.raw.cast());
            }
            bindings::ib_dealloc_device(self.raw);
        }
    }
}

/// With no DMA device, a DMA address is a kernel address.
fn describe(device: &mut bindings::ib_device) {
    device.phys_port_cnt = 1;
    device.local_dma_lkey = LKEY;
    let limits = &mut device.attrs;
    limits.kernel_cap_flags = bindings::ib_kernel_cap_flags_IBK_LOCAL_DMA_LKEY.into();
    (limits.max_qp_wr, limits.max_cqe) = (MAX_DEPTH, MAX_DEPTH);
    (limits.max_send_sge, limits.max_recv_sge) = (MAX_SGE, MAX_SGE);
    (limits.max_srq, limits.max_srq_wr, limits.max_srq_sge) = (1, MAX_DEPTH, MAX_SGE);
    let ops = &mut device.ops;
    ops.alloc_pd = Some(accept);
    ops.dealloc_pd = Some(accept);
    ops.create_cq = Some(create_cq);
    ops.destroy_cq = Some(destroy_cq);
    ops.create_qp = Some(create_qp);
    ops.destroy_qp = Some(destroy_qp);
    ops.post_send = Some(post_send);
    ops.post_recv = Some(post_recv);
    ops.poll_cq = Some(poll_cq);
    ops.req_notify_cq = Some(req_notify_cq);
    ops.modify_qp = Some(modify_qp);
    ops.create_srq = Some(create_srq);
    ops.destroy_srq = Some(destroy_srq);
    ops.post_srq_recv = Some(post_srq_recv);
    ops.size_ib_srq = size_of::<bindings::ib_srq>();
    ops.size_ib_pd = size_of::<bindings::ib_pd>();
    ops.size_ib_cq = size_of::<bindings::ib_cq>();
    ops.size_ib_qp = size_of::<bindings::ib_qp>();
}

unsafe fn script<'a>(device: *mut bindings::ib_device) -> SpinLockBhGuard<'a, Script> {
    // SAFETY: By the invariants of `Adapter`, which outlasts the operation.
    unsafe { &*(*device.cast::<Allocation>()).script }.lock()
}

fn fails_if(condition: bool) -> c_int {
    c_int::from(condition) * EIO.to_errno()
}

extern "C" fn accept(_: *mut bindings::ib_pd, _: *mut bindings::ib_udata) -> c_int {
    0
}

unsafe extern "C" fn create_cq(
    cq: *mut bindings::ib_cq,
    _: *const bindings::ib_cq_init_attr,
    _: *mut bindings::uverbs_attr_bundle,
) -> c_int {
    // SAFETY: The queue is valid.
    unsafe { script((*cq).device) }.newest_cq = cq as usize;
    0
}

unsafe extern "C" fn destroy_cq(cq: *mut bindings::ib_cq, _: *mut bindings::ib_udata) -> c_int {
    // SAFETY: The queue is valid.
    let mut script = unsafe { script((*cq).device) };
    (script.armed, script.newest_cq) = (0, 0);
    0
}

unsafe extern "C" fn create_qp(
    qp: *mut bindings::ib_qp,
    attributes: *mut bindings::ib_qp_init_attr,
    _: *mut bindings::ib_udata,
) -> c_int {
    // SAFETY: Both are valid.
    let (mut script, cap) = unsafe { (script((*qp).device), &mut (*attributes).cap) };
    if mem::replace(&mut cap.max_inline_data, script.max_inline) > script.max_inline {
        return EINVAL.to_errno();
    }
    if script
        .deepest_send_queue
        .is_some_and(|deepest| cap.max_send_wr > deepest)
    {
        return ENOMEM.to_errno();
    }
    script.qps += 1;
    0
}

unsafe extern "C" fn modify_qp(
    qp: *mut bindings::ib_qp,
    _: *mut bindings::ib_qp_attr,
    _: c_int,
    _: *mut bindings::ib_udata,
) -> c_int {
    // SAFETY: The QP is valid.
    fails_if(unsafe { script((*qp).device) }.keeps_state)
}

unsafe extern "C" fn destroy_qp(qp: *mut bindings::ib_qp, _: *mut bindings::ib_udata) -> c_int {
    // SAFETY: The QP is valid.
    let mut script = unsafe { script((*qp).device) };
    script.qps -= u32::from(!script.keeps_queues);
    fails_if(script.keeps_queues)
}

extern "C" fn create_srq(
    _: *mut bindings::ib_srq,
    _: *mut bindings::ib_srq_init_attr,
    _: *mut bindings::ib_udata,
) -> c_int {
    0
}

unsafe extern "C" fn destroy_srq(srq: *mut bindings::ib_srq, _: *mut bindings::ib_udata) -> c_int {
    // SAFETY: The queue is valid.
    fails_if(unsafe { script((*srq).device) }.keeps_queues)
}

/// Records a chain of WRs. For each WR, `read` returns the record, the SGE list, the number of SGEs
/// and the next WR.
unsafe fn post<W>(
    device: *mut bindings::ib_device,
    mut next: *const W,
    bad: *mut *const W,
    read: impl Fn(&W) -> (Request, *mut bindings::ib_sge, c_int, *mut W),
) -> c_int {
    // SAFETY: The device is valid.
    let mut script = unsafe { script(device) };
    script.doorbells += 1;
    script.chain = next as usize;
    // SAFETY: The chain is valid.
    while let Some((mut request, list, count, after)) = unsafe { next.as_ref() }.map(&read) {
        // SAFETY: The WR has `count` SGEs.
        let list = unsafe { slice::from_raw_parts(list, count as usize) };
        for (to, from) in request.entries.iter_mut().zip(list) {
            *to = (from.addr, from.length);
        }
        if script.room == Some(script.posted.len())
            || list.len() > request.entries.len()
            || list.iter().any(|entry| entry.lkey != LKEY)
            || script.posted.push(request, GFP_ATOMIC).is_err()
        {
            // SAFETY: `bad` is valid for writes.
            unsafe { *bad = next };
            return ENOMEM.to_errno();
        }
        next = after;
    }
    fails_if(script.fails_vaguely)
}

unsafe extern "C" fn post_send(
    qp: *mut bindings::ib_qp,
    first: *const bindings::ib_send_wr,
    bad: *mut *const bindings::ib_send_wr,
) -> c_int {
    // SAFETY: The arguments are valid, and the queues write the `wr_id` member of the union.
    unsafe {
        post((*qp).device, first, bad, |wr| {
            let request = Request {
                id: wr.__bindgen_anon_1.wr_id,
                flags: wr.send_flags as u32,
                ..Request::default()
            };
            (request, wr.sg_list, wr.num_sge, wr.next)
        })
    }
}

fn read_receive(
    wr: &bindings::ib_recv_wr,
) -> (
    Request,
    *mut bindings::ib_sge,
    c_int,
    *mut bindings::ib_recv_wr,
) {
    // SAFETY: The queues write the `wr_id` member of the union.
    let id = unsafe { wr.__bindgen_anon_1.wr_id };
    let request = Request {
        id,
        ..Request::default()
    };
    (request, wr.sg_list, wr.num_sge, wr.next)
}

unsafe extern "C" fn post_recv(
    qp: *mut bindings::ib_qp,
    first: *const bindings::ib_recv_wr,
    bad: *mut *const bindings::ib_recv_wr,
) -> c_int {
    // SAFETY: The arguments are valid.
    unsafe { post((*qp).device, first, bad, read_receive) }
}

unsafe extern "C" fn post_srq_recv(
    srq: *mut bindings::ib_srq,
    first: *const bindings::ib_recv_wr,
    bad: *mut *const bindings::ib_recv_wr,
) -> c_int {
    // SAFETY: The arguments are valid.
    unsafe { post((*srq).device, first, bad, read_receive) }
}

unsafe extern "C" fn poll_cq(
    cq: *mut bindings::ib_cq,
    room: c_int,
    array: *mut bindings::ib_wc,
) -> c_int {
    // SAFETY: The queue is valid.
    let mut script = unsafe { script((*cq).device) };
    for count in 0..room {
        let Ok((id, status, byte_len)) = script.completions.remove(0) else {
            return count;
        };
        // The opcode can always be `IB_WC_RECV`, because the send queue never reads it.
        let opcode = bindings::ib_wc_opcode_IB_WC_RECV;
        let mut wc = bindings::ib_wc {
            status,
            opcode,
            byte_len,
            ..pin_init::zeroed()
        };
        wc.__bindgen_anon_1.wr_id = id;
        // SAFETY: The array has `room` entries.
        unsafe { array.add(count as usize).write(wc) };
    }
    room
}

unsafe extern "C" fn req_notify_cq(
    cq: *mut bindings::ib_cq,
    _: bindings::ib_cq_notify_flags,
) -> c_int {
    // SAFETY: The queue is valid.
    let mut script = unsafe { script((*cq).device) };
    script.armed = cq as usize;
    script.missed
}
