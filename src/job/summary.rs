//! A job's listing metadata, which lets the sweep, the report and the dashboard avoid reading its record.
//! It contains no prompt, response or access token.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{Attempt, Code, FailureSource, Job, Outcome, PriorityClass, Status, Timing, WaitReason};
use crate::runtime::Time;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct JobSummary {
    pub status: Status,
    pub class: PriorityClass,
    pub model: String,
    pub fingerprint: String,
    pub expires: Time,
    /// When the sweep should check whether the job needs recovery.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub check_at: Option<Time>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub client: Option<String>,
    #[serde(rename = "pointer", default, skip_serializing_if = "Option::is_none")]
    pub dedup_key: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ended: Option<Time>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub error: Option<Code>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub waiting: Option<WaitReason>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub degraded: bool,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub erased: bool,
    pub timing: Timing,
    /// The total number of model calls; `attempts` may list fewer.
    pub calls: u32,
    pub attempts: Vec<AttemptSummary>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct AttemptSummary {
    pub deployment: String,
    pub outcome: Outcome,
    pub started: Time,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub first_token: Option<Time>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ended: Option<Time>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub http_status: Option<u16>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub code: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub request_id: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub region: Option<String>,
    /// A probe of the deployment also failed.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub confirmed: bool,
    /// Charged against the quota on arrival; 0 for a rejected call.
    pub charged_tokens: u64,
    pub prompt_tokens: u64,
    pub completion_tokens: u64,
}

impl JobSummary {
    pub fn from_job(job: &Job) -> JobSummary {
        let submission = &job.submission;
        JobSummary {
            status: job.status,
            class: submission.class,
            model: submission.model.clone(),
            fingerprint: submission.fingerprint.clone(),
            expires: job.get_expiry(),
            check_at: Some(job.get_recovery_check_at()).filter(|&check_at| check_at != Time::NEVER),
            client: submission.client.clone(),
            dedup_key: submission.dedup_key.clone(),
            ended: job.ended,
            error: job.error.as_ref().filter(|_| job.status.is_terminal()).map(|error| error.code),
            waiting: job.waiting.map(|waiting| waiting.reason),
            degraded: job.degraded.is_some(),
            erased: job.erased,
            timing: job.timing,
            calls: job.get_call_count(),
            attempts: summarize_attempts(job),
        }
    }

    /// Serializes to JSON, dropping attempts from the middle until it fits in `max_bytes`.
    pub fn into_metadata(mut self, max_bytes: usize) -> String {
        loop {
            let json = serde_json::to_string(&self).unwrap_or_default();
            if json.len() <= max_bytes || self.attempts.is_empty() {
                return json;
            }
            let excess_count = (self.attempts.len() * (json.len() - max_bytes)).div_ceil(json.len());
            let start_index = (self.attempts.len() - excess_count) / 2;
            self.attempts.drain(start_index..start_index + excess_count);
        }
    }
}

impl AttemptSummary {
    fn from_attempt(job: &Job, attempt: &Attempt) -> AttemptSummary {
        let usage = attempt.usage.unwrap_or_default();
        AttemptSummary {
            deployment: attempt.deployment.clone(),
            outcome: attempt.outcome,
            started: attempt.started,
            first_token: attempt.first_token,
            ended: attempt.ended,
            http_status: attempt.http_status,
            code: attempt.code.clone(),
            request_id: attempt.request_id.clone(),
            region: attempt.region.clone(),
            confirmed: attempt.failure_source == Some(FailureSource::Deployment),
            charged_tokens: attempt.usage.map_or(0, |_| {
                attempt.segment.map_or_else(
                    || job.submission.metadata.get_quota_charge(attempt.output_limit),
                    |segment| segment.tokens,
                )
            }),
            prompt_tokens: usage.prompt_tokens,
            completion_tokens: usage.completion_tokens,
        }
    }
}

/// A deployment's completed segments share one entry, so that the metadata size limit drops no billed tokens.
fn summarize_attempts(job: &Job) -> Vec<AttemptSummary> {
    let (mut summaries, mut segment_totals) = (Vec::new(), BTreeMap::new());
    for attempt in &job.attempts {
        let mut summary = AttemptSummary::from_attempt(job, attempt);
        if attempt.get_completed_segment().is_none() {
            summaries.push(summary);
            continue;
        }
        if job.is_discarded(attempt) {
            summary.outcome = Outcome::Canceled;
        }
        if let Some(AttemptSummary { charged_tokens, prompt_tokens, .. }) =
            segment_totals.get(&attempt.deployment)
        {
            summary.charged_tokens += charged_tokens;
            summary.prompt_tokens = summary.prompt_tokens.saturating_add(*prompt_tokens);
        }
        segment_totals.insert(&attempt.deployment, summary);
    }
    summaries.extend(segment_totals.into_values());
    summaries
}
