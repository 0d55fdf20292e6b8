// SPDX-License-Identifier: GPL-2.0

//! The provider's side of the RDMA core, for an InfiniBand adapter made of software.
//!
//! A driver implements [`Provider`] and holds a [`Registration`].
//!
//! # Why a driver cannot misuse it
//!
//! A consumer lends the adapter memory, by posting it, and trusts each completion to name a request
//! that it posted. So the queues are in this crate and the policy is in the driver. Only a verb's
//! own arguments can be put in a [`SendQueue`] or a [`RecvQueue`], memory is reached only through
//! a request that waits in one, and a completion can only be made by taking the first request off.
//! A [`Region`] gives memory only between the requests that register and invalidate it.
//!
//! The IB core frees an object as soon as its destroy verb returns. By then the driver must have
//! reset and dropped every part of it that it was given. If it has not, the kernel panics rather
//! than go on to a use after free.
//!
//! Consumers' handlers are never called directly: they run from a real interrupt.
//!
//! C header: [`include/rdma/ib_verbs.h`](srctree/include/rdma/ib_verbs.h)
//!
//! # Examples
//!
//! Registering an adapter, and telling consumers that its first port is active. `drivers/vhca` has
//! a whole [`Provider`].
//!
//! ```
//! use rdma_provider::{Config, PortEvent, PortEvents, Provider, Registration};
//!
//! fn plug_in<T: Provider>(config: &Config<'_>, adapter: T) -> Result<Registration<T>> {
//!     let events = PortEvents::new()?;
//!     let registration = Registration::new(config, events.clone(), adapter)?;
//!     events.dispatch(1, PortEvent::Active);
//!     Ok(registration)
//! }
//! ```

#[cfg(not(CONFIG_INFINIBAND_VIRT_DMA))]
compile_error!("a software adapter needs CONFIG_INFINIBAND_VIRT_DMA");

mod attrs;
mod cq;
mod device;
mod dma;
mod engine;
mod interrupt;
mod object;
mod ops;
mod parent;
mod provider;
mod qp;
mod recv;
mod region;
mod ring;
mod send;
#[cfg(CONFIG_KUNIT = "y")]
pub mod testing;
#[cfg(CONFIG_KUNIT = "y")]
mod tests;
mod vf;

pub use attrs::{
    Access, Address, AhId, Features, Gid, GlobalRoute, Limits, Mad, PdId, PortAttrs, QpAttrs,
    QpCaps, QpKind, QpState, Status, GRH_LEN, MAD_LEN,
};
pub use cq::{Arm, CompletionQueue, Lost, NewCq, Poll};
pub use device::{Config, PortEvent, PortEvents, Registration};
pub use dma::{Fault, Payload};
pub use engine::{Engine, Handler};
pub use provider::{Id, Provider};
pub use qp::{CreateFlags, NewQp, QpChange, QpEvent, QpHandle, QpParts};
pub use recv::{NewSrq, Prefix, ReceiveFlags, Received, RecvList, RecvQueue};
pub use region::{NewRegion, PageList, Region, RegionId, Remote, Window};
pub use ring::PostError;
pub use send::{Datagram, Details, LargeSend, Operation, SendList, SendQueue, SendRequest};
pub use vf::{VfLinkState, VfSetting, VfSettings, VfStats};

use ffi_ext as bindings;
