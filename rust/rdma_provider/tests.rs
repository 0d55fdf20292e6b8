// SPDX-License-Identifier: GPL-2.0

//! Tests of the parts that need no adapter. The drivers' suites cover the rest.

use crate::{
    bindings,
    cq::Opcode,
    dma::{Dma, Scatter, LOCAL_DMA_LKEY},
    ring::Ring,
    Engine, Fault, Handler, Payload, PostError,
};
use kernel::{
    prelude::*,
    sync::{
        atomic::{Atomic, Relaxed},
        Arc,
    },
    time::{delay::fsleep, ClockSource, Delta, Monotonic, NSEC_PER_MSEC},
};

fn entry(bytes: &mut [u8]) -> bindings::ib_sge {
    bindings::ib_sge {
        addr: bytes.as_mut_ptr() as u64,
        length: bytes.len() as u32,
        lkey: LOCAL_DMA_LKEY,
    }
}

fn push(ring: &mut Ring<()>, wr_id: u64, count: c_int) -> Result<(), PostError> {
    let list: [bindings::ib_sge; 2] = pin_init::zeroed();
    // SAFETY: No more than two entries are named.
    unsafe { ring.push(wr_id, list.as_ptr(), count.min(2), Opcode::Send) }
}

/// Writes `message` to `memory`, which it splits at `split` with an empty entry in between.
fn scatter(memory: &mut [u8], split: usize, message: &[u8]) -> Result<(), Fault> {
    let (first, second) = memory.split_at_mut(split);
    let entries = [entry(first), pin_init::zeroed(), entry(second)];
    // SAFETY: The entries name `memory`, which is ours to write.
    unsafe { Scatter::posted(&Dma::virtual_addresses(), &entries) }.write(&Payload::from(message))
}

/// Notes the time of its last run, and asks for another.
struct Ticker(Arc<Atomic<i64>>);

impl Handler for Ticker {
    fn run(engine: &Engine<Self>) {
        let now = Monotonic::ktime_get();
        engine.0.store(now, Relaxed);
        engine.kick_at(now + NSEC_PER_MSEC);
    }
}

#[kunit_tests(rdma_provider)]
mod suite {
    use super::*;

    #[test]
    fn ring_holds_exactly_its_capacity_on_every_lap() -> Result {
        let mut ring = Ring::new(3, 1)?;
        for lap in 0..5 {
            for slot in 0..3 {
                assert!(push(&mut ring, lap * 3 + slot, 1).is_ok());
            }
            for slot in 0..3 {
                assert_eq!(ring.finish(), Some((lap * 3 + slot, Opcode::Send)));
            }
            assert_eq!(push(&mut ring, 0, 1), Err(PostError::Full));
            assert_eq!(core::iter::from_fn(|| ring.release().map(drop)).count(), 3);
        }
        assert_eq!(ring.finish(), None);
        Ok(())
    }

    #[test]
    fn ring_refuses_a_bad_entry_count() -> Result {
        let mut ring = Ring::new(3, 1)?;
        assert_eq!(push(&mut ring, 0, 2), Err(PostError::TooManyEntries));
        assert_eq!(push(&mut ring, 0, -1), Err(PostError::TooManyEntries));
        assert_eq!(ring.waiting(), 0);
        Ok(())
    }

    #[test]
    fn scatter_fills_entries_in_order_and_no_further() -> Result {
        for split in 0..=6 {
            let mut memory = KVec::from_elem(b'.', 8, GFP_KERNEL)?;
            assert!(scatter(&mut memory[..6], split, b"abcde").is_ok());
            assert_eq!(&memory[..], b"abcde...");
            assert_eq!(
                scatter(&mut memory[..6], split, b"1234567"),
                Err(Fault::Length)
            );
            assert_eq!(&memory[6..], b"..");
        }
        Ok(())
    }

    #[test]
    fn entries_at_the_ends_of_known_memory_are_judged_as_the_kernel_would() {
        let (dma, mut start) = (Dma::virtual_addresses(), 0);
        // SAFETY: The pointer is writable.
        let len = unsafe { bindings::provider_unbroken_memory(&mut start) };
        // SAFETY: The call takes any value.
        let is_valid = |at: usize| unsafe { bindings::provider_virt_addr_valid(at as *const _) };
        for edge in [start, start + len] {
            for first in edge - 2..=edge {
                let entries = [bindings::ib_sge {
                    addr: first as u64,
                    length: 2,
                    lkey: LOCAL_DMA_LKEY,
                }];
                // SAFETY: The payload is never read.
                let passes = unsafe { Payload::posted(&dma, &entries) }.is_ok();
                assert_eq!(passes, is_valid(first) && is_valid(first + 1));
            }
        }
    }

    #[test]
    fn engine_keeps_time_and_stops_when_dropped() -> Result {
        let last_run = Arc::new(Atomic::new(0), GFP_KERNEL)?;
        let ticker: Result<Ticker> = Ok(Ticker(last_run.clone()));
        let engine: Pin<KBox<_>> = KBox::pin_init(Engine::new(ticker), GFP_KERNEL)?;
        let due = Monotonic::ktime_get() + 5 * NSEC_PER_MSEC;
        engine.kick_at(due);
        let first_seen = (0..5000).find_map(|_| {
            fsleep(Delta::from_millis(1));
            Some(last_run.load(Relaxed)).filter(|time| *time != 0)
        });
        drop(engine);
        let dropped = Monotonic::ktime_get();
        fsleep(Delta::from_millis(10));
        assert!(first_seen >= Some(due));
        assert!(last_run.load(Relaxed) <= dropped);
        Ok(())
    }
}
