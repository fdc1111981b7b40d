//! Simulated Responses clients. Each has one multi-turn conversation, and every request has a unique prompt.

use std::collections::BTreeSet;

use http_body_util::BodyExt;
use outlast::upstream::simulator::{Marker, generate_text};

use crate::clients::{PendingResponse, send_with_headers, start_request};
use crate::runner::Simulation;
use crate::scenario::{FAULT_PHASE_DURATION, RESPONSE_LENGTH};
use crate::support::prelude::*;

const RESPONSES_PATH: &str = "/api/openai/v1/responses";
const HEADERS: Headers<'static> = &[("api-key", CLIENT_KEY), ("x-ms-invocation-id", "1")];
const TAG_PREFIX: &str = "I am request ";
/// Longer than the two shortest values of `Scenario::function_timeout`.
const MAX_BACKGROUND_TIME: Duration = Duration::from_secs(150);

/// How a request supplies the earlier turns.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HistoryMode {
    PreviousResponseId,
    ItemReferences,
    /// `store: false`, with every item in `input`.
    Unstored,
}

/// One create request. It is sent once, so it creates at most one job.
#[derive(Debug)]
pub struct TurnRequest {
    /// The unique start of the prompt.
    pub tag: String,
    pub history_mode: HistoryMode,
    pub is_background: bool,
    pub is_streamed: bool,
    pub has_side_effects: bool,
    /// The messages that the model must receive, in the format of `list_messages`.
    pub expected_messages: Vec<String>,
    pub expected_text: String,
    pub job_id: Option<JobId>,
    pub is_canceled: bool,
    pub is_deleted: bool,
}

/// What a client has received in one stream and its resumptions.
#[derive(Debug, Default)]
struct StreamState {
    text: String,
    created_count: u32,
    sequence_number: Option<u64>,
    /// The simulator's item ids end with an id of their model call.
    call_ids: BTreeSet<String>,
}

/// Extracts the tag of the last prompt in a request body or a job record.
pub fn parse_tag(json: &[u8]) -> Option<String> {
    let offset = memchr::memmem::rfind(json, TAG_PREFIX.as_bytes())?;
    String::from_utf8(json[offset..].split_inclusive(|&byte| byte == b'.').next()?.to_vec()).ok()
}

/// Formats each message in `items` as `role: text`.
pub fn list_messages(items: &Value) -> Vec<String> {
    let format_message = |item: &Value| {
        let text = item["content"].as_str().or(item["content"][0]["text"].as_str())?;
        Some(format!("{}: {}", item["role"].as_str()?, text.trim_end()))
    };
    items.as_array().into_iter().flatten().filter_map(format_message).collect()
}

pub async fn run_conversation(simulation: Arc<Simulation>, index: usize) -> Vec<TurnRequest> {
    use HistoryMode::*;
    let simulation = &*simulation;
    sleep(simulation.sample_uniform(FAULT_PHASE_DURATION / 2)).await;
    let history_mode = simulation.choose(&[PreviousResponseId, PreviousResponseId, ItemReferences, Unstored]);
    let (mut requests, mut completed_indexes) = (Vec::<TurnRequest>::new(), Vec::new());
    let (mut items, mut messages, mut previous_id) = (Vec::new(), Vec::new(), Value::Null);
    for request_index in 0..simulation.choose(&[2, 3, 4]) {
        let tag = format!("{TAG_PREFIX}{index}-{request_index}.");
        let is_background = history_mode != Unstored && simulation.sample_bool(0.5);
        let has_side_effects = simulation.sample_bool(0.25);
        let think_time = if is_background && simulation.sample_bool(0.3) {
            simulation.sample_uniform(MAX_BACKGROUND_TIME)
        } else {
            let attempt_timeout = simulation.cluster.settings.timeouts.attempt;
            simulation.sample_uniform(attempt_timeout.min(Duration::from_secs(60)) / 3)
        };
        // A large request is stored in a separate blob.
        let padding = " ".repeat(if simulation.sample_bool(0.05) { 17_000 } else { 0 });
        let prompt = format!("{tag} {} [[hosted:2]]{padding}", Marker::FirstTokenDelay(think_time));
        let user_message = json!({"role": "user", "content": prompt});
        let mut request = TurnRequest {
            tag,
            history_mode,
            is_background,
            is_streamed: simulation.sample_bool(0.5),
            has_side_effects,
            expected_messages: [messages.clone(), list_messages(&json!([user_message]))].concat(),
            expected_text: generate_text(&prompt, RESPONSE_LENGTH),
            job_id: None,
            is_canceled: false,
            is_deleted: false,
        };
        let input = [items.clone(), vec![user_message]].concat();
        let mut body = json!({
            "model": MODEL, "input": input, "max_output_tokens": 100, "store": history_mode != Unstored,
            "stream": request.is_streamed, "background": is_background,
        });
        match history_mode {
            PreviousResponseId => body["previous_response_id"] = previous_id.clone(),
            Unstored => body["include"] = json!(["reasoning.encrypted_content"]),
            ItemReferences => {}
        }
        if has_side_effects {
            body["tools"] = json!([{
                "type": "mcp", "server_label": "orders", "server_url": "https://mcp.invalid",
                "require_approval": "never",
            }]);
        }

        let response = request.run_turn(simulation, &body).await;
        simulation.checker.log_event(format_args!("{} ended as job {:?}", request.tag, request.job_id));
        if let Some(response) = response.filter(|response| response["status"] == "completed") {
            let output_messages = list_messages(&response["output"]);
            let is_expected = output_messages == [format!("assistant: {}", request.expected_text.trim_end())];
            check!(simulation, is_expected, "{} received {response}", request.tag);
            if !messages.is_empty() {
                simulation.checker.count_event(&format!("conversation continued with {history_mode:?}"));
            }
            messages = [request.expected_messages.clone(), output_messages].concat();
            let output = response["output"].as_array().unwrap().iter();
            let build_reference = |item: &Value| json!({"type": "item_reference", "id": item["id"]});
            match history_mode {
                PreviousResponseId => previous_id = response["id"].clone(),
                ItemReferences => items = input.into_iter().chain(output.map(build_reference)).collect(),
                Unstored => items = input.into_iter().chain(output.cloned()).collect(),
            }
            completed_indexes.push(request_index);
        }
        requests.push(request);
        sleep(simulation.sample_log_uniform(Duration::from_secs(10))).await;
    }
    // With item references, each later request has its own copy of a turn, so only the last is deleted.
    completed_indexes.retain(|&index| history_mode == PreviousResponseId || index + 1 == requests.len());
    if history_mode != Unstored && !completed_indexes.is_empty() && simulation.sample_bool(0.6) {
        requests[simulation.choose(&completed_indexes)].delete_response(simulation).await;
    }
    requests
}

impl TurnRequest {
    /// Returns the terminal response object, if the client receives one.
    async fn run_turn(&mut self, simulation: &Simulation, body: &Value) -> Option<Value> {
        let request = build_request("POST", RESPONSES_PATH, HEADERS, body.to_string());
        let mut pending_response = start_request(simulation, request).await?;
        while pending_response.1.status() == 303 {
            let request =
                build_request("GET", pending_response.1.headers()["location"].to_str().unwrap(), HEADERS, ());
            pending_response = start_request(simulation, request).await?;
        }
        let headers = pending_response.1.headers();
        self.job_id = headers.get("x-request-id").map(|id| id.to_str().unwrap().parse().unwrap());
        if pending_response.1.status() != 200 {
            let response = TestResponse::read(pending_response.1).await;
            let record = self.job_id.and_then(|id| simulation.checker.get_terminal_record(id));
            let is_expected = response.status == 503 || record.is_some_and(|job| job.error.is_some());
            check!(simulation, is_expected, "{} returned {response:?}", self.tag);
            return None;
        }
        if self.is_streamed {
            let response = self.read_resumable_stream(simulation, pending_response).await;
            if response.is_some() || self.history_mode == HistoryMode::Unstored {
                return response;
            }
        } else if !self.is_background {
            return Some(TestResponse::read(pending_response.1).await.parse_json());
        } else if simulation.sample_bool(0.4) {
            sleep(simulation.sample_uniform(Duration::from_secs(20))).await;
            if simulation.sample_bool(0.5) {
                self.delete_response(simulation).await;
                return None;
            }
            self.is_canceled = true;
            let response = self.send_request(simulation, "POST", "/cancel").await.parse_json();
            check!(simulation, has_ended(&response), "cancel of {} returned {response}", self.tag);
            return Some(response);
        }
        self.poll_response(simulation).await
    }

    fn build_url(&self, suffix: &str) -> String {
        format!("{RESPONSES_PATH}/{}{suffix}", self.job_id.unwrap().to_response_id())
    }

    async fn send_request(&self, simulation: &Simulation, method: &str, suffix: &str) -> TestResponse {
        send_with_headers(simulation, method, &self.build_url(suffix), HEADERS).await
    }

    async fn poll_response(&self, simulation: &Simulation) -> Option<Value> {
        loop {
            let response = self.send_request(simulation, "GET", "").await;
            if response.status != 200 {
                simulation.record_violation(format!("polling {} returned {response:?}", self.tag));
                return None;
            } else if has_ended(&response.parse_json()) {
                return Some(response.parse_json());
            }
            sleep(Duration::from_secs(10)).await;
        }
    }

    async fn delete_response(&mut self, simulation: &Simulation) {
        let delete_status = self.send_request(simulation, "DELETE", "").await.status;
        let status_after_delete = self.send_request(simulation, "GET", "").await.status;
        let is_deleted = matches!((delete_status, status_after_delete), (200 | 404, 404));
        check!(simulation, is_deleted, "DELETE, GET returned {delete_status}, {status_after_delete}");
        simulation.checker.count_event("response deleted");
        (self.is_canceled, self.is_deleted) = (true, true);
    }

    /// Returns the response object of `response.completed`. Only a background stream is resumed.
    async fn read_resumable_stream(
        &self,
        simulation: &Simulation,
        mut pending_response: PendingResponse,
    ) -> Option<Value> {
        let mut state = StreamState::default();
        let mut last_event = loop {
            if let Some(last_event) = self.read_stream(simulation, pending_response, &mut state).await {
                break last_event;
            }
            let sequence_number = state.sequence_number.filter(|_| self.is_background)?;
            sleep(simulation.sample_log_uniform(Duration::from_secs(30))).await;
            let url = self.build_url(&format!("?stream=true&starting_after={sequence_number}"));
            let resumed_response = start_request(simulation, build_request("GET", &url, HEADERS, ())).await;
            pending_response = resumed_response.filter(|(_, response, _)| response.status() == 200)?;
            simulation.checker.count_event("response stream resumed");
        };
        if last_event["type"] == "response.failed"
            || (self.is_background && last_event["code"] == "stream_interrupted")
        {
            simulation.checker.count_event("response stream failed");
            return None;
        }
        let is_complete = last_event["type"] == "response.completed"
            && state.text == self.expected_text
            && state.created_count == 1;
        check!(simulation, is_complete, "the stream of {} ended with {last_event}: {state:?}", self.tag);
        simulation.checker.count_event("response stream completed");
        Some(last_event["response"].take())
    }

    /// Returns the last event, or `None` if the connection is lost or times out before a terminal event.
    async fn read_stream(
        &self,
        simulation: &Simulation,
        (instance, response, started_at): PendingResponse,
        state: &mut StreamState,
    ) -> Option<Value> {
        let (mut body, mut last_event) = (response.into_body(), Value::Null);
        while let Some(Ok(frame)) = instance.run_until_killed(body.frame()).await? {
            let event = Event::from_frame(frame).parse_data();
            let Some(event_type) = event["type"].as_str() else { continue };
            let sequence_number = event["sequence_number"].as_u64();
            // Heartbeats and interruptions are not in the stream log, so they repeat the last number.
            let is_interruption = [&event["error"], &event["response"]["error"]]
                .iter()
                .any(|error| error["code"] == "stream_interrupted");
            let is_ordered = sequence_number > state.sequence_number
                || ((event_type == "response.in_progress" || is_interruption)
                    && sequence_number == state.sequence_number);
            state.sequence_number = sequence_number;
            state.created_count += u32::from(event_type == "response.created");
            if event_type == "response.output_text.delta" {
                state.text += event["delta"].as_str().unwrap();
            }
            let item_ids = [&event["item_id"], &event["item"]["id"], &event["response"]["output"][0]["id"]];
            let call_ids = item_ids.into_iter().filter_map(|id| Some(id.as_str()?.split_once('_')?.1));
            state.call_ids.extend(call_ids.map(str::to_owned));
            let is_single_attempt = state.created_count <= 1
                && state.call_ids.len() <= 1
                && self.expected_text.starts_with(&state.text);
            check!(simulation, is_ordered && is_single_attempt, "{} received {event}: {state:?}", self.tag);
            let is_terminal = event_type == "error" || has_ended(&event["response"]);
            if self.is_background && !is_terminal && simulation.should_inject_fault(0.03) {
                return None;
            }
            last_event = event;
        }
        simulation.check_function_timeout(started_at, &self.tag);
        let has_timed_out =
            last_event["message"].as_str().is_some_and(|message| message.contains("time limit"));
        (!(self.is_background && has_timed_out)).then_some(last_event)
    }
}

fn has_ended(response: &Value) -> bool {
    matches!(response["status"].as_str(), Some("completed" | "incomplete" | "failed" | "cancelled"))
}
