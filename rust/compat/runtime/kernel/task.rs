// SPDX-License-Identifier: GPL-2.0

//! The current task.

use crate::types::NotThreadSafe;

/// Returns the [`CurrentTask`].
#[macro_export]
macro_rules! current {
    () => {
        $crate::task::CurrentTask::default()
    };
}

/// The task that is running.
#[derive(Default)]
pub struct CurrentTask(NotThreadSafe);

impl CurrentTask {
    /// Whether it has a signal pending.
    pub fn signal_pending(&self) -> bool {
        // SAFETY: The call has no requirements.
        unsafe { bindings::current_has_signal() }
    }
}
