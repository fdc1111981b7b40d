//! Zero-copy JSON parsing, one level at a time. A tree of values would use many times the text's size in
//! memory, and would rewrite its numbers and escapes.

use std::borrow::Cow;
use std::fmt;

use serde::de::{Deserializer, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Serialize, Serializer};
use serde_json::value::RawValue;

/// An object's key, borrowed unless it contains an escape.
#[derive(Deserialize)]
pub struct Key<'a>(#[serde(borrow)] pub Cow<'a, str>);

/// An object's fields in order, including duplicates.
#[derive(Default)]
pub struct Fields<'a>(pub Vec<(Cow<'a, str>, &'a RawValue)>);

impl<'a> Fields<'a> {
    /// Empty if `value` is not an object.
    pub fn from_raw(value: &'a RawValue) -> Fields<'a> {
        serde_json::from_str(value.get()).unwrap_or_default()
    }

    /// A null counts as absent.
    pub fn get(&self, name: &str) -> Option<&'a RawValue> {
        self.iter().find(|(key, value)| *key == name && !is_null(value)).map(|(_, value)| value)
    }

    /// `None` if the field is absent or does not deserialize as `T`.
    pub fn read<T: Deserialize<'a>>(&self, name: &str) -> Option<T> {
        serde_json::from_str(self.get(name)?.get()).ok()
    }

    pub fn iter(&self) -> impl Iterator<Item = (&str, &'a RawValue)> {
        self.0.iter().map(|(key, value)| (key.as_ref(), *value))
    }

    /// An existing field keeps its position.
    pub fn set(&mut self, name: &'a str, value: &'a RawValue) {
        match self.0.iter_mut().find(|(key, _)| key == name) {
            Some(field) => field.1 = value,
            None => self.0.push((name.into(), value)),
        }
    }

    pub fn remove(&mut self, name: &str) {
        self.0.retain(|(key, _)| key != name);
    }
}

impl Serialize for Fields<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.iter())
    }
}

impl<'de> Deserialize<'de> for Fields<'de> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let mut fields = Vec::with_capacity(8);
        deserializer.deserialize_map(FieldVisitor(|key, value| fields.push((key, value))))?;
        Ok(Fields(fields))
    }
}

/// Visits an object's fields without collecting them.
pub fn for_each_field<'a>(
    object: &'a RawValue,
    visit: impl FnMut(Cow<'a, str>, &'a RawValue),
) -> serde_json::Result<()> {
    object.deserialize_map(FieldVisitor(visit))
}

/// Visits an array's items without collecting them. Does nothing if `array` is not an array.
pub fn for_each_item<'a>(array: &'a RawValue, visit: impl FnMut(&'a RawValue)) {
    let _ = array.deserialize_seq(ItemVisitor(visit));
}

/// Passes a string's unescaped bytes to `read`. Unlike a `str`, they may contain an unpaired surrogate,
/// which JavaScript clients and token boundaries both produce.
pub fn with_text<T>(json_string: &RawValue, read: impl FnOnce(&[u8]) -> T) -> Option<T> {
    json_string.deserialize_bytes(TextVisitor(read)).ok()
}

pub fn is_null(value: &RawValue) -> bool {
    value.get() == "null"
}

/// Null, or an empty string, array or object.
pub fn is_blank(value: &RawValue) -> bool {
    match value.get().as_bytes() {
        b"null" | b"\"\"" => true,
        [b'[' | b'{', contents @ .., _] => contents.trim_ascii_start().is_empty(),
        _ => false,
    }
}

struct FieldVisitor<F>(F);

impl<'de, F: FnMut(Cow<'de, str>, &'de RawValue)> Visitor<'de> for FieldVisitor<F> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<(), A::Error> {
        while let Some((Key(key), value)) = map.next_entry()? {
            self.0(key, value);
        }
        Ok(())
    }
}

struct ItemVisitor<F>(F);

impl<'de, F: FnMut(&'de RawValue)> Visitor<'de> for ItemVisitor<F> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an array")
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut items: A) -> Result<(), A::Error> {
        while let Some(item) = items.next_element()? {
            self.0(item);
        }
        Ok(())
    }
}

struct TextVisitor<F>(F);

impl<T, F: FnOnce(&[u8]) -> T> Visitor<'_> for TextVisitor<F> {
    type Value = T;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a string")
    }

    fn visit_bytes<E>(self, bytes: &[u8]) -> Result<T, E> {
        Ok(self.0(bytes))
    }
}
