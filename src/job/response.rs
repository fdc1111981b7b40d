//! The parts of a job record that only the Responses API uses.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::value::{RawValue, to_raw_value};
use serde_json::{Map, Value, json};

use super::{Attempt, Job, JobId, Outcome, Status, Submission};
use crate::protocol::RequestOptions;
use crate::protocol::raw_json::Fields;
use crate::protocol::responses::output::build_placeholder;
use crate::runtime::Time;

/// Fixed when the job is accepted.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct ResponseContext {
    /// Overrides the upstream values in every response object: `id`, `store`, `background`, `previous_response_id`.
    pub overrides: Option<Arc<RawValue>>,
    /// Request fields for the response object of a job that has no result. Cleared when the job is erased.
    pub echoed_fields: Map<String, Value>,
    /// The request's `include` values, which a poll of a background call must repeat.
    pub include: Vec<String>,
    /// The turn that `previous_response_id` names, or whose input the request repeats.
    pub parent: Option<TurnRef>,
    /// The request has its own copy of the output of `parent`.
    pub replaces_parent_output: bool,
    /// How many leading items of the stored request's `input` came from earlier turns.
    pub history_length: usize,
    /// The key of the route that produced the latest of those items.
    pub origin: Option<String>,
    /// The job is erased as soon as it expires, without waiting for the sweep.
    pub is_ephemeral: bool,
}

/// The location of a response's input and output items in storage.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct TurnRef {
    pub thread: String,
    pub index: usize,
}

/// A call in the service's background mode. It stays in the record until the service's copy is deleted.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct BackgroundCall {
    pub attempt_number: u32,
    /// The response's id at the service.
    pub upstream_id: String,
    pub request_options: RequestOptions,
    /// The time of the first of the consecutive polls that have failed.
    pub failing_since: Option<Time>,
    /// When to retry the call's deletion, once that has failed.
    pub delete_at: Time,
}

impl Submission {
    /// The owner id of stored responses: `client` if set, which is stable across key rotation, else `key_hash`.
    pub fn get_owner(&self) -> String {
        format_owner(self.client.as_deref(), &self.key_hash)
    }
}

pub fn format_owner(client: Option<&str>, key_hash: &str) -> String {
    client.map_or_else(|| format!("key:{key_hash}"), |name| format!("client:{name}"))
}

impl JobId {
    pub fn to_response_id(self) -> String {
        format!("resp_{}", self.to_string().replace('-', ""))
    }

    pub fn from_response_id(text: &str) -> Option<JobId> {
        text.strip_prefix("resp_")?.parse().ok()
    }
}

impl Job {
    /// Replaces the id of a job that is not stored yet.
    pub fn set_id(&mut self, id: JobId) {
        self.id = id;
        if let Some(ResponseContext { overrides: Some(overrides), .. }) =
            &mut Arc::make_mut(&mut self.submission).response
            && let Ok(mut fields) = serde_json::from_str::<Map<_, _>>(overrides.get())
        {
            fields.insert("id".into(), id.to_response_id().into());
            *overrides = to_raw_value(&fields).map_or_else(|_| overrides.clone(), Into::into);
        }
    }

    /// Whether the last run's stream log has the first events of a background call that continued without it.
    pub fn has_partial_stream(&self) -> bool {
        let metadata = self.submission.metadata;
        let is_same_call = self.get_background_attempt().is_some()
            || (self.status == Status::Succeeded
                && self.get_final_attempt().is_some_and(|attempt| !attempt.hedge));
        metadata.stream && metadata.is_background && self.streamed_bytes.is_none() && is_same_call
    }

    /// When a worker must erase a terminal job. `None` if the sweep deletes it.
    pub fn get_erase_time(&self) -> Option<Time> {
        self.submission.response.as_ref().filter(|context| context.is_ephemeral).map(|_| self.get_expiry())
    }

    /// The `status` of the job's response object.
    pub fn get_response_status(&self) -> &'static str {
        let is_incomplete = |result| Fields::from_raw(result).read("status") == Some("incomplete");
        match self.status {
            Status::Queued if self.get_background_attempt().is_none() => "queued",
            Status::Queued | Status::Running => "in_progress",
            Status::Succeeded if self.result.as_deref().is_some_and(is_incomplete) => "incomplete",
            Status::Succeeded => "completed",
            Status::Failed => "failed",
            Status::Canceled => "cancelled",
        }
    }

    /// The attempt whose call is running upstream in background mode.
    pub fn get_background_attempt(&self) -> Option<&Attempt> {
        let number = self.background_call.as_ref()?.attempt_number;
        self.attempts.iter().rfind(|attempt| attempt.number == number && attempt.outcome == Outcome::Running)
    }

    /// Replaces the background attempt with `attempt`, which has ended.
    pub fn end_background_attempt(&mut self, attempt: &Attempt) -> bool {
        let current_number = self.get_background_attempt().map(|current| current.number);
        if self.status != Status::Queued || current_number != Some(attempt.number) {
            return false;
        }
        self.record_attempts(std::slice::from_ref(attempt));
        self.start_deadline = None;
        true
    }

    /// The response object of a job that has no result.
    pub fn build_response_placeholder(&self) -> Value {
        let status = self.get_response_status();
        let mut response =
            build_placeholder(&self.submission.model, self.id.get_created_at().0 / 1000, status);
        if let (Value::Object(fields), Some(context)) = (&mut response, &self.submission.response) {
            fields.extend(context.echoed_fields.clone());
            fields.extend(
                context
                    .overrides
                    .iter()
                    .flat_map(|json| serde_json::from_str::<Map<_, _>>(json.get()))
                    .flatten(),
            );
        }
        if let Some(error) = self.error.as_ref().filter(|_| self.status == Status::Failed) {
            // The SDKs' types enumerate the codes, so `message` is prefixed with `error.code`.
            let code = if error.code.is_client_error() { "invalid_prompt" } else { "server_error" };
            response["error"] =
                json!({"code": code, "message": format!("{}: {}", error.code, error.message)});
        }
        response
    }
}
