//! Loads settings from the environment, host.json and local.settings.json.

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::{env, fs, io};

use super::host::PROXYING_REQUIRED_ERROR;
use super::json::{get_member, parse_json, to_config_string};
use super::vars::{canonicalize_name, parse_bool, trim_value};
use super::{Mode, Settings};

impl Settings {
    pub fn load(mode: Mode) -> Settings {
        let result = match mode {
            Mode::Hosted => {
                read_host_json().map(|json| Settings::for_mode(mode, read_environment(), Some(&json)))
            }
            Mode::Standalone => {
                load_local_vars(Path::new(".")).map(|vars| Settings::for_mode(mode, vars, None))
            }
        };
        result.unwrap_or_else(|load_error| {
            // An unreadable host.json could set any timeout, so use the host's defaults, not `HOST_JSON`.
            let host_json = (mode == Mode::Hosted).then_some(&b"{}"[..]);
            let mut settings = Settings::for_mode(mode, read_environment(), host_json);
            settings.validation_errors.retain(|error| error != PROXYING_REQUIRED_ERROR);
            settings.validation_errors.insert(0, load_error);
            settings
        })
    }
}

/// Returns the environment, with defaults from `Values` in `directory`'s local.settings.json, if it exists.
pub fn load_local_vars(directory: &Path) -> Result<Vec<(String, String)>, String> {
    let values = match fs::read(directory.join("local.settings.json")) {
        Ok(json) => parse_local_values(&json),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Vec::new()),
        Err(error) => Err(format!("cannot be read: {error}")),
    };
    let values = values.map_err(|message| format!("local.settings.json {message}"))?;
    Ok(merge_vars(read_environment(), values))
}

pub(super) fn merge_vars(
    mut vars: Vec<(String, String)>,
    file_values: Vec<(String, String)>,
) -> Vec<(String, String)> {
    let mut defined_names: HashSet<_> = vars
        .iter()
        .filter(|(_, value)| !trim_value(value).is_empty())
        .map(|(name, _)| canonicalize_name(name))
        .collect();
    // The file's connection string (Azurite by default) must not override an account set in the environment.
    let storage_name = canonicalize_name("AzureWebJobsStorage");
    let storage_prefix = format!("{storage_name}__");
    if defined_names.iter().any(|name| name.starts_with(&storage_prefix)) {
        defined_names.insert(storage_name);
    }
    vars.extend(
        file_values.into_iter().filter(|(name, _)| !defined_names.contains(&canonicalize_name(name))),
    );
    vars
}

fn parse_local_values(json: &[u8]) -> Result<Vec<(String, String)>, String> {
    let local_settings = parse_json(json)?;
    let is_encrypted = get_member(&local_settings, "IsEncrypted").and_then(to_config_string);
    if is_encrypted.is_some_and(|text| parse_bool(&text) == Ok(true)) {
        return Err("is encrypted; run `func settings decrypt`".into());
    }
    let Some(values) = get_member(&local_settings, "Values") else { return Ok(Vec::new()) };
    let values = values.as_object().ok_or("must contain its settings in an object named Values")?;
    if let Some((name, _)) = values.iter().find(|(_, value)| value.is_object() || value.is_array()) {
        return Err(format!("nests settings under {name}; Values must be flat, with __ between levels"));
    }
    Ok(values.iter().filter_map(|(name, value)| Some((name.clone(), to_config_string(value)?))).collect())
}

fn read_host_json() -> Result<Vec<u8>, String> {
    let path = PathBuf::from(env::var_os("FUNCTIONS_APP_ROOT_PATH").unwrap_or_default()).join("host.json");
    fs::read(&path).map_err(|error| format!("{} cannot be read: {error}", path.display()))
}

fn read_environment() -> Vec<(String, String)> {
    env::vars_os()
        .map(|(name, value)| (name.to_string_lossy().into(), value.to_string_lossy().into()))
        .collect()
}
