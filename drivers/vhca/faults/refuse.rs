// SPDX-License-Identifier: GPL-2.0

//! Refusing verbs and DMA mappings.

use crate::{adapter::Adapter, qp::Qp, verbs::Hca};
use kernel::prelude::*;
use rdma_provider::{Id, PdId, Registration};
use subnet::{
    bits,
    faults::{Menu, Rules, Verb},
};

pub(crate) fn refusals() -> Rules<Verb> {
    Rules::new(&Menu {
        struck: "refused",
        counted: !bits!(Verb: DmaMap),
        switched: bits!(Verb: DmaMap),
        groups: &[],
    })
}

/// Carries out a write to an adapter's `refuse`.
pub(crate) fn set_refused(registration: &Registration<Hca>, line: &str) -> Result {
    registration.provider().with(|adapter, _| {
        let mut rules = adapter.refused.clone();
        rules.set(line).ok_or(EINVAL)?;
        if rules.is_set(Verb::DmaMap) != adapter.refused.is_set(Verb::DmaMap) {
            registration.fail_dma_mappings(rules.is_set(Verb::DmaMap))?;
        }
        adapter.refused = rules;
        Ok(())
    })
}

impl Adapter {
    /// Fails if a consumer's call of `verb`, which is one of those that `any` counts, is to fail.
    pub(crate) fn admit(&mut self, verb: Verb) -> Result {
        if self.dead {
            return Err(EIO);
        }
        // Each rule counts the call, whatever the other says.
        if self.refused.strikes(verb) | self.refused.strikes(Verb::Any) {
            return Err(ENOMEM);
        }
        Ok(())
    }

    /// The same, for a verb on a queue pair.
    pub(crate) fn admit_on_qp(&mut self, verb: Verb, qp: Id) -> Result {
        match self.qps.get(qp).is_some_and(Qp::is_management) {
            true => Ok(()),
            false => self.admit(verb),
        }
    }

    /// The same, for a new address handle.
    pub(crate) fn admit_ah(&mut self, pd: PdId) -> Result {
        match self.mad_layer_has(|qp| qp.pd == pd) {
            true => Ok(()),
            false => self.admit(Verb::CreateAh),
        }
    }

    #[inline]
    pub(crate) fn refuses_to_arm(&mut self, cq: Id) -> bool {
        self.refused.is_set(Verb::ReqNotifyCq)
            && !self.mad_layer_uses(cq)
            && self.refused.strikes(Verb::ReqNotifyCq)
    }

    #[cold]
    pub(super) fn mad_layer_uses(&self, cq: Id) -> bool {
        self.mad_layer_has(|qp| qp.uses(cq))
    }

    fn mad_layer_has(&self, wanted: impl Fn(&Qp) -> bool) -> bool {
        let ids = self.ports.iter().flat_map(|port| port.management_qps);
        ids.filter_map(|id| self.qps.get(id?)).any(wanted)
    }
}
