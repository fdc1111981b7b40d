//! Validates embeddings responses, and merges the segment responses of a split request.

use bytes::Bytes;
use indexmap::IndexMap;
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::Value;
use serde_json::value::{RawValue, to_raw_value};

use crate::protocol::raw_json::Fields;
use crate::protocol::{ModelResponse, ReadError, Segment, Usage};

#[derive(Deserialize)]
struct EmbeddingsResponse {
    data: Vec<EmbeddingItem>,
    #[serde(default)]
    model: Value,
    #[serde(default)]
    usage: Value,
}

#[derive(Deserialize)]
struct EmbeddingItem {
    #[serde(rename = "embedding")]
    _vector: IgnoredAny,
}

pub fn parse_response(json: String) -> Result<ModelResponse, ReadError> {
    let body = RawValue::from_string(json).map_err(|_| ReadError::for_invalid_body())?;
    match serde_json::from_str(body.get()) {
        Ok(EmbeddingsResponse { data, model, usage }) if !data.is_empty() => {
            let usage = usage["prompt_tokens"]
                .as_u64()
                .map(|prompt_tokens| Usage { prompt_tokens, ..Usage::default() });
            Ok(ModelResponse {
                item_count: Some(data.len()),
                ..ModelResponse::new(body, usage, model.as_str())
            })
        }
        _ if Fields::from_raw(&body).get("error").is_some() => {
            Err(ReadError::ErrorResponse(body.get().into()))
        }
        _ => Err(ReadError::for_invalid_body()),
    }
}

/// The first response supplies every field other than `data` and `usage`.
pub fn merge_responses(responses: &[(Segment, Bytes)]) -> serde_json::Result<Box<RawValue>> {
    let (mut merged_fields, mut items, mut usage) = (None, Vec::new(), IndexMap::<String, Value>::new());
    for (segment, body) in responses {
        let fields: Fields<'_> = serde_json::from_slice(body)?;
        let data: Vec<Fields<'_>> = serde_json::from_str(fields.get("data").unwrap_or(RawValue::NULL).get())?;
        for (default_index, item) in (0..).zip(data) {
            let index = u64::from(segment.start_index)
                + u64::from(item.read::<u32>("index").unwrap_or(default_index));
            items.push((index, to_raw_value(&index)?, item));
        }
        for (name, value) in fields.read::<IndexMap<String, Value>>("usage").unwrap_or_default() {
            let counts = usage.get(&name).and_then(Value::as_u64).zip(value.as_u64());
            usage.insert(name, counts.map_or(value, |(total, count)| total.saturating_add(count).into()));
        }
        merged_fields.get_or_insert(fields);
    }
    // Clients rely on the order of `data` rather than on `index`.
    items.sort_by_key(|&(index, ..)| index);
    let data = items.iter().map(|(_, index, item)| {
        let mut item = Fields(item.0.clone());
        item.set("index", index);
        item
    });
    let usage_json = to_raw_value(&usage)?;
    let mut fields = merged_fields.unwrap_or_default();
    if !usage.is_empty() {
        fields.set("usage", &usage_json);
    }
    // `data` is serialized in place, so that the vectors are copied once.
    let mut data = Some(data.collect());
    let entries = fields.iter().map(|(name, value)| match data.take_if(|_| name == "data") {
        Some(data) => (name, FieldValue::Items(data)),
        None => (name, FieldValue::Json(value)),
    });
    to_raw_value(&entries.collect::<IndexMap<_, _>>())
}

#[derive(serde::Serialize)]
#[serde(untagged)]
enum FieldValue<'a> {
    Json(&'a RawValue),
    Items(Vec<Fields<'a>>),
}
