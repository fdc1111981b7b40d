//! Parses server-sent events in linear time.
//!
//! `eventsource-stream`, which async-openai uses, parses its buffer from the start on every read and
//! copies the remainder after every line: quadratic for a long line, and for many events in one read.

use crate::protocol::EventName;

#[derive(Default)]
pub struct SseParser {
    partial_line: Vec<u8>,
    /// The last line ended in CR, so a following LF is part of that line ending.
    is_after_cr: bool,
    event: Event,
}

#[derive(Default)]
struct Event {
    name: EventName,
    data: Vec<u8>,
}

impl SseParser {
    /// Calls `emit` with each event that has data, its lines joined by spaces.
    pub fn push<E>(
        &mut self,
        mut bytes: &[u8],
        mut emit: impl FnMut(EventName, &[u8]) -> Result<(), E>,
    ) -> Result<(), E> {
        while !bytes.is_empty() {
            if std::mem::take(&mut self.is_after_cr) && bytes[0] == b'\n' {
                bytes = &bytes[1..];
            }
            let Some(line_end) = memchr::memchr2(b'\n', b'\r', bytes) else {
                self.partial_line.extend_from_slice(bytes);
                break;
            };
            self.is_after_cr = bytes[line_end] == b'\r';
            if self.partial_line.is_empty() {
                self.event.parse_line(&bytes[..line_end], &mut emit)?;
            } else {
                self.partial_line.extend_from_slice(&bytes[..line_end]);
                self.event.parse_line(&self.partial_line, &mut emit)?;
                self.partial_line.clear();
            }
            bytes = &bytes[line_end + 1..];
        }
        Ok(())
    }

    pub fn get_buffered_bytes(&self) -> usize {
        self.partial_line.len() + self.event.data.len()
    }
}

impl Event {
    fn parse_line<E>(
        &mut self,
        line: &[u8],
        emit: &mut impl FnMut(EventName, &[u8]) -> Result<(), E>,
    ) -> Result<(), E> {
        if line.is_empty() {
            let (name, data) = (std::mem::take(&mut self.name), self.data.trim_ascii());
            let result = if data.is_empty() { Ok(()) } else { emit(name, data) };
            self.data.clear();
            return result;
        }
        if let Some(data) = line.strip_prefix(b"data:") {
            self.data.push(b' ');
            self.data.extend_from_slice(data);
        } else if let Some(name) = line.strip_prefix(b"event:") {
            self.name = match name.trim_ascii() {
                b"" | b"message" => EventName::Message,
                b"error" => EventName::Error,
                _ => EventName::Other,
            };
        } else if let Some(data) = line.strip_prefix(b"error:") {
            // A nonstandard field that llama.cpp sends.
            self.name = EventName::Error;
            self.data.extend_from_slice(data);
        }
        Ok(())
    }
}
