//! Parses server-sent events.

use bytes::Bytes;
use http_body::Frame;
use serde_json::Value;
use tokio::time::Instant;

/// One server-sent event. A keep-alive event has no fields.
#[derive(Debug)]
pub struct Event {
    pub received_at: Instant,
    raw_text: String,
}

impl Event {
    pub fn new(raw_text: &str) -> Event {
        Event { received_at: Instant::now(), raw_text: raw_text.to_owned() }
    }

    /// In-process, each body frame is one event.
    pub fn from_frame(frame: Frame<Bytes>) -> Event {
        Event::new(str::from_utf8(&frame.into_data().unwrap()).unwrap())
    }

    pub fn get_field(&self, name: &str) -> Option<&str> {
        self.raw_text.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':')).map(str::trim)
    }

    /// Returns `Value::Null` for a keep-alive and for `[DONE]`. Panics on other data that is not JSON.
    pub fn parse_data(&self) -> Value {
        let data = self.get_field("data").filter(|data| *data != "[DONE]");
        data.map_or(Value::Null, |data| serde_json::from_str(data).unwrap())
    }

    pub fn get_text(&self) -> String {
        self.parse_data()["choices"][0]["delta"]["content"].as_str().unwrap_or_default().to_owned()
    }
}

pub fn concat_event_text(events: &[Event]) -> String {
    events.iter().map(Event::get_text).collect()
}
