//! The output of an admitted call. Its text and timing are those of the equivalent chat completion.

use std::time::Duration;

use serde_json::{Value, json};
use tokio::time::Instant;

use super::super::completion::Completion;
use super::super::profile::to_clamped_duration;
use super::super::region::TokenCharge;
use super::super::{BodyEnd, MockResponse, Profile};
use super::events::{CREATED_TIMESTAMP, EventWriter, build_initial_object, build_rate_limit_error};
use super::store::{BackgroundCall, StoredResponse};
use super::{ResponseStore, ResponsesRequest, encode_ciphertext, merge_objects, replace_id_prefix};

const KEEPALIVE_INTERVAL: Duration = Duration::from_secs(30);

/// Builds the HTTP response and adds the call to `store`. `is_truncated` does not stop a background call.
pub fn generate_response(
    call: &ResponsesRequest,
    completion: &Completion,
    profile: &Profile,
    id: &str,
    is_truncated: bool,
    store: &mut ResponseStore,
) -> (MockResponse, TokenCharge) {
    let (request, now) = (completion.request, Instant::now());
    let mut events = EventWriter::new(request.stream);
    let running_object = build_initial_object(id, &call.body);
    let initial_status = if call.is_background { "queued" } else { "in_progress" };
    let initial_object = merge_objects(&running_object, json!({"status": initial_status}));
    events.write_object("created", &initial_object);
    if call.is_background {
        events.write_object("queued", &initial_object);
        events.elapsed += to_clamped_duration(profile.responses.queue_time.as_secs_f64());
    }
    let starts_at = now + events.elapsed;
    events.write_object("in_progress", &running_object);

    let is_throttled = call.is_background && profile.responses.fails_late;
    let mut text_tokens = completion.text_tokens;
    let mut is_incomplete = completion.finish_reason == "length";
    let mut retained_event_count = events.response.chunks.len();
    if is_throttled || call.is_compaction {
        events.elapsed += completion.first_token_delay;
    } else {
        write_reasoning(&mut events, call, completion.first_token_delay, profile, id);
        if let Some(offset) = write_hosted_tool_call(&mut events, call, &request.prompt, id) {
            store.scheduled_tools.push((id.to_owned(), now + offset));
        }
        let preceding_event_count = events.response.chunks.len();
        match find_function_call(call, &request.prompt) {
            _ if is_incomplete && text_tokens == 0 => {}
            Some((name, arguments)) => {
                (text_tokens, is_incomplete) = (text_tokens.min(arguments.len().div_ceil(4) as u32), false);
                write_function_call(&mut events, name, &arguments, id);
            }
            None => write_message(&mut events, completion, is_incomplete, id),
        }
        retained_event_count = preceding_event_count.midpoint(events.response.chunks.len());
    }

    let output_tokens = u64::from(text_tokens + completion.reasoning_tokens);
    let actual_tokens = request.prompt_tokens + output_tokens;
    let charge = TokenCharge { charged_tokens: request.get_charge(profile.quota), actual_tokens };
    let usage = json!({
        "input_tokens": request.prompt_tokens,
        "input_tokens_details": {"cached_tokens": completion.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": output_tokens,
        "output_tokens_details": {"reasoning_tokens": completion.reasoning_tokens},
        "total_tokens": actual_tokens,
    });
    let (status, result) = if is_throttled {
        ("failed", json!({"error": build_rate_limit_error()}))
    } else if is_incomplete {
        ("incomplete", json!({"incomplete_details": {"reason": "max_output_tokens"}, "usage": usage}))
    } else {
        ("completed", json!({"completed_at": CREATED_TIMESTAMP + events.elapsed.as_secs(), "usage": usage}))
    };
    let mut final_object = merge_objects(&running_object, result);
    (final_object["status"], final_object["output"]) = (status.into(), events.output.clone().into());
    if call.is_compaction {
        final_object = build_compaction(call, id, usage);
    }
    events.write_object(status, &final_object);

    let mut response = match (request.stream, call.is_background) {
        (true, _) => events.response,
        (false, true) => MockResponse::from_json(200, &initial_object),
        (false, false) => MockResponse::from_json(200, &final_object).with_delay(events.elapsed),
    };
    if is_truncated && request.stream {
        response.chunks.truncate(retained_event_count);
        response.body_end = BodyEnd::Truncated;
    } else if is_truncated {
        let (_, body) = &mut response.chunks[0];
        body.truncate(body.len() / 2);
        response.body_end = BodyEnd::Reset;
    }
    let ends_at = now + events.elapsed;
    if call.is_background {
        let id = id.to_owned();
        store.background_calls.push(BackgroundCall {
            id,
            ends_at,
            is_throttled,
            is_cancelled: false,
            charge,
        });
    }
    if call.is_stored {
        let stored =
            StoredResponse { input: call.items.clone(), initial_object, final_object, starts_at, ends_at };
        store.responses.insert(id.to_owned(), stored);
    }
    (response, charge)
}

/// The output is the user messages, then one `compaction` item.
fn build_compaction(call: &ResponsesRequest, id: &str, usage: Value) -> Value {
    let item_id = replace_id_prefix(id, "cmp");
    let user_messages = call.items.iter().filter(|item| item["role"] == "user").enumerate();
    let messages = user_messages.map(|(index, item)| {
        let content = match &item["content"] {
            Value::String(text) => json!([{"type": "input_text", "text": text}]),
            parts => parts.clone(),
        };
        let id = format!("msg_compacted{index}");
        json!({"id": id, "type": "message", "status": "completed", "role": "user", "content": content})
    });
    let item = json!({"id": item_id, "type": "compaction", "encrypted_content": encode_ciphertext(&item_id)});
    let output: Vec<Value> = messages.chain([item]).collect();
    json!({"id": id, "object": "response.compaction", "created_at": CREATED_TIMESTAMP, "output": output, "usage": usage})
}

/// A non-reasoning model sends no event during `delay`.
fn write_reasoning(
    events: &mut EventWriter,
    call: &ResponsesRequest,
    delay: Duration,
    profile: &Profile,
    id: &str,
) {
    let end_offset = events.elapsed + delay;
    if !profile.is_reasoning() {
        events.elapsed = end_offset;
        return;
    }
    let id = replace_id_prefix(id, "rs");
    let mut item = json!({"id": id, "type": "reasoning", "summary": []});
    events.start_item(&item, Value::Null);
    while events.elapsed + KEEPALIVE_INTERVAL < end_offset {
        events.elapsed += KEEPALIVE_INTERVAL;
        events.write_event("keepalive", Value::Null);
    }
    events.elapsed = end_offset;
    if call.includes_encrypted_content {
        item["encrypted_content"] = encode_ciphertext(&id).into();
    }
    events.finish_item(item);
}

/// Applies `[[hosted:SECONDS]]`. Returns the offset at which the tool starts.
fn write_hosted_tool_call(
    events: &mut EventWriter,
    call: &ResponsesRequest,
    prompt: &str,
    id: &str,
) -> Option<Duration> {
    let seconds = prompt.split_once("[[hosted:")?.1.split_once("]]")?.0.parse().ok()?;
    let (prefix, item_type, fields) = if let Some(tool) = call.find_tool("mcp") {
        let label = tool["server_label"].as_str().unwrap_or_default();
        (
            "mcp",
            "mcp_call",
            json!({"server_label": label, "name": "simulated", "arguments": "{}", "output": "ok"}),
        )
    } else {
        call.find_tool("web_search")?;
        ("ws", "web_search_call", json!({"action": {"type": "search", "query": "simulated"}}))
    };
    let (id, start_offset) = (replace_id_prefix(id, prefix), events.elapsed);
    let item = merge_objects(&json!({"id": id, "type": item_type, "status": "completed"}), fields);
    events.start_item(&item, json!({"status": "in_progress"}));
    events.write_item_event(&id, &format!("{item_type}.in_progress"), Value::Null);
    events.elapsed += to_clamped_duration(seconds);
    events.write_item_event(&id, &format!("{item_type}.completed"), Value::Null);
    events.finish_item(item);
    Some(start_offset)
}

/// Returns the name and arguments in `[[tool:NAME JSON_ARGUMENTS]]`, unless the call already has an output.
fn find_function_call<'a>(call: &ResponsesRequest, prompt: &'a str) -> Option<(&'a str, String)> {
    call.find_tool("function")?;
    let mut current_turn = call.items.iter().rev().take_while(|item| item["role"] != "user");
    if current_turn.any(|item| item["type"] == "function_call_output") {
        return None;
    }
    let marker = prompt.split_once("[[tool:")?.1;
    let (name, remainder) = marker.split_at(marker.find([' ', ']'])?);
    // The arguments may contain `]]`, so the JSON parser determines where they end.
    let arguments = serde_json::Deserializer::from_str(remainder).into_iter::<Value>().next();
    Some((name, arguments.and_then(Result::ok).unwrap_or_else(|| json!({})).to_string()))
}

fn write_function_call(events: &mut EventWriter, name: &str, arguments: &str, response_id: &str) {
    let id = replace_id_prefix(response_id, "fc");
    let item = json!({
        "id": id, "type": "function_call", "status": "completed", "name": name, "arguments": arguments,
        "call_id": replace_id_prefix(response_id, "call"),
    });
    events.start_item(&item, json!({"status": "in_progress", "arguments": ""}));
    events.write_item_event(&id, "function_call_arguments.delta", json!({"delta": arguments}));
    events.write_item_event(
        &id,
        "function_call_arguments.done",
        json!({"name": name, "arguments": arguments}),
    );
    events.finish_item(item);
}

fn write_message(events: &mut EventWriter, completion: &Completion, is_incomplete: bool, response_id: &str) {
    let (id, text) = (replace_id_prefix(response_id, "msg"), &completion.text);
    let build_part = |text| json!({"type": "output_text", "annotations": [], "logprobs": [], "text": text});
    let status = if is_incomplete { "incomplete" } else { "completed" };
    let item = json!({"id": id, "type": "message", "status": status, "role": "assistant", "content": [build_part(&**text)]});
    events.start_item(&item, json!({"status": "in_progress", "content": []}));
    events.write_item_event(&id, "content_part.added", json!({"content_index": 0, "part": build_part("")}));
    for words in text.split_inclusive(' ').collect::<Vec<_>>().chunks(completion.tokens_per_chunk) {
        let fields = json!({"content_index": 0, "delta": words.concat(), "logprobs": []});
        events.write_item_event(&id, "output_text.delta", fields);
        events.elapsed += completion.get_generation_time(words.len() as f64);
    }
    events.write_item_event(
        &id,
        "output_text.done",
        json!({"content_index": 0, "text": text, "logprobs": []}),
    );
    events.write_item_event(
        &id,
        "content_part.done",
        json!({"content_index": 0, "part": item["content"][0]}),
    );
    events.finish_item(item);
}
