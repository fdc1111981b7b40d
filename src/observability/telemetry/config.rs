//! Resolves each signal's export target from the standard `OTEL_*` variables.

use std::time::Duration;

use url::Url;

use crate::config::{parse_url, trim_value};

const OTLP_PROTOCOL: &str = "http/protobuf";
const DEFAULT_ENDPOINT: &str = "http://localhost:4318";
const DEFAULT_EXPORT_TIMEOUT: Duration = Duration::from_secs(10);

pub(super) struct Variables<F>(pub F);

#[derive(Debug, PartialEq, Eq)]
pub(super) struct ExportTarget {
    pub url: Url,
    pub timeout: Duration,
}

impl<F: Fn(&str) -> Option<String>> Variables<F> {
    /// A blank value counts as absent.
    pub fn get(&self, name: &str) -> Option<String> {
        self.0(name).map(|value| trim_value(&value).to_owned()).filter(|value| !value.is_empty())
    }

    pub fn get_duration(&self, name: &str) -> Option<Duration> {
        self.get(name)?.parse().ok().filter(|millis| *millis > 0).map(Duration::from_millis)
    }

    /// `signal` is `traces` or `metrics`. Errors omit values, because an endpoint URL may contain a key.
    pub fn resolve_target(&self, signal: &str) -> Result<Option<ExportTarget>, String> {
        if self.get("OTEL_SDK_DISABLED").is_some_and(|value| value.eq_ignore_ascii_case("true")) {
            return Ok(None);
        }
        let upper_signal = signal.to_ascii_uppercase();
        let format_signal_name = |option: &str| format!("OTEL_EXPORTER_OTLP_{upper_signal}_{option}");
        let get_option = |option: &str| {
            let names = [format_signal_name(option), format!("OTEL_EXPORTER_OTLP_{option}")];
            names.into_iter().find_map(|name| Some((self.get(&name)?, name)))
        };

        let exporter_variable = format!("OTEL_{upper_signal}_EXPORTER");
        let exporters = self.get(&exporter_variable).map(|list| list.to_ascii_lowercase());
        match exporters.as_deref() {
            Some("none") => return Ok(None),
            Some(list) if !list.split(',').any(|name| name.trim() == "otlp") => {
                return Err(format!("{exporter_variable} must be otlp or none"));
            }
            _ => {}
        }
        let (address, name) = match get_option("ENDPOINT") {
            Some(endpoint) => endpoint,
            None if exporters.is_some() => (DEFAULT_ENDPOINT.to_owned(), exporter_variable),
            None => return Ok(None),
        };
        if let Some((_, name)) =
            get_option("PROTOCOL").filter(|(value, _)| !value.eq_ignore_ascii_case(OTLP_PROTOCOL))
        {
            return Err(format!("{name} must be {OTLP_PROTOCOL}; collectors usually accept it on port 4318"));
        }
        let mut url = parse_url(&address).map_err(|message| format!("{name} {message}"))?;
        if name != format_signal_name("ENDPOINT") {
            url.set_path(&format!("{}/v1/{signal}", url.path().trim_end_matches('/')));
        }
        let timeout = get_option("TIMEOUT")
            .and_then(|(_, name)| self.get_duration(&name))
            .unwrap_or(DEFAULT_EXPORT_TIMEOUT);
        Ok(Some(ExportTarget { url, timeout }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ENDPOINT_VARIABLE: &str = "OTEL_EXPORTER_OTLP_ENDPOINT";

    fn resolve_url(signal: &str, vars: &[(&str, &str)]) -> Result<Option<String>, String> {
        let get_var =
            |name: &str| vars.iter().find(|(key, _)| *key == name).map(|(_, value)| value.to_string());
        Ok(Variables(get_var).resolve_target(signal)?.map(|target| target.url.into()))
    }

    #[test]
    fn export_is_disabled_unless_configured() {
        let endpoint = (ENDPOINT_VARIABLE, "https://otel.example.com");
        for vars in [
            &[][..],
            &[(ENDPOINT_VARIABLE, " "), ("OTEL_EXPORTER_OTLP_PROTOCOL", "grpc")],
            &[endpoint, ("OTEL_SDK_DISABLED", "True")],
            &[endpoint, ("OTEL_TRACES_EXPORTER", "none")],
            &[("OTEL_EXPORTER_OTLP_METRICS_ENDPOINT", endpoint.1)],
        ] {
            assert_eq!(resolve_url("traces", vars), Ok(None), "{vars:?}");
        }
    }

    #[test]
    fn signal_path_is_appended_only_to_shared_endpoint() {
        let vars = [
            (ENDPOINT_VARIABLE, "\"https://otel.example.com/otlp/\"\r\n"),
            ("OTEL_EXPORTER_OTLP_METRICS_ENDPOINT", "localhost:9090/in"),
        ];
        assert_eq!(resolve_url("traces", &vars).unwrap().unwrap(), "https://otel.example.com/otlp/v1/traces");
        assert_eq!(resolve_url("metrics", &vars).unwrap().unwrap(), "http://localhost:9090/in");
        let default_url = resolve_url("traces", &[("OTEL_TRACES_EXPORTER", "console, OTLP")]);
        assert_eq!(default_url.unwrap().unwrap(), "http://localhost:4318/v1/traces");
    }

    #[test]
    fn error_names_variable_and_omits_value() {
        for (name, value) in [
            (ENDPOINT_VARIABLE, "https://me:s3cret@otel.example.com"),
            ("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", "s3cret://otel.example.com"),
            ("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "s3cret"),
            ("OTEL_TRACES_EXPORTER", "s3cret"),
        ] {
            let error =
                resolve_url("traces", &[(name, value), (ENDPOINT_VARIABLE, "localhost:4318")]).unwrap_err();
            assert!(error.starts_with(name) && !error.contains("s3cret"), "{error}");
        }
    }
}
