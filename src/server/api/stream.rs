//! `GET /status/{id}/stream`: server-sent events that a browser's `EventSource` resumes automatically.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use axum::extract::{FromRequestParts, State};
use axum::http::StatusCode;
use axum::http::request::Parts;
use axum::response::sse::{Event, KeepAlive};
use axum::response::{IntoResponse, Response, Sse};
use futures::{Stream, StreamExt};

use super::openapi::{ErrorResponse, JobPath, TokenQuery};
use super::request_url::get_header;
use super::status::AuthorizedJob;
use super::{Api, ApiError};
use crate::job::Code;
use crate::storage::{Cursor, StreamEvent, StreamReader};

/// The name and id of the final event. A client that reconnects with this id gets a 204.
const DONE_EVENT: &str = "done";
const MAX_KEEP_ALIVE_INTERVAL: Duration = Duration::from_secs(15);
const RECONNECT_DELAY: Duration = Duration::from_millis(100);
const BUSY_RECONNECT_DELAY: Duration = Duration::from_secs(3);
/// Long enough to read the chunks that are already stored.
const SHORT_READ_TIMEOUT: Duration = Duration::from_millis(300);

/// Stream a job's chunks
#[utoipa::path(
    get,
    path = "/status/{id}/stream",
    tag = "jobs",
    params(JobPath, TokenQuery, ("last-event-id" = Option<String>, Header, nullable = false, description = "The id of the last event received")),
    responses(
        (status = 200, description = "Chunks; `restart` invalidates earlier chunks; `done` contains the job",
            body = String, content_type = "text/event-stream"),
        (status = 204, description = "The client has already received `done`"),
        (status = "4XX", response = ErrorResponse),
    )
)]
pub(super) async fn stream_job(
    State(api): State<Arc<Api>>,
    mut request_parts: Parts,
) -> Result<Response, ApiError> {
    let (response_deadline, invocation_deadline) =
        (api.get_response_deadline(), api.context.now() + api.settings.timeouts.invocation);
    let mut watcher = match AuthorizedJob::from_request_parts(&mut request_parts, &api).await {
        Ok(AuthorizedJob(watcher)) => watcher,
        // An `EventSource` does not reconnect after a status other than 200.
        Err(rejection) if matches!(rejection.error.code, Code::StorageUnavailable | Code::Overloaded) => {
            let retry_event = Event::default().comment(&rejection.error.message).retry(BUSY_RECONNECT_DELAY);
            return Ok(api.build_sse_response(futures::stream::iter([retry_event])));
        }
        Err(rejection) => return Err(rejection),
    };
    let headers = request_parts.headers;
    let cursor = match get_header(&headers, "last-event-id") {
        None => Cursor::default(),
        Some(DONE_EVENT) => return Ok(StatusCode::NO_CONTENT.into_response()),
        Some(id) => {
            id.parse().map_err(|()| ApiError::for_invalid_request("Last-Event-ID is not a valid event id"))?
        }
    };
    let slot = api.try_acquire_waiting_slot(watcher.get_job());
    let (base_url, is_buffered) = (api.get_base_url(&headers), api.is_response_buffered(&headers));
    let mut read_deadline =
        if slot.is_some() { response_deadline } else { api.context.now() + SHORT_READ_TIMEOUT };
    let stream_deadline = response_deadline + SHORT_READ_TIMEOUT;
    watcher.recover_job().await;
    let (mut reader, context) = (StreamReader::new(watcher, cursor), api.context.clone());

    let events = async_stream::stream! {
        yield Event::default().retry(if slot.is_some() { RECONNECT_DELAY } else { BUSY_RECONNECT_DELAY });
        'reading: while let Some(Some(event)) = context.run_with_deadline(invocation_deadline, reader.read_event_until(read_deadline)).await {
            match event {
                StreamEvent::Chunks(chunks) => {
                    for (cursor, chunk) in chunks {
                        yield Event::default().id(cursor.to_string()).data(chunk);
                        // A slow reader may lag far behind, even if the job has completed.
                        if context.now() >= stream_deadline {
                            break 'reading;
                        }
                    }
                }
                StreamEvent::Restart => yield Event::default().event("restart").id(Cursor::default().to_string()).data("{}"),
                // The client reconnects and gets a 404.
                StreamEvent::End if reader.watcher.get_job().erased => break,
                StreamEvent::End => {
                    let job_json = serde_json::to_string(&reader.watcher.get_job().to_view(&base_url)).unwrap_or_default();
                    yield Event::default().event(DONE_EVENT).id(DONE_EVENT).data(job_json);
                    break;
                }
            }
            if is_buffered {
                read_deadline = read_deadline.min(context.now() + SHORT_READ_TIMEOUT);
            }
        }
        drop(slot);
    };
    Ok(api.build_sse_response(events))
}

impl Api {
    pub(super) fn build_sse_response(&self, events: impl Stream<Item = Event> + Send + 'static) -> Response {
        let keep_alive =
            KeepAlive::new().interval(MAX_KEEP_ALIVE_INTERVAL.min(self.settings.timeouts.http_wait / 3));
        Sse::new(events.map(Ok::<_, Infallible>)).keep_alive(keep_alive).into_response()
    }
}
