// SPDX-License-Identifier: GPL-2.0

//! When a worker's job runs, and when it no longer does.

use super::{linger, start, Count, DropCount};
use crate::{bindings, now_ms, NoIo, Notify};
use kernel::prelude::*;

fn io_is_off() -> bool {
    // SAFETY: The current task is valid, and only it writes its flags.
    unsafe { (*current!().as_ptr()).flags & bindings::PF_MEMALLOC_NOIO != 0 }
}

#[kunit_tests(sync_ext_worker)]
mod suite {
    use super::*;

    #[test]
    fn wake_ups_during_a_run_give_one_more() -> Result {
        let (runs, gate) = (Count::new()?, Count::new()?);
        let (counted, opened) = (runs.clone(), gate.clone());
        let worker = start(move || {
            counted.add();
            opened.reaches(1);
            None
        })?;
        assert!(runs.reaches(1));
        (0..3).for_each(|_| worker.notify());
        linger();
        assert_eq!(runs.get(), 1);
        gate.add();
        assert!(runs.reaches(2));
        linger();
        assert_eq!(runs.get(), 2);
        Ok(())
    }

    #[test]
    fn job_runs_again_after_the_delay_that_it_returns() -> Result {
        let (runs, begun) = (Count::new()?, now_ms());
        let counted = runs.clone();
        let _worker = start(move || (counted.add() < 3).then_some(100))?;
        assert!(runs.reaches(3));
        // A timer counts ticks, which may lag behind the clock.
        assert!(now_ms() - begun >= 100);
        Ok(())
    }

    #[test]
    fn shorter_delay_replaces_a_longer_one() -> Result {
        const HOUR_MS: u32 = 3_600_000;
        let runs = Count::new()?;
        let counted = runs.clone();
        let worker = start(move || Some(if counted.add() == 2 { 1 } else { HOUR_MS }))?;
        assert!(runs.reaches(1));
        worker.wake();
        assert!(runs.reaches(3));
        Ok(())
    }

    #[test]
    fn stop_waits_for_the_run_and_lets_go_of_the_job() -> Result {
        let (steps, drops) = (Count::new()?, Count::new()?);
        let (taken, owned) = (steps.clone(), DropCount(drops.clone()));
        let worker = start(move || {
            let _owned = &owned;
            taken.add();
            linger();
            taken.add();
            Some(0)
        })?;
        assert!(steps.reaches(1));
        worker.stop();
        let stopped_at = steps.get();
        assert_eq!((stopped_at % 2, drops.get()), (0, 1));
        worker.wake();
        linger();
        assert_eq!(steps.get(), stopped_at);
        Ok(())
    }

    #[test]
    fn job_runs_without_io() -> Result {
        let runs_without_io = Count::new()?;
        let counted = runs_without_io.clone();
        let _worker = start(move || {
            if io_is_off() {
                counted.add();
            }
            None
        })?;
        assert!(runs_without_io.reaches(1));
        Ok(())
    }

    #[test]
    fn no_io_scopes_nest() {
        let outer = NoIo::enter();
        drop(NoIo::enter());
        assert!(io_is_off());
        drop(outer);
        assert!(!io_is_off());
    }
}
