use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::protocol::{RequestOptions, Segment, Usage};
use crate::runtime::{Time, to_millis};

/// One model call.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Attempt {
    /// Starts at 1.
    pub number: u32,
    pub deployment: String,
    pub outcome: Outcome,
    /// The call is a hedge for an overdue call.
    pub hedge: bool,
    /// A graceful shutdown or a wait for memory interrupted the call, so no retry limit counts it.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub exempt: bool,
    #[serde(rename = "cap", skip_serializing_if = "Option::is_none")]
    pub output_limit: Option<u32>,
    /// The inputs that the call carried, if the request can be split.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub segment: Option<Segment>,
    /// The `model` of a segment's response.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub response_model: Option<String>,
    pub started: Time,
    pub first_token: Option<Time>,
    pub ended: Option<Time>,
    pub http_status: Option<u16>,
    pub request_id: Option<String>,
    pub region: Option<String>,
    /// The `x-ms-served-model` response header.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub served_model: Option<String>,
    /// The model service's error code.
    pub code: Option<String>,
    /// Present if the call may have been billed.
    pub usage: Option<Usage>,
    /// The service reported no usage, so `usage` is estimated from the text length.
    pub usage_estimated: bool,
    /// Present if the failure is subject to a retry limit.
    #[serde(rename = "blame")]
    pub failure_source: Option<FailureSource>,
    /// The earliest time at which this job may retry this deployment; [`Time::NEVER`] forbids a retry.
    pub retry_at: Time,
    /// The upper bound that version 0.1.0 learned for the output token limit that it added. Legacy field.
    #[serde(rename = "cap_ceiling", skip_serializing_if = "Option::is_none")]
    pub output_limit_ceiling: Option<u32>,
    /// The options for this job's later calls to this deployment.
    #[serde(rename = "dialect", skip_serializing_if = "Option::is_none")]
    pub request_options: Option<RequestOptions>,
}

#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Serialize,
    Deserialize,
    ToSchema,
    strum::Display,
)]
#[strum(serialize_all = "snake_case")]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    #[default]
    Running,
    Succeeded,
    /// Throttled: the deployment's quota is exhausted.
    Quota,
    /// Throttled, and Azure reports a lower limit than the configured one.
    CeilingLowered,
    /// Throttled: Azure has insufficient capacity.
    Capacity,
    /// Throttled: a provisioned deployment is fully utilized.
    ProvisionedFull,
    /// Rejected: the request exceeds the whole quota.
    TooLarge,
    /// A server error or a connection failure.
    Outage,
    /// The stream ended before the response was complete.
    #[serde(rename = "cut")]
    #[strum(serialize = "cut")]
    Disconnected,
    /// The stream exceeded the between-tokens timeout.
    Stalled,
    /// The call exceeded the attempt timeout.
    TimedOut,
    /// Overdue, and canceled in favor of a faster hedge.
    SlowRegion,
    /// A hedge that was canceled because it was no longer needed.
    HedgeDropped,
    BadRequest,
    /// An invalid key, role, name or path, or a retired model.
    Misconfigured,
    /// Unbounded whitespace, or a response over the size limit.
    Runaway,
    /// The deployment rejected a modification of the request or an Entra token, or sent an ambiguous stream.
    Adjusted,
    /// A right-sized output token limit truncated the response.
    #[serde(rename = "cut_short")]
    #[strum(serialize = "cut_short")]
    Truncated,
    /// The worker crashed, or reached its shutdown timeout.
    Interrupted,
    /// The job reached a terminal state during the call.
    Canceled,
}

/// The source of a failure. Only `Job` counts against `max_attempts`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum FailureSource {
    Job,
    /// Other jobs were also failing on the deployment.
    Shared,
    /// A probe of the deployment also failed, immediately afterwards or recently.
    Deployment,
}

impl Attempt {
    pub fn is_billable(&self) -> bool {
        self.usage.is_some()
    }

    /// True for one attempt of each run that ended in a crash.
    pub fn is_crash(&self) -> bool {
        self.outcome == Outcome::Interrupted && !self.hedge && !self.exempt
    }

    pub fn get_first_token_ms(&self) -> Option<u64> {
        self.first_token.map(|time| to_millis(time.duration_since(self.started)))
    }

    pub fn get_duration_ms(&self) -> Option<u64> {
        self.ended.map(|time| to_millis(time.duration_since(self.started)))
    }

    /// Whether the retry policy still needs this attempt: it counts towards a limit, or no later attempt
    /// has the same deployment, outcome and failure source.
    pub(super) fn is_needed(&self, later_attempts: &[Attempt]) -> bool {
        let is_superseded_by = |later_attempt: &Attempt| {
            later_attempt.deployment == self.deployment
                && (later_attempt.outcome, later_attempt.failure_source)
                    == (self.outcome, self.failure_source)
        };
        !later_attempts.iter().any(is_superseded_by)
            || self.is_billable()
            || self.retry_at == Time::NEVER
            || matches!(self.failure_source, Some(FailureSource::Job | FailureSource::Shared))
            || matches!(self.outcome, Outcome::Running | Outcome::Adjusted | Outcome::TooLarge)
    }
}
