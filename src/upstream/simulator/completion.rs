//! A successful chat completion in Azure's format, streamed or not.
//!
//! The JSON is built with `format!` for speed: a long simulation writes millions of chunks.

use std::time::Duration;

use serde_json::Value;

use super::mock_response::{BodyEnd, MockResponse};
use super::profile::{FirstToken, Profile, to_clamped_duration};
use super::request::ReceivedRequest;
use super::response_spec::ResponseSpec;

/// At this rate, an output token limit of 16,384 allows almost 7 minutes of reasoning.
const REASONING_TOKENS_PER_SECOND: f64 = 40.0;
const CREATED_TIMESTAMP: u64 = 1_798_761_600;
const SAFE_FILTER_RESULTS: &str =
    r#"{"hate":{"filtered":false,"severity":"safe"},"violence":{"filtered":false,"severity":"safe"}}"#;

pub(super) struct Completion<'a> {
    pub request: &'a ReceivedRequest,
    /// The JSON members `id`, `created`, `model` and `system_fingerprint`, without braces.
    id_fields: String,
    pub text: String,
    pub text_tokens: u32,
    pub reasoning_tokens: u32,
    pub cached_tokens: u64,
    pub finish_reason: &'static str,
    delays_headers: bool,
    pub first_token_delay: Duration,
    seconds_per_token: f64,
    pub tokens_per_chunk: usize,
}

impl<'a> Completion<'a> {
    pub fn new(
        request: &'a ReceivedRequest,
        profile: &Profile,
        request_id: &str,
        slowdown: f64,
        cached_tokens: u64,
    ) -> Completion<'a> {
        let spec = ResponseSpec::from_prompt(&request.prompt);
        let output_limit = request.output_limit.unwrap_or(u32::MAX);
        let is_reasoning = matches!(profile.first_token, FirstToken::Reasoning { .. });
        let mut first_token_seconds = spec.get_first_token_seconds(profile.first_token);
        let mut reasoning_tokens = 0;
        if is_reasoning {
            reasoning_tokens =
                ((first_token_seconds * REASONING_TOKENS_PER_SECOND).ceil() as u32).min(output_limit);
            first_token_seconds =
                first_token_seconds.min(f64::from(output_limit) / REASONING_TOKENS_PER_SECOND);
        }
        let unlimited_tokens = spec.get_token_count(profile.length);
        let text_tokens = unlimited_tokens.min(output_limit - reasoning_tokens);
        let model = Value::from(profile.model.as_str());
        Completion {
            request,
            id_fields: format!(
                r#""id":"chatcmpl-{request_id}","created":{CREATED_TIMESTAMP},"model":{model},"system_fingerprint":"fp_simulated""#
            ),
            text: spec.build_text(text_tokens),
            text_tokens,
            reasoning_tokens,
            cached_tokens,
            finish_reason: if text_tokens < unlimited_tokens { "length" } else { "stop" },
            delays_headers: is_reasoning,
            first_token_delay: to_clamped_duration(first_token_seconds * slowdown),
            seconds_per_token: profile.tokens_per_second.map_or(0.0, |rate| slowdown / rate),
            tokens_per_chunk: profile.tokens_per_chunk.max(1),
        }
    }

    pub fn count_total_tokens(&self) -> u64 {
        self.request.prompt_tokens + self.count_completion_tokens()
    }

    /// If `is_truncated`, the response stops halfway through its text.
    pub fn build_response(&self, is_truncated: bool) -> MockResponse {
        if self.request.stream {
            self.build_streamed_response(is_truncated)
        } else {
            self.build_json_response(is_truncated)
        }
    }

    fn build_streamed_response(&self, is_truncated: bool) -> MockResponse {
        let (before_headers, after_headers) = if self.delays_headers {
            (self.first_token_delay, Duration::ZERO)
        } else {
            (Duration::ZERO, self.first_token_delay)
        };
        let first_event = format!(
            r#"{{"choices":[],"created":0,"id":"","model":"","object":"",{}}}"#,
            format_prompt_filter()
        );
        let role_events =
            self.format_chunks(r#"{"content":"","refusal":null,"role":"assistant"}"#, "null", "{}");
        let mut response = MockResponse::new_stream()
            .with_delay(before_headers)
            .with_event(Duration::ZERO, first_event)
            .with_chunk(after_headers, role_events);

        // Each chunk is sent when its first token is due; the finish event follows the last token's interval.
        let words: Vec<&str> = self.text.split_inclusive(' ').collect();
        let sent_words = if is_truncated { &words[..words.len() / 2] } else { &words };
        let mut delay = Duration::ZERO;
        for group in sent_words.chunks(self.tokens_per_chunk) {
            let delta = format!(r#"{{"content":"{}"}}"#, group.concat());
            response = response.with_chunk(delay, self.format_chunks(&delta, "null", SAFE_FILTER_RESULTS));
            delay = self.get_generation_time(group.len() as f64);
        }
        if is_truncated {
            return response.with_body_end(BodyEnd::Truncated);
        }
        let mut final_events = self.format_chunks("{}", &format!(r#""{}""#, self.finish_reason), "{}");
        if self.request.include_usage {
            final_events += &self.format_event("", &format!(r#","usage":{}"#, self.format_usage()));
        }
        response.with_chunk(delay, final_events + "data: [DONE]\n\n")
    }

    /// Formats one SSE event per choice.
    fn format_chunks(&self, delta: &str, finish_reason: &str, filter_results: &str) -> String {
        let usage = if self.request.include_usage { r#","usage":null"# } else { "" };
        let format_choice_event = |index| {
            let choice = format!(
                r#"{{"content_filter_results":{filter_results},"delta":{delta},"finish_reason":{finish_reason},"index":{index},"logprobs":null}}"#
            );
            self.format_event(&choice, usage)
        };
        (0..self.request.choice_count).map(format_choice_event).collect()
    }

    fn format_event(&self, choice: &str, usage: &str) -> String {
        format!(
            "data: {{\"choices\":[{choice}],{},\"object\":\"chat.completion.chunk\"{usage}}}\n\n",
            self.id_fields
        )
    }

    fn build_json_response(&self, is_truncated: bool) -> MockResponse {
        let Completion { id_fields, text, finish_reason, .. } = self;
        let message = format!(r#"{{"content":"{text}","refusal":null,"role":"assistant"}}"#);
        let format_choice = |index| {
            format!(
                r#"{{"content_filter_results":{SAFE_FILTER_RESULTS},"finish_reason":"{finish_reason}","index":{index},"logprobs":null,"message":{message}}}"#
            )
        };
        let choices = (0..self.request.choice_count).map(format_choice).collect::<Vec<_>>().join(",");
        let (filter_results, usage) = (format_prompt_filter(), self.format_usage());
        let mut body = format!(
            r#"{{"choices":[{choices}],{id_fields},"object":"chat.completion",{filter_results},"usage":{usage}}}"#
        )
        .into_bytes();
        let (divisor, body_end) = if is_truncated { (2, BodyEnd::Reset) } else { (1, BodyEnd::Complete) };
        body.truncate(body.len() / divisor);
        let generation_time = self.get_generation_time(f64::from(self.text_tokens) / divisor as f64);
        MockResponse::from_status(200)
            .with_header("content-type", "application/json")
            .with_delay(self.first_token_delay + generation_time)
            .with_chunk(Duration::ZERO, body)
            .with_body_end(body_end)
    }

    pub fn get_generation_time(&self, tokens: f64) -> Duration {
        to_clamped_duration(tokens * self.seconds_per_token)
    }

    fn count_completion_tokens(&self) -> u64 {
        u64::from(self.text_tokens + self.reasoning_tokens) * u64::from(self.request.choice_count)
    }

    fn format_usage(&self) -> String {
        format!(
            r#"{{"completion_tokens":{},"completion_tokens_details":{{"reasoning_tokens":{}}},"prompt_tokens":{},"prompt_tokens_details":{{"cached_tokens":{}}},"total_tokens":{}}}"#,
            self.count_completion_tokens(),
            u64::from(self.reasoning_tokens) * u64::from(self.request.choice_count),
            self.request.prompt_tokens,
            self.cached_tokens,
            self.count_total_tokens(),
        )
    }
}

fn format_prompt_filter() -> String {
    format!(
        r#""prompt_filter_results":[{{"prompt_index":0,"content_filter_results":{SAFE_FILTER_RESULTS}}}]"#
    )
}
