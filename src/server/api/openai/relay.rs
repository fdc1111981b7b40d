//! Relays a job's chunks as an OpenAI stream, which cannot restart: it has one model call, or fails.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use axum::http::HeaderMap;
use axum::response::sse::Event;
use futures::Stream;
use serde_json::Value;

use super::client_lease::{ClientLeaseGuard, LEASE_GRACE_PERIOD};
use super::error::SdkError;
use crate::job::{Code, Job, Status};
use crate::protocol::DONE_EVENT;
use crate::runtime::Time;
use crate::server::api::{Api, ApiError};
use crate::storage::{Cursor, StreamEvent, StreamReader};

const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(15);

/// The stream format of one API.
pub(super) trait EventEncoder: Send {
    fn encode_start(&mut self, _job: &Job) -> Option<Event> {
        None
    }

    /// The error is the reason that the stream cannot continue.
    fn encode_chunk(&mut self, job: &Job, chunk: String) -> Result<Option<Event>, &'static str>;

    /// Whether the stream can continue although the next chunks start from the beginning.
    fn on_restart(&mut self, _job: &Job) -> bool {
        false
    }

    fn encode_heartbeat(&mut self) -> Option<Event> {
        None
    }

    fn encode_success(&mut self, job: &Job) -> Option<Event>;

    /// `body` is an error in OpenAI's format.
    fn encode_failure(&mut self, job: &Job, body: Value) -> Vec<Event>;
}

pub(super) struct CompletionEvents;

impl EventEncoder for CompletionEvents {
    fn encode_chunk(&mut self, _job: &Job, chunk: String) -> Result<Option<Event>, &'static str> {
        Ok(Some(Event::default().data(chunk)))
    }

    fn encode_success(&mut self, _job: &Job) -> Option<Event> {
        Some(Event::default().data(DONE_EVENT))
    }

    fn encode_failure(&mut self, _job: &Job, body: Value) -> Vec<Event> {
        vec![Event::default().data(body.to_string())]
    }
}

pub(super) struct Relay {
    pub api: Arc<Api>,
    pub reader: StreamReader,
    pub encoder: Box<dyn EventEncoder>,
    pub lease_guard: ClientLeaseGuard,
    /// When the client's request arrived.
    pub start_time: Time,
}

impl Relay {
    pub fn into_events(
        self,
        first_chunks: Vec<(Cursor, String)>,
        headers: &HeaderMap,
    ) -> impl Stream<Item = Event> + Send + use<> {
        let Relay { api, mut reader, mut encoder, mut lease_guard, start_time } = self;
        reader.reads_partial_stream = true;
        let (timeouts, base_url) = (&api.settings.timeouts, api.get_base_url(headers));
        // The client of a buffering host receives nothing until the stream ends.
        let is_withheld = api.is_response_buffered(headers) && !reader.watcher.get_job().status.is_terminal();
        // The time between the two deadlines is reserved for closing the stream, even if storage is slow.
        let stream_deadline = start_time
            + if is_withheld { timeouts.http_wait } else { timeouts.inline_wait + timeouts.attempt };
        let invocation_deadline = start_time + timeouts.invocation;
        async_stream::stream! {
            if let Some(event) = encoder.encode_start(reader.watcher.get_job()) {
                yield event;
            }
            let mut event = Some(StreamEvent::Chunks(first_chunks));
            // The cause of an interruption, and whether the same model call continues.
            let timeout_cause = Some(("the stream reached the platform's time limit", true));
            let interruption = 'relay: loop {
                match event {
                    Some(StreamEvent::Chunks(chunks)) => {
                        for (_, chunk) in chunks {
                            // A slow reader may lag far behind, even if the job has completed.
                            if api.context.now() >= stream_deadline {
                                break 'relay timeout_cause;
                            }
                            match encoder.encode_chunk(reader.watcher.get_job(), chunk) {
                                Ok(Some(event)) => yield event,
                                Ok(None) => {}
                                Err(cause) => break 'relay Some((cause, false)),
                            }
                        }
                    }
                    Some(StreamEvent::End) => break None,
                    Some(StreamEvent::Restart) if encoder.on_restart(reader.watcher.get_job()) => {}
                    Some(StreamEvent::Restart) => break Some(("the model call failed mid-stream and is being retried", false)),
                    None if api.context.get_shutdown().is_expired() => break Some(("the instance is shutting down", true)),
                    None if api.context.now() < stream_deadline && reader.watcher.get_job().status.is_terminal() => break Some(("the stream log could not be read", true)),
                    None => break timeout_cause,
                }
                let read_future = reader.read_event_until(stream_deadline);
                let mut read_future = pin!(api.context.run_with_deadline(stream_deadline, read_future));
                event = loop {
                    if let Ok(next_event) = tokio::time::timeout(HEARTBEAT_INTERVAL, &mut read_future).await {
                        break next_event.flatten();
                    }
                    if let Some(heartbeat) = encoder.encode_heartbeat() {
                        yield heartbeat;
                    }
                };
            };
            lease_guard.disarm();
            let record = &mut reader.watcher.record;
            let error = match interruption {
                None if record.job.status == Status::Succeeded && !record.job.erased => {
                    if let Some(event) = encoder.encode_success(&record.job) {
                        yield event;
                    }
                    return;
                }
                None => ApiError::from_job(&record.job),
                Some((cause, is_resumable)) => {
                    // The client receives `result_url`, so the job must continue without a client lease.
                    let (retry_deadline, remove_lease) = (api.context.now() + LEASE_GRACE_PERIOD, |job: &mut Job, _| job.acquire_client_lease(None));
                    let update_future = api.repository.update_job_until(retry_deadline, record, remove_lease);
                    api.context.run_with_deadline(invocation_deadline, update_future).await;
                    let remedy = match record.job.submission.metadata.is_background && is_resumable {
                        true => "resume the stream with `starting_after`, or get the response by its id",
                        false => "discard the partial output and get the full response from result_url",
                    };
                    ApiError::new(Code::StreamInterrupted, format!("{cause}: {remedy}"))
                }
            };
            let mut body = SdkError::from_job(&record.job, error).build_body();
            body["error"]["result_url"] = record.job.build_links(&base_url).result_url.into();
            for event in encoder.encode_failure(&record.job, body) {
                yield event;
            }
        }
    }
}
