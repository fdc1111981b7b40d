//! Reads variables and collects validation errors.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;
use std::ops::RangeInclusive;

use secrecy::SecretString;

use super::names;

#[derive(Default)]
pub(super) struct Vars {
    /// Keyed by canonical name. A name has several values if it was set in several letter cases.
    values: BTreeMap<String, BTreeSet<String>>,
    pub validation_errors: Vec<String>,
}

/// .NET treats `:` and `__` as the same separator, and ignores case.
pub(super) fn canonicalize_name(name: &str) -> String {
    name.trim().replace(':', "__").to_ascii_uppercase()
}

/// Trims the whitespace, quotes and zero-width characters left by shells, `.env` files and pasting.
pub(crate) fn trim_value(value: &str) -> &str {
    value.trim_matches(|c: char| c.is_whitespace() || "\"'\u{201c}\u{201d}\u{feff}\u{200b}".contains(c))
}

impl Vars {
    pub fn new(pairs: impl IntoIterator<Item = (String, String)>) -> Vars {
        let mut vars = Vars::default();
        for (name, value) in pairs {
            let value = trim_value(&value);
            if !value.is_empty() {
                vars.values.entry(canonicalize_name(&name)).or_default().insert(value.to_owned());
            }
        }
        vars.validation_errors
            .extend(vars.values.keys().filter_map(|name| names::describe_unknown_setting(name)));
        vars
    }

    /// Also true for an invalid value, so that the setting is not additionally reported as missing.
    pub fn is_set(&self, name: &str) -> bool {
        self.values.contains_key(&canonicalize_name(name))
    }

    /// Returns the upper-case labels of the settings whose names start with `prefix`.
    pub fn list_labels(&self, prefix: &str) -> BTreeSet<String> {
        let list_patterns = || names::SETTING_NAMES.iter().filter(|pattern| pattern.starts_with(prefix));
        let find_label = |name| list_patterns().find_map(|pattern| names::extract_label(name, pattern));
        self.values.keys().filter_map(|name| find_label(name)).map(str::to_owned).collect()
    }

    pub fn report_error(&mut self, name: &str, message: impl Display) {
        self.validation_errors.push(format!("{name} {message}"));
    }

    pub fn parse<T>(&mut self, name: &str, parse: impl FnOnce(&str) -> Result<T, String>) -> Option<T> {
        let values = self.values.get(&canonicalize_name(name))?;
        let value = values.first()?;
        let result = if values.len() > 1 {
            Err("is set more than once, with different values; keep one".into())
        } else if value.to_ascii_lowercase().starts_with("@microsoft.keyvault(") {
            Err("is a Key Vault reference that was not resolved; check that the secret exists and that the \
                 app's identity has the Key Vault Secrets User role"
                .into())
        } else {
            parse(value)
        };
        result.map_err(|message| self.report_error(name, message)).ok()
    }

    pub fn read_string(&mut self, name: &str) -> Option<String> {
        self.parse(name, |text| Ok(text.to_owned()))
    }

    pub fn read_bool(&mut self, name: &str) -> Option<bool> {
        self.parse(name, parse_bool)
    }

    pub fn read_number<T: TryFrom<u64>>(&mut self, name: &str, range: RangeInclusive<u64>) -> Option<T> {
        self.parse(name, |text| parse_number(text, range))
    }

    /// Reads a secret that must be valid in an HTTP header.
    pub fn read_key(&mut self, name: &str) -> Option<SecretString> {
        self.parse(name, |key| {
            if key.bytes().all(|byte| byte.is_ascii_graphic()) {
                Ok(key.into())
            } else {
                Err("contains a space, a line break or a non-ASCII character; copy the key again".into())
            }
        })
    }
}

pub(super) fn parse_bool(text: &str) -> Result<bool, String> {
    match text.to_ascii_lowercase().as_str() {
        "true" | "1" | "yes" | "on" => Ok(true),
        "false" | "0" | "no" | "off" => Ok(false),
        _ => Err("must be true or false".into()),
    }
}

pub(super) fn parse_number<T: TryFrom<u64>>(text: &str, range: RangeInclusive<u64>) -> Result<T, String> {
    let number = text.parse().ok().filter(|number| range.contains(number));
    number.and_then(|number| T::try_from(number).ok()).ok_or_else(|| {
        format!("must be an integer from {} to {}, in digits only", range.start(), range.end())
    })
}
