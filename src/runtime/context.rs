//! The runtime context of one process: its clock, random number generator and background tasks.
//!
//! A simulation gives each instance a skewed clock and a seed, and kills it by canceling its tasks.

use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use parking_lot::{Mutex, MutexGuard};
use rand::distr::{Distribution, StandardUniform};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use tokio::task::JoinHandle;
use tokio_util::sync::CancellationToken;

use super::shutdown::Shutdown;
use super::time::{Clock, Time};

#[derive(Clone)]
pub struct RuntimeContext {
    clock: Clock,
    rng: Arc<Mutex<StdRng>>,
    stop_token: CancellationToken,
    shutdown: Shutdown,
}

impl RuntimeContext {
    /// Uses the system clock and a cryptographically secure generator.
    pub fn for_production() -> RuntimeContext {
        RuntimeContext::new(Clock::System, rand::make_rng())
    }

    pub fn for_simulation(clock: Clock, seed: u64) -> RuntimeContext {
        RuntimeContext::new(clock, StdRng::seed_from_u64(seed))
    }

    fn new(clock: Clock, rng: StdRng) -> RuntimeContext {
        let (stop_token, shutdown) = Default::default();
        RuntimeContext { clock, rng: Arc::new(Mutex::new(rng)), stop_token, shutdown }
    }

    pub fn now(&self) -> Time {
        self.clock.now()
    }

    pub async fn sleep_until(&self, deadline: Time) {
        self.clock.sleep_until(deadline).await;
    }

    /// `None` at `deadline`, or once a shutdown is requested.
    pub async fn run_until_shutdown<T>(&self, deadline: Time, future: impl Future<Output = T>) -> Option<T> {
        self.get_shutdown().run_until_requested(self.run_with_deadline(deadline, future)).await.flatten()
    }

    /// Returns `None` if `deadline` passes first.
    // Not an `async fn`, which would store `future` twice and double a job's memory at each nesting level.
    pub fn run_with_deadline<T>(
        &self,
        deadline: Time,
        future: impl Future<Output = T>,
    ) -> impl Future<Output = Option<T>> {
        tokio::time::timeout(deadline.duration_since(self.now()), future).map(Result::ok)
    }

    pub fn lock_rng(&self) -> MutexGuard<'_, StdRng> {
        self.rng.lock()
    }

    pub fn generate_random<T>(&self) -> T
    where
        StandardUniform: Distribution<T>,
    {
        self.lock_rng().random()
    }

    /// A uniformly distributed duration below `max_jitter`.
    pub fn sample_jitter(&self, max_jitter: Duration) -> Duration {
        max_jitter.mul_f64(self.generate_random())
    }

    /// The task yields `None` if the process is stopped first.
    pub fn spawn<T: Send + 'static>(
        &self,
        future: impl Future<Output = T> + Send + 'static,
    ) -> JoinHandle<Option<T>> {
        // Without the box, the wrapper would reserve space for three copies of `future`.
        tokio::spawn(self.stop_token.clone().run_until_cancelled_owned(Box::pin(future)))
    }

    /// Spawns a task that the process cannot run without. If the task panics, a production process exits
    /// with a failure code so that its supervisor restarts it, and a simulated process stops.
    pub fn spawn_critical(&self, name: &'static str, future: impl Future<Output = ()> + Send + 'static) {
        let (context, future) = (self.clone(), AssertUnwindSafe(Box::pin(future)));
        self.spawn(async move {
            if future.catch_unwind().await.is_err() {
                match context.clock {
                    Clock::System => exit_after_panic(name),
                    Clock::Simulated { .. } => context.stop(),
                }
            }
        });
    }

    pub fn get_shutdown(&self) -> &Shutdown {
        &self.shutdown
    }

    /// Cancels every task at its next await point.
    pub fn stop(&self) {
        self.stop_token.cancel();
    }
}

/// The panic hook has already printed the cause.
pub fn exit_after_panic(task: &str) -> ! {
    tracing::error!(task, "background task panicked; exiting");
    std::process::exit(1)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Set in the child process that the test starts from its own binary.
    const CHILD_ENV_VAR: &str = "TEST_PANICKING_CHILD";

    #[tokio::test]
    async fn panic_exits_the_process_only_in_a_critical_task() {
        if std::env::var_os(CHILD_ENV_VAR).is_some() {
            let context = RuntimeContext::for_production();
            assert!(context.spawn(async { panic!("in a job") }).await.unwrap_err().is_panic());
            println!("still running");
            context.spawn_critical("test", async { panic!("in a critical task") });
            return tokio::time::sleep(Duration::from_secs(30)).await;
        }
        let child_output = std::process::Command::new(std::env::current_exe().unwrap())
            .args([
                "--exact",
                "runtime::context::tests::panic_exits_the_process_only_in_a_critical_task",
                "--nocapture",
            ])
            .env(CHILD_ENV_VAR, "1")
            .output()
            .unwrap();
        assert!(String::from_utf8_lossy(&child_output.stdout).contains("still running"));
        assert_eq!(child_output.status.code(), Some(1));
    }
}
