//! The API representation of a job.

use std::time::Duration;

use serde::{Serialize, Serializer};
use serde_json::value::RawValue;
use utoipa::ToSchema;

use super::{
    Attempt, Degraded, Job, JobError, JobId, Outcome, PriorityClass, Status, Timing, WaitReason, Warning,
};
use crate::protocol::{ApiKind, Segment, Usage};
use crate::runtime::Time;

#[derive(Debug, Serialize, ToSchema)]
#[schema(as = Job)]
pub struct JobView<'a> {
    #[schema(value_type = String, format = "uuid")]
    pub id: JobId,
    pub status: Status,
    #[serde(flatten)]
    pub links: Links,
    api: ApiKind,
    model: &'a str,
    class: PriorityClass,
    /// The response, as the model service sent it.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<Object>)]
    pub result: Option<&'a RawValue>,
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<&'a JobError>,
    #[serde(skip_serializing_if = "Option::is_none")]
    waiting: Option<WaitingView>,
    #[serde(skip_serializing_if = "Option::is_none")]
    degraded: Option<&'a Degraded>,
    warnings: &'a [Warning],
    attempts: Vec<AttemptView<'a>>,
    timing: Timing,
    /// The total usage of calls whose output was discarded.
    discarded_usage: Usage,
    created_at: ApiTimestamp,
    #[serde(skip_serializing_if = "Option::is_none")]
    ended_at: Option<ApiTimestamp>,
    deadline: ApiTimestamp,
    expires_at: ApiTimestamp,
}

/// Each URL contains the job's token and needs no other credential.
#[derive(Debug, Serialize, ToSchema)]
pub struct Links {
    pub status_url: String,
    pub result_url: String,
    pub stream_url: String,
}

#[derive(Debug, Serialize, ToSchema)]
#[schema(as = Waiting)]
struct WaitingView {
    reason: WaitReason,
    /// An estimate.
    until: ApiTimestamp,
}

#[derive(Debug, Serialize, ToSchema)]
#[schema(as = Attempt)]
struct AttemptView<'a> {
    number: u32,
    deployment: &'a str,
    outcome: Outcome,
    /// The call is a hedge for an overdue call.
    hedge: bool,
    /// Null if the call had no output token limit.
    output_cap: Option<u32>,
    /// Present if the call carried only some of the inputs.
    #[serde(skip_serializing_if = "Option::is_none")]
    segment: Option<Segment>,
    http_status: Option<u16>,
    /// The request ID for an Azure support case.
    request_id: Option<&'a str>,
    region: Option<&'a str>,
    /// The model service's error code.
    code: Option<&'a str>,
    started_at: ApiTimestamp,
    first_token_ms: Option<u64>,
    duration_ms: Option<u64>,
    /// Null if the call cannot have been billed.
    usage: Option<Usage>,
    /// The service reported no usage, so `usage` is estimated from the text length.
    usage_estimated: bool,
}

/// RFC 3339, in UTC.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, ToSchema)]
#[schema(as = Timestamp, value_type = String, format = DateTime)]
pub struct ApiTimestamp(pub Time);

impl Serialize for ApiTimestamp {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(&self.0)
    }
}

impl Job {
    /// `base_url` is the app's public URL, including the route prefix.
    pub fn build_links(&self, base_url: &str) -> Links {
        let build_url =
            |suffix| format!("{base_url}/status/{}{suffix}?token={}", self.id, self.submission.token);
        Links {
            status_url: build_url(""),
            result_url: build_url("/result"),
            stream_url: build_url("/stream"),
        }
    }

    pub fn to_view(&self, base_url: &str) -> JobView<'_> {
        JobView {
            id: self.id,
            status: self.status,
            links: self.build_links(base_url),
            api: self.submission.api,
            model: &self.submission.model,
            class: self.submission.class,
            result: self.result.as_deref(),
            error: self.error.as_ref().filter(|_| self.status.is_terminal()),
            waiting: self
                .waiting
                .map(|waiting| WaitingView { reason: waiting.reason, until: ApiTimestamp(waiting.until) }),
            degraded: self.degraded.as_ref(),
            warnings: &self.warnings,
            attempts: self.attempts.iter().map(AttemptView::from_attempt).collect(),
            timing: self.timing,
            discarded_usage: self.sum_discarded_usage(),
            created_at: ApiTimestamp(self.id.get_created_at()),
            ended_at: self.ended.map(ApiTimestamp),
            deadline: ApiTimestamp(self.submission.deadline),
            expires_at: ApiTimestamp(self.get_expiry()),
        }
    }

    /// How long a client should wait before it polls an unfinished job again.
    pub fn get_retry_after(&self, now: Time) -> Duration {
        let age = now.duration_since(self.id.get_created_at());
        let delay = match self.waiting {
            Some(waiting) => {
                let expected_wait =
                    waiting.until.min(self.get_timeout_at()).duration_since(now).min(Duration::from_secs(60));
                // A deferred job's scheduled time is an estimate: it may start whenever it is dequeued.
                let is_estimate = waiting.reason.is_quota() && self.attempts.is_empty();
                if is_estimate {
                    expected_wait.min(self.due.duration_since(now).max(age / 4))
                } else {
                    expected_wait
                }
            }
            None => (age / 10).min(Duration::from_secs(10)),
        };
        // A poll at lease expiry detects a crashed worker.
        let lease_time_remaining =
            self.get_lease_expiry(now).map_or(Duration::MAX, |expires_at| expires_at.duration_since(now));
        delay.min(lease_time_remaining).max(Duration::from_secs(1))
    }
}

impl AttemptView<'_> {
    fn from_attempt(attempt: &Attempt) -> AttemptView<'_> {
        AttemptView {
            number: attempt.number,
            deployment: &attempt.deployment,
            outcome: attempt.outcome,
            hedge: attempt.hedge,
            output_cap: attempt.output_limit,
            segment: attempt.segment.filter(|segment| !segment.is_whole_request()),
            http_status: attempt.http_status,
            request_id: attempt.request_id.as_deref(),
            region: attempt.region.as_deref(),
            code: attempt.code.as_deref(),
            started_at: ApiTimestamp(attempt.started),
            first_token_ms: attempt.get_first_token_ms(),
            duration_ms: attempt.get_duration_ms(),
            usage: attempt.usage,
            usage_estimated: attempt.usage_estimated,
        }
    }
}
