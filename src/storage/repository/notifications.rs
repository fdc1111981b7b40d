//! In-process job change notifications, so that tasks need not wait for their next poll.
//!
//! A `watch` channel would wake tasks in random order, which would make simulations nondeterministic.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::Notify;

use super::JobRepository;
use crate::job::JobId;

#[derive(Clone, Default)]
pub(super) struct ChangeNotifier(Arc<Mutex<HashMap<JobId, Vec<Arc<Notify>>>>>);

impl ChangeNotifier {
    pub(super) fn notify_subscribers(&self, id: JobId) {
        self.0.lock().get(&id).into_iter().flatten().for_each(|subscriber| subscriber.notify_one());
    }
}

pub struct Subscription {
    notifier: ChangeNotifier,
    id: JobId,
    notify: Arc<Notify>,
}

impl JobRepository {
    /// Subscribe before reading the job, or a change between the read and the subscription is missed.
    pub fn subscribe(&self, id: JobId) -> Subscription {
        let notify = Arc::<Notify>::default();
        self.notifier.0.lock().entry(id).or_default().push(notify.clone());
        Subscription { notifier: self.notifier.clone(), id, notify }
    }
}

impl Subscription {
    pub async fn wait_for_change(&mut self) {
        self.notify.notified().await;
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        let mut subscribers_by_job = self.notifier.0.lock();
        let subscribers = subscribers_by_job.entry(self.id).or_default();
        subscribers.retain(|subscriber| !Arc::ptr_eq(subscriber, &self.notify));
        if subscribers.is_empty() {
            subscribers_by_job.remove(&self.id);
        }
    }
}
