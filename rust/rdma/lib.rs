// SPDX-License-Identifier: GPL-2.0

//! Verbs, the connection manager and the subnet administrator, for consumers without unsafe code.
//!
//! Three rules hold throughout:
//!
//! - Each object holds a reference to the objects it was created from, up to the [`Device`], and a
//!   device's removal waits for the last reference.
//! - Posted memory is returned only with its CQE, or after its queue is destroyed or reset.
//! - No consumer code runs in a callback. A callback stores its event in the object and calls a
//!   [`Notify`](sync_ext::Notify), and the consumer collects the event when it likes.
//!
//! Unless their documentation says otherwise, creating and dropping these objects sleeps.
//!
//! # Examples
//!
//! A client that allocates a protection domain for each port:
//!
//! ```
//! use kernel::sync::Arc;
//! use rdma::{Device, Pd, Port};
//!
//! struct Domains;
//!
//! #[vtable]
//! impl rdma::Client for Domains {
//!     const NAME: &'static CStr = c"domains";
//!     type Data = KVec<Arc<Pd>>;
//!
//!     fn add(&self, device: Arc<Device>) -> Result<Self::Data> {
//!         let mut domains = KVec::new();
//!         for port in Port::all_of(&device) {
//!             domains.push(Pd::new(port)?, GFP_KERNEL)?;
//!         }
//!         Ok(domains)
//!     }
//! }
//!
//! fn init() -> Result<rdma::Registration<Domains>> {
//!     rdma::Registration::new(Domains)
//! }
//! ```
//!
//! Sending on a connected QP. The queue owns the skb until its completion gives it back:
//!
//! ```
//! use net::Skb;
//! use rdma::{SendQueue, WcStatus};
//!
//! fn send(queue: &mut SendQueue<Skb, ()>, skb: Skb) -> Result {
//!     queue.reap(|sent, (), status| {
//!         if status == WcStatus::Success {
//!             sent.consume();
//!         }
//!     });
//!     queue.push(skb, ())?;
//!     queue.post(|_refused, (), _status| pr_warn!("a send was refused\n"))
//! }
//! ```

mod abandon;
mod client;
pub mod cm;
mod cq;
mod device;
mod mailbox;
mod notify;
mod pd;
mod port;
mod port_events;
mod qp;
mod receive;
pub mod sa;
mod send;
#[cfg(CONFIG_KUNIT = "y")]
mod tests;

pub use client::{Client, NetDevParams, Registration};
pub use cq::{CqConfig, Moderation, WcStatus};
pub use device::{Device, Gid, Limits};
pub use pd::{Pd, UdDest};
pub use port::{Port, PortState};
pub use port_events::PortEvents;
pub use qp::{McastAttachment, Qp, QpKey};
pub use receive::{BufferConfig, Message, Polled, RecvCq, RecvQueue, MAX_BUFFER_SIZE};
pub use send::{Addressing, SendConfig, SendFlag, SendFlags, SendQueue};

use ffi_ext as bindings;

const __LOG_PREFIX: &[u8] = b"rust_rdma\0";

/// Memory that is posted to a QP or an SRQ, and so must outlive that queue.
trait PostedMemory: Send + Sync {
    /// Has whatever is still posted leaked and not freed, because the queue could not be stopped.
    /// The reference to the adapter is still released.
    fn abandon(&self);
}

type KeepAlive = kernel::sync::Arc<dyn PostedMemory>;

/// The bytes that an `enum ib_mtu` or an `enum opa_mtu` stands for, within their range.
fn mtu_bytes(code: u32) -> u32 {
    match code {
        bindings::opa_mtu_OPA_MTU_10240.. => 10240,
        _ => 128 << code.max(bindings::ib_mtu_IB_MTU_256),
    }
}
