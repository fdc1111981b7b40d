//! Large backlogs and long outages. No client polls, so the storage call counts exclude status reads.

use std::sync::atomic::Ordering::Relaxed;

use futures::{StreamExt, TryStreamExt, stream};
use outlast::job::Status;
use outlast::storage::listing;
use outlast::upstream::simulator::ResponseLength;

use crate::cluster::*;
use crate::support::prelude::*;

fn build_short_output_profile() -> Profile {
    Profile { length: ResponseLength::Fixed(5), ..Profile::default() }
}

/// Waits until `job_count` jobs have succeeded. Returns the number of storage calls per job.
async fn wait_until_drained(cluster: &OutageCluster, job_count: u64, timeout_seconds: u64) -> f64 {
    while cluster.regions.iter().map(|region| region.get_stats().success_count).sum::<u64>() < job_count {
        cluster.assert_elapsed_seconds(..timeout_seconds);
        sleep_seconds(5).await;
    }
    sleep_seconds(60).await;
    let calls_per_job = cluster.storage.call_count.load(Relaxed) as f64 / job_count as f64;
    let summaries: Vec<_> =
        listing::list_summaries(&cluster.storage.store, 5000).try_collect().await.unwrap();
    assert_eq!(summaries.iter().filter(|(_, job)| job.status == Status::Succeeded).count() as u64, job_count);
    eprintln!(
        "{job_count} jobs: {} s, {calls_per_job:.1} storage calls per job, {} rejected, calls {:?}",
        cluster.get_elapsed_seconds() - 60,
        cluster.count_rejections(),
        cluster.get_call_counts()
    );
    calls_per_job
}

async fn check_backlog(worker_count: u64, job_count: u64, tpm: u64) {
    let profile = build_short_output_profile().with_quota(Quota::sliding(tpm, tpm, Duration::from_secs(10)));
    let cluster = start_one_region(worker_count, profile, format!("TPM={tpm}").as_str());
    let submit_job = async |index| drop(cluster.submit_prompt_with(index, BULK_HEADERS).await);
    stream::iter(0..job_count).for_each_concurrent(16, submit_job).await;
    // Bulk jobs use at most 90% of the quota.
    let min_seconds = job_count * 406 * 60 / (tpm * 9 / 10);
    let calls_per_job = wait_until_drained(&cluster, job_count, min_seconds * 115 / 100 + 30).await;
    assert!(calls_per_job < 20.0 && cluster.count_rejections() < job_count / 20);
}

async fn check_outage(worker_count: u64, job_count: u64, outage_seconds: u64) {
    let cluster =
        start_cluster(worker_count, ["east", "west"].map(|label| (label, build_short_output_profile(), "")));
    cluster.regions.iter().for_each(|region| region.set_condition(Condition::DOWN));
    let submit_job = async |index: u64| {
        let offset = Duration::from_secs(outage_seconds).mul_f64(index as f64 / job_count as f64);
        tokio::time::sleep_until(cluster.start_time + offset).await;
        drop(cluster.submit_prompt(index).await);
    };
    stream::iter(0..job_count).for_each_concurrent(16, submit_job).await;
    cluster.regions.iter().for_each(|region| region.set_condition(Condition::Healthy));
    let calls_per_job =
        wait_until_drained(&cluster, job_count, outage_seconds + outage_seconds / 3 + 120).await;
    let failure_count: u64 = cluster.regions.iter().map(|region| region.get_stats().failure_count).sum();
    // The rate of redeliveries is bounded, regardless of the number of deferred jobs.
    assert!((calls_per_job - 80.0) * (job_count as f64) < 20.0 * outage_seconds as f64);
    assert!(failure_count < 60 + outage_seconds / 10 + worker_count * 6, "{failure_count} failed");
}

#[tokio::test(start_paused = true)]
async fn backlog_drains_at_the_quota_rate_with_few_storage_calls_per_job() {
    check_backlog(2, 1500, 150_000).await;
}

#[tokio::test(start_paused = true)]
async fn jobs_succeed_after_a_one_hour_outage_on_20_instances() {
    check_outage(20, 200, 3600).await;
}

#[tokio::test(start_paused = true)]
#[ignore = "takes minutes"]
async fn backlog_of_100_000_jobs_drains_on_20_instances() {
    check_backlog(20, 100_000, 1_000_000).await;
}

#[tokio::test(start_paused = true)]
#[ignore = "takes minutes"]
async fn backlog_of_50_000_jobs_drains_after_a_one_hour_outage_on_20_instances() {
    check_outage(20, 50_000, 3600).await;
}
