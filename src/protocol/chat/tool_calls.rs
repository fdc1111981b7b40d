//! Assigns each streamed tool call fragment to its call, and validates the assembled calls.
//!
//! Servers omit, reuse and change both `index` and `id`, so neither identifies a call by itself.

use std::collections::{HashMap, HashSet};

use serde_json::value::RawValue;

use super::arguments::{self, Arguments};
use super::merge::{FIELD_OVERHEAD_BYTES, MergeStats, Node, Object, ObjectKind};
use crate::protocol::raw_json::{self, Fields};

#[derive(Default)]
pub struct ToolCalls {
    calls: Vec<ToolCall>,
    /// Indexes into `calls` of the latest call with each `index` and each `id`.
    by_index: HashMap<u64, usize>,
    by_id: HashMap<String, usize>,
    last_merged_index: Option<usize>,
    /// A fragment could have continued a call or started one.
    is_ambiguous: bool,
}

struct ToolCall {
    /// (Number of earlier calls with the same `index`, `index`), which is the order of the assembled array.
    sort_key: (u64, u64),
    fields: Object,
}

/// The fields of a fragment that identify its call. `id` and `name` are JSON text, and not blank.
struct FragmentIdentity<'a> {
    index: Option<u64>,
    id: Option<&'a str>,
    name: Option<&'a str>,
}

impl ToolCalls {
    pub fn merge(&mut self, fragment: &RawValue, stats: &mut MergeStats) {
        let fields = Fields::from_raw(fragment);
        let function =
            fields.get("function").or(fields.get("custom")).map(Fields::from_raw).unwrap_or_default();
        let [id, name] = [fields.get("id"), function.get("name")]
            .map(|value| value.filter(|value| !raw_json::is_blank(value)).map(RawValue::get));
        let identity = FragmentIdentity { index: fields.read("index"), id, name };

        let call_index = self.find_call(&identity).unwrap_or_else(|| {
            let index = identity.index.unwrap_or(0);
            let reuse_count =
                self.by_index.get(&index).map_or(0, |&call_index| self.calls[call_index].sort_key.0 + 1);
            stats.size_bytes += FIELD_OVERHEAD_BYTES;
            self.by_index.insert(index, self.calls.len());
            self.calls.push(ToolCall { sort_key: (reuse_count, index), fields: Object::default() });
            self.calls.len() - 1
        });
        let call = &mut self.calls[call_index].fields;
        if let Some(id) = id.filter(|_| !call.has_non_blank("id")) {
            self.by_id.insert(id.to_owned(), call_index);
        }
        self.last_merged_index = Some(call_index);
        let _ = call.merge_all(ObjectKind::ToolCall, fragment, stats);
    }

    /// `None` if the fragment starts a call.
    fn find_call(&mut self, &FragmentIdentity { index, id, name }: &FragmentIdentity<'_>) -> Option<usize> {
        let index_match = index.map_or(self.last_merged_index, |index| self.by_index.get(&index).copied());
        let has_id =
            |&call_index: &usize| id.is_some_and(|id| self.calls[call_index].fields.has_value("id", id));
        let id_match = index_match.filter(has_id).or_else(|| self.by_id.get(id?).copied());
        let Some(name) = name else { return id_match.or(index_match) };

        let call_index = index_match.map(|index_match| id_match.unwrap_or(index_match))?;
        let call = &self.calls[call_index].fields;
        let Some(function) = call.get_object("function").or(call.get_object("custom")) else {
            return Some(call_index);
        };
        let has_new_id = id.is_some() && id_match.is_none() && call.has_non_blank("id");
        let is_same_name =
            function.get_text("name").is_none_or(|known_name| known_name.escaped == name.trim_matches('"'));
        let is_continuation = match (function.get_text("arguments"), is_same_name, has_new_id) {
            (_, true, false) => true,
            // Without arguments in between, this is the next fragment of the name.
            (arguments, false, false) => arguments.is_none(),
            (_, false, true) => false,
            (Some(arguments), true, true) => !arguments::is_complete_json(arguments),
            (None, true, true) => {
                self.is_ambiguous = true;
                false
            }
        };
        is_continuation.then_some(call_index)
    }

    pub fn list_unfinished(&self) -> impl Iterator<Item = &Object> {
        self.calls.iter().map(|call| &call.fields)
    }

    /// Returns the calls as an unstreamed response lists them, and the reason if they are ambiguous.
    pub fn finish(mut self, is_truncated: bool) -> (Vec<Node>, Option<&'static str>) {
        let mut ambiguity = self.is_ambiguous.then_some("a tool call's id changed before its arguments");
        let mut seen_ids = HashSet::new();
        self.calls.retain(|call| !is_placeholder(&call.fields));
        self.calls.sort_by_key(|call| call.sort_key);
        for ToolCall { fields, .. } in &mut self.calls {
            if !fields.get_json("id").is_some_and(|id| seen_ids.insert(id.to_owned())) {
                ambiguity = Some("a tool call has no unique id");
            }
            if let Some(function) = fields.get_object_mut("function") {
                ambiguity = finish_function(function, is_truncated).or(ambiguity);
                if !fields.has_non_blank("type") {
                    fields.set("type", Node::from_json(r#""function""#));
                }
            } else if fields.has_value("type", r#""function""#) && !is_truncated {
                ambiguity = Some("a tool call has no function");
            }
        }
        (self.calls.into_iter().map(|call| Node::Object(call.fields)).collect(), ambiguity)
    }
}

/// Some servers open or close a stream with an entry whose fields are all blank.
fn is_placeholder(call: &Object) -> bool {
    let has_function = call
        .get_object("function")
        .is_some_and(|function| function.has_non_blank("name") || function.has_non_blank("arguments"));
    !has_function && !call.has_non_blank("id") && !call.has_non_blank("custom")
}

/// Resolves the `arguments` of a `function` or `function_call`. Returns the reason if it is ambiguous.
pub fn finish_function(function: &mut Object, is_truncated: bool) -> Option<&'static str> {
    match function.get_text("arguments").map(|text| arguments::resolve_arguments(text, is_truncated)) {
        Some(Arguments::Ambiguous) => return Some("a tool call's arguments are not one JSON value"),
        Some(Arguments::Replaced(json)) => function.set("arguments", Node::from_json(json)),
        None if !function.has_non_blank("arguments") && !is_truncated => {
            function.set("arguments", Node::from_json(r#""{}""#));
        }
        Some(Arguments::Concatenated) | None => {}
    }
    (!function.has_non_blank("name") && !is_truncated).then_some("a tool call has no name")
}
