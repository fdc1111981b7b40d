//! Groups failed calls into incidents.
//!
//! An open breaker blocks calls to a deployment, so a long outage may have only a few failed calls, at its
//! start. An incident therefore lasts until the deployment's next successful call.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::Serialize;
use utoipa::ToSchema;

use super::{Window, get_or_insert_row};
use crate::job::{ApiTimestamp, AttemptSummary};
use crate::observability::analysis::{Advice, DeploymentLocation, HealthStatus};
use crate::policy::SharedState;
use crate::runtime::{Time, to_millis};

/// Failures within this gap belong to one incident, even if calls succeeded between them.
const INCIDENT_MERGE_GAP: Duration = Duration::from_secs(5 * 60);
/// The window is divided into this many slots, each of which stores only its first and last success.
const SUCCESS_SLOT_COUNT: u64 = 10_000;
const PRE_WINDOW_SLOT_DURATION: Duration = Duration::from_secs(60);
/// The number of request IDs retained from the start of an incident, and from its end.
const SAMPLES_PER_END: usize = 3;

const SINGLE_JOB_ADVICE: Advice = Advice {
    status: HealthStatus::Unknown,
    headline: "One job's calls failed",
    next_step: "There is no evidence that the deployment was down. If that prompt fails every time, send support the \
                request ids.",
};

#[derive(Clone, Debug, Serialize, ToSchema)]
pub struct Incident {
    pub deployment: String,
    pub region: Option<String>,
    #[serde(flatten)]
    pub advice: Advice,
    /// The start time of the first failed call.
    pub start: ApiTimestamp,
    pub last_failure: ApiTimestamp,
    /// The start time of the next successful call. Null if there was none in the window.
    pub end: Option<ApiTimestamp>,
    pub failed_calls: u64,
    /// The approximate number of successful calls between `start` and `last_failure`.
    #[serde(rename = "answered_calls")]
    pub successful_calls: u64,
    /// Failed call counts by HTTP status and upstream error code.
    pub codes: BTreeMap<String, u64>,
    /// Jobs with a failed call in this incident. A job counts once per deployment and kind of failure.
    #[serde(rename = "jobs_hit")]
    pub affected_jobs: u64,
    /// The jobs in `jobs_hit` that failed, excluding invalid requests.
    #[serde(rename = "jobs_lost")]
    pub failed_jobs: u64,
    pub samples: Vec<Sample>,
    /// Whether a probe of the deployment also failed.
    #[serde(skip)]
    is_confirmed: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, ToSchema)]
pub struct Sample {
    pub at: ApiTimestamp,
    pub request_id: String,
}

/// One deployment's calls.
#[derive(Debug, Default)]
pub(super) struct Timeline {
    pub region: Option<String>,
    /// Keyed by slot start time.
    successes: BTreeMap<Time, SuccessSlot>,
    /// Keyed by status, then start time. Periods of one status are more than [`INCIDENT_MERGE_GAP`] apart.
    failure_periods: BTreeMap<HealthStatus, BTreeMap<Time, Incident>>,
}

#[derive(Debug)]
struct SuccessSlot {
    first_at: Time,
    last_at: Time,
    count: u64,
}

impl Timeline {
    pub fn record_success(&mut self, at: Time, window: Window) {
        let slot_ms = (to_millis(window.get_duration()) / SUCCESS_SLOT_COUNT).max(1);
        // A multiple of `slot_ms`, so that slots stay ordered.
        let slot_ms = if at < window.since.0 {
            to_millis(PRE_WINDOW_SLOT_DURATION).next_multiple_of(slot_ms)
        } else {
            slot_ms
        };
        let empty_slot = SuccessSlot { first_at: at, last_at: at, count: 0 };
        let slot = self.successes.entry(Time(at.0 / slot_ms * slot_ms)).or_insert(empty_slot);
        *slot = SuccessSlot {
            first_at: at.min(slot.first_at),
            last_at: at.max(slot.last_at),
            count: slot.count + 1,
        };
    }

    /// `has_job_failed` is `None` if the job has already been counted.
    pub fn record_failure(
        &mut self,
        status: HealthStatus,
        call: &AttemptSummary,
        has_job_failed: Option<bool>,
    ) {
        let at = ApiTimestamp(call.started);
        let sample = call.request_id.clone().map(|request_id| Sample { at, request_id });
        let mut period = Incident {
            deployment: String::new(),
            region: None,
            advice: status.to_advice(),
            start: at,
            last_failure: ApiTimestamp(call.ended.unwrap_or(call.started).max(call.started)),
            end: None,
            is_confirmed: call.confirmed,
            failed_calls: 1,
            successful_calls: 0,
            codes: BTreeMap::from([(format_error_code(call), 1)]),
            affected_jobs: has_job_failed.is_some().into(),
            failed_jobs: (has_job_failed == Some(true)).into(),
            samples: Vec::from_iter(sample),
        };
        let failure_periods = self.failure_periods.entry(status).or_default();
        while let Some((&start, adjacent_period)) =
            failure_periods.range(..=period.last_failure.0 + INCIDENT_MERGE_GAP).next_back()
            && adjacent_period.last_failure.0 + INCIDENT_MERGE_GAP >= period.start.0
            && let Some(adjacent_period) = failure_periods.remove(&start)
        {
            period = adjacent_period.merge(period);
        }
        failure_periods.insert(period.start.0, period);
    }

    fn find_first_success_after(&self, time: Time) -> Option<Time> {
        let slots = self.successes.range(..=time).next_back().into_iter().chain(self.successes.range(time..));
        slots.flat_map(|(_, slot)| [slot.first_at, slot.last_at]).find(|&success_time| success_time > time)
    }

    fn count_successes_during(&self, incident: &Incident) -> u64 {
        let slots = self.successes.range(incident.start.0..=incident.last_failure.0).map(|(_, slot)| slot);
        slots.filter(|slot| slot.first_at <= incident.last_failure.0).map(|slot| slot.count).sum()
    }

    /// Merges failure periods that have no successful call between them.
    fn list_incidents(&self) -> Vec<Incident> {
        let mut incidents = Vec::new();
        for failure_periods in self.failure_periods.values() {
            let mut open_incident: Option<Incident> = None;
            for period in failure_periods.values().cloned() {
                incidents.extend(
                    open_incident
                        .take_if(|open_incident| open_incident.end.is_some_and(|end| end < period.start)),
                );
                let mut incident = open_incident.into_iter().fold(period, Incident::merge);
                incident.end = self.find_first_success_after(incident.last_failure.0).map(ApiTimestamp);
                open_incident = Some(incident);
            }
            incidents.extend(open_incident);
        }
        incidents
    }
}

pub(super) fn build_incidents(
    timelines: &BTreeMap<String, Timeline>,
    window: Window,
    shared_state: &SharedState,
) -> Vec<Incident> {
    let get_location = |key: &str| DeploymentLocation {
        region: timelines.get(key).and_then(|timeline| timeline.region.clone()),
        resource: key.split('/').next().unwrap_or(key).to_owned(),
    };
    let mut incidents = Vec::new();
    for (key, timeline) in timelines {
        // Only the breaker distinguishes an ongoing outage from an old failure on an idle deployment.
        let was_probed =
            shared_state.breakers.get(key).is_some_and(|breaker| breaker.updated_at >= window.since.0);
        let overlaps_window = |incident: &Incident| {
            incident.last_failure >= window.since
                || (was_probed && incident.end.is_none_or(|end| end >= window.since))
        };
        for incident in timeline.list_incidents().into_iter().filter(overlaps_window) {
            // Includes calls after the last failure, because the failover to another region happens later.
            let until = incident.end.map_or(Time::NEVER, |end| end.0);
            let has_success = |other_timeline: &Timeline| {
                other_timeline.find_first_success_after(incident.start.0).is_some_and(|at| at < until)
            };
            let serving_routes = timelines.iter().filter(|(_, other_timeline)| has_success(other_timeline));
            let serving_routes: Vec<_> =
                serving_routes.map(|(key, _)| (HealthStatus::Healthy, get_location(key))).collect();
            let advice = match incident.advice.status {
                HealthStatus::Outage if incident.affected_jobs == 1 && !incident.is_confirmed => {
                    SINGLE_JOB_ADVICE
                }
                status => status.with_peer_statuses(&get_location(key), &serving_routes).to_advice(),
            };
            let (deployment, region) = (key.clone(), get_location(key).region);
            let successful_calls = timeline.count_successes_during(&incident);
            incidents.push(Incident { deployment, region, advice, successful_calls, ..incident });
        }
    }
    incidents.sort_by_key(|incident| incident.start);
    incidents
}

impl Incident {
    fn merge(mut self, other: Incident) -> Incident {
        self.start = self.start.min(other.start);
        self.last_failure = self.last_failure.max(other.last_failure);
        self.failed_calls += other.failed_calls;
        self.is_confirmed |= other.is_confirmed;
        self.affected_jobs += other.affected_jobs;
        self.failed_jobs += other.failed_jobs;
        for (code, count) in other.codes {
            *get_or_insert_row(&mut self.codes, &code) += count;
        }
        self.samples.extend(other.samples);
        self.samples.sort();
        if self.samples.len() > 2 * SAMPLES_PER_END {
            self.samples.drain(SAMPLES_PER_END..self.samples.len() - SAMPLES_PER_END);
        }
        self
    }
}

fn format_error_code(call: &AttemptSummary) -> String {
    let status = call.http_status.map_or("no response".to_owned(), |status| status.to_string());
    match &call.code {
        Some(code) if *code == status => status,
        Some(code) => format!("{status} {code}"),
        None => format!("{status} ({})", call.outcome),
    }
}
