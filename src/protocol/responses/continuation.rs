//! Continues the stream of a call that ended without its connection, from the replay of its response.

use std::collections::HashMap;

use serde_json::value::{RawValue, to_raw_value};

use crate::protocol::raw_json::{self, Fields};

const INDEX_FIELDS: [&str; 4] = ["output_index", "content_index", "summary_index", "annotation_index"];

/// The events that a client has received: by type and position, the total length of their deltas.
#[derive(Default)]
pub struct SentEvents(HashMap<(String, [Option<u64>; 4]), usize>);

fn build_key(event: &Fields<'_>) -> (String, [Option<u64>; 4]) {
    (event.read("type").unwrap_or_default(), INDEX_FIELDS.map(|name| event.read(name)))
}

impl SentEvents {
    pub fn record_event(&mut self, event: &Fields<'_>) {
        let delta_bytes = event.get("delta").and_then(|delta| raw_json::with_text(delta, <[u8]>::len));
        *self.0.entry(build_key(event)).or_default() += delta_bytes.unwrap_or(0);
    }

    /// The part of a replayed event that the client has not received.
    pub fn get_remainder(&self, event: Fields<'_>) -> Option<Box<RawValue>> {
        let Some(&sent_bytes) = self.0.get(&build_key(&event)) else { return to_raw_value(&event).ok() };
        let text = event.read::<String>("delta")?;
        let delta =
            to_raw_value(Some(&text[text.ceil_char_boundary(sent_bytes)..]).filter(|rest| !rest.is_empty())?)
                .ok()?;
        let mut event: Fields<'_> = event;
        event.set("delta", &delta);
        to_raw_value(&event).ok()
    }
}
