// SPDX-License-Identifier: GPL-2.0

//! A queue pair together with what its messages touch, so that each is looked up once.

use crate::{
    adapter::{Adapter, Cqs, Srqs},
    port::Port,
    qp::Qp,
    schedule::QpRef,
    state::Shared,
};
use rdma_provider::Id;

pub(crate) struct QpView<'a> {
    pub(crate) at: QpRef,
    pub(crate) qp: &'a mut Qp,
    pub(crate) port: &'a mut Port,
    pub(crate) cqs: &'a mut Cqs,
    pub(crate) srqs: &'a mut Srqs,
    pub(crate) interrupts: &'a mut [u64],
    pub(crate) shared: &'a mut Shared,
    /// A queue that could not take a completion. That breaks more than a view can reach.
    pub(crate) overrun: Option<Id>,
}

impl Adapter {
    /// Calls `f`, which may write one completion, on queue pair `id`.
    #[inline(always)]
    pub(crate) fn with_qp<R>(
        &mut self,
        shared: &mut Shared,
        id: Id,
        f: impl FnOnce(&mut QpView<'_>) -> Option<R>,
    ) -> Option<R> {
        let at = self.qp_ref(id);
        let qp = self.qps.get_mut(id)?;
        let mut view = QpView {
            at,
            port: self.ports.get_mut(qp.port_index())?,
            qp,
            cqs: &mut self.cqs,
            srqs: &mut self.srqs,
            interrupts: &mut self.interrupts,
            shared,
            overrun: None,
        };
        let result = f(&mut view);
        if let Some(cq) = view.overrun {
            self.lose_completion(shared, cq, id);
        }
        result
    }
}
