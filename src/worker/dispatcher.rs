//! Runs the instance's [`Scheduler`], and delivers its reservations to waiting jobs.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;
use rand::rngs::StdRng;
use tokio::sync::{Notify, oneshot};

use crate::config::Settings;
use crate::policy::{
    CallRequest, CallReservation, Deferral, DispatchDecision, FailureCause, QueueKey, Scheduler, WaitEstimate,
};
use crate::runtime::{RuntimeContext, Time};

pub(super) struct Dispatcher {
    pub context: RuntimeContext,
    state: Mutex<DispatcherState>,
    dispatch_notify: Notify,
    sync_notify: Notify,
}

struct DispatcherState {
    scheduler: Scheduler,
    waiters: BTreeMap<QueueKey, oneshot::Sender<DispatchDecision>>,
}

/// An entry in the scheduler's queue, removed on drop.
pub(super) struct QueueGuard {
    dispatcher: Arc<Dispatcher>,
    key: QueueKey,
    receiver: oneshot::Receiver<DispatchDecision>,
}

/// A reservation that releases its call slot on drop, and also its quota unless `is_used`.
pub(super) struct CallPermit {
    dispatcher: Arc<Dispatcher>,
    pub reservation: CallReservation,
    pub is_used: bool,
}

impl Dispatcher {
    pub fn start(settings: &Settings, context: RuntimeContext) -> Arc<Dispatcher> {
        let scheduler =
            Scheduler::new(format!("{:016x}", context.generate_random::<u64>()), settings.right_size);
        let dispatcher = Arc::new(Dispatcher {
            state: Mutex::new(DispatcherState { scheduler, waiters: BTreeMap::new() }),
            dispatch_notify: Notify::new(),
            sync_notify: Notify::new(),
            context,
        });
        dispatcher.context.spawn_critical("dispatcher", dispatcher.clone().run_dispatch_loop());
        dispatcher
    }

    pub fn read_state<T>(&self, query: impl FnOnce(&Scheduler, Time) -> T) -> T {
        query(&self.state.lock().scheduler, self.context.now())
    }

    /// Does not wake the dispatch loop, so `operation` must not unblock a waiting job.
    pub fn update_without_dispatch<T>(
        &self,
        operation: impl FnOnce(&mut Scheduler, Time, &mut StdRng) -> T,
    ) -> T {
        operation(&mut self.state.lock().scheduler, self.context.now(), &mut self.context.lock_rng())
    }

    /// Runs `operation`, then wakes the dispatch loop.
    pub fn update_state<T>(&self, operation: impl FnOnce(&mut Scheduler, Time, &mut StdRng) -> T) -> T {
        let result = self.update_without_dispatch(operation);
        self.dispatch_notify.notify_one();
        result
    }

    pub fn enqueue(self: &Arc<Self>, call_request: CallRequest) -> QueueGuard {
        let (sender, receiver) = oneshot::channel();
        let mut state = self.state.lock();
        let key = state.scheduler.enqueue(call_request, self.context.now(), &mut *self.context.lock_rng());
        state.waiters.insert(key, sender);
        self.dispatch_notify.notify_one();
        QueueGuard { dispatcher: self.clone(), key, receiver }
    }

    pub fn defer(
        &self,
        call_request: &CallRequest,
        estimate: WaitEstimate,
        scheduled_at: Option<Time>,
    ) -> Deferral {
        self.update_without_dispatch(|scheduler, now, rng| {
            scheduler.defer(call_request, estimate, scheduled_at, now, rng)
        })
    }

    async fn run_dispatch_loop(self: Arc<Self>) {
        let mut sync_at = Time::NEVER;
        loop {
            let wake_at = {
                let (DispatcherState { scheduler, waiters }, now) =
                    (&mut *self.state.lock(), self.context.now());
                let (decisions, wake_at) = scheduler.dispatch(now);
                for (key, decision) in decisions {
                    // `QueueGuard` removes its sender before its receiver is dropped.
                    if let Some(sender) = waiters.remove(&key) {
                        let _ = sender.send(decision);
                    }
                }
                let due_at = scheduler.get_sync_due_at();
                if std::mem::replace(&mut sync_at, due_at) != due_at || due_at <= now {
                    self.sync_notify.notify_one();
                }
                wake_at
            };
            self.context.run_with_deadline(wake_at, self.dispatch_notify.notified()).await;
        }
    }

    /// Returns when the shared state should be synchronized.
    pub async fn wait_for_sync_due(&self) {
        loop {
            let (due_at, now) = self.read_state(|scheduler, now| (scheduler.get_sync_due_at(), now));
            if now >= due_at {
                return;
            }
            self.context.run_with_deadline(due_at, self.sync_notify.notified()).await;
        }
    }
}

impl QueueGuard {
    /// Cancel-safe. Must not be called again after it has returned.
    pub async fn wait_for_permit(&mut self) -> Result<CallPermit, FailureCause> {
        let decision = (&mut self.receiver).await.expect("a waiter's sender is not dropped before sending");
        decision.map(|reservation| CallPermit {
            dispatcher: self.dispatcher.clone(),
            reservation,
            is_used: false,
        })
    }

    /// Returns `None` if the scheduler has already decided this request.
    pub fn estimate_wait(
        &self,
        scheduled_at: Option<Time>,
        start_deadline: Time,
        max_jobs_ahead: u64,
    ) -> Option<WaitEstimate> {
        self.dispatcher.read_state(|scheduler, now| {
            scheduler.estimate_wait(self.key, scheduled_at, start_deadline, max_jobs_ahead, now)
        })
    }
}

impl Drop for QueueGuard {
    fn drop(&mut self) {
        let DispatcherState { scheduler, waiters } = &mut *self.dispatcher.state.lock();
        if waiters.remove(&self.key).is_some() {
            scheduler.remove_waiter(self.key);
        } else if let Ok(Ok(reservation)) = self.receiver.try_recv() {
            scheduler.release_reservation(&reservation, false, self.dispatcher.context.now());
        } else {
            return;
        }
        self.dispatcher.dispatch_notify.notify_one();
    }
}

impl Drop for CallPermit {
    fn drop(&mut self) {
        self.dispatcher.update_state(|scheduler, now, _| {
            scheduler.release_reservation(&self.reservation, self.is_used, now)
        });
    }
}
