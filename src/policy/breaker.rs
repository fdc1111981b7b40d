//! The circuit breaker of a deployment, and the attribution of failures to a job or the deployment.
//!
//! An open breaker blocks all jobs until a minimal probe succeeds, so testing recovery costs no job attempt.
//! Only each job's first failure counts towards the threshold, so one bad prompt cannot open the breaker.

use std::time::Duration;

use enum_map::EnumMap;
use serde::{Deserialize, Serialize};

use super::latency::Phase;
use crate::job::{FailureSource, JobId};
use crate::protocol::{CallError, ErrorKind};
use crate::runtime::Time;

/// How long a previously working deployment may be disabled before its jobs fail. Allows for key rotation.
const DISABLED_GRACE_PERIOD: Duration = Duration::from_secs(15 * 60);
/// How long another job's failure affects failure attribution.
const JOB_FAILURE_TTL: Duration = Duration::from_secs(30);
/// How long a probe's failure affects failure attribution.
const PROBE_FAILURE_TTL: Duration = Duration::from_secs(5 * 60);
/// A failure streak opens the breaker when its probability at the baseline failure rate is this low.
const FALSE_OPEN_PROBABILITY: f64 = 1e-4;
/// The lower bound of the baseline failure rate. At this rate, three consecutive failures open the breaker.
const MIN_FAILURE_RATE: f64 = 0.045;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct CircuitBreaker {
    #[serde(rename = "trouble")]
    pub open_state: Option<OpenState>,
    #[serde(rename = "worked")]
    pub has_succeeded: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct OpenState {
    pub since: Time,
    pub next_probe: Time,
    pub kind: OpenReason,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum OpenReason {
    /// Consecutive jobs failed, and no probe has confirmed an outage yet.
    Suspected,
    Outage,
    #[serde(rename = "parked")]
    Disabled(FailureCause),
}

/// Why a call failed or a deployment is disabled. Safe to log.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct FailureCause {
    pub code: Option<String>,
    pub summary: String,
    /// Present for [`ErrorKind::Rejected`](crate::protocol::ErrorKind::Rejected). The deployment may then
    /// accept requests that differ from the probe.
    pub signature: Option<u64>,
}

impl From<&CallError> for FailureCause {
    fn from(error: &CallError) -> FailureCause {
        let signature =
            if let ErrorKind::Rejected { signature } = error.kind { Some(signature) } else { None };
        FailureCause { code: error.code.clone(), summary: error.summary.clone(), signature }
    }
}

impl CircuitBreaker {
    /// Opens the breaker or keeps it open. The probe interval grows with the time open, so that recovery is
    /// detected within an eighth of that time.
    pub fn open(&mut self, kind: OpenReason, retry_after: Option<Duration>, now: Time) {
        let is_same_kind = self.is_disabled() == matches!(kind, OpenReason::Disabled(_));
        let since = self.open_state.as_ref().filter(|_| is_same_kind).map_or(now, |state| state.since);
        let min_interval = Duration::from_secs(match kind {
            OpenReason::Suspected => 1,
            OpenReason::Outage => 2,
            OpenReason::Disabled(_) => 10,
        });
        let interval = (now.duration_since(since) / 8).clamp(min_interval, Duration::from_secs(30));
        self.open_state =
            Some(OpenState { since, next_probe: now + interval.max(retry_after.unwrap_or_default()), kind });
    }

    pub fn is_open(&self) -> bool {
        self.open_state.is_some()
    }

    pub fn is_disabled(&self) -> bool {
        self.get_disabled_cause().is_some()
    }

    pub fn get_disabled_signature(&self) -> Option<u64> {
        self.get_disabled_cause()?.signature
    }

    pub fn get_disabled_cause(&self) -> Option<&FailureCause> {
        match &self.open_state.as_ref()?.kind {
            OpenReason::Disabled(cause) => Some(cause),
            _ => None,
        }
    }

    /// Whether the deployment is disabled, any grace period has passed, and no probe is due.
    pub fn is_disabled_past_grace(&self, now: Time) -> bool {
        let Some(state) = self.open_state.as_ref().filter(|_| self.is_disabled()) else { return false };
        now < state.next_probe && (!self.has_succeeded || now >= state.since + DISABLED_GRACE_PERIOD)
    }
}

/// One instance's recent calls to a deployment.
#[derive(Debug, Default)]
pub struct FailureHistory {
    /// By phase. Otherwise, successes of calls that started before an outage would reset its streak.
    streaks: EnumMap<Phase, Streak>,
    last_success: Time,
    last_failed_probe: Option<Time>,
    /// The two most recently failed jobs, newest first.
    failed_jobs: [Option<(JobId, Time)>; 2],
}

#[derive(Debug, Default)]
struct Streak {
    failure_count: u32,
    /// The exponential moving average of the failure rate, excluding the current streak.
    baseline_rate: f64,
}

impl Streak {
    fn reaches_threshold(&self, peer_failure_count: u32) -> bool {
        let threshold =
            (FALSE_OPEN_PROBABILITY.ln() / self.baseline_rate.clamp(MIN_FAILURE_RATE, 0.5).ln()).ceil();
        f64::from(self.failure_count + peer_failure_count) >= threshold
    }
}

impl FailureHistory {
    /// Records that a call completed `phase`.
    pub fn on_success(&mut self, phase: Phase, now: Time) {
        const DECAY: f64 = 0.98;
        let streak = &mut self.streaks[phase];
        let failure_count = i32::try_from(std::mem::take(&mut streak.failure_count)).unwrap_or(i32::MAX);
        streak.baseline_rate = (1.0 - (1.0 - streak.baseline_rate) * DECAY.powi(failure_count)) * DECAY;
        if phase == Phase::Generation {
            self.last_success = now;
        }
    }

    /// Records a job's first failure on this deployment. Returns whether to open the breaker.
    pub fn on_first_failure(&mut self, job_id: JobId, phase: Phase, now: Time) -> bool {
        self.failed_jobs = [Some((job_id, now)), self.failed_jobs[0]];
        let streak = &mut self.streaks[phase];
        streak.failure_count += 1;
        streak.reaches_threshold(0)
    }

    /// Consecutive job failures before any output. 0 for a high `baseline_rate`, where streaks are routine.
    pub fn get_failure_streak(&self) -> u32 {
        let streak = &self.streaks[Phase::FirstToken];
        if streak.baseline_rate < 2.0 * MIN_FAILURE_RATE { streak.failure_count } else { 0 }
    }

    /// Whether to open the breaker. `peer_failure_count` is the sum of the other instances' failure streaks.
    pub fn is_confirmed_by(&self, peer_failure_count: u32) -> bool {
        let streak = &self.streaks[Phase::FirstToken];
        self.get_failure_streak() > 0
            && peer_failure_count > 0
            && streak.reaches_threshold(peer_failure_count)
    }

    pub fn on_probe(&mut self, has_succeeded: bool, now: Time) {
        if has_succeeded {
            self.streaks.values_mut().for_each(|streak| streak.failure_count = 0);
        } else {
            self.last_failed_probe = Some(now);
        }
    }

    /// Attributes the failure of a call. `None` if there are no other recent calls for comparison.
    pub fn get_failure_source(&self, job_id: JobId, started_at: Time, now: Time) -> Option<FailureSource> {
        let is_recent_other_job =
            |&(id, failed_at): &(JobId, Time)| id != job_id && now < failed_at + JOB_FAILURE_TTL;
        if self.last_failed_probe.is_some_and(|failed_at| now.duration_since(failed_at) < PROBE_FAILURE_TTL) {
            Some(FailureSource::Deployment)
        } else if self.failed_jobs.iter().flatten().any(is_recent_other_job) {
            Some(FailureSource::Shared)
        } else {
            (self.last_success > started_at).then_some(FailureSource::Job)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn build_job_id(index: u8) -> JobId {
        JobId::new(Time(0), [index; 10])
    }

    fn count_failures_until_open(history: &mut FailureHistory) -> u8 {
        (1..).find(|&id| history.on_first_failure(build_job_id(id), Phase::FirstToken, Time(0))).unwrap()
    }

    #[test]
    fn failure_threshold_rises_with_baseline_failure_rate() {
        assert_eq!(count_failures_until_open(&mut FailureHistory::default()), 3);

        let mut flaky_history = FailureHistory::default();
        for index in 0..250 {
            if index % 5 == 0 {
                assert!(!flaky_history.on_first_failure(build_job_id(index), Phase::FirstToken, Time(0)));
            } else {
                flaky_history.on_success(Phase::FirstToken, Time(0));
            }
        }
        assert_eq!(count_failures_until_open(&mut flaky_history), 6);
    }

    #[test]
    fn probe_interval_grows_and_respects_retry_after() {
        let mut breaker = CircuitBreaker::default();
        let mut get_next_probe_ms = |retry_after, now| {
            breaker.open(OpenReason::Outage, retry_after, Time(now));
            breaker.open_state.as_ref().unwrap().next_probe.0
        };
        assert_eq!(get_next_probe_ms(None, 0), 2_000);
        assert_eq!(get_next_probe_ms(None, 50_000), 56_250);
        assert_eq!(get_next_probe_ms(Some(Duration::from_secs(45)), 60_000), 105_000);
        assert_eq!(get_next_probe_ms(None, 3_600_000), 3_630_000);
    }

    #[test]
    fn grace_period_requires_earlier_success() {
        let disabled_reason =
            OpenReason::Disabled(FailureCause { code: None, summary: "401".into(), signature: None });
        let mut breaker = CircuitBreaker::default();
        breaker.open(disabled_reason.clone(), None, Time(0));
        assert!(breaker.is_disabled_past_grace(Time(1)));

        breaker.has_succeeded = true;
        assert!(!breaker.is_disabled_past_grace(Time(1)));
        breaker.open(disabled_reason, None, Time(0) + DISABLED_GRACE_PERIOD);
        assert!(breaker.is_disabled_past_grace(Time(1) + DISABLED_GRACE_PERIOD));
    }
}
