//! Converts a completion back into stream chunks.

use serde_json::value::{RawValue, to_raw_value};

use crate::protocol::raw_json::Fields;

/// Top-level fields that every chunk has. Other fields appear only in the first chunk.
const REPEATED_FIELDS: [&str; 6] = ["id", "object", "created", "model", "system_fingerprint", "service_tier"];

/// Returns single-line chunks, without `[DONE]`, that an OpenAI SDK accumulates to `completion`.
/// Returns no chunks if `completion` is not a chat completion.
pub fn convert_to_chunks(completion: &RawValue, include_usage: bool) -> Vec<String> {
    build_chunks(completion, include_usage).unwrap_or_default()
}

fn build_chunks(completion: &RawValue, include_usage: bool) -> serde_json::Result<Vec<String>> {
    let object_type = to_raw_value("chat.completion.chunk")?;
    let mut root_fields = Fields::from_raw(completion);
    let Some(choices) = root_fields.read::<Vec<Fields<'_>>>("choices") else { return Ok(Vec::new()) };
    let usage = root_fields.get("usage").filter(|_| include_usage);
    root_fields.remove("usage");
    root_fields.set("object", &object_type);

    let mut chunk_payloads = Vec::new();
    for (choice_index, choice) in choices.iter().enumerate() {
        for choice_delta in build_choice_deltas(choice_index, choice)? {
            chunk_payloads.push((to_raw_value(&[choice_delta])?, None));
        }
    }
    if usage.is_some() {
        chunk_payloads.push((to_raw_value(&[(); 0])?, usage));
    }

    let mut chunks = Vec::with_capacity(chunk_payloads.len());
    for (choices, usage) in &chunk_payloads {
        root_fields.set("choices", choices);
        if let Some(usage) = usage {
            root_fields.set("usage", usage);
        }
        // A raw line break in JSON is always insignificant whitespace.
        chunks.push(serde_json::to_string(&root_fields)?.replace(['\n', '\r'], ""));
        root_fields.0.retain(|(key, _)| REPEATED_FIELDS.contains(&key.as_ref()));
    }
    Ok(chunks)
}

/// Returns the role, message and finish reason deltas. The SDKs read a choice's other fields from its
/// first chunk, but would duplicate `logprobs` sent there.
fn build_choice_deltas(choice_index: usize, choice: &Fields<'_>) -> serde_json::Result<[Box<RawValue>; 3]> {
    let (choice_index, default_role) = (to_raw_value(&choice_index)?, to_raw_value("assistant")?);
    let mut message = choice.get("message").map(Fields::from_raw).unwrap_or_default();
    let role_delta = Fields(vec![("role".into(), message.get("role").unwrap_or(&default_role))]);
    message.remove("role");
    let tool_calls = message.read("tool_calls").map(add_call_indexes).transpose()?;
    if let Some(tool_calls) = &tool_calls {
        message.set("tool_calls", tool_calls);
    }

    let build_delta = |delta: &Fields<'_>, includes_field: &dyn Fn(&str) -> bool| {
        let delta = to_raw_value(delta)?;
        let mut chunk_choice = Fields::default();
        chunk_choice.set("index", choice.get("index").unwrap_or(&choice_index));
        chunk_choice.set("delta", &delta);
        chunk_choice.set("finish_reason", RawValue::NULL);
        choice
            .iter()
            .filter(|(key, _)| includes_field(key))
            .for_each(|(key, value)| chunk_choice.set(key, value));
        to_raw_value(&chunk_choice)
    };
    Ok([
        build_delta(&role_delta, &|key| {
            !matches!(key, "index" | "delta" | "message" | "logprobs" | "finish_reason")
        })?,
        build_delta(&message, &|key| key == "logprobs")?,
        build_delta(&Fields::default(), &|key| key == "finish_reason")?,
    ])
}

fn add_call_indexes(calls: Vec<Fields<'_>>) -> serde_json::Result<Box<RawValue>> {
    let indexed_calls = calls.into_iter().enumerate().map(|(call_index, call)| {
        let index = to_raw_value(&call_index)?;
        let mut call: Fields<'_> = call;
        call.set("index", &index);
        to_raw_value(&call)
    });
    to_raw_value(&indexed_calls.collect::<Result<Vec<_>, _>>()?)
}
