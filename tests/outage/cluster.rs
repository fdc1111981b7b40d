//! One frontend and several workers on a store with latency.

use std::ops::Deref;

use crate::latency_store::LatencyStore;
use crate::support::prelude::*;

/// Runs `future` on a new paused runtime, so that its background tasks are dropped when it returns.
pub fn run_paused<T>(future: impl Future<Output = T>) -> T {
    let mut builder = tokio::runtime::Builder::new_current_thread();
    builder.enable_time().start_paused(true).build().unwrap().block_on(future)
}

/// Dereferences to the frontend. All instances stop on drop.
pub struct OutageCluster {
    pub regions: Vec<Region>,
    pub storage: LatencyStore,
    pub shared: TestCluster,
    pub start_time: Instant,
    instances: Vec<TestInstance>,
}

/// A region's label, its profile, and space-separated deployment settings (`FIELD=value`).
/// A name that contains `__` is used as a full setting name.
pub type RegionSpec<'a> = (&'static str, Profile, &'a str);

/// Starts one worker and healthy regions.
pub fn start_regions<const N: usize>(labels: [&'static str; N]) -> OutageCluster {
    start_cluster(1, labels.map(|label| (label, Profile::default(), "")))
}

/// Starts one region, `east`.
pub fn start_one_region(worker_count: u64, profile: Profile, deployment_settings: &str) -> OutageCluster {
    start_cluster(worker_count, [("east", profile, deployment_settings)])
}

/// A deployment's priority is its position in `specs`, unless it sets `PRIORITY`.
pub fn start_cluster<const N: usize>(worker_count: u64, specs: [RegionSpec<'_>; N]) -> OutageCluster {
    let mut builder = TestAppBuilder::default().with_regions([]);
    for (label, profile, deployment_settings) in specs {
        builder.regions.push((label, profile));
        let prefix = format!("OUTLAST__DEPLOYMENTS__{}__", label.to_uppercase());
        for assignment in ["DEPLOYMENT=gpt"].into_iter().chain(deployment_settings.split_whitespace()) {
            let (field, value) = assignment.split_once('=').unwrap();
            let name = if field.contains("__") { field.into() } else { format!("{prefix}{field}") };
            builder = builder.with_setting(&name, value);
        }
    }
    let mut shared = builder.build_cluster();
    assert_eq!(shared.settings.validation_errors, [""; 0]);
    shared.request_template = json!({"model": "gpt", "messages": [], "max_tokens": 400});
    shared.poll_interval = Duration::from_millis(500);
    let (regions, storage) =
        (shared.simulator.list_regions().to_vec(), LatencyStore::new(shared.memory_store.clone()));
    let mut cluster =
        OutageCluster { regions, storage, shared, start_time: Instant::now(), instances: vec![] };
    cluster.restart(worker_count);
    cluster
}

impl OutageCluster {
    /// Replaces all instances, discarding their in-memory state. The store is unchanged.
    pub fn restart(&mut self, worker_count: u64) {
        // The frontend has seed 0, and the workers have seeds 1 to `worker_count`.
        self.shared.next_seed = Arc::default();
        let start_instance =
            |_| self.shared.start_instance_with(self.shared.clock, self.storage.store.clone());
        let instances: Vec<_> = (0..=worker_count).map(start_instance).collect();
        for worker in &instances[1..] {
            outlast::server::start_triggers(&worker.app);
        }
        std::mem::replace(&mut self.instances, instances).iter().for_each(TestInstance::kill);
    }

    pub async fn submit_jobs(&self, job_count: usize, headers: Headers<'_>) -> Vec<Value> {
        join_all((0..job_count).map(|index| self.submit_prompt_with(index, headers))).await
    }

    /// Runs `count` jobs concurrently and asserts that all succeed.
    pub async fn run_concurrent_jobs(&self, job_count: usize) -> Vec<Value> {
        let jobs = join_all((0..job_count).map(|index| self.run_prompt(index))).await;
        jobs.iter().for_each(|job| assert_eq!(job["status"], "succeeded", "{job}"));
        jobs
    }

    /// Submits `jobs_per_second` jobs per second for `duration_seconds`, and asserts that all succeed.
    pub async fn run_jobs_at_rate(&self, jobs_per_second: u64, duration_seconds: u64) -> Vec<Value> {
        let run_delayed_job = async |index: u64| {
            sleep(Duration::from_millis(index * 1000 / jobs_per_second)).await;
            self.run_prompt(index).await
        };
        let jobs = join_all((0..jobs_per_second * duration_seconds).map(run_delayed_job)).await;
        jobs.iter().for_each(|job| assert_eq!(job["status"], "succeeded", "{job}"));
        jobs
    }

    pub fn get_elapsed_seconds(&self) -> u64 {
        self.start_time.elapsed().as_secs()
    }

    #[track_caller]
    pub fn assert_elapsed_seconds(&self, expected: impl std::ops::RangeBounds<u64> + std::fmt::Debug) {
        assert_in_range(self.get_elapsed_seconds(), expected);
    }

    pub fn get_call_counts(&self) -> Vec<u64> {
        self.regions.iter().map(|region| region.get_stats().call_count).collect()
    }

    pub fn count_rejections(&self) -> u64 {
        self.regions.iter().map(|region| region.get_stats().throttled_count).sum()
    }
}

impl Deref for OutageCluster {
    type Target = TestInstance;

    fn deref(&self) -> &TestInstance {
        &self.instances[0]
    }
}

impl Drop for OutageCluster {
    fn drop(&mut self) {
        self.instances.iter().for_each(TestInstance::kill);
    }
}

/// Formats each attempt as `deployment:outcome`.
pub fn list_attempts(job: &Value) -> Vec<String> {
    let format_attempt =
        |attempt: &Value| format!("{}:{}", attempt["deployment"], attempt["outcome"]).replace('"', "");
    job["attempts"].as_array().unwrap().iter().map(format_attempt).collect()
}

#[track_caller]
pub fn assert_attempts(job: &Value, expected: &[&str]) {
    assert_eq!(list_attempts(job), expected);
}
