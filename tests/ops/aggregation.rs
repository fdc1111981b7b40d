//! Aggregation of many stored jobs in the `ops` routes.

use outlast::job::{Attempt, JobSummary, Outcome, Status, Submission};
use outlast::observability::analysis::{ReportBuilder, Window};
use outlast::storage::MAX_METADATA_BYTES;
use rand::rngs::StdRng;
use rand::seq::SliceRandom;
use rand::{RngExt, SeedableRng};

use crate::support::prelude::*;

fn build_summary(time: Time, outcome: Outcome) -> (JobId, JobSummary) {
    let mut job = Job::new(JobId::new(time, [0; 10]), Submission::default(), None, time);
    let (deployment, request_id) = ("east".to_owned(), Some(time.to_string()));
    let attempt = Attempt {
        number: 1,
        deployment,
        outcome,
        started: time,
        ended: Some(time),
        request_id,
        ..Attempt::default()
    };
    (job.status, job.ended, job.attempts) = (Status::Succeeded, Some(time), vec![attempt]);
    (job.id, JobSummary::from_job(&job))
}

#[tokio::test(start_paused = true)]
async fn views_of_100_000_jobs_list_few_pages_read_no_records_and_report_truncation() {
    let instance = TestAppBuilder::default().start_frontend();
    let metadata = build_summary(TEST_EPOCH, Outcome::Succeeded).1.into_metadata(MAX_METADATA_BYTES);
    for age_index in 1..=100_000 {
        let key =
            keys::build_job_key(JobId::new(TEST_EPOCH - Duration::from_millis(100 * age_index), [0; 10]));
        instance.cluster.put_blob(&key, Bytes::new(), &metadata).await;
    }
    let storage_calls = instance.store.record_calls();
    let get_view = async |path: &str, max_pages| {
        let view = instance.get(&format!("/api/ops/{path}")).await.expect_status(200);
        let storage_calls = std::mem::take(&mut *storage_calls.lock());
        assert!(count_operations(&storage_calls, StoreOperation::List) <= max_pages, "{path}");
        let mut reads = storage_calls.iter().filter(|call| call.operation == StoreOperation::Get);
        assert!(reads.all(|call| call.key == keys::SHARED_STATE));
        view
    };

    let health = get_view("health", 4).await;
    assert_eq!(health["coverage"]["jobs_read"], 3000, "expected the jobs of the last 5 minutes");
    let minute_activity = &get_view("overview?since=1m", 4).await["activity"];
    assert_eq!(minute_activity["coverage"]["jobs_read"], 580);
    assert_eq!(minute_activity["coverage"]["truncated"], false);
    let buckets = minute_activity["buckets"].as_array().unwrap().iter();
    assert_eq!(buckets.map(|bucket| bucket["succeeded"].as_u64().unwrap()).sum::<u64>(), 580);
    for (view, job_count) in [
        (get_view("overview?since=24h", 6).await["activity"].take(), 5000),
        (get_view("report", 21).await, 20_000),
    ] {
        assert_eq!(view["coverage"]["jobs_read"], job_count);
        assert_eq!(view["coverage"]["truncated"], true);
        assert_eq!(
            view["coverage"]["oldest_read"],
            (TEST_EPOCH - Duration::from_millis(100 * job_count)).to_string()
        );
    }
}

#[test]
fn incidents_are_disjoint_complete_and_independent_of_job_order() {
    let window = Window::parse("1d", None, TEST_EPOCH).unwrap();
    let build_report = |jobs: &[(JobId, JobSummary)]| {
        let mut report_builder = ReportBuilder::new(window);
        jobs.iter().for_each(|(id, job)| report_builder.add_job(*id, job));
        report_builder.finish(Default::default(), &Default::default())
    };
    for seed in 0..20 {
        let mut rng = StdRng::seed_from_u64(seed);
        let mut build_random_summary =
            |outcome| build_summary(Time(TEST_EPOCH.0 - rng.random_range(0..86_400_000)), outcome);
        let outcomes = [Outcome::Outage, Outcome::Succeeded].repeat(150);
        let mut jobs: Vec<_> = outcomes.into_iter().map(&mut build_random_summary).collect();
        let incidents = build_report(&jobs).incidents;
        assert_eq!(incidents.iter().map(|incident| incident.failed_calls).sum::<u64>(), 150);
        assert!(incidents.len() > 10 && incidents.iter().all(|incident| incident.samples.len() <= 6));
        assert!(incidents.is_sorted_by(|earlier, later| {
            earlier.end.is_some_and(|end| earlier.last_failure < end && end < later.start)
        }));
        jobs.shuffle(&mut rng);
        assert_eq!(json!(build_report(&jobs).incidents), json!(incidents));
    }
}
