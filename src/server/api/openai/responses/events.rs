//! Turns a job's stream log into one client stream of Responses events, with stable sequence numbers.

use axum::response::sse::Event;
use serde_json::value::{RawValue, to_raw_value};
use serde_json::{Value, json};

use crate::job::{Job, Outcome};
use crate::protocol::raw_json::Fields;
use crate::protocol::responses::continuation::SentEvents;
use crate::server::api::openai::relay::EventEncoder;

/// Each repeated model call numbers its events from another multiple of this, so that a client that resumes
/// the stream of an earlier call is detected.
const SEQUENCE_RANGE: u64 = 10_000_000;

pub struct ResponseEvents {
    /// Events up to this one are counted but not sent.
    starting_after: Option<u64>,
    next_number: u64,
    /// The job's run count at the first chunk.
    run_number: Option<u32>,
    /// Recorded only for a background response.
    sent_events: SentEvents,
    /// The chunks are a replay of the call whose first events are in `sent_events`.
    is_continuation: bool,
    /// The stream's latest response object.
    response: Option<Box<RawValue>>,
}

impl ResponseEvents {
    pub fn new(starting_after: Option<u64>) -> ResponseEvents {
        ResponseEvents {
            starting_after,
            next_number: 0,
            run_number: None,
            sent_events: SentEvents::default(),
            is_continuation: false,
            response: None,
        }
    }

    fn encode_fields<'a>(&mut self, event: Fields<'a>) -> Option<Event> {
        let number = self.next_number;
        self.next_number += 1;
        self.starting_after.is_none_or(|last| number > last).then(|| build_event(event, number)).flatten()
    }

    /// Repeats the last number, so that a client can resume from an event that is not in the stream log.
    fn encode_with_last_number(&self, event: &Value) -> Option<Event> {
        let number = self.next_number.saturating_sub(1).max(self.starting_after.unwrap_or(0));
        build_event(Fields::from_raw(&to_raw_value(event).ok()?), number)
    }

    fn encode_response(&mut self, name: &str, response: &RawValue) -> Option<Event> {
        let name = to_raw_value(name).ok()?;
        self.encode_fields(Fields(vec![("type".into(), &name), ("response".into(), response)]))
    }
}

fn build_event(event: Fields<'_>, number: u64) -> Option<Event> {
    let number = to_raw_value(&number).ok()?;
    let mut event: Fields<'_> = event;
    event.set("sequence_number", &number);
    let name = event.read::<String>("type").filter(|name| !name.contains(['\r', '\n']))?;
    // A stored response keeps the service's formatting, in which a line break is only whitespace.
    Some(Event::default().event(name).data(serde_json::to_string(&event).ok()?.replace(['\r', '\n'], "")))
}

fn build_error_event(error: &Value) -> Value {
    json!({"type": "error", "code": error["code"], "message": error["message"], "param": error["param"], "error": error})
}

/// How many earlier calls of `job` may have published events.
fn count_earlier_streams(job: &Job) -> u64 {
    let billed_count =
        job.attempts.iter().filter(|attempt| attempt.is_billable() && !attempt.hedge).count() as u64;
    let is_replayed = job.result.is_some() && job.streamed_bytes.is_none() && !job.has_partial_stream();
    // A replay has other events than the interrupted stream of the same call.
    let was_streamed = job
        .attempts
        .iter()
        .any(|attempt| attempt.outcome == Outcome::Succeeded && attempt.first_token.is_some());
    billed_count.saturating_sub(1) + u64::from(is_replayed && was_streamed && job.submission.metadata.stream)
}

impl EventEncoder for ResponseEvents {
    /// A background client needs the response's id before the model has produced anything.
    fn encode_start(&mut self, job: &Job) -> Option<Event> {
        let mut response = job.submission.metadata.is_background.then(|| job.build_response_placeholder())?;
        (response["status"], response["error"]) = ("queued".into(), Value::Null);
        let response = to_raw_value(&response).ok()?;
        self.response = Some(response.clone());
        self.encode_response("response.created", &response)
    }

    fn encode_chunk(&mut self, job: &Job, chunk: String) -> Result<Option<Event>, &'static str> {
        if self.run_number.is_none() {
            self.run_number = Some(job.runs);
            let first_number = count_earlier_streams(job) * SEQUENCE_RANGE;
            if self.starting_after.is_some_and(|last| self.next_number <= last && last < first_number) {
                return Err("`starting_after` belongs to a model call that failed mid-stream");
            }
            self.next_number += first_number;
        }
        let event: Fields<'_> = serde_json::from_str(&chunk).unwrap_or_default();
        let is_initial_event =
            matches!(event.read::<&str>("type"), Some("response.created" | "response.queued"));
        if is_initial_event && job.submission.metadata.is_background {
            return Ok(None);
        }
        if self.is_continuation {
            return Ok(self
                .sent_events
                .get_remainder(event)
                .and_then(|event| self.encode_fields(Fields::from_raw(&event))));
        }
        if job.submission.metadata.is_background {
            self.sent_events.record_event(&event);
        }
        if let Some(response) = event.get("response") {
            self.response = Some(response.to_owned());
        }
        Ok(self.encode_fields(event))
    }

    fn on_restart(&mut self, job: &Job) -> bool {
        self.is_continuation = job.has_partial_stream() && self.run_number == Some(job.runs);
        self.is_continuation
    }

    /// Codex's idle timer ignores comments.
    fn encode_heartbeat(&mut self) -> Option<Event> {
        self.encode_with_last_number(
            &json!({"type": "response.in_progress", "response": self.response.as_ref()?}),
        )
    }

    fn encode_success(&mut self, job: &Job) -> Option<Event> {
        // An empty stream would look like a complete one.
        if self.starting_after.is_some_and(|last| last > self.next_number) {
            let error = json!({"code": "invalid_request", "message": "`starting_after` is beyond the stream's last event", "param": "starting_after"});
            return self.encode_with_last_number(&build_error_event(&error));
        }
        self.encode_response(&format!("response.{}", job.get_response_status()), job.result.as_deref()?)
    }

    /// Clients differ in which form makes them raise, so the error is flat, nested, and in `response.failed`.
    fn encode_failure(&mut self, job: &Job, body: Value) -> Vec<Event> {
        let error = &body["error"];
        let event = build_error_event(error);
        let mut response = job.build_response_placeholder();
        (response["status"], response["error"]) =
            ("failed".into(), json!({"code": error["code"], "message": error["message"]}));
        let events = [event, json!({"type": "response.failed", "response": response})];
        if !job.status.is_terminal() || job.result.is_some() {
            // The job can still succeed, so a client of a background response must not see it as failed.
            let event_count = if job.submission.metadata.is_background { 1 } else { events.len() };
            return events[..event_count]
                .iter()
                .filter_map(|event| self.encode_with_last_number(event))
                .collect();
        }
        self.next_number =
            self.next_number.max(self.starting_after.take().map_or(0, |last| last.saturating_add(1)));
        events
            .iter()
            .filter_map(|event| self.encode_fields(Fields::from_raw(&to_raw_value(event).ok()?)))
            .collect()
    }
}
