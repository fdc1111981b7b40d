//! Converts a finished response to the events of its stream, other than the terminal one.

use serde_json::value::RawValue;
use serde_json::{Value, json};

pub fn build_events(response: &RawValue) -> serde_json::Result<Vec<String>> {
    let mut response: Value = serde_json::from_str(response.get())?;
    let Some(Value::Array(output)) = response.get_mut("output").map(Value::take) else {
        return Ok(Vec::new());
    };
    let initial_response = merge_fields(
        response,
        json!({"status": "in_progress", "output": [], "usage": null, "incomplete_details": null}),
    );
    let mut events = Vec::new();
    for name in ["created", "in_progress"] {
        events.push(json!({"type": format!("response.{name}"), "response": initial_response}).to_string());
    }
    for (output_index, item) in output.iter().enumerate() {
        let mut emit_event = |name: &str, fields: Value| {
            let event = json!({"type": format!("response.{name}"), "output_index": output_index});
            events.push(merge_fields(event, fields).to_string());
        };
        emit_item_events(item, &mut emit_event);
    }
    Ok(events)
}

fn emit_item_events(item: &Value, emit_event: &mut dyn FnMut(&str, Value)) {
    let kind = item["type"].as_str().unwrap_or_default();
    let empty_fields = match kind {
        "message" => json!({"status": "in_progress", "content": []}),
        "reasoning" => json!({"summary": []}),
        "function_call" => json!({"status": "in_progress", "arguments": ""}),
        "custom_tool_call" => json!({"input": ""}),
        _ => json!({}),
    };
    emit_event("output_item.added", json!({"item": merge_fields(item.clone(), empty_fields)}));
    let location = json!({"item_id": item["id"]});
    let list_parts = |name| item[name].as_array().into_iter().flatten().enumerate();
    match kind {
        "message" => list_parts("content").for_each(|(index, part)| {
            let (prefix, field) =
                if part["type"] == "refusal" { ("refusal", "refusal") } else { ("output_text", "text") };
            let location = json!({"item_id": item["id"], "content_index": index, "logprobs": []});
            emit_part_events(("content_part", prefix, field), part, &location, emit_event);
        }),
        "reasoning" => list_parts("summary").for_each(|(index, part)| {
            let location = json!({"item_id": item["id"], "summary_index": index});
            emit_part_events(
                ("reasoning_summary_part", "reasoning_summary_text", "text"),
                part,
                &location,
                emit_event,
            );
        }),
        "function_call" => {
            let location = merge_fields(location, json!({"name": item["name"]}));
            emit_text_events("function_call_arguments", "arguments", item, &location, emit_event);
        }
        "custom_tool_call" => {
            emit_text_events("custom_tool_call_input", "input", item, &location, emit_event)
        }
        _ => {}
    }
    emit_event("output_item.done", json!({"item": item}));
}

fn emit_part_events(
    (part_prefix, text_prefix, field): (&str, &str, &str),
    part: &Value,
    location: &Value,
    emit_event: &mut dyn FnMut(&str, Value),
) {
    let annotations = part["annotations"].as_array();
    let mut empty_part = merge_fields(part.clone(), json!({field: ""}));
    if annotations.is_some() {
        empty_part["annotations"] = json!([]);
    }
    emit_event(&format!("{part_prefix}.added"), merge_fields(location.clone(), json!({"part": empty_part})));
    for (index, annotation) in annotations.into_iter().flatten().enumerate() {
        let fields = json!({"annotation_index": index, "annotation": annotation});
        emit_event("output_text.annotation.added", merge_fields(location.clone(), fields));
    }
    emit_text_events(text_prefix, field, part, location, emit_event);
    emit_event(&format!("{part_prefix}.done"), merge_fields(location.clone(), json!({"part": part})));
}

/// Emits all of `source[field]` as one delta.
fn emit_text_events(
    prefix: &str,
    field: &str,
    source: &Value,
    location: &Value,
    emit_event: &mut dyn FnMut(&str, Value),
) {
    emit_event(&format!("{prefix}.delta"), merge_fields(location.clone(), json!({"delta": source[field]})));
    emit_event(&format!("{prefix}.done"), merge_fields(location.clone(), json!({field: source[field]})));
}

fn merge_fields(mut object: Value, fields: Value) -> Value {
    if let (Value::Object(object), Value::Object(fields)) = (&mut object, fields) {
        object.extend(fields);
    }
    object
}
