//! Validates a request and stores it as a job. Shared by `POST /chat` and the OpenAI routes.

use std::time::Duration;

use axum::body::Body;
use axum::http::HeaderMap;
use axum::http::request::Parts;
use serde_json::value::RawValue;

use super::access::{ClientIdentity, hash_parts};
use super::body::MemoryPermit;
use super::request_url::get_header;
use super::{Api, ApiError, forwarded_headers};
use crate::config::{MAX_DEADLINE, parse_duration};
use crate::job::{Code, Job, JobId, PriorityClass, Submission};
use crate::observability::telemetry::AcceptSpan;
use crate::protocol::ApiKind;
use crate::runtime::to_millis;
use crate::storage::{CreateOutcome, DedupMode, JobWatcher, ReadPermit};

const MAX_IDEMPOTENCY_KEY_BYTES: usize = 512;
const TRACEPARENT_BYTES: usize = 55;

/// A validated job that is not stored yet.
pub(super) struct PendingJob {
    pub job: Job,
    pub dedup_mode: DedupMode,
    request: Box<RawValue>,
    memory_permit: MemoryPermit,
    /// For the earlier turns that were added to `request`.
    history_permit: Option<ReadPermit>,
}

impl Api {
    /// `model` comes from the URL path and overrides the `model` field of the body.
    pub(super) async fn validate_submission(
        &self,
        request_parts: &Parts,
        body: Body,
        client: ClientIdentity,
        api_kind: ApiKind,
        model: Option<&str>,
    ) -> Result<PendingJob, ApiError> {
        let (settings, headers) = (&self.settings, &request_parts.headers);
        let (body_bytes, memory_permit) = self.body_reader.read_body(headers, body).await?;
        if !settings.validation_errors.is_empty() {
            return Err(ApiError::from_invalid_settings(&settings.validation_errors));
        }
        let mut request =
            api_kind.get_protocol().parse_request(body_bytes, settings.limits.max_output_tokens)?;
        let model = self.catalog.resolve_model(model.or(request.model.as_deref()))?;
        let class = parse_class(headers)?;
        let default_deadline = match class {
            PriorityClass::Interactive if !request.metadata.is_background => settings.timeouts.deadline,
            _ => settings.timeouts.bulk_deadline,
        };
        let dedup_mode = parse_idempotency_key(headers)?
            .map_or(DedupMode::Never, |key| DedupMode::ByKey(hash_parts(&[&client.key_hash, &key])));

        let headers_to_forward = forwarded_headers::select_forwarded_headers(headers)?;
        let mut fingerprint_parts = vec![&client.key_hash, &model, request.body.get()];
        fingerprint_parts.extend(forwarded_headers::list_fingerprint_parts(&headers_to_forward));

        fingerprint_parts.extend((!api_kind.is_default()).then(|| api_kind.get_protocol().get_path()));
        let now = self.context.now();
        let mut submission = Submission {
            token: format!("{:032x}", self.context.generate_random::<u128>()),
            fingerprint: hash_parts(&fingerprint_parts),
            key_hash: client.key_hash,
            client: client.client_name,
            class,
            model,
            api: api_kind,
            metadata: request.metadata,
            deadline: now + parse_deadline(headers)?.unwrap_or(default_deadline),
            retention_ms: to_millis(settings.timeouts.retention),
            stale_within_ms: parse_stale_if_error(headers).map(to_millis),
            webhook_base_url: settings.webhook.as_ref().map(|_| self.get_trusted_base_url(headers)),
            traceparent: get_header(headers, "traceparent")
                .filter(|value| value.len() == TRACEPARENT_BYTES)
                .map(str::to_owned),
            headers: headers_to_forward,
            ..Submission::default()
        };
        let id = JobId::new(now, self.context.generate_random());
        let mut history_permit = None;
        if matches!(api_kind, ApiKind::Responses | ApiKind::ResponsesCompact) {
            let (expanded_request, permit) = self.prepare_response(&mut submission, request, id).await?;
            (request, history_permit) = (expanded_request, Some(permit));
        }
        let job = Job::new(id, submission, None, now);
        Ok(PendingJob { job, dedup_mode, request: request.body, memory_permit, history_permit })
    }

    /// Runs in a separate task, so that a client disconnect cannot leave a partially created job.
    pub(super) async fn create_job(
        &self,
        PendingJob { mut job, dedup_mode, request, memory_permit, history_permit }: PendingJob,
    ) -> Result<JobWatcher, ApiError> {
        let (repository, id) = (self.repository.clone(), job.id);
        // A large body has already waited for memory, and must not hold it while waiting for storage.
        let is_small_body = memory_permit.get_size() == 0;
        let storage_permit =
            if is_small_body { repository.acquire_bulk_permit(job.submission.class).await } else { None };
        let subscription = repository.subscribe(id);
        let create_task = self.context.spawn(async move {
            let accept_span = AcceptSpan::start(&mut job);
            let create_result = repository.create_job(job, request, dedup_mode).await;
            accept_span.end(match &create_result {
                Ok(CreateOutcome::Job(record)) => Ok(&record.job),
                Ok(CreateOutcome::KeyConflict) => Err(Code::IdempotencyConflict),
                Err(_) => Err(Code::StorageUnavailable),
            });
            if let Ok(CreateOutcome::Job(record)) = &create_result
                && record.job.id == id
            {
                let Submission { model, class, client, .. } = &*record.job.submission;
                tracing::info!(job = %id, model, class = %class, client, "job accepted");
            }
            drop((memory_permit, history_permit, storage_permit));
            create_result
        });
        match create_task.await.ok().flatten().ok_or_else(ApiError::for_shutdown)?? {
            CreateOutcome::Job(record) if record.job.id == id => {
                Ok(self.repository.create_watcher(*record, subscription))
            }
            CreateOutcome::Job(existing_record) => {
                let existing_id = existing_record.job.id;
                // Releases the record's memory permit before `watch_job` acquires another.
                drop(existing_record);
                self.repository.watch_job(existing_id).await?.ok_or_else(ApiError::for_missing_job)
            }
            CreateOutcome::KeyConflict => Err(ApiError::new(
                Code::IdempotencyConflict,
                "this Idempotency-Key was used for a different request: use a unique key per request",
            )),
        }
    }
}

fn parse_class(headers: &HeaderMap) -> Result<PriorityClass, ApiError> {
    match get_header(headers, "outlast-class").map(str::to_ascii_lowercase).as_deref() {
        None | Some("interactive") => Ok(PriorityClass::Interactive),
        Some("bulk") => Ok(PriorityClass::Bulk),
        Some(_) => Err(ApiError::for_invalid_request("Outlast-Class must be interactive or bulk")),
    }
}

fn parse_deadline(headers: &HeaderMap) -> Result<Option<Duration>, ApiError> {
    let Some(text) = get_header(headers, "outlast-deadline") else { return Ok(None) };
    match parse_duration(text) {
        Ok(duration) if !duration.is_zero() && duration <= MAX_DEADLINE => Ok(Some(duration)),
        _ => Err(ApiError::for_invalid_request(format!(
            "Outlast-Deadline must be seconds from now, above 0 and at most {}",
            MAX_DEADLINE.as_secs()
        ))),
    }
}

/// Accepts non-ASCII keys, since ignoring such a key would bill duplicate requests. Strips the quotes that
/// the standard specifies.
fn parse_idempotency_key(headers: &HeaderMap) -> Result<Option<String>, ApiError> {
    match headers.get("idempotency-key").map(|value| value.as_bytes().trim_ascii()) {
        None | Some(b"" | b"\"\"") => Ok(None),
        Some([b'"', key @ .., b'"'] | key) if key.len() <= MAX_IDEMPOTENCY_KEY_BYTES => {
            Ok(Some(key.escape_ascii().to_string()))
        }
        Some(_) => Err(ApiError::for_invalid_request(format!(
            "Idempotency-Key exceeds {MAX_IDEMPOTENCY_KEY_BYTES} bytes"
        ))),
    }
}

fn parse_stale_if_error(headers: &HeaderMap) -> Option<Duration> {
    match find_directive(headers, "cache-control", "stale-if-error")? {
        "" => Some(Duration::MAX),
        seconds => parse_duration(seconds).ok(),
    }
}

/// The value of the directive `name` in the list header `header_name`, or `""` if it has no value.
pub(super) fn find_directive<'a>(headers: &'a HeaderMap, header_name: &str, name: &str) -> Option<&'a str> {
    let header_values = headers.get_all(header_name).iter().filter_map(|value| value.to_str().ok());
    header_values.flat_map(|header_value| header_value.split([',', ';'])).find_map(|directive| {
        let (key, value) = directive.split_once('=').unwrap_or((directive, ""));
        key.trim().eq_ignore_ascii_case(name).then(|| value.trim().trim_matches('"'))
    })
}
