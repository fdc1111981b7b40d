//! Runs failure scenarios against simulated regions and scores a `BenchmarkTarget` on them.

mod client;
mod in_process;
mod scenario;
mod score;
mod threshold;

use std::time::Duration;

use async_trait::async_trait;
use futures::StreamExt;
use futures::stream::FuturesUnordered;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep_until, timeout_at};

pub use self::client::OutlastClient;
pub use self::in_process::InProcessApp;
use self::scenario::RegionChange;
pub use self::scenario::{MODEL, SCENARIOS, Scenario};
pub use self::score::Score;
use self::score::{JobResult, JobRun};
pub use self::threshold::{Metric, Threshold};
use crate::job::PriorityClass;
use crate::upstream::simulator::Region;

/// A job that exceeds this timeout counts as `JobResult::NoResponse`.
const JOB_TIMEOUT: Duration = Duration::from_secs(10 * 60);

#[async_trait]
pub trait BenchmarkTarget: Sync {
    /// Returns the completion text, or `None` if the request failed.
    async fn complete_chat(&self, request: Value, class: PriorityClass) -> Option<String>;
}

/// `regions` come from [`Scenario::create_regions`]. `on_job_finished` is called once per job.
pub async fn run_scenario(
    scenario: &Scenario,
    regions: &[Region],
    target: &dyn BenchmarkTarget,
    on_job_finished: impl Fn(),
) -> Score {
    let start_time = Instant::now();
    let event_task = async {
        for (offset_seconds, region_index, change) in scenario.events {
            sleep_until(start_time + Duration::from_secs(*offset_seconds)).await;
            match *change {
                RegionChange::Condition(condition) => regions[*region_index].set_condition(condition),
                RegionChange::Quota(quota) => regions[*region_index].set_quota(Some(quota)),
            }
        }
        std::future::pending().await
    };
    let run_job = async |(job_index, (sent_at, class)): (usize, (Duration, PriorityClass))| {
        sleep_until(start_time + sent_at).await;
        let prompt = format!("Question {job_index}: what is the tide?");
        let mut request = json!({"model": MODEL, "messages": [{"role": "user", "content": prompt}]});
        if let Some(output_limit) = scenario.output_limit {
            request["max_tokens"] = output_limit.into();
        }
        if scenario.stream {
            request["stream"] = true.into();
        }
        let completion = timeout_at(start_time + sent_at + JOB_TIMEOUT, target.complete_chat(request, class));
        let result = match completion.await {
            Ok(Some(text)) if text == regions[0].generate_text(&prompt) => JobResult::Complete,
            Ok(Some(_)) => JobResult::Incorrect,
            _ => JobResult::NoResponse,
        };
        on_job_finished();
        JobRun { class, sent_at, finished_at: start_time.elapsed(), result }
    };
    let runs = scenario.list_arrivals().enumerate().map(run_job).collect::<FuturesUnordered<_>>().collect();
    let runs = tokio::select! {
        biased;
        never = event_task => never,
        runs = runs => runs,
    };
    Score::new(scenario, runs, regions.iter().map(Region::get_stats).sum())
}
