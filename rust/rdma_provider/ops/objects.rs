// SPDX-License-Identifier: GPL-2.0

//! Operations that create, change and destroy objects.

use super::errno;
use crate::{
    bindings,
    device::Context,
    object::{Header, Object},
    Address, AhId, CreateFlags, Id, NewCq, NewQp, NewSrq, PdId, Provider, QpChange, QpKind,
    QpState,
};
use kernel::{
    prelude::*,
    sync::atomic::{Relaxed, Release},
};

/// Ends a create verb. After a failure the core frees the object.
fn created(header: &Header, id: Result<Id>) -> c_int {
    errno(
        id.map(|id| header.set_id(id))
            .inspect_err(|_| header.retire()),
    )
}

pub(super) unsafe extern "C" fn alloc_pd<T: Provider>(
    pd: *mut bindings::ib_pd,
    _udata: *mut bindings::ib_udata,
) -> c_int {
    // SAFETY: The core passes a PD of our device.
    let context = unsafe { Context::<T>::of((*pd).device) };
    let result = context.provider.alloc_pd();
    errno(result.map(|()| context.objects.add(1, Relaxed)))
}

pub(super) unsafe extern "C" fn dealloc_pd<T: Provider>(
    pd: *mut bindings::ib_pd,
    _udata: *mut bindings::ib_udata,
) -> c_int {
    // SAFETY: The core passes a PD of our device.
    let context = unsafe { Context::<T>::of((*pd).device) };
    context.provider.dealloc_pd();
    context.objects.fetch_sub(1, Release);
    0
}

pub(super) unsafe extern "C" fn create_ah<T: Provider>(
    ah: *mut bindings::ib_ah,
    init: *mut bindings::rdma_ah_init_attr,
    _udata: *mut bindings::ib_udata,
) -> c_int {
    // SAFETY: The core passes an address handle of our device, and valid attributes.
    let (context, pd, flags, attr) = unsafe {
        let context = Context::<T>::of((*ah).device);
        (context, (*ah).pd, (*init).flags, &*(*init).ah_attr)
    };
    let may_sleep = flags & bindings::rdma_create_ah_flags_RDMA_CREATE_AH_SLEEPABLE != 0;
    let (ah, pd, address) = (
        AhId(ah as usize),
        PdId(pd as usize),
        Address::from_raw(attr),
    );
    let result = context.provider.create_ah(ah, pd, &address, may_sleep);
    errno(result.map(|()| context.objects.add(1, Relaxed)))
}

pub(super) unsafe extern "C" fn query_ah<T: Provider>(
    ah: *mut bindings::ib_ah,
    attr: *mut bindings::rdma_ah_attr,
) -> c_int {
    // SAFETY: The core passes an address handle of our device, and attributes to fill.
    unsafe {
        let context = Context::<T>::of((*ah).device);
        let address = context.provider.query_ah(AhId(ah as usize));
        errno(address.map(|address| attr.write(address.to_raw())))
    }
}

pub(super) unsafe extern "C" fn destroy_ah<T: Provider>(
    ah: *mut bindings::ib_ah,
    _flags: u32,
) -> c_int {
    // SAFETY: The core passes an address handle of our device.
    let context = unsafe { Context::<T>::of((*ah).device) };
    context.provider.destroy_ah(AhId(ah as usize));
    context.objects.fetch_sub(1, Release);
    0
}

pub(super) unsafe extern "C" fn create_cq<T: Provider, UserData>(
    raw: *mut bindings::ib_cq,
    attr: *const bindings::ib_cq_init_attr,
    _user_data: *mut UserData,
) -> c_int {
    // SAFETY: The core passes a new CQ of our device, and valid attributes.
    let (context, attr) = unsafe { (Context::<T>::of((*raw).device), &*attr) };
    if attr.flags != 0 {
        return EOPNOTSUPP.to_errno();
    }
    // SAFETY: The CQ is new, and `created` or `destroy_cq` retires it.
    let header = unsafe {
        (*raw).cqe = attr.cqe as c_int;
        Object::init(raw, attr.comp_vector)
    };
    let id = context.provider.create_cq(NewCq { raw, header, attr });
    created(header, id.inspect(|_| context.objects.add(1, Relaxed)))
}

pub(super) unsafe extern "C" fn modify_cq<T: Provider>(
    cq: *mut bindings::ib_cq,
    count: u16,
    period_us: u16,
) -> c_int {
    // SAFETY: The core passes a CQ that we created.
    let (context, header) = unsafe { (Context::<T>::of((*cq).device), Object::header(cq)) };
    errno(context.provider.moderate_cq(header.id(), count, period_us))
}

/// `ib_free_cq` stops its poller between this and `destroy_cq`, and no interrupt may restart it.
pub(super) unsafe extern "C" fn pre_destroy_cq(cq: *mut bindings::ib_cq) -> c_int {
    // SAFETY: The core passes a CQ that we created.
    unsafe { Object::header(cq) }.mute();
    0
}

pub(super) unsafe extern "C" fn destroy_cq<T: Provider>(
    cq: *mut bindings::ib_cq,
    _udata: *mut bindings::ib_udata,
) -> c_int {
    // SAFETY: The core passes a CQ that we created.
    let (context, header) = unsafe { (Context::<T>::of((*cq).device), Object::header(cq)) };
    header.mute();
    context.provider.destroy_cq(header.id());
    header.retire();
    context.objects.fetch_sub(1, Release);
    0
}

pub(super) unsafe extern "C" fn create_srq<T: Provider>(
    raw: *mut bindings::ib_srq,
    init: *mut bindings::ib_srq_init_attr,
    _udata: *mut bindings::ib_udata,
) -> c_int {
    // SAFETY: The core passes a new SRQ of our device, and valid attributes.
    let (context, init) = unsafe { (Context::<T>::of((*raw).device), &*init) };
    if init.srq_type != bindings::ib_srq_type_IB_SRQT_BASIC || context.limits.max_srq == 0 {
        return EOPNOTSUPP.to_errno();
    }
    // SAFETY: The SRQ is new, and `created` or `destroy_srq` retires it.
    let header = unsafe { Object::init(raw, 0) };
    let id = context.provider.create_srq(NewSrq {
        raw,
        header,
        dma: context.dma,
        attr: init.attr,
    });
    created(header, id.inspect(|_| context.objects.add(1, Relaxed)))
}

pub(super) unsafe extern "C" fn modify_srq<T: Provider>(
    srq: *mut bindings::ib_srq,
    attr: *mut bindings::ib_srq_attr,
    mask: bindings::ib_srq_attr_mask,
    _udata: *mut bindings::ib_udata,
) -> c_int {
    // SAFETY: The core passes an SRQ that we created, and valid attributes.
    let (context, header, attr) =
        unsafe { (Context::<T>::of((*srq).device), Object::header(srq), &*attr) };
    if mask != bindings::ib_srq_attr_mask::IB_SRQ_LIMIT {
        return EINVAL.to_errno();
    }
    errno(context.provider.arm_srq(header.id(), attr.srq_limit))
}

pub(super) unsafe extern "C" fn destroy_srq<T: Provider>(
    srq: *mut bindings::ib_srq,
    _udata: *mut bindings::ib_udata,
) -> c_int {
    // SAFETY: The core passes an SRQ that we created.
    let (context, header) = unsafe { (Context::<T>::of((*srq).device), Object::header(srq)) };
    header.mute();
    context.provider.destroy_srq(header.id());
    header.retire();
    context.objects.fetch_sub(1, Release);
    0
}

pub(super) unsafe extern "C" fn create_qp<T: Provider>(
    raw: *mut bindings::ib_qp,
    attr: *mut bindings::ib_qp_init_attr,
    _udata: *mut bindings::ib_udata,
) -> c_int {
    // SAFETY: The core passes a new QP of our device, and valid attributes.
    let (device, pd, attr) = unsafe { ((*raw).device, (*raw).pd, &mut *attr) };
    // SAFETY: As above.
    let context = unsafe { Context::<T>::of(device) };
    let flags = CreateFlags::from_raw(attr.create_flags);
    let Some((kind, flags)) = QpKind::from_raw(attr.qp_type).zip(flags) else {
        return EOPNOTSUPP.to_errno();
    };
    // SAFETY: Those of the consumer's queues that are not null are live.
    let queues_are_ours = unsafe {
        [attr.send_cq, attr.recv_cq]
            .iter()
            .all(|&cq| !cq.is_null() && (*cq).device == device)
            && (attr.srq.is_null() || (*attr.srq).device == device)
    };
    if !queues_are_ours {
        return EINVAL.to_errno();
    }
    // SAFETY: The QP is new, and `created` or `destroy_qp` retires it.
    let header = unsafe { Object::init(raw, 0) };
    // INVARIANT: The queues were checked above.
    let result = context.provider.create_qp(NewQp {
        raw,
        header,
        dma: context.dma,
        kind,
        flags,
        pd: PdId(pd as usize),
        attr,
    });
    let id = result.map(|(id, number)| {
        // SAFETY: The provider is to set this field.
        unsafe { (*raw).qp_num = number };
        id
    });
    created(header, id)
}

pub(super) unsafe extern "C" fn modify_qp<T: Provider>(
    qp: *mut bindings::ib_qp,
    attr: *mut bindings::ib_qp_attr,
    mask: c_int,
    _udata: *mut bindings::ib_udata,
) -> c_int {
    // SAFETY: The core passes a QP that we created, and valid attributes.
    let (context, header, attr) =
        unsafe { (Context::<T>::of((*qp).device), Object::header(qp), &*attr) };
    let mask = mask as u32;
    if mask & !bindings::ib_qp_attr_mask_IB_QP_ATTR_STANDARD_BITS != 0 {
        return EOPNOTSUPP.to_errno();
    }
    let change = QpChange { attr, mask };
    let result = context.provider.modify_qp(header.id(), &change);
    if result.is_ok() && change.state() == Some(QpState::Reset) {
        // The consumer now takes its memory back.
        header.assert_clean();
    }
    errno(result)
}

pub(super) unsafe extern "C" fn query_qp<T: Provider>(
    qp: *mut bindings::ib_qp,
    attr: *mut bindings::ib_qp_attr,
    _mask: c_int,
    init: *mut bindings::ib_qp_init_attr,
) -> c_int {
    // SAFETY: The core passes a QP that we created, and two structures to fill.
    unsafe {
        let context = Context::<T>::of((*qp).device);
        let result = context.provider.query_qp(Object::header(qp).id());
        errno(result.map(|(attrs, caps)| {
            attr.write(bindings::ib_qp_attr {
                cap: caps.to_raw(),
                ..attrs.to_raw()
            });
            init.write(bindings::ib_qp_init_attr {
                send_cq: (*qp).send_cq,
                recv_cq: (*qp).recv_cq,
                srq: (*qp).srq,
                qp_type: (*qp).qp_type,
                cap: caps.to_raw(),
                ..pin_init::zeroed()
            });
        }))
    }
}

pub(super) unsafe extern "C" fn destroy_qp<T: Provider>(
    qp: *mut bindings::ib_qp,
    _udata: *mut bindings::ib_udata,
) -> c_int {
    // SAFETY: The core passes a QP that we created.
    let (context, header) = unsafe { (Context::<T>::of((*qp).device), Object::header(qp)) };
    header.mute();
    context.provider.destroy_qp(header.id());
    header.retire();
    0
}

pub(super) unsafe extern "C" fn attach_mcast<T: Provider>(
    qp: *mut bindings::ib_qp,
    gid: *mut bindings::ib_gid,
    _lid: u16,
) -> c_int {
    // SAFETY: The core passes a QP that we created, and a GID that may be unaligned.
    let (context, header, gid) = unsafe {
        (
            Context::<T>::of((*qp).device),
            Object::header(qp),
            &*gid.cast(),
        )
    };
    errno(context.provider.attach_mcast(header.id(), gid))
}

pub(super) unsafe extern "C" fn detach_mcast<T: Provider>(
    qp: *mut bindings::ib_qp,
    gid: *mut bindings::ib_gid,
    _lid: u16,
) -> c_int {
    // SAFETY: The core passes a QP that we created, and a GID that may be unaligned.
    let (context, header, gid) = unsafe {
        (
            Context::<T>::of((*qp).device),
            Object::header(qp),
            &*gid.cast(),
        )
    };
    errno(context.provider.detach_mcast(header.id(), gid))
}
