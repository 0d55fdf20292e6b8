// SPDX-License-Identifier: GPL-2.0

//! Deadlines of the control path, in milliseconds on the monotonic clock.

use ipoib_proto::Millis;
use sync_ext::now_ms;

/// The deadline of something that is not due at all.
pub(super) const NEVER: Millis = Millis::MAX;

/// How soon to try again after running short of memory or another resource.
pub(super) const RETRY_INTERVAL: Millis = 50;

/// How often to poll for a condition that raises no event.
pub(super) const POLL_INTERVAL: Millis = 5;

/// How long a job may sleep if it is next due at `time`. `None` means until it is woken.
pub(super) fn delay_until(time: Millis) -> Option<u32> {
    (time != NEVER).then(|| time.saturating_sub(now_ms()).try_into().unwrap_or(u32::MAX))
}
