//! Accumulates a stream's chunks into the completion that an unstreamed call would return.

use std::collections::BTreeMap;
use std::fmt;

use serde::de::{Deserialize, Deserializer, MapAccess, Visitor};
use serde_json::value::RawValue;

use super::merge::{MergeStats, Node, Object, ObjectKind};
use super::tool_calls::finish_function;
use crate::protocol::ChunkKind;
use crate::protocol::raw_json::{self, Fields, Key};

/// A stream chunk, parsed in one pass and borrowed from the event's text.
#[derive(Default)]
pub struct Chunk<'a> {
    /// The `choices` entry is a null placeholder, which preserves the field order.
    fields: Fields<'a>,
    choices: Option<Vec<Fields<'a>>>,
}

impl<'a> Chunk<'a> {
    pub fn parse(json: &'a str) -> Option<Chunk<'a>> {
        serde_json::from_str(json).ok()
    }

    pub fn has_choices(&self) -> bool {
        self.choices.is_some()
    }

    pub fn get_choices(&self) -> &[Fields<'a>] {
        self.choices.as_deref().unwrap_or_default()
    }

    /// The chunk's JSON with `choices` in place of its own array.
    pub fn replace_choices(&self, choices: &RawValue) -> serde_json::Result<String> {
        let mut fields = Fields(self.fields.0.clone());
        fields.set("choices", choices);
        serde_json::to_string(&fields)
    }

    pub fn is_error(&self) -> bool {
        let has_field = |name| self.fields.get(name).is_some_and(|value| !raw_json::is_blank(value));
        has_field("error")
            || (!self.has_choices() && ["message", "detail", "statusCode"].into_iter().any(has_field))
    }
}

impl<'de> Deserialize<'de> for Chunk<'de> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Chunk { fields: Fields(Vec::with_capacity(10)), choices: None })
    }
}

impl<'de> Visitor<'de> for Chunk<'de> {
    type Value = Chunk<'de>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a chat completion chunk")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some(Key(key)) = map.next_key()? {
            let value = if key == "choices" {
                self.choices = map.next_value()?;
                RawValue::NULL
            } else {
                map.next_value()?
            };
            self.fields.0.push((key, value));
        }
        Ok(self)
    }
}

pub fn get_choice_index(choice: &Fields<'_>) -> u64 {
    choice.read("index").unwrap_or(0)
}

pub struct ChatAccumulator {
    root: Object,
    choices: BTreeMap<u64, Choice>,
    expected_choice_count: usize,
    finished_choice_count: usize,
    usage_chunk_count: usize,
    max_token_count: u64,
    stats: MergeStats,
}

#[derive(Default)]
struct Choice {
    fields: Object,
    finish_reason_count: usize,
    /// A lower bound of the choice's output tokens.
    token_count: u64,
}

pub struct AssembledCompletion {
    pub json: String,
    /// Why `json` may differ from the unstreamed response.
    pub ambiguity: Option<&'static str>,
}

impl ChatAccumulator {
    pub fn new(choice_count: u32) -> ChatAccumulator {
        ChatAccumulator {
            root: Object::default(),
            choices: BTreeMap::new(),
            expected_choice_count: choice_count as usize,
            finished_choice_count: 0,
            usage_chunk_count: 0,
            max_token_count: 0,
            stats: MergeStats::default(),
        }
    }

    pub fn add_chunk(&mut self, chunk: &Chunk<'_>) -> ChunkKind {
        self.stats.output_bytes = 0;
        for (key, value) in chunk.fields.iter() {
            self.root.merge(ObjectKind::Root, key, value, &mut self.stats);
        }
        let (choices, has_usage) = (chunk.get_choices(), chunk.fields.get("usage").is_some());
        self.usage_chunk_count += usize::from(has_usage);
        for fields in choices {
            self.add_choice(fields);
        }
        match self.stats.output_bytes {
            0 if choices.is_empty() && has_usage => ChunkKind::Usage,
            0 => ChunkKind::Other,
            output_bytes => ChunkKind::Output(output_bytes),
        }
    }

    fn add_choice(&mut self, fields: &Fields<'_>) {
        let choice = self.choices.entry(get_choice_index(fields)).or_default();
        let previous_output_bytes = self.stats.output_bytes;
        self.stats.token_count = 0;
        for (key, value) in fields.iter() {
            let key = match key {
                "delta" => "message",
                // Some servers repeat the whole message so far beside each delta.
                "message"
                    if fields
                        .get("delta")
                        .is_some_and(|delta| choice.token_count > 0 || !raw_json::is_blank(delta)) =>
                {
                    continue;
                }
                "finish_reason" if !raw_json::is_blank(value) && value.get() != r#""error""# => {
                    self.finished_choice_count += usize::from(choice.finish_reason_count == 0);
                    choice.finish_reason_count += 1;
                    key
                }
                _ => key,
            };
            choice.fields.merge(ObjectKind::Choice, key, value, &mut self.stats);
        }
        choice.token_count +=
            self.stats.token_count.max(u64::from(self.stats.output_bytes > previous_output_bytes));
        self.max_token_count = self.max_token_count.max(choice.token_count);
    }

    /// Every requested choice, and any additional one that started, has a finish reason.
    pub fn is_complete(&self) -> bool {
        self.finished_choice_count >= self.expected_choice_count.max(self.choices.len())
    }

    /// At least one choice started, and each that started has a finish reason. Some servers ignore `n`.
    pub fn are_started_choices_finished(&self) -> bool {
        self.finished_choice_count >= self.choices.len().max(1)
    }

    pub fn has_failed_choice(&self) -> bool {
        self.choices.values().any(|choice| choice.fields.has_value("finish_reason", r#""error""#))
    }

    /// A lower bound of the output tokens of the choice at `index`.
    pub fn get_token_count(&self, index: u64) -> u64 {
        self.choices.get(&index).map_or(0, |choice| choice.token_count)
    }

    /// A lower bound of the output tokens of the longest choice.
    pub fn get_max_token_count(&self) -> u64 {
        self.max_token_count
    }

    /// The approximate memory use, in bytes.
    pub fn get_size_bytes(&self) -> usize {
        self.stats.size_bytes
    }

    /// The longest trailing whitespace, in bytes, that any output text has had.
    pub fn get_max_whitespace_run(&self) -> usize {
        self.stats.max_whitespace_run
    }

    pub fn has_restated_text(&self) -> bool {
        let mut messages = self.choices.values().filter_map(|choice| choice.fields.get_object("message"));
        messages.any(Object::has_restated_text)
    }

    pub fn finish(mut self) -> AssembledCompletion {
        let mut ambiguity = None;
        let has_missing_choices = self.choices.len() < self.expected_choice_count;
        let mut choices = Vec::with_capacity(self.choices.len());
        for (index, Choice { mut fields, finish_reason_count, .. }) in std::mem::take(&mut self.choices) {
            if finish_reason_count == 0 {
                ambiguity = Some("a choice has no finish_reason");
            } else if finish_reason_count > 1 && has_missing_choices {
                ambiguity = Some("several choices have the same index");
            }
            if !self.root.has_non_blank("usage")
                && fields.has_non_blank("usage")
                && let Some(usage) = fields.remove("usage")
            {
                self.root.set("usage", usage);
            }
            ambiguity = finish_choice(index, &mut fields).or(ambiguity);
            choices.push(Node::Object(fields));
        }
        self.root.set("choices", Node::Array(choices));
        self.root.set("object", Node::from_json(r#""chat.completion""#));
        if !self.root.has_non_blank("usage") {
            self.root.remove("usage");
        }
        if let Some(usage) = self.root.get_object_mut("usage").filter(|_| self.usage_chunk_count > 1) {
            correct_total_tokens(usage);
        }
        let mut json = String::with_capacity(self.stats.size_bytes);
        self.root.write(&mut json);
        AssembledCompletion { json, ambiguity }
    }
}

/// When prompt and completion tokens are reported in separate chunks, no chunk has their sum.
fn correct_total_tokens(usage: &mut Object) {
    let get_count = |key| usage.get_json(key).and_then(|count| count.parse().ok()).unwrap_or(0_u64);
    let token_sum = get_count("prompt_tokens").saturating_add(get_count("completion_tokens"));
    if usage.contains_key("total_tokens") && get_count("total_tokens") < token_sum {
        usage.set("total_tokens", Node::from_json(token_sum.to_string()));
    }
}

/// Converts a choice to its unstreamed form. Returns the reason if that form is ambiguous.
fn finish_choice(index: u64, choice: &mut Object) -> Option<&'static str> {
    choice.set("index", Node::from_json(index.to_string()));
    let mut message = choice.take_object("message");
    // An unstreamed response omits the output that the content filter blocked.
    let is_filtered = choice.has_value("finish_reason", r#""content_filter""#);
    if is_filtered {
        message.clear_except("role");
        if choice.has_non_blank("logprobs") {
            choice.set("logprobs", Node::from_json("null"));
        }
    }

    let is_truncated = choice.has_value("finish_reason", r#""length""#);
    let mut ambiguity = message.has_restated_text().then_some("a delta repeats the text before it");
    if let Some(node) = message.get_mut("tool_calls")
        && let Node::ToolCalls(calls) = node
    {
        let (calls, calls_ambiguity) = std::mem::take(calls).finish(is_truncated);
        ambiguity = calls_ambiguity.or(ambiguity);
        if calls.is_empty() {
            message.remove("tool_calls");
        } else {
            *node = Node::Array(calls);
        }
    }
    let function_call = message.get_object_mut("function_call");
    if let Some(function) =
        function_call.filter(|function| function.has_non_blank("name") || function.has_non_blank("arguments"))
    {
        ambiguity = finish_function(function, is_truncated).or(ambiguity);
    }
    if choice.has_value("finish_reason", r#""tool_calls""#)
        && !message.has_non_blank("tool_calls")
        && !message.has_non_blank("function_call")
    {
        ambiguity = Some("finish_reason is tool_calls, but no tool call was streamed");
    }

    if !message.has_non_blank("role") {
        message.set("role", Node::from_json(r#""assistant""#));
    }
    let has_other_output =
        ["tool_calls", "function_call", "refusal"].into_iter().any(|name| message.has_non_blank(name));
    if !message.contains_key("content")
        || ((has_other_output || is_filtered) && !message.has_non_blank("content"))
    {
        message.set("content", Node::from_json("null"));
    }
    choice.set("message", Node::Object(message));
    ambiguity
}
