//! Parsing of endpoints, connection strings and durations.

use std::time::Duration;

use outlast::config::{FunctionTimeout, Mode, Settings, format_duration, parse_duration};
use url::Url;

use super::SECRET_MARKER;

const ENDPOINT_SETTING: &str = "AZURE_OPENAI_ENDPOINT";

fn load_settings(name: &str, value: &str) -> Settings {
    let key_setting = (name == ENDPOINT_SETTING).then(|| ("AZURE_OPENAI_API_KEY".into(), "key".into()));
    let settings = Settings::for_mode(
        Mode::Hosted,
        key_setting.into_iter().chain([(name.into(), value.into())]),
        Some(b"{}"),
    );
    assert!(!settings.validation_errors.concat().contains(SECRET_MARKER), "{:?}", settings.validation_errors);
    settings
}

fn has_error_for(settings: &Settings, name: &str) -> bool {
    settings.validation_errors.iter().any(|error| error.contains(name))
}

fn assert_safe_http_url(url: &Url) {
    assert!(matches!(url.scheme(), "http" | "https") && url.has_host(), "{url}");
    assert!(url.username().is_empty() && url.password().is_none() && url.fragment().is_none(), "{url}");
}

pub fn check_endpoint(input: &[u8]) {
    let resolve_chat_url = |text: &str| {
        let settings = load_settings(ENDPOINT_SETTING, text);
        assert!(
            !settings.deployments.is_empty() || has_error_for(&settings, ENDPOINT_SETTING),
            "{ENDPOINT_SETTING} was silently ignored"
        );
        let deployment = settings.deployments.first()?;
        Some(deployment.endpoint.build_url(deployment.name.as_deref().or(Some("model")), "chat/completions"))
    };
    let text = String::from_utf8_lossy(input);
    let Some(url) = resolve_chat_url(&text) else { return };

    assert_safe_http_url(&url);
    assert!(url.path().ends_with("/chat/completions"), "{url}");
    assert!(
        url.query_pairs().count() <= 1 && url.query_pairs().all(|(name, _)| name == "api-version"),
        "{url}"
    );
    if let Some(input_url) = Url::parse(&text).ok().filter(|_| text.contains("://") && text.ends_with('/')) {
        assert_eq!(url.origin(), input_url.origin(), "the API key would be sent to a different origin");
    }
    assert_eq!(
        resolve_chat_url(&format!("\u{feff} \"{text}\"\r\n")),
        Some(url.clone()),
        "quoting changed the URL"
    );
    assert_eq!(resolve_chat_url(url.as_str()), Some(url), "endpoint normalization is not idempotent");
}

pub fn check_connection_string(input: &[u8]) {
    const SETTING_NAME: &str = "AzureWebJobsStorage";
    let parse_storage = |text: &str| {
        let settings = load_settings(SETTING_NAME, text);
        assert_ne!(settings.storage.is_some(), has_error_for(&settings, SETTING_NAME));
        let storage = settings.storage?;
        assert_safe_http_url(&storage.blob_endpoint);
        assert_safe_http_url(&storage.queue_endpoint);
        Some((storage.blob_endpoint, storage.queue_endpoint, format!("{:?}", storage.auth)))
    };
    let text = format!("A=1;{};Z=1", String::from_utf8_lossy(input));
    let reformatted_parts = text.split(';').map(|part| match part.split_once('=') {
        Some((name, value)) => format!(" {} = {value} ;\r\n", name.to_ascii_uppercase()),
        None => format!("{part};"),
    });
    assert_eq!(
        parse_storage(&text),
        parse_storage(&reformatted_parts.collect::<String>()),
        "case or whitespace changed the result"
    );
}

pub fn check_duration(input: &[u8]) {
    let text = String::from_utf8_lossy(input);
    let parse_result = parse_duration(&text);
    assert_eq!(parse_result, parse_duration(&format!(" {}\r\n", text.to_ascii_uppercase())));
    if let Some(duration) = parse_result.ok().filter(|duration| duration.as_secs() < 1 << 32) {
        let formatted_duration = format_duration(duration);
        assert!(
            parse_duration(&formatted_duration).unwrap().abs_diff(duration) <= Duration::from_millis(1),
            "{formatted_duration}"
        );
        if text.ends_with(|c: char| c.is_ascii_alphabetic()) {
            assert_eq!(parse_duration(&format!("1h{}", text.trim())), Ok(duration + Duration::from_hours(1)));
        }
    }

    // For any value of the setting `name`, the derived timeouts must fit within the function timeout.
    for name in ["AzureFunctionsJobHost__functionTimeout", "OUTLAST__ATTEMPT_TIMEOUT"] {
        let Settings { timeouts, host, .. } = load_settings(name, &text);
        assert!(timeouts.inline_wait + timeouts.attempt <= timeouts.invocation, "{timeouts:?}");
        assert!(timeouts.http_wait <= timeouts.invocation.min(Duration::from_secs(229)), "{timeouts:?}");
        if let FunctionTimeout::Set(timeout) = host.function_timeout {
            assert!(timeouts.invocation < timeout, "{timeouts:?} exceeds functionTimeout {timeout:?}");
        }
    }
}
