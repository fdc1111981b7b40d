//! The rules for merging each field of a chunk into the accumulated completion.
//!
//! Values remain JSON text, which preserves number precision and rejoins a surrogate pair that was split
//! between chunks.

use std::collections::{BTreeMap, HashMap};

use indexmap::IndexMap;
use serde_json::Value;
use serde_json::value::RawValue;

use super::text::StreamedText;
use super::tool_calls::ToolCalls;
use crate::protocol::raw_json::{self, Fields};

/// Each nesting level is parsed again, so objects beyond this depth are replaced instead of merged.
const MAX_MERGE_DEPTH: usize = 8;
/// The approximate memory use of a field, excluding its text.
pub const FIELD_OVERHEAD_BYTES: usize = 128;

/// The content block types whose text is streamed in fragments.
const TEXT_BLOCK_TYPES: [&str; 4] = ["text", "thinking", "reasoning", "refusal"];

/// The kind of object that contains a field.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ObjectKind {
    Root,
    Choice,
    /// A delta, or an object nested in one. Its text is model output.
    Output,
    ToolCall,
    /// Streamed in fragments like output, but does not count as progress.
    Metadata,
    /// Content filter results, by category.
    FilterResults,
    /// Token counts, which servers report once, cumulatively or in parts.
    Usage,
    /// An unknown object outside any delta.
    Unknown,
}

#[derive(Clone, Copy)]
enum MergeRule {
    /// The field exists only in streams.
    Drop,
    /// Keeps the first non-blank value. Azure's initial chunk and filter chunks have blank values.
    KeepFirst,
    /// Keeps the last value, and merges objects by field.
    Update(ObjectKind),
    /// Concatenates strings and arrays, and merges objects by field.
    Append(ObjectKind),
    /// Like `Append`, but skips the complete value that some servers repeat in every chunk.
    AppendUnlessRepeated(ObjectKind),
    /// An array whose entries are merged by their `index`.
    ByIndex(ObjectKind),
    /// An array of tool call fragments.
    ToolCalls,
    /// A string, or an array of typed blocks in which a fragment continues the last block of its type.
    Blocks,
    /// Keeps the most severe filter result, so a later "safe" does not overwrite it.
    MaxSeverity,
    /// The largest number.
    Max,
    /// The most specific finish reason. The content filter can block a response after the model has stopped.
    FinishReason,
}

fn get_merge_rule(object_kind: ObjectKind, key: &str, value: &RawValue) -> MergeRule {
    use ObjectKind::*;
    match (object_kind, key) {
        (Root | Choice | Output, "obfuscation")
        | (Choice, "content_filter_offsets")
        | (ToolCall, "index") => MergeRule::Drop,
        (Root, "id" | "created" | "model" | "object" | "system_fingerprint") | (Choice, "index") => {
            MergeRule::KeepFirst
        }
        (Root | Choice, "usage") => MergeRule::Update(Usage),
        (Usage, _) if value.get().starts_with('{') => MergeRule::Update(Usage),
        (Usage, _) => MergeRule::Max,
        (Root, "prompt_filter_results" | "prompt_annotations") => MergeRule::AppendUnlessRepeated(Metadata),
        (Choice, "finish_reason") => MergeRule::FinishReason,
        (Choice, "message") => MergeRule::Append(Output),
        (Choice, "logprobs" | "token_ids") | (Output, "annotations" | "context") => {
            MergeRule::Append(Metadata)
        }
        (Choice, "content_filter_results" | "content_filter_result") => MergeRule::Update(FilterResults),
        (Root | Choice | Unknown, _) => MergeRule::Update(Unknown),
        (FilterResults, _) => MergeRule::MaxSeverity,
        (Output, "tool_calls") => MergeRule::ToolCalls,
        (Output, "content" | "thinking" | "thinking_blocks") => MergeRule::Blocks,
        (Output, "reasoning_details") => MergeRule::ByIndex(Output),
        (_, "role" | "id" | "type" | "format" | "channel") => MergeRule::KeepFirst,
        (Output | ToolCall, "name" | "signature" | "thought_signature") => {
            MergeRule::AppendUnlessRepeated(Output)
        }
        (Output | ToolCall, _) => MergeRule::Append(Output),
        (Metadata, _) => MergeRule::Append(Metadata),
    }
}

#[derive(Default)]
pub struct MergeStats {
    pub size_bytes: usize,
    pub output_bytes: usize,
    /// A lower bound of the output tokens: the maximum over the fields, which may contain the same text.
    pub token_count: u64,
    pub max_whitespace_run: usize,
    depth: usize,
}

#[derive(Default)]
pub struct Object {
    fields: IndexMap<String, Node>,
    /// The last update applied. Azure repeats its filter results in every chunk.
    last_update: String,
    /// Chunks repeat their field order, so this usually predicts the next field's index without a lookup.
    last_merged_index: usize,
}

pub enum Node {
    Json(String),
    Text(StreamedText),
    /// The JSON text between an array's brackets.
    Items(String),
    Object(Object),
    Array(Vec<Node>),
    Indexed(IndexedArray),
    ToolCalls(Box<ToolCalls>),
}

#[derive(Default)]
pub struct IndexedArray {
    /// Keyed by (reuse count, `index`), which is the order of the assembled array.
    entries: BTreeMap<(u64, u64), Object>,
    /// How many times a new entry has reused each `index`.
    reuse_counts: HashMap<u64, u64>,
}

impl Object {
    pub fn merge(&mut self, object_kind: ObjectKind, key: &str, value: &RawValue, stats: &mut MergeStats) {
        let rule = get_merge_rule(object_kind, key, value);
        if matches!(rule, MergeRule::Drop) {
            return;
        }
        let has_key_at = |index: &usize| {
            self.fields.get_index(*index).is_some_and(|(existing_key, _)| existing_key == key)
        };
        let predicted_index =
            [self.last_merged_index + 1, 0, self.last_merged_index].into_iter().find(has_key_at);
        self.last_merged_index =
            predicted_index.or_else(|| self.fields.get_index_of(key)).unwrap_or_else(|| {
                stats.size_bytes += FIELD_OVERHEAD_BYTES + key.len();
                self.fields.insert_full(key.to_owned(), Node::from_json("null")).0
            });
        let node = &mut self.fields[self.last_merged_index];
        if !raw_json::is_blank(value) {
            node.merge(rule, value, stats);
        } else if node.equals_json("null") && !raw_json::is_null(value) {
            node.replace(value, stats);
        }
    }

    pub fn merge_all(
        &mut self,
        object_kind: ObjectKind,
        object: &RawValue,
        stats: &mut MergeStats,
    ) -> serde_json::Result<()> {
        stats.depth += 1;
        let result =
            raw_json::for_each_field(object, |key, value| self.merge(object_kind, &key, value, stats));
        stats.depth -= 1;
        result
    }

    pub fn contains_key(&self, key: &str) -> bool {
        self.fields.contains_key(key)
    }

    pub fn has_non_blank(&self, key: &str) -> bool {
        self.fields.get(key).is_some_and(|node| !node.is_blank())
    }

    /// The field's JSON text, unless it is blank or was merged from fragments.
    pub fn get_json(&self, key: &str) -> Option<&str> {
        match self.fields.get(key)? {
            node @ Node::Json(json) if !node.is_blank() => Some(json),
            _ => None,
        }
    }

    pub fn has_value(&self, key: &str, json: &str) -> bool {
        self.get_json(key) == Some(json)
    }

    pub fn get_text(&self, key: &str) -> Option<&StreamedText> {
        if let Node::Text(text) = self.fields.get(key)? { Some(text) } else { None }
    }

    pub fn get_object(&self, key: &str) -> Option<&Object> {
        if let Node::Object(object) = self.fields.get(key)? { Some(object) } else { None }
    }

    pub fn get_object_mut(&mut self, key: &str) -> Option<&mut Object> {
        if let Node::Object(object) = self.fields.get_mut(key)? { Some(object) } else { None }
    }

    pub fn get_mut(&mut self, key: &str) -> Option<&mut Node> {
        self.fields.get_mut(key)
    }

    /// Removes every field that is not blank, except `retained_key`.
    pub fn clear_except(&mut self, retained_key: &str) {
        self.fields.retain(|key, node| key == retained_key || node.is_blank());
    }

    /// Whether any nested text, other than a tool call's, ends in a fragment that restated the earlier ones.
    pub fn has_restated_text(&self) -> bool {
        self.fields.iter().any(|(key, node)| key != "function_call" && node.has_restated_text())
    }

    pub fn set(&mut self, key: &str, node: Node) {
        self.fields.insert(key.to_owned(), node);
    }

    pub fn remove(&mut self, key: &str) -> Option<Node> {
        self.fields.shift_remove(key)
    }

    pub fn take_object(&mut self, key: &str) -> Object {
        match self.fields.get_mut(key) {
            Some(Node::Object(object)) => std::mem::take(object),
            _ => Object::default(),
        }
    }

    pub fn write(&self, json: &mut String) {
        write_list(json, ['{', '}'], &self.fields, |json, (key, node)| {
            json.push_str(&Value::from(key.as_str()).to_string());
            json.push(':');
            node.write(json);
        });
    }
}

impl Node {
    pub fn from_json(text: impl Into<String>) -> Node {
        Node::Json(text.into())
    }

    fn equals_json(&self, json: &str) -> bool {
        matches!(self, Node::Json(existing_json) if existing_json == json)
    }

    fn is_blank(&self) -> bool {
        matches!(self, Node::Json(existing_json) if matches!(existing_json.as_str(), "null" | r#""""# | "[]" | "{}" | "0"))
    }

    fn has_restated_text(&self) -> bool {
        match self {
            Node::Text(text) => text.is_restated(),
            Node::Object(object) => object.has_restated_text(),
            Node::Array(nodes) => nodes.iter().any(Node::has_restated_text),
            Node::Indexed(indexed_array) => indexed_array.entries.values().any(Object::has_restated_text),
            Node::Json(_) | Node::Items(_) | Node::ToolCalls(_) => false,
        }
    }

    fn replace(&mut self, value: &RawValue, stats: &mut MergeStats) {
        if !self.equals_json(value.get()) {
            let freed_bytes = if let Node::Json(existing_json) = self { existing_json.len() } else { 0 };
            stats.size_bytes = (stats.size_bytes + value.get().len()).saturating_sub(freed_bytes);
            *self = Node::from_json(value.get());
        }
    }

    /// `value` must not be blank.
    fn merge(&mut self, rule: MergeRule, value: &RawValue, stats: &mut MergeStats) {
        let json = value.get();
        let first_byte = if stats.depth < MAX_MERGE_DEPTH { json.as_bytes().first() } else { None };
        match (rule, first_byte) {
            (MergeRule::KeepFirst, _) if !self.is_blank() => {}
            (MergeRule::MaxSeverity, _) if matches!(self, Node::Json(existing_json) if rank_severity(existing_json) > rank_severity(json)) =>
                {}
            (MergeRule::Max, _) if matches!(self, Node::Json(existing_json) if parse_number(existing_json) > parse_number(json)) =>
                {}
            (MergeRule::FinishReason, _) if matches!(self, Node::Json(existing_json) if rank_finish_reason(existing_json) >= rank_finish_reason(json)) =>
                {}
            (MergeRule::Blocks, Some(b'[')) => self.add_blocks(value, stats),
            (MergeRule::Blocks, Some(b'"')) if matches!(self, Node::Array(_)) => {
                if let Ok(blocks) = RawValue::from_string(format!(r#"[{{"type":"text","text":{json}}}]"#)) {
                    self.add_blocks(&blocks, stats);
                }
            }
            (MergeRule::Blocks, _) => self.merge(MergeRule::Append(ObjectKind::Output), value, stats),
            (MergeRule::ToolCalls, Some(b'[')) => {
                if !matches!(self, Node::ToolCalls(_)) {
                    *self = Node::ToolCalls(Box::default());
                }
                if let Node::ToolCalls(calls) = self {
                    raw_json::for_each_item(value, |fragment| calls.merge(fragment, stats));
                }
            }
            (MergeRule::AppendUnlessRepeated(_), Some(b'"' | b'['))
                if self.get_contents() == Some(strip_delimiters(json)) => {}
            (MergeRule::Append(object_kind) | MergeRule::AppendUnlessRepeated(object_kind), Some(b'"')) => {
                self.add_text(object_kind, value, stats)
            }
            (MergeRule::Append(object_kind) | MergeRule::AppendUnlessRepeated(object_kind), Some(b'[')) => {
                stats.output_bytes += if object_kind == ObjectKind::Output { json.len() } else { 0 };
                self.add_items(strip_delimiters(json), stats);
            }
            (MergeRule::ByIndex(object_kind), Some(b'[')) => {
                if !matches!(self, Node::Indexed(_)) {
                    *self = Node::Indexed(IndexedArray::default());
                }
                if let Node::Indexed(indexed_array) = self {
                    raw_json::for_each_item(value, |entry| indexed_array.merge(object_kind, entry, stats));
                }
            }
            (MergeRule::Append(object_kind) | MergeRule::Update(object_kind), Some(b'{')) => {
                if !matches!(self, Node::Object(_)) {
                    *self = Node::Object(Object::default());
                }
                let Node::Object(object) = self else { return };
                if matches!(rule, MergeRule::Update(_)) {
                    if object.last_update == json {
                        return;
                    }
                    json.clone_into(&mut object.last_update);
                }
                // Fails only on a key that is invalid Unicode. The preceding fields remain merged.
                let _ = object.merge_all(object_kind, value, stats);
            }
            _ => self.replace(value, stats),
        }
    }

    fn get_contents(&self) -> Option<&str> {
        match self {
            Node::Text(StreamedText { escaped: contents, .. }) | Node::Items(contents) => Some(contents),
            _ => None,
        }
    }

    fn add_text(&mut self, object_kind: ObjectKind, json_string: &RawValue, stats: &mut MergeStats) {
        let fragment = strip_delimiters(json_string.get());
        let (byte_count, trailing_whitespace_bytes) =
            raw_json::with_text(json_string, |text| (text.len(), text.len() - text.trim_ascii_end().len()))
                .unwrap_or_default();
        let (whitespace_run, token_count) = if let Node::Items(items) = self {
            items.push(',');
            items.push_str(&build_text_part(fragment));
            (trailing_whitespace_bytes, 1)
        } else {
            if !matches!(self, Node::Text(_)) {
                *self = Node::Text(StreamedText::default());
            }
            let Node::Text(text) = self else { return };
            text.trailing_whitespace_bytes = trailing_whitespace_bytes
                + if trailing_whitespace_bytes == byte_count { text.trailing_whitespace_bytes } else { 0 };
            (text.trailing_whitespace_bytes, text.push(fragment))
        };
        stats.size_bytes += fragment.len();
        if object_kind == ObjectKind::Output {
            stats.output_bytes += byte_count;
            stats.token_count = stats.token_count.max(token_count);
            stats.max_whitespace_run = stats.max_whitespace_run.max(whitespace_run);
        }
    }

    fn add_blocks(&mut self, array: &RawValue, stats: &mut MergeStats) {
        let mut blocks = match std::mem::replace(self, Node::Array(Vec::new())) {
            Node::Array(blocks) => blocks,
            text @ Node::Text(_) => {
                let mut block = Object::default();
                block.set("type", Node::from_json(r#""text""#));
                block.set("text", text);
                vec![Node::Object(block)]
            }
            _ => Vec::new(),
        };
        // The items of one array are separate blocks, so only the first can be a continuation.
        let mut is_first = true;
        raw_json::for_each_item(array, |item| {
            let fields = Fields::from_raw(item);
            let can_continue = std::mem::take(&mut is_first);
            if !fields.read::<&str>("type").is_some_and(|kind| TEXT_BLOCK_TYPES.contains(&kind)) {
                stats.size_bytes += FIELD_OVERHEAD_BYTES + item.get().len();
                stats.output_bytes += item.get().len();
                return blocks.push(Node::from_json(item.get()));
            }
            if !(can_continue
                && matches!(blocks.last(), Some(Node::Object(last_block)) if continues_block(last_block, &fields)))
            {
                stats.size_bytes += FIELD_OVERHEAD_BYTES;
                blocks.push(Node::Object(Object::default()));
            }
            if let Some(Node::Object(block)) = blocks.last_mut() {
                let _ = block.merge_all(ObjectKind::Output, item, stats);
            }
        });
        *self = Node::Array(blocks);
    }

    fn add_items(&mut self, new_items: &str, stats: &mut MergeStats) {
        stats.size_bytes += new_items.len();
        match self {
            Node::Items(items) => items.extend([",", new_items]),
            Node::Text(StreamedText { escaped, .. }) => {
                *self = Node::Items(format!("{},{new_items}", build_text_part(escaped)))
            }
            _ => *self = Node::Items(new_items.to_owned()),
        }
    }

    fn write(&self, json: &mut String) {
        let write_object = |json: &mut String, object: &Object| object.write(json);
        match self {
            Node::Json(existing_json) => json.push_str(existing_json),
            Node::Text(StreamedText { escaped, .. }) => json.extend(["\"", escaped, "\""]),
            Node::Items(items) => json.extend(["[", items, "]"]),
            Node::Object(object) => object.write(json),
            Node::Array(nodes) => write_list(json, ['[', ']'], nodes, |json, node| node.write(json)),
            Node::ToolCalls(calls) => write_list(json, ['[', ']'], calls.list_unfinished(), write_object),
            Node::Indexed(indexed_array) => {
                write_list(json, ['[', ']'], indexed_array.entries.values(), write_object)
            }
        }
    }
}

impl IndexedArray {
    fn merge(&mut self, object_kind: ObjectKind, entry: &RawValue, stats: &mut MergeStats) {
        let fields = Fields::from_raw(entry);
        let index = fields.read("index").unwrap_or(0);
        let reuse_count = self.reuse_counts.entry(index).or_default();
        // Some servers give every entry the same index, or none, and distinguish them by id or type.
        let is_new_entry = self.entries.get(&(*reuse_count, index)).is_some_and(|current_entry| {
            ["id", "type"].into_iter().any(|key| {
                let new_value = fields.get(key).filter(|new_value| !raw_json::is_blank(new_value));
                current_entry.has_non_blank(key)
                    && new_value
                        .zip(current_entry.fields.get(key))
                        .is_some_and(|(new_value, old_value)| !old_value.equals_json(new_value.get()))
            })
        });
        *reuse_count += u64::from(is_new_entry);
        let object = self.entries.entry((*reuse_count, index)).or_insert_with(|| {
            stats.size_bytes += FIELD_OVERHEAD_BYTES;
            Object::default()
        });
        let _ = object.merge_all(object_kind, entry, stats);
    }
}

/// A `signature` ends a block of reasoning.
fn continues_block(block: &Object, fragment: &Fields<'_>) -> bool {
    let field_matches = |key| {
        block
            .get_json(key)
            .zip(fragment.get(key))
            .is_none_or(|(old_value, new_value)| old_value == new_value.get())
    };
    let index: u64 = block.get_json("index").and_then(|index| index.parse().ok()).unwrap_or(0);
    field_matches("type")
        && field_matches("id")
        && fragment.read("index").is_none_or(|new_index: u64| new_index == index)
        && !block.has_non_blank("signature")
}

fn parse_number(json: &str) -> Option<f64> {
    json.parse().ok()
}

fn rank_finish_reason(json: &str) -> u8 {
    match json.trim_matches('"') {
        "null" | "" => 0,
        "error" => 1,
        "stop" => 2,
        "length" => 4,
        "content_filter" => 5,
        _ => 3,
    }
}

/// `json` must be a string or an array.
fn strip_delimiters(json: &str) -> &str {
    &json[1..json.len() - 1]
}

/// For servers that alternate `content` between a string and an array of parts.
fn build_text_part(escaped: &str) -> String {
    format!(r#"{{"type":"text","text":"{escaped}"}}"#)
}

/// The sort key of one category's filter result. Blocklist results are arrays, and use their maximum.
fn rank_severity(json: &str) -> (bool, bool, Option<usize>) {
    let rank_result = |result: &Value| {
        let severity =
            ["safe", "low", "medium", "high"].into_iter().position(|level| result["severity"] == level);
        (result["filtered"] == true, result["detected"] == true, severity)
    };
    match serde_json::from_str(json).unwrap_or_default() {
        Value::Array(results) => results.iter().map(rank_result).max().unwrap_or_default(),
        result => rank_result(&result),
    }
}

fn write_list<T>(
    json: &mut String,
    [open, close]: [char; 2],
    items: impl IntoIterator<Item = T>,
    write_item: impl Fn(&mut String, T),
) {
    json.push(open);
    for (index, item) in items.into_iter().enumerate() {
        if index > 0 {
            json.push(',');
        }
        write_item(json, item);
    }
    json.push(close);
}
