// SPDX-License-Identifier: GPL-2.0

//! Completion interrupts that wait for more completions, or for a time.

use crate::{
    adapter::Adapter,
    faults::Verb,
    options::MAX_QPS,
    schedule::{QpRef, Schedule, Turn},
    state::Shared,
};
use kernel::{prelude::*, time::NSEC_PER_USEC};
use rdma_provider::Id;

pub(crate) struct Moderation {
    /// Zero is no limit.
    pub(crate) count: u16,
    /// With zero, nothing waits.
    pub(crate) period_us: u16,
    /// How many completions wait for the interrupt.
    waiting: u16,
    /// The port of the last of them.
    port: Option<usize>,
    /// At the end of the period, under a number that no queue pair has.
    pub(crate) turn: Turn,
}

impl Moderation {
    pub(crate) fn new(count: u16, period_us: u16) -> Result<KBox<Self>> {
        let this = Self {
            count,
            period_us,
            waiting: 0,
            port: None,
            turn: Turn::new()?,
        };
        Ok(KBox::new(this, GFP_KERNEL)?)
    }

    /// Says whether a completion that would interrupt is to wait instead.
    #[cold]
    pub(crate) fn delays(
        &mut self,
        schedule: &mut Schedule,
        (adapter, cq): (Id, Id),
        port: Option<usize>,
    ) -> bool {
        self.waiting = self.waiting.saturating_add(1);
        if self.period_us == 0 || (1..=self.waiting).contains(&self.count) {
            self.end_period(schedule);
            return false;
        }
        self.port = port;
        let end = schedule.now() + i64::from(self.period_us) * NSEC_PER_USEC;
        let qp = MAX_QPS + cq;
        schedule.add(&mut self.turn, QpRef { adapter, qp }, end);
        true
    }

    fn end_period(&mut self, schedule: &mut Schedule) {
        self.waiting = 0;
        schedule.cancel(&mut self.turn);
    }
}

impl Adapter {
    /// Takes `new` if the queue has none yet. A period that has begun runs to its end.
    pub(crate) fn moderate_cq(&mut self, id: Id, new: &mut Option<KBox<Moderation>>) -> Result {
        self.admit(Verb::ModifyCq)?;
        match (&mut self.cqs.get_mut(id).ok_or(EINVAL)?.moderation, &new) {
            (Some(old), Some(new)) => (old.count, old.period_us) = (new.count, new.period_us),
            (old, _) => *old = new.take(),
        }
        Ok(())
    }

    /// Serves a turn that [`Moderation::delays`] has asked for.
    #[cold]
    pub(crate) fn period_has_ended(&mut self, shared: &mut Shared, turn: QpRef) -> Option<()> {
        let cq = self.cqs.get_mut(turn.qp.checked_sub(MAX_QPS)?)?;
        let moderation = cq.moderation.as_mut()?;
        moderation.end_period(&mut shared.schedule);
        let port = moderation.port;
        if !cq.failed && cq.notify(true) {
            self.ports.get_mut(port?)?.counters.interrupts += 1;
            *self.interrupts.get_mut(cq.vector)? += 1;
        }
        Some(())
    }
}
