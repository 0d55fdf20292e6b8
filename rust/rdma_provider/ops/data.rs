// SPDX-License-Identifier: GPL-2.0

//! Operations on the data path.

use crate::{bindings, device::Context, object::Object, Arm, Poll, Provider, RecvList, SendList};
use kernel::prelude::*;

/// Ends a posting verb. Whatever the driver says, it succeeded exactly if nothing is `left`.
///
/// # Safety
///
/// `bad` must be writable.
#[inline]
unsafe fn posted<W>(result: Result, left: *const W, bad: *mut *const W) -> c_int {
    if left.is_null() {
        return 0;
    }
    // SAFETY: By the precondition.
    unsafe { bad.write(left) };
    result.err().unwrap_or(EINVAL).to_errno()
}

pub(super) unsafe extern "C" fn post_send<T: Provider>(
    qp: *mut bindings::ib_qp,
    first: *const bindings::ib_send_wr,
    bad: *mut *const bindings::ib_send_wr,
) -> c_int {
    // SAFETY: The core passes a QP that we created, a valid chain, and a pointer to fill.
    unsafe {
        let provider = &Context::<T>::of((*qp).device).provider;
        let mut list = SendList::new(qp, first);
        let result = provider.post_send(Object::header(qp).id(), &mut list);
        posted(result, list.next, bad)
    }
}

pub(super) unsafe extern "C" fn post_recv<T: Provider>(
    qp: *mut bindings::ib_qp,
    first: *const bindings::ib_recv_wr,
    bad: *mut *const bindings::ib_recv_wr,
) -> c_int {
    // SAFETY: The core passes a QP that we created, a valid chain, and a pointer to fill.
    unsafe {
        let provider = &Context::<T>::of((*qp).device).provider;
        let mut list = RecvList::new(qp.cast(), first);
        let result = provider.post_recv(Object::header(qp).id(), &mut list);
        posted(result, list.next, bad)
    }
}

pub(super) unsafe extern "C" fn post_srq_recv<T: Provider>(
    srq: *mut bindings::ib_srq,
    first: *const bindings::ib_recv_wr,
    bad: *mut *const bindings::ib_recv_wr,
) -> c_int {
    // SAFETY: The core passes an SRQ that we created, a valid chain, and a pointer to fill.
    unsafe {
        let provider = &Context::<T>::of((*srq).device).provider;
        let mut list = RecvList::new(srq.cast(), first);
        let result = provider.post_srq_recv(Object::header(srq).id(), &mut list);
        posted(result, list.next, bad)
    }
}

pub(super) unsafe extern "C" fn poll_cq<T: Provider>(
    cq: *mut bindings::ib_cq,
    room: c_int,
    array: *mut bindings::ib_wc,
) -> c_int {
    if room <= 0 {
        return 0;
    }
    // SAFETY: The core passes a CQ that we created, and an array of `room` elements to fill.
    let (context, header, array) = unsafe {
        let array = core::slice::from_raw_parts_mut(array.cast(), room as usize);
        (Context::<T>::of((*cq).device), Object::header(cq), array)
    };
    let mut poll = Poll {
        cq,
        array,
        filled: 0,
    };
    match context.provider.poll_cq(header.id(), &mut poll) {
        Err(error) if poll.filled == 0 => error.to_errno(),
        _ => poll.filled as c_int,
    }
}

pub(super) unsafe extern "C" fn req_notify_cq<T: Provider>(
    cq: *mut bindings::ib_cq,
    flags: bindings::ib_cq_notify_flags,
) -> c_int {
    use bindings::ib_cq_notify_flags as Flags;

    // SAFETY: The core passes a CQ that we created.
    let (context, header) = unsafe { (Context::<T>::of((*cq).device), Object::header(cq)) };
    let arm = if flags.0 & Flags::IB_CQ_SOLICITED_MASK.0 == Flags::IB_CQ_SOLICITED.0 {
        Arm::Solicited
    } else {
        Arm::Any
    };
    match context.provider.arm_cq(header.id(), arm) {
        Ok(waiting) => (waiting && flags.0 & Flags::IB_CQ_REPORT_MISSED_EVENTS.0 != 0).into(),
        Err(error) => error.to_errno(),
    }
}
