//! host.json and the function.json files: the built-in versions, or an operator's edited copies.

use std::io;
use std::path::{Path, PathBuf};

use anyhow::anyhow;
use fs_err as fs;
use serde_json::{Map, Value};

use super::{Binary, Plan};
use crate::config::{HOST_JSON, get_member, parse_json};

/// The binary's name on Azure. `func` sets the execute bit only on the file that host.json names exactly, and
/// matches .funcignore by prefix, so a rule that allows `outlast` would also publish `outlast-data`.
pub const HANDLER_FILE_NAME: &str = "handler";

/// The functionTimeout on plans that have no maximum.
const EXTENDED_FUNCTION_TIMEOUT: &str = "00:30:00";

const BUILT_IN_FUNCTIONS: [(&str, &str); 7] = [
    ("chat", include_str!("../../../chat/function.json")),
    ("status", include_str!("../../../status/function.json")),
    ("worker", include_str!("../../../worker/function.json")),
    ("bulk", include_str!("../../../bulk/function.json")),
    ("sweep", include_str!("../../../sweep/function.json")),
    ("openai", include_str!("../../../openai/function.json")),
    ("ops", include_str!("../../../ops/function.json")),
];

pub struct FunctionApp {
    /// The origin of host.json, for messages.
    pub source: String,
    pub directory: PathBuf,
    pub(super) host_json: Vec<u8>,
    /// Each function's name and function.json.
    pub(super) functions: Vec<(&'static str, Vec<u8>)>,
}

pub struct AppFile {
    /// Relative, with forward slashes.
    pub(super) path: String,
    pub(super) bytes: Vec<u8>,
    pub(super) is_executable: bool,
}

impl AppFile {
    pub(super) fn new(path: impl Into<String>, bytes: impl Into<Vec<u8>>) -> AppFile {
        AppFile { path: path.into(), bytes: bytes.into(), is_executable: false }
    }

    pub(super) fn get_unix_mode(&self) -> u32 {
        if self.is_executable { 0o755 } else { 0o644 }
    }
}

impl FunctionApp {
    pub fn load_built_in() -> FunctionApp {
        FunctionApp {
            source: "the built-in host.json".to_owned(),
            directory: PathBuf::from("."),
            host_json: HOST_JSON.into(),
            functions: BUILT_IN_FUNCTIONS
                .iter()
                .map(|(name, json)| (*name, json.as_bytes().to_vec()))
                .collect(),
        }
    }

    /// `path` is a directory or a host.json. The default is ./host.json if it exists, else the built-in app.
    pub fn load(path: Option<&Path>) -> anyhow::Result<FunctionApp> {
        let host_json_path = match path {
            Some(directory) if directory.is_dir() => directory.join("host.json"),
            Some(file) => file.to_owned(),
            None if Path::new("host.json").exists() => PathBuf::from("host.json"),
            None => return Ok(FunctionApp::load_built_in()),
        };
        let mut app = FunctionApp {
            source: host_json_path.display().to_string(),
            directory: host_json_path.with_file_name(""),
            host_json: fs::read(&host_json_path)?,
            ..FunctionApp::load_built_in()
        };
        for (name, json) in &mut app.functions {
            match fs::read(app.directory.join(name).join("function.json")) {
                Ok(bytes) => *json = bytes,
                Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                Err(error) => return Err(error.into()),
            }
        }
        Ok(app)
    }

    /// Sets `executable_name` and the functionTimeout for `plan`. Preserves a non-default functionTimeout.
    pub fn configure_host_json(
        mut self,
        plan: Option<Plan>,
        executable_name: &str,
    ) -> anyhow::Result<FunctionApp> {
        let mut host_config =
            parse_json(&self.host_json).map_err(|error| anyhow!("{} {error}", self.source))?;
        let default_config: Value = serde_json::from_str(HOST_JSON)?;
        if plan.is_some_and(|plan| plan.get_max_timeout().is_none())
            && get_member(&host_config, "functionTimeout") == get_member(&default_config, "functionTimeout")
        {
            set_json_string(&mut host_config, &["functionTimeout"], EXTENDED_FUNCTION_TIMEOUT);
        }
        set_json_string(
            &mut host_config,
            &["customHandler", "description", "defaultExecutablePath"],
            executable_name,
        );
        self.host_json = format!("{host_config:#}\n").into();
        Ok(self)
    }

    pub fn into_files(self, executable_name: &str, binary: Binary) -> Vec<AppFile> {
        let mut files = vec![
            AppFile::new("host.json", self.host_json),
            AppFile { path: executable_name.to_owned(), bytes: binary.bytes, is_executable: true },
        ];
        for (name, json) in self.functions {
            files.push(AppFile::new(format!("{name}/function.json"), json));
        }
        files
    }
}

/// Sets the member at `path` to `text`. Normalizes each key to its case in `path`: the host is
/// case-insensitive, but `func` is not.
fn set_json_string(value: &mut Value, path: &[&str], text: &str) {
    let Some((name, remaining_path)) = path.split_first() else {
        *value = text.into();
        return;
    };
    let normalize_key = |key: String| if key.eq_ignore_ascii_case(name) { (*name).to_owned() } else { key };
    let mut members: Map<_, _> = match value.take() {
        Value::Object(members) => {
            members.into_iter().map(|(key, value)| (normalize_key(key), value)).collect()
        }
        _ => Map::new(),
    };
    set_json_string(members.entry(*name).or_insert(Value::Null), remaining_path, text);
    *value = members.into();
}
