//! Sends a Standard Webhooks event, at least once, when a job reaches a terminal state.

use std::sync::Arc;
use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use bytes::Bytes;
use hmac::{Hmac, KeyInit, Mac};
use http::header::CONTENT_TYPE;
use http::{Method, StatusCode};
use secrecy::ExposeSecret;
use serde::Serialize;
use serde_json::json;
use sha2::Sha256;
use tokio::sync::Semaphore;

use super::job_handle::JobHandle;
use crate::config::{Settings, Webhook};
use crate::job::{Job, JobView, Status, WebhookState};
use crate::runtime::{Backoff, RuntimeContext, Time, Transport};
use crate::storage::{StoreError, encode_json};

const WEBHOOK_TIMEOUT: Duration = Duration::from_secs(15);
/// A message that arrives more than this long before the job is due is a duplicate.
const MAX_CLOCK_SKEW: Duration = Duration::from_secs(5);
const MAX_CONCURRENT_WEBHOOKS: usize = 64;
/// The bounds of the delay of a delivery that found no free slot.
const MIN_DEFERRAL_DELAY: Duration = Duration::from_secs(1);
const MAX_DEFERRAL_DELAY: Duration = Duration::from_mins(10);
/// A larger result is not kept in memory while the receiver responds.
const MAX_RETAINED_RESULT_BYTES: usize = 256 << 10;

#[derive(Serialize)]
struct WebhookEvent<'a> {
    r#type: &'static str,
    timestamp: String,
    data: JobView<'a>,
}

pub(super) struct WebhookSender {
    settings: Arc<Settings>,
    context: RuntimeContext,
    transport: Arc<dyn Transport>,
    slots: Semaphore,
}

impl WebhookSender {
    pub fn new(
        settings: Arc<Settings>,
        context: RuntimeContext,
        transport: Arc<dyn Transport>,
    ) -> WebhookSender {
        // A delivery occupies a job slot, so an unresponsive receiver may block only a quarter of the slots.
        let slots =
            Semaphore::new((settings.limits.max_concurrent_jobs / 4).clamp(1, MAX_CONCURRENT_WEBHOOKS));
        WebhookSender { settings, context, transport, slots }
    }

    pub async fn send_webhook(&self, handle: &mut JobHandle<'_>) -> Result<(), StoreError> {
        let WebhookSender { settings, context, transport, slots } = self;
        let (job, now) = (handle.get_job(), context.now());
        let Some(webhook_state) = job.webhook else { return Ok(()) };
        if now >= handle.budget.start_deadline || now + MAX_CLOCK_SKEW < job.due {
            return handle.requeue_job(job.due).await;
        }
        let Ok(slot) = slots.try_acquire() else {
            // A delay that grows with the job's age keeps a long backlog from cycling through the queue.
            let delay = (now.duration_since(job.ended.unwrap_or(now)) / 2)
                .clamp(MIN_DEFERRAL_DELAY, MAX_DEFERRAL_DELAY);
            return defer_webhook(handle, webhook_state, now + delay + context.sample_jitter(delay)).await;
        };
        let should_evict_result =
            job.result.as_ref().is_some_and(|json| json.get().len() > MAX_RETAINED_RESULT_BYTES);
        let body = build_event(job, job.ended.unwrap_or(now));
        if should_evict_result {
            handle.record.evict_result();
        }
        let job = handle.get_job();
        let result = match &settings.webhook {
            Some(webhook) => {
                let send_future =
                    async { transport.send(build_signed_request(webhook, job, body, now)?).await };
                let response = context
                    .run_with_deadline(now + WEBHOOK_TIMEOUT.min(settings.timeouts.attempt), send_future)
                    .await;
                response.unwrap_or_else(|| Err("request timed out".into())).map(|response| response.status())
            }
            // The webhook was removed from the settings.
            None if settings.validation_errors.is_empty() => Ok(StatusCode::GONE),
            None => Err("the app's settings are invalid".into()),
        };
        let status = result.as_ref().ok();
        let is_final = status.is_some_and(|status| status.is_success() || *status == StatusCode::GONE);
        let next_attempt_at =
            context.now() + Backoff::WEBHOOK.get_delay(webhook_state.failures + 1, &mut *context.lock_rng());
        let retry_at = (!is_final && next_attempt_at < job.get_expiry()).then_some(next_attempt_at);
        // The error is not logged: it contains the webhook's path, which may be a secret.
        tracing::info!(job = %job.id, http_status = status.map(StatusCode::as_u16), will_retry = retry_at.is_some(), "webhook sent");

        drop(slot);
        if should_evict_result {
            let id = job.id;
            let Some(record) = handle.retry_storage(|| handle.repository.read_job(id)).await? else {
                return Ok(());
            };
            handle.record = record;
        }
        let is_recorded = handle
            .update_job(|job, _| job.webhook == Some(webhook_state) && job.record_webhook_attempt(retry_at))
            .await?;
        match retry_at {
            Some(due_at) if is_recorded => handle.requeue_job(due_at).await,
            _ => Ok(()),
        }
    }
}

async fn defer_webhook(
    handle: &mut JobHandle<'_>,
    webhook_state: WebhookState,
    due_at: Time,
) -> Result<(), StoreError> {
    let set_due_time = |job: &mut Job, _| {
        job.due = due_at;
        job.webhook == Some(webhook_state)
    };
    if handle.update_job(set_due_time).await? { handle.requeue_job(due_at).await } else { Ok(()) }
}

/// OpenAI's format for a background response, as its SDKs expect.
fn build_event(job: &Job, ended_at: Time) -> Bytes {
    if job.submission.metadata.is_background {
        return encode_json(&json!({
            "id": format!("evt_{}", job.id),
            "object": "event",
            "type": format!("response.{}", job.get_response_status()),
            "created_at": ended_at.0 / 1000,
            "data": {"id": job.id.to_response_id()},
        }));
    }
    let mut data = job.to_view(job.submission.webhook_base_url.as_deref().unwrap_or_default());
    // Receivers limit the body size, so the result is available only at `result_url`.
    data.result = None;
    let r#type = match job.status {
        Status::Succeeded => "job.succeeded",
        Status::Canceled => "job.canceled",
        _ => "job.failed",
    };
    encode_json(&WebhookEvent { r#type, timestamp: ended_at.to_string(), data })
}

fn build_signed_request(
    webhook: &Webhook,
    job: &Job,
    body: Bytes,
    now: Time,
) -> Result<reqwest::Request, String> {
    let (id, timestamp) = (format!("msg_{}", job.id), now.0 / 1000);
    let mut mac =
        Hmac::<Sha256>::new_from_slice(webhook.secret.expose_secret()).map_err(|error| error.to_string())?;
    mac.update(format!("{id}.{timestamp}.").as_bytes());
    mac.update(&body);
    let request = http::Request::builder()
        .method(Method::POST)
        .uri(webhook.url.as_str())
        .header(CONTENT_TYPE, "application/json")
        .header("webhook-id", id)
        .header("webhook-timestamp", timestamp)
        .header("webhook-signature", format!("v1,{}", STANDARD.encode(mac.finalize().into_bytes())))
        .body(body)
        .map_err(|error| error.to_string())?;
    request.try_into().map_err(|error: reqwest::Error| error.to_string())
}
