// SPDX-License-Identifier: GPL-2.0

//! One adapter whose two ports are active, and a consumer on it.

use crate::{
    counters::PortCounters,
    fabric::Fabric,
    faults::{set_refused, Action, Kind},
    options::Options,
    port::PortRef,
    port_info::{PortState, MTU_4096},
    smp::{self, attribute, Data, Query, DATA_LEN},
    verbs::Hca,
    violation::Violation,
};
use core::ops::{Deref, DerefMut, Range};
use kernel::{
    prelude::*,
    str::CString,
    time::{delay::fsleep, Delta},
};
use rdma_provider::{
    testing::{Ah, Consumer, Cq, Entry, Qp, QpPlan, Send, Srq, Upcall, Wc},
    Address, CreateFlags, Gid, QpAttrs, QpCaps, QpKind, QpState, Registration, Status,
};
use sync_ext::{new_spinlock_bh, now_ms, RateLimit};

pub(super) const QKEY: u32 = 0x0b1b;
pub(super) const GROUP: Gid = *b"\xff\x12\x40\x1b\xff\xff\0\0\0\0\0\0\0\0\0\x01";
pub(super) const MLID: u16 = subnet::header::FIRST_MULTICAST_LID;
pub(super) const QUEUE_LEN: u32 = 4;

/// The parts of the consumer's buffer that most tests send from and receive in.
pub(super) const OUT: Range<usize> = 0..100;
pub(super) const IN: Range<usize> = 16384..20480;
pub(super) const MESSAGE: &[Entry] = &[Entry::Good(OUT)];
pub(super) const ROOM: &[Entry] = &[Entry::Good(IN)];

/// The first that no user can take.
const ADAPTER_NUMBER: u16 = 1000;
const PATIENCE_MS: u64 = 10_000;

pub(super) fn pattern() -> impl Iterator<Item = u8> {
    (1..=251).cycle()
}

pub(super) fn send(id: u64) -> Send<'static> {
    Send {
        id,
        entries: MESSAGE,
        ..Send::default()
    }
}

/// From one port to the other. A port's LID is its number.
pub(super) fn path_from(port: u8) -> Address {
    Address {
        port,
        dlid: (3 - port).into(),
        ..Address::default()
    }
}

pub(super) fn wait_for<T>(mut look: impl FnMut() -> Option<T>) -> Result<T> {
    let deadline = now_ms() + PATIENCE_MS;
    loop {
        let late = now_ms() > deadline;
        match look() {
            Some(found) => return Ok(found),
            None if late => return Err(ETIMEDOUT),
            None => fsleep(Delta::from_micros(200)),
        }
    }
}

/// A queue pair with a completion queue of its own.
#[derive(Clone, Copy)]
pub(super) struct End {
    pub(super) qp: Qp,
    pub(super) cq: Cq,
    pub(super) attrs: QpAttrs,
}

pub(super) struct Rig {
    consumer: Consumer<Hca>,
    pub(super) registration: Option<Registration<Hca>>,
    pub(super) fabric: Fabric,
    adapter: rdma_provider::Id,
}

impl Deref for Rig {
    type Target = Consumer<Hca>;

    fn deref(&self) -> &Self::Target {
        &self.consumer
    }
}

impl DerefMut for Rig {
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.consumer
    }
}

impl Rig {
    pub(super) fn new() -> Result<Self> {
        Self::with_options("")
    }

    pub(super) fn with_options(options: &str) -> Result<Self> {
        Self::on(Fabric::new(RateLimit::new(1, 0)?)?, 1..3, options)
    }

    /// Two adapters on one fabric, each with one port. Their LIDs are 1 and 2.
    pub(super) fn two() -> Result<(Self, Self)> {
        let first = Self::on(Fabric::new(RateLimit::new(1, 0)?)?, 1..2, "")?;
        let second = Self::on(first.fabric.clone(), 2..3, "")?;
        Ok((first, second))
    }

    /// An adapter whose ports get `lids`, which must be the numbers of the next free sockets.
    fn on(fabric: Fabric, lids: Range<u8>, options: &str) -> Result<Self> {
        let line = CString::try_from_fmt(fmt!("vhca0 ports={} {}", lids.len(), options))?;
        let mut options = Options::parse(line.to_str()?)?;
        options.number = ADAPTER_NUMBER + u16::from(lids.start - 1);
        let module = kernel::module::this_module::<crate::Vhca>();
        let registration = Hca::register(module, &fabric, options, false)?;
        let this = Self {
            consumer: Consumer::new(&registration)?,
            adapter: registration.provider().id,
            registration: Some(registration),
            fabric,
        };
        this.write(0, pattern().take(IN.start));
        this.configure(lids)?;
        Ok(this)
    }

    /// Does what a subnet manager would.
    fn configure(&self, lids: Range<u8>) -> Result {
        let block = |at: usize, value: &[u8]| {
            let mut data = [0; DATA_LEN];
            smp::put(&mut data, at, value);
            data
        };
        self.set_on_switch(attribute::SWITCH_INFO, 0, &block(6, &[0, 2]))?;
        self.set_on_switch(attribute::LINEAR_FORWARDING, 0, &block(0, &[0xff, 1, 2]))?;
        self.set_on_switch(attribute::MULTICAST_FORWARDING, 0, &block(0, &[0, 0b110]))?;
        for (port, lid) in (1..).zip(lids) {
            for state in [PortState::Armed, PortState::Active] {
                let mut info = block(8, &[0xfe, 0x80, 0, 0, 0, 0, 0, 0, 0, lid]);
                info[32] = state as u8;
                info[36] = MTU_4096 << 4;
                self.set_on_switch(attribute::PORT_INFO, lid.into(), &info)?;
                self.set_on_port(port, attribute::PORT_INFO, &info)?;
            }
        }
        Ok(())
    }

    fn set_on_switch(&self, attribute: u16, modifier: u32, data: &Data) -> Result {
        let query = Query {
            attribute,
            modifier,
            set: Some(data),
        };
        let answer = self
            .fabric
            .with(|state| state.switch.answer(1, &query, &mut None));
        answer.map(drop).map_err(|_| EPROTO)
    }

    pub(super) fn set_on_port(&self, port: u8, attribute: u16, data: &Data) -> Result {
        let query = Query {
            attribute,
            modifier: 0,
            set: Some(data),
        };
        let answer = self
            .fabric
            .with(|state| state.answer_for_adapter(self.port(port), &query));
        answer.map(drop).map_err(|_| EPROTO)
    }

    pub(super) fn port(&self, number: u8) -> PortRef {
        PortRef {
            adapter: self.adapter,
            index: usize::from(number) - 1,
        }
    }

    pub(super) fn counters(&self, port: u8) -> PortCounters {
        let counters =
            |state: &mut crate::state::State| Some(state.port(self.port(port))?.counters.clone());
        self.fabric.with(counters).unwrap_or_default()
    }

    pub(super) fn fault(&self, port: u8, action: Action, line: &str) -> Result {
        self.fabric
            .with(|state| state.set_fault(self.port(port), action, line))
    }

    pub(super) fn struck(&self, port: u8, action: Action, kind: Kind) -> Option<u64> {
        self.fabric.with(|state| {
            Some(
                state
                    .port(self.port(port))?
                    .faults
                    .rules(action)
                    .struck(kind),
            )
        })
    }

    pub(super) fn break_objects(&self, port: u8, line: &str) -> Result {
        self.fabric
            .with(|state| state.break_objects(self.port(port), line))
    }

    pub(super) fn refuse(&self, line: &str) -> Result {
        set_refused(self.registration.as_ref().ok_or(ENODEV)?, line)
    }

    pub(super) fn set_cable(&self, port: u8, word: &str) -> Result {
        self.fabric
            .with(|state| state.set_cable(self.port(port), word))
    }

    /// Whether there have been `count` violations, all of this kind.
    pub(super) fn counted(&self, kind: Violation, count: u64) -> bool {
        self.fabric.with(|state| {
            let own = state
                .adapters
                .get(self.adapter)
                .map(|adapter| &adapter.violations);
            [Some(&state.shared.violations.counts), own]
                .iter()
                .all(|counts| {
                    counts
                        .is_some_and(|counts| counts.get(kind) == count && counts.total() == count)
                })
        })
    }

    /// Whether the consumer has done nothing wrong, and was only called from hard interrupts.
    pub(super) fn is_clean(&self) -> bool {
        self.counted(Violation::BadRequest, 0) && self.upcalls(Upcall::Unexpected) == 0
    }

    /// A queue pair in RESET, meant for `port`.
    pub(super) fn end(&mut self, kind: QpKind, port: u8, srq: Option<Srq>) -> Result<End> {
        let cq = self.create_cq(4 * QUEUE_LEN, port.into())?;
        self.end_from(port, &Self::plan(kind, cq, srq))
    }

    pub(super) fn plan(kind: QpKind, cq: Cq, srq: Option<Srq>) -> QpPlan {
        QpPlan {
            kind,
            cq,
            srq,
            caps: QpCaps {
                max_send_wr: QUEUE_LEN,
                max_recv_wr: QUEUE_LEN,
                max_send_sge: 2,
                max_recv_sge: 2,
                max_inline_data: 0,
            },
            flags: CreateFlags::default(),
            port: 0,
            foreign: false,
        }
    }

    pub(super) fn end_from(&mut self, port: u8, plan: &QpPlan) -> Result<End> {
        Ok(End {
            qp: self.create_qp(&QpPlan { port, ..*plan })?,
            cq: plan.cq,
            attrs: QpAttrs {
                port: port.into(),
                qkey: QKEY,
                path: path_from(port),
                path_mtu: 1,
                // The next message takes them past their largest value.
                rq_psn: 0xff_ffff,
                sq_psn: 0xff_ffff,
                min_rnr_timer: 1,
                timeout: 8,
                ..QpAttrs::default()
            },
        })
    }

    /// Takes a queue pair from RESET to `last`.
    pub(super) fn start(&self, end: &End, last: QpState) -> Result {
        let steps = [QpState::Init, QpState::Rtr, QpState::Rts].into_iter();
        let mut steps = steps.filter(|state| *state as u32 <= last as u32);
        steps.try_for_each(|state| self.advance(end.qp, state, &end.attrs))
    }

    /// Two RC queue pairs in RESET that name each other, on ports 1 and 2.
    pub(super) fn pair(&mut self, srq: Option<Srq>) -> Result<(End, End)> {
        let (mut near, mut far) = (
            self.end(QpKind::Rc, 1, None)?,
            self.end(QpKind::Rc, 2, srq)?,
        );
        near.attrs.dest_qpn = self.number(far.qp);
        far.attrs.dest_qpn = self.number(near.qp);
        Ok((near, far))
    }

    /// The same, both in RTS and with no retries.
    pub(super) fn connection(&mut self, srq: Option<Srq>) -> Result<(End, End)> {
        let (near, far) = self.pair(srq)?;
        self.start(&near, QpState::Rts)?;
        self.start(&far, QpState::Rts)?;
        Ok((near, far))
    }

    /// Two UD queue pairs in RTS on ports 1 and 2, and a send from the first to the second.
    pub(super) fn datagrams(&mut self) -> Result<(End, End, Ah, Send<'static>)> {
        self.datagrams_of(QpKind::Ud)
    }

    /// The same, for QP0 or QP1 too.
    pub(super) fn datagrams_of(&mut self, kind: QpKind) -> Result<(End, End, Ah, Send<'static>)> {
        self.datagrams_with(kind, CreateFlags::default())
    }

    /// The same, made with `flags`.
    pub(super) fn datagrams_with(
        &mut self,
        kind: QpKind,
        flags: CreateFlags,
    ) -> Result<(End, End, Ah, Send<'static>)> {
        let mut end = |port: u8| {
            let plan = Self::plan(kind, self.create_cq(4 * QUEUE_LEN, port.into())?, None);
            self.end_from(port, &QpPlan { flags, ..plan })
        };
        let (near, far) = (end(1)?, end(2)?);
        self.start(&near, QpState::Rts)?;
        self.start(&far, QpState::Rts)?;
        let ah = self.create_ah(&path_from(1), false)?;
        let to = Some((ah, self.number(far.qp), QKEY));
        Ok((near, far, ah, Send { to, ..send(1) }))
    }

    /// Waits for `end`'s next completion, and fails unless it is as given.
    pub(super) fn expect(&self, end: &End, id: u64, status: Status) -> Result<Wc> {
        let wc = wait_for(|| self.poll(end.cq))?;
        check!(wc.id() == id);
        check!(wc.has(status));
        Ok(wc)
    }

    /// Whether `end` has nothing to poll once the engine has done all that is due.
    pub(super) fn is_quiet(&self, end: &End) -> bool {
        self.settle().is_ok() && self.poll(end.cq).is_none()
    }

    /// Sends one message on a connection, and takes both of its completions.
    pub(super) fn exchange(&self, near: &End, far: &End) -> Result {
        self.post_recv(far.qp, 9, ROOM)?;
        self.post_send(near.qp, send(1))?;
        self.expect(far, 9, Status::Success)?;
        self.expect(near, 1, Status::Success).map(drop)
    }

    pub(super) fn expect_upcalls(&self, upcall: Upcall, count: u32) -> Result {
        wait_for(|| (self.upcalls(upcall) == count).then_some(()))
    }

    /// Waits until the engine has done all that is due.
    pub(super) fn settle(&self) -> Result {
        wait_for(|| self.fabric.with(|state| (!state.awake).then_some(())))
    }

    /// Calls `f` while the engine, which starts on the CPU that wakes it, cannot run.
    pub(super) fn frozen(&mut self, f: impl FnOnce(&mut Self) -> Result) -> Result {
        let lock = KBox::pin_init(new_spinlock_bh!(()), GFP_KERNEL)?;
        self.settle()?;
        let _guard = lock.lock();
        f(self)
    }
}
