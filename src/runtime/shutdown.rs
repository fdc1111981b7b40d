//! The two phases of a graceful shutdown. Only `serve` uses them: the Functions host kills its handler.

use std::time::Duration;

use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

/// The time to release leases and send responses in phase 2. An unreleased lease expires, as after a crash.
const LEASE_RELEASE_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Clone, Default)]
pub struct Shutdown {
    /// Phase 1: no new model calls start.
    request_token: CancellationToken,
    /// Phase 2: calls in progress are interrupted, and their leases released.
    expiry_token: CancellationToken,
    tasks: TaskTracker,
}

impl Shutdown {
    pub fn request(&self) {
        self.request_token.cancel();
    }

    pub fn expire(&self) {
        self.expiry_token.cancel();
    }

    pub fn is_requested(&self) -> bool {
        self.request_token.is_cancelled()
    }

    pub fn is_expired(&self) -> bool {
        self.expiry_token.is_cancelled()
    }

    /// Completes when the phase after the current one begins.
    pub fn wait_for_next_phase(&self) -> impl Future<Output = ()> {
        if self.is_requested() { self.expiry_token.cancelled() } else { self.request_token.cancelled() }
    }

    /// Makes [`Shutdown::drain`] wait for `future`.
    pub fn track_future<F: Future>(&self, future: F) -> impl Future<Output = F::Output> + use<F> {
        self.tasks.track_future(future)
    }

    /// Starts phase 1, and returns when the tracked futures have completed. If `timeout` completes first,
    /// starts phase 2 and waits for at most `LEASE_RELEASE_TIMEOUT` more.
    pub async fn drain(&self, timeout: impl Future<Output = ()>) {
        self.request();
        self.tasks.close();
        tokio::select! {
            biased;
            () = self.tasks.wait() => return,
            () = timeout => self.expire(),
        }
        if tokio::time::timeout(LEASE_RELEASE_TIMEOUT, self.tasks.wait()).await.is_err() {
            tracing::warn!(task_count = self.tasks.len(), "exiting with deliveries in progress");
        }
    }

    /// `None` if shutdown is requested before `future` completes.
    pub fn run_until_requested<T>(&self, future: impl Future<Output = T>) -> impl Future<Output = Option<T>> {
        // Without the box, the wrapper would hold several copies of `future`.
        self.request_token.run_until_cancelled(Box::pin(future))
    }

    pub fn wait_until_requested(&self) -> impl Future<Output = ()> + use<> {
        self.request_token.clone().cancelled_owned()
    }

    pub async fn wait_until_expired(&self) {
        self.expiry_token.cancelled().await;
    }
}
