//! The stored job record. Serialized names are the storage format: see `docs/storage.md` before changing one.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use utoipa::ToSchema;

use super::{Attempt, BackgroundCall, Code, JobError, JobId, Outcome, ResponseContext, TurnRef};
use crate::protocol::RequestMetadata;
use crate::protocol::{ApiKind, Usage};
use crate::runtime::Time;

/// The record format version that every release can read.
pub const BASE_RECORD_FORMAT: u32 = 1;
/// For jobs of APIs other than chat completions, which version 0.1.0 would send to the chat URL.
pub const LATEST_RECORD_FORMAT: u32 = 2;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Job {
    pub format: u32,
    pub id: JobId,
    /// Unique to each write, so that a writer can recognize its own write after a lost storage response.
    pub write_id: u64,
    pub submission: Arc<Submission>,
    /// `None` if the request is stored in a separate blob, or the job is in a terminal state.
    pub request: Option<Arc<RawValue>>,
    pub status: Status,
    /// When a worker should next process the job.
    pub due: Time,
    /// The number of times that a lost queue message was replaced.
    #[serde(rename = "revivals")]
    pub recovery_count: u32,
    /// The number of worker leases acquired.
    pub runs: u32,
    pub lease: Option<Lease>,
    /// The lease of the latest client request.
    #[serde(rename = "attendant")]
    pub client_lease: Option<ClientLease>,
    /// The leases of requests that were still open when a later request attached.
    #[serde(rename = "earlier_attendants", default, skip_serializing_if = "Vec::is_empty")]
    pub earlier_client_leases: Vec<ClientLease>,
    /// When the next call must start. Set when a worker receives the job; see [`Job::get_start_deadline`].
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub start_deadline: Option<Time>,
    /// Since when only workers without a deployment for the job's model have received the job.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub model_missing_since: Option<Time>,
    pub waiting: Option<Waiting>,
    pub timing: Timing,
    #[serde(rename = "timed_until")]
    pub timing_updated_at: Time,
    pub attempts: Vec<Attempt>,
    pub ended: Option<Time>,
    pub result: Option<Arc<RawValue>>,
    /// The latest failure; in a terminal state, the reason that there is no result.
    pub error: Option<JobError>,
    pub degraded: Option<Degraded>,
    pub warnings: Vec<Warning>,
    /// The length of the last run's stream log, if the log contains the complete response.
    pub streamed_bytes: Option<u64>,
    /// Present while webhook delivery is pending.
    #[serde(rename = "notice")]
    pub webhook: Option<WebhookState>,
    /// Deleted by its client. The record remains as a tombstone, so that a late write cannot recreate it.
    pub erased: bool,
    /// Where the items of a stored response are.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub turn: Option<TurnRef>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub background_call: Option<BackgroundCall>,
    /// Earlier background calls that the service has not yet canceled and deleted.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub undeleted_calls: Vec<BackgroundCall>,
}

/// The fields that are fixed when a job is accepted.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Submission {
    /// The secret in the job's URLs.
    pub token: String,
    /// A hash of the client's API key.
    #[serde(rename = "caller")]
    pub key_hash: String,
    /// The API key's name, if it is a client key.
    pub client: Option<String>,
    /// A hash of the client's identity and the request.
    pub fingerprint: String,
    /// The name of the deduplication entry that refers to this job.
    #[serde(rename = "pointer")]
    pub dedup_key: Option<String>,
    #[serde(default, skip_serializing_if = "ApiKind::is_default")]
    pub api: ApiKind,
    pub class: PriorityClass,
    pub model: String,
    #[serde(rename = "shape")]
    pub metadata: RequestMetadata,
    /// The size of a request that is too large for the record and is stored in a separate blob.
    #[serde(rename = "apart_bytes")]
    pub external_request_bytes: Option<u32>,
    pub deadline: Time,
    pub retention_ms: u64,
    /// The start timeout. It applies while the job has a client lease.
    pub start_within_ms: Option<u64>,
    /// The maximum age of a cached response that the client accepts in an outage.
    pub stale_within_ms: Option<u64>,
    /// The base of the job's URLs. Present if the job sends a webhook.
    #[serde(rename = "announce_base")]
    pub webhook_base_url: Option<String>,
    /// The span that accepted the job or, with tracing disabled, the client's `traceparent` header.
    pub traceparent: Option<String>,
    /// The request headers to forward to the model service, by lower-case name.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub headers: BTreeMap<String, String>,
    /// Present for the Responses API.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub response: Option<ResponseContext>,
}

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, ToSchema, strum::Display,
)]
#[strum(serialize_all = "snake_case")]
#[serde(rename_all = "snake_case")]
pub enum Status {
    Queued,
    Running,
    Succeeded,
    Failed,
    Canceled,
}

impl Status {
    pub fn is_terminal(self) -> bool {
        !matches!(self, Status::Queued | Status::Running)
    }
}

/// Priority class, highest first.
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
    enum_map::Enum,
)]
#[strum(serialize_all = "snake_case")]
#[serde(rename_all = "snake_case")]
#[schema(as = Class)]
pub enum PriorityClass {
    #[default]
    Interactive,
    Bulk,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Lease {
    pub holder: u64,
    pub until: Time,
}

/// An open request on the OpenAI routes. The job is canceled when all of its client leases have expired.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ClientLease {
    pub id: u64,
    /// The retry count that the client's SDK reported.
    pub retries: u32,
    pub until: Time,
    /// The client disconnected before it received the response.
    #[serde(rename = "left")]
    pub disconnected: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Waiting {
    pub reason: WaitReason,
    /// The estimated end of the wait.
    pub until: Time,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum WaitReason {
    /// The deployment's quota is exhausted.
    Quota,
    /// As `quota`, and Azure reports a lower limit than the configured one.
    CeilingLowered,
    /// Azure has insufficient capacity.
    Capacity,
    /// A provisioned deployment is fully utilized.
    ProvisionedFull,
    /// The deployment's circuit breaker is open.
    Outage,
    /// Only a slow deployment is available, and a faster one will be available soon.
    SlowRegion,
    /// The job's last call failed.
    Backoff,
    /// The deployment is disabled because of an invalid key or name.
    Misconfigured,
    /// The app has an invalid setting.
    Settings,
    /// No worker has capacity for the job yet.
    Worker,
    /// The call is running in the model service's background mode.
    Background,
}

impl WaitReason {
    pub fn is_quota(self) -> bool {
        matches!(self, WaitReason::Quota | WaitReason::CeilingLowered | WaitReason::ProvisionedFull)
    }

    pub fn describe(self) -> &'static str {
        match self {
            WaitReason::Quota => "quota",
            WaitReason::CeilingLowered => "quota, with a limit that Azure has lowered",
            WaitReason::Capacity => "Azure capacity",
            WaitReason::ProvisionedFull => "capacity on a provisioned deployment",
            WaitReason::Outage => "an outage to end",
            WaitReason::SlowRegion => "a deployment that is not slow",
            WaitReason::Backoff => "a retry after a failed call",
            WaitReason::Misconfigured => "a misconfigured deployment to be corrected",
            WaitReason::Settings => "the app's settings to be corrected",
            WaitReason::Worker => "a worker",
            WaitReason::Background => "its background call to finish",
        }
    }
}

/// The job's elapsed time, by phase.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Timing {
    /// Waiting for a worker.
    pub queue_ms: u64,
    pub quota_wait_ms: u64,
    /// Waiting to retry after failures.
    pub backoff_ms: u64,
    /// In model calls, before any output.
    pub first_token_ms: u64,
    /// In model calls, after output began.
    pub generation_ms: u64,
}

impl Timing {
    /// Time spent waiting for quota and in backoff, excluding a wait in progress.
    pub fn get_delay_ms(&self) -> u64 {
        self.quota_wait_ms + self.backoff_ms
    }

    pub fn get_model_ms(&self) -> u64 {
        self.first_token_ms + self.generation_ms
    }
}

/// Why the result is not a new response from the requested model.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum Degraded {
    FallbackModel {
        model: String,
    },
    #[serde(rename = "stored_answer")]
    CachedResponse {
        age_seconds: u64,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Warning {
    /// The request's output token limit truncated the response.
    #[serde(rename = "cut_by_caller_cap")]
    TruncatedByClientLimit,
    /// The request had no output token limit, and the deployment's `DEFAULT_CAP` truncated the response.
    #[serde(rename = "cut_by_default_cap")]
    TruncatedByDefaultLimit,
    /// The call had no output token limit, and Outlast closed its stream at `OUTLAST__MAX_OUTPUT_TOKENS`.
    #[serde(rename = "cut_by_max_output_tokens")]
    TruncatedByMaxOutputTokens,
    /// The response has no text; reasoning may have consumed the whole output token limit.
    #[serde(rename = "empty_answer")]
    EmptyResponse,
    /// The call omitted earlier reasoning and hosted tool calls, which the deployment did not accept.
    PortableInput,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct WebhookState {
    pub failures: u32,
}

impl Job {
    pub fn new(id: JobId, submission: Submission, request: Option<Arc<RawValue>>, now: Time) -> Job {
        Job {
            format: if submission.api.is_default() { BASE_RECORD_FORMAT } else { LATEST_RECORD_FORMAT },
            id,
            write_id: 0,
            submission: Arc::new(submission),
            request,
            status: Status::Queued,
            due: now,
            recovery_count: 0,
            runs: 0,
            lease: None,
            client_lease: None,
            earlier_client_leases: Vec::new(),
            start_deadline: None,
            model_missing_since: None,
            waiting: None,
            timing: Timing::default(),
            timing_updated_at: now,
            attempts: Vec::new(),
            ended: None,
            result: None,
            error: None,
            degraded: None,
            warnings: Vec::new(),
            streamed_bytes: None,
            webhook: None,
            erased: false,
            turn: None,
            background_call: None,
            undeleted_calls: Vec::new(),
        }
    }

    /// The request: `blob` if that is stored separately, or else the record's own. `None` if it is missing.
    pub fn select_request<'a>(&'a self, blob: Option<&'a [u8]>) -> Option<&'a RawValue> {
        blob.and_then(|blob| serde_json::from_slice(blob).ok()).or(self.request.as_deref())
    }

    /// When the record expires. For a job that is not in a terminal state, an upper bound.
    pub fn get_expiry(&self) -> Time {
        self.ended.unwrap_or(self.submission.deadline) + Duration::from_millis(self.submission.retention_ms)
    }

    pub fn is_deleted_or_expired(&self, now: Time) -> bool {
        self.erased || (self.status.is_terminal() && now >= self.get_expiry())
    }

    pub fn get_billed_call_count(&self) -> usize {
        self.attempts.iter().filter(|attempt| attempt.is_billable()).count()
    }

    /// The total number of model calls; `attempts` may list fewer.
    pub fn get_call_count(&self) -> u32 {
        self.attempts.last().map_or(0, |attempt| attempt.number)
    }

    /// The call that produced a terminal job's result or error. `None` for a cached result, and for an error
    /// that the model service did not cause.
    pub fn get_final_attempt(&self) -> Option<&Attempt> {
        let mut attempts = self.attempts.iter();
        match (self.status, self.error.as_ref().map(|error| error.code)) {
            (Status::Succeeded, _) => attempts.rfind(|attempt| attempt.outcome == Outcome::Succeeded),
            (Status::Failed, Some(Code::WorkerCrashed | Code::RequestLost | Code::RecordCorrupt)) => None,
            (Status::Failed, _) => attempts
                .rfind(|attempt| !matches!(attempt.outcome, Outcome::HedgeDropped | Outcome::SlowRegion))
                .filter(|attempt| !matches!(attempt.outcome, Outcome::Canceled | Outcome::Interrupted)),
            _ => None,
        }
    }

    /// The number of the first call of the latest run.
    pub fn get_primary_attempt_number(&self) -> Option<u32> {
        self.attempts.iter().rfind(|attempt| !attempt.hedge).map(|attempt| attempt.number)
    }

    /// The call that writes the stream log: `primary_number` or its hedge, whichever produced output first.
    pub fn get_streaming_attempt(&self, primary_number: u32) -> Option<&Attempt> {
        let run_attempts = self
            .attempts
            .iter()
            .filter(|attempt| attempt.number == primary_number + u32::from(attempt.hedge));
        run_attempts.min_by_key(|attempt| attempt.first_token.unwrap_or(Time::NEVER))
    }

    /// The total usage of calls whose output was discarded.
    pub fn sum_discarded_usage(&self) -> Usage {
        let discarded_attempts = self.attempts.iter().filter(|attempt| self.is_discarded(attempt));
        discarded_attempts.filter_map(|attempt| attempt.usage).fold(Usage::default(), |sum, usage| Usage {
            prompt_tokens: sum.prompt_tokens.saturating_add(usage.prompt_tokens),
            completion_tokens: sum.completion_tokens.saturating_add(usage.completion_tokens),
            reasoning_tokens: sum.reasoning_tokens.saturating_add(usage.reasoning_tokens),
        })
    }
}
