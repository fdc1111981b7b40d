//! Wakes the consumer of a local queue when a message becomes visible, without polling.

use std::time::Duration;

use enum_map::EnumMap;
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::Queue;
use crate::runtime::{Clock, Time};

/// Timers stop during system suspend while the wall clock advances, so sleeps are bounded.
const MAX_SLEEP_DURATION: Duration = Duration::from_secs(1);

/// The time at which each queue's first message becomes visible. Level-triggered, so no wakeup is lost.
///
/// A `watch` channel would wake consumers in random order, making paused-clock drills nondeterministic.
pub(super) struct DueTimes(EnumMap<Queue, (Mutex<Time>, Notify)>);

impl DueTimes {
    pub fn new() -> DueTimes {
        DueTimes(EnumMap::from_fn(|_| (Mutex::new(Time::NEVER), Notify::new())))
    }

    /// `due_at` is `None` for an empty queue.
    pub fn set(&self, queue: Queue, due_at: Option<Time>) {
        let ((current_due_at, notify), due_at) = (&self.0[queue], due_at.unwrap_or(Time::NEVER));
        if std::mem::replace(&mut *current_due_at.lock(), due_at) != due_at {
            notify.notify_waiters();
        }
    }

    pub async fn wait_until_due(&self, queue: Queue, clock: Clock) {
        let (current_due_at, notify) = &self.0[queue];
        loop {
            // `Notified` receives `notify_waiters` calls from its creation, even before it is polled.
            let notification = notify.notified();
            let due_at = *current_due_at.lock();
            if due_at <= clock.now() {
                return;
            }
            tokio::select! {
                biased;
                () = notification => {}
                () = clock.sleep_until(due_at.min(clock.now() + MAX_SLEEP_DURATION)), if due_at != Time::NEVER => {}
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::pin::pin;

    use futures::FutureExt;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn message_due_during_system_suspend_is_detected_promptly() {
        let (due_times, suspend_duration) = (DueTimes::new(), MAX_SLEEP_DURATION * 2);
        due_times.set(Queue::Bulk, Some(Clock::System.now() + suspend_duration));
        let mut wait_future = pin!(due_times.wait_until_due(Queue::Bulk, Clock::System));
        assert!(wait_future.as_mut().now_or_never().is_none());
        // Advances the wall clock but not tokio's paused clock.
        std::thread::sleep(suspend_duration);
        assert!(tokio::time::timeout(MAX_SLEEP_DURATION * 3 / 2, wait_future).await.is_ok());
    }
}
