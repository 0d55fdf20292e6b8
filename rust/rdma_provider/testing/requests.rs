// SPDX-License-Identifier: GPL-2.0

//! The test consumer's data path. All of it works in any context.

use super::{Ah, Consumer, Cq, Mr, Qp, Srq, BUFFER_LEN};
use crate::{bindings, dma::LOCAL_DMA_LKEY, Access, LargeSend, Provider, Remote, Status};
use core::{ops::Range, ptr};
use kernel::{error::to_result, prelude::*};

const MAX_ENTRIES: usize = 4;

/// A scatter or gather entry.
#[derive(Clone)]
pub enum Entry {
    /// A part of the consumer's buffer.
    Good(Range<usize>),
    /// The same, with a key that the adapter never gave.
    WrongKey(Range<usize>),
    /// The same, by its kernel address and with no key, as inline data is given.
    Virtual(Range<usize>),
    /// An address at which there is no memory.
    Nowhere,
}

/// What a send work request does.
#[derive(Clone, Copy, Default)]
pub enum Task {
    /// A SEND, or a large one.
    #[default]
    Send,
    /// An RDMA WRITE.
    Write(Remote),
    /// An RDMA READ.
    Read(Remote),
    /// Registers a region with this key.
    Register(Mr, u32, Access),
    /// Invalidates the region that has this key.
    Invalidate(u32),
    /// A fetch and add.
    Atomic,
}

/// Room for any of those.
#[repr(C)]
union Request {
    datagram: bindings::ib_ud_wr,
    transfer: bindings::ib_rdma_wr,
    register: bindings::ib_reg_wr,
    _atomic: bindings::ib_atomic_wr,
}

// SAFETY: Each member is integers and pointers.
unsafe impl Zeroable for Request {}

/// A send work request.
#[derive(Clone, Copy, Default)]
pub struct Send<'a> {
    /// Its `wr_id`.
    pub id: u64,
    /// Its memory.
    pub entries: &'a [Entry],
    /// It asks for no completion.
    pub unsignaled: bool,
    /// What it does.
    pub task: Task,
    /// It waits for the READs before it.
    pub fence: bool,
    /// It asks for the IP checksums.
    pub checksum: bool,
    /// It is copied when it is posted. Its entries must be [`Entry::Virtual`].
    pub inline: bool,
    /// It is to be cut into segments.
    pub large: Option<LargeSend<'a>>,
    /// A datagram's address handle, queue pair number and Q_Key.
    pub to: Option<(Ah, u32, u32)>,
}

/// A completion.
#[derive(Clone, Copy)]
pub struct Wc(bindings::ib_wc);

impl Wc {
    /// The request's `wr_id`.
    pub fn id(&self) -> u64 {
        // SAFETY: Both members of the union are plain values of this size or less.
        unsafe { self.0.__bindgen_anon_1.wr_id }
    }

    /// Whether the request ended with `status`.
    pub fn has(&self, status: Status) -> bool {
        self.0.status == status as u32
    }

    /// Whether it says that it is of a request that does `task`.
    pub fn is_of(&self, task: Task) -> bool {
        self.0.opcode
            == match task {
                Task::Send => bindings::ib_wc_opcode_IB_WC_SEND,
                Task::Write(_) => bindings::ib_wc_opcode_IB_WC_RDMA_WRITE,
                Task::Read(_) => bindings::ib_wc_opcode_IB_WC_RDMA_READ,
                Task::Register(..) => bindings::ib_wc_opcode_IB_WC_REG_MR,
                Task::Invalidate(_) => bindings::ib_wc_opcode_IB_WC_LOCAL_INV,
                Task::Atomic => bindings::ib_wc_opcode_IB_WC_FETCH_ADD,
            }
    }

    /// The length of a received message, or of a READ.
    pub fn byte_len(&self) -> usize {
        self.0.byte_len as usize
    }

    /// Whether the adapter vouches for a datagram's IP checksums.
    pub fn checksums_ok(&self) -> bool {
        self.0.wc_flags as u32 & bindings::ib_wc_flags_IB_WC_IP_CSUM_OK != 0
    }

    /// A datagram's source LID and queue pair, and whether it has a global route header.
    pub fn source(&self) -> (u32, u32, bool) {
        let has_grh = self.0.wc_flags as u32 & bindings::ib_wc_flags_IB_WC_GRH != 0;
        (self.0.slid, self.0.src_qp, has_grh)
    }
}

pub(super) fn checked(range: &Range<usize>) -> Result<Range<usize>> {
    if range.start <= range.end && range.end <= BUFFER_LEN {
        Ok(range.clone())
    } else {
        Err(ERANGE)
    }
}

impl<T: Provider> Consumer<T> {
    fn ops(&self) -> &bindings::ib_device_ops {
        // SAFETY: The device is live, and its operations do not change.
        unsafe { &(*self.device.raw).ops }
    }

    /// Stores `bytes` in the buffer, from `offset` on.
    pub fn write(&self, offset: usize, bytes: impl Iterator<Item = u8>) {
        for (at, byte) in (offset..BUFFER_LEN).zip(bytes) {
            // SAFETY: `at` is within the buffer.
            unsafe { self.buffer.add(at).write_volatile(byte) };
        }
    }

    /// The bytes of `range` that are in the buffer.
    pub fn read(&self, range: Range<usize>) -> impl Iterator<Item = u8> + '_ {
        (range.start..range.end.min(BUFFER_LEN))
            // SAFETY: `at` is within the buffer.
            .map(|at| unsafe { self.buffer.add(at).read_volatile() })
    }

    fn list(&self, entries: &[Entry]) -> Result<[bindings::ib_sge; MAX_ENTRIES]> {
        let mut list: [bindings::ib_sge; MAX_ENTRIES] = pin_init::zeroed();
        for (index, entry) in entries.iter().enumerate() {
            let (base, range, lkey) = match entry {
                Entry::Good(range) => (self.dma, checked(range)?, LOCAL_DMA_LKEY),
                Entry::WrongKey(range) => (self.dma, checked(range)?, !LOCAL_DMA_LKEY),
                Entry::Virtual(range) => (self.buffer as u64, checked(range)?, 0),
                Entry::Nowhere => (1 << 62, 0..64, LOCAL_DMA_LKEY),
            };
            *list.get_mut(index).ok_or(ERANGE)? = bindings::ib_sge {
                addr: base + range.start as u64,
                length: range.len() as u32,
                lkey,
            };
        }
        Ok(list)
    }

    /// Completes `wr`, which has only its pointers.
    fn request(&self, send: &Send<'_>, mut wr: bindings::ib_send_wr) -> Result<Request> {
        if send.inline && !(send.entries.iter()).all(|entry| matches!(entry, Entry::Virtual(_))) {
            return Err(EFAULT);
        }
        wr.__bindgen_anon_1.wr_id = send.id;
        wr.num_sge = send.entries.len() as c_int;
        for (wanted, flag) in [
            (!send.unsignaled, bindings::ib_send_flags_IB_SEND_SIGNALED),
            (send.checksum, bindings::ib_send_flags_IB_SEND_IP_CSUM),
            (send.inline, bindings::ib_send_flags_IB_SEND_INLINE),
            (send.fence, bindings::ib_send_flags_IB_SEND_FENCE),
        ] {
            wr.send_flags |= c_int::from(wanted) * flag;
        }
        wr.opcode = match send.task {
            Task::Send if send.large.is_some() => bindings::ib_wr_opcode_IB_WR_LSO,
            Task::Send => bindings::ib_wr_opcode_IB_WR_SEND,
            Task::Write(_) => bindings::ib_wr_opcode_IB_WR_RDMA_WRITE,
            Task::Read(_) => bindings::ib_wr_opcode_IB_WR_RDMA_READ,
            Task::Register(..) => bindings::ib_wr_opcode_IB_WR_REG_MR,
            Task::Invalidate(key) => {
                wr.ex.invalidate_rkey = key;
                bindings::ib_wr_opcode_IB_WR_LOCAL_INV
            }
            Task::Atomic => bindings::ib_wr_opcode_IB_WR_ATOMIC_FETCH_AND_ADD,
        };

        let mut request: Request = pin_init::zeroed();
        match send.task {
            Task::Write(remote) | Task::Read(remote) => {
                request.transfer = bindings::ib_rdma_wr {
                    wr,
                    remote_addr: remote.address,
                    rkey: remote.key,
                };
            }
            Task::Register(mr, key, Access(access)) => {
                let mr = self.live_mr(mr)?;
                request.register = bindings::ib_reg_wr {
                    wr,
                    mr,
                    key,
                    access,
                };
            }
            Task::Send | Task::Invalidate(_) | Task::Atomic => {
                let mut raw = bindings::ib_ud_wr {
                    wr,
                    ..pin_init::zeroed()
                };
                if let Some(large) = send.large {
                    raw.header = large.header.as_ptr().cast_mut().cast();
                    raw.hlen = large.header.len().try_into().map_err(|_| ERANGE)?;
                    raw.mss = large.mss.into();
                }
                if let Some((ah, qpn, qkey)) = send.to {
                    (raw.ah, raw.remote_qpn, raw.remote_qkey) = (self.ahs[ah.0].0, qpn, qkey);
                }
                request.datagram = raw;
            }
        }
        Ok(request)
    }

    /// Posts `sends` as one chain. On failure it also says which one was refused.
    pub fn post_sends<const N: usize>(
        &self,
        qp: Qp,
        sends: [Send<'_>; N],
    ) -> Result<(), (Error, usize)> {
        let mut lists: [[bindings::ib_sge; MAX_ENTRIES]; N] = pin_init::zeroed();
        let mut chain: [Request; N] = pin_init::zeroed();
        let mut first: *mut bindings::ib_send_wr = ptr::null_mut();
        for ((send, list), raw) in sends.iter().zip(&mut lists).zip(&mut chain).rev() {
            *list = self.list(send.entries).map_err(|error| (error, 0))?;
            let mut wr: bindings::ib_send_wr = pin_init::zeroed();
            wr.next = first;
            wr.sg_list = list.as_mut_ptr();
            *raw = self.request(send, wr).map_err(|error| (error, 0))?;
            first = ptr::from_mut(raw).cast();
        }
        let (post, mut bad) = (self.ops().post_send.ok_or((EINVAL, 0))?, ptr::null());
        // SAFETY: The QP is live, and the chain names only the buffer or what is not memory.
        to_result(unsafe { post(self.qps[qp.0], first, &mut bad) }).map_err(|error| {
            let refused = chain.iter().position(|raw| ptr::addr_eq(raw, bad));
            (error, refused.unwrap_or(N))
        })
    }

    /// Posts one send.
    pub fn post_send(&self, qp: Qp, send: Send<'_>) -> Result {
        self.post_sends(qp, [send]).map_err(|(error, _)| error)
    }

    /// # Safety
    ///
    /// `queue` must be one of ours, and `post` its verb.
    unsafe fn post_receive<Q>(
        &self,
        post: Option<
            unsafe extern "C" fn(
                *mut Q,
                *const bindings::ib_recv_wr,
                *mut *const bindings::ib_recv_wr,
            ) -> c_int,
        >,
        queue: *mut Q,
        id: u64,
        entries: &[Entry],
    ) -> Result {
        let mut list = self.list(entries)?;
        let mut raw: bindings::ib_recv_wr = pin_init::zeroed();
        raw.__bindgen_anon_1.wr_id = id;
        raw.sg_list = list.as_mut_ptr();
        raw.num_sge = entries.len() as c_int;
        // SAFETY: The queue is live, and the request names only the buffer or what is not memory.
        to_result(unsafe { post.ok_or(EINVAL)?(queue, &raw, &mut ptr::null()) })
    }

    /// Posts one receive to a queue pair.
    pub fn post_recv(&self, qp: Qp, id: u64, entries: &[Entry]) -> Result {
        // SAFETY: The QP is ours.
        unsafe { self.post_receive(self.ops().post_recv, self.qps[qp.0], id, entries) }
    }

    /// Posts one receive to a shared queue.
    pub fn post_srq_recv(&self, srq: Srq, id: u64, entries: &[Entry]) -> Result {
        // SAFETY: The SRQ is ours.
        unsafe { self.post_receive(self.ops().post_srq_recv, self.srqs[srq.0], id, entries) }
    }

    /// Takes the next completion, if there is one.
    pub fn poll(&self, cq: Cq) -> Option<Wc> {
        let mut wc = pin_init::zeroed();
        // SAFETY: The CQ is live, and there is room for one completion.
        (unsafe { self.ops().poll_cq?(self.cqs[cq.0], 1, &mut wc) } == 1).then_some(Wc(wc))
    }

    /// Asks for an interrupt at the next completion, and says whether some are waiting.
    pub fn arm(&self, cq: Cq) -> Result<bool> {
        use bindings::ib_cq_notify_flags as Flags;

        let flags = Flags(Flags::IB_CQ_NEXT_COMP.0 | Flags::IB_CQ_REPORT_MISSED_EVENTS.0);
        // SAFETY: The CQ is live.
        let result = unsafe { self.ops().req_notify_cq.ok_or(EINVAL)?(self.cqs[cq.0], flags) };
        to_result(result).map(|()| result > 0)
    }
}
