use http::HeaderName;
use url::Url;

use super::vars::{Vars, trim_value};
use super::{Deployment, Limits, endpoint};

pub const NO_DEPLOYMENT_ERROR: &str = "No model deployment is set; set AZURE_OPENAI_ENDPOINT, or \
                                 OUTLAST__DEPLOYMENTS__<LABEL>__ENDPOINT for each deployment";

const DEPLOYMENTS_PREFIX: &str = "OUTLAST__DEPLOYMENTS__";
const DEFAULT_LABEL: &str = "DEFAULT";
const MAX_QUOTA_PER_MINUTE: u64 = 1_000_000_000_000;

/// Omits a deployment whose endpoint or credential is invalid.
pub(super) fn read_deployments(vars: &mut Vars, limits: &Limits) -> Vec<Deployment> {
    let mut labels = vars.list_labels(DEPLOYMENTS_PREFIX);
    if vars.is_set("AZURE_OPENAI_ENDPOINT") {
        labels.insert(DEFAULT_LABEL.to_owned());
    }
    if labels.is_empty() {
        vars.validation_errors.push(NO_DEPLOYMENT_ERROR.to_owned());
    }
    let mut deployments: Vec<_> =
        labels.iter().filter_map(|label| read_deployment(vars, label, limits)).collect();
    deployments.sort_by(|a, b| a.label.cmp(&b.label));
    deployments
}

fn read_deployment(vars: &mut Vars, label: &str, limits: &Limits) -> Option<Deployment> {
    let format_setting_name = |field: &str| format!("{DEPLOYMENTS_PREFIX}{label}__{field}");
    // AZURE_OPENAI_API_KEY belongs to AZURE_OPENAI_ENDPOINT, and is never sent anywhere else.
    let has_short_names = label == DEFAULT_LABEL && vars.is_set("AZURE_OPENAI_ENDPOINT");
    let [endpoint_setting, key_setting, name_setting] = ["ENDPOINT", "API_KEY", "DEPLOYMENT"].map(|field| {
        let (short_name, long_name) = (format!("AZURE_OPENAI_{field}"), format_setting_name(field));
        if !has_short_names || (vars.is_set(&long_name) && !vars.is_set(&short_name)) {
            return long_name;
        }
        if vars.is_set(&long_name) {
            vars.report_error(&long_name, format_args!("and {short_name} are the same setting; keep one"));
        }
        short_name
    });

    if !vars.is_set(&endpoint_setting) {
        vars.report_error(&endpoint_setting, "is missing, though other settings use that label");
    }
    let parsed_endpoint = vars.parse(&endpoint_setting, endpoint::parse_endpoint);
    let api_key = vars.read_key(&key_setting);
    let header_setting = format_setting_name("API_KEY_HEADER");
    let api_key_header = vars.parse(&header_setting, parse_key_header);
    let name = vars.read_string(&name_setting);
    let model = vars.read_string(&format_setting_name("MODEL"));
    let token_scope = vars.read_string(&format_setting_name("TOKEN_SCOPE"));
    let fallback_for = vars.read_string(&format_setting_name("FALLBACK_FOR")).unwrap_or_default();
    let priority = vars.read_number(&format_setting_name("PRIORITY"), 0..=1_000_000);
    let weight = vars.read_number(&format_setting_name("WEIGHT"), 1..=1_000_000);
    let tpm = vars.read_number(&format_setting_name("TPM"), 1..=MAX_QUOTA_PER_MINUTE);
    let rpm = vars.read_number(&format_setting_name("RPM"), 1..=MAX_QUOTA_PER_MINUTE);
    let quota_group = vars.read_string(&format_setting_name("QUOTA_GROUP"));
    let provisioned = vars.read_bool(&format_setting_name("PROVISIONED"));
    let default_output_limit =
        vars.read_number(&format_setting_name("DEFAULT_CAP"), 1..=u64::from(limits.max_output_tokens));
    let max_concurrency = vars.read_number(&format_setting_name("MAX_CONCURRENCY"), 1..=1_000_000);
    let streaming = vars.read_bool(&format_setting_name("STREAMING"));
    let background = vars.read_bool(&format_setting_name("BACKGROUND"));

    let (endpoint, name_in_url) = parsed_endpoint?;
    let base_url = endpoint.get_base_url();
    if api_key_header.is_none() && vars.is_set(&header_setting) {
        return None;
    }
    if api_key.is_none() {
        if vars.is_set(&key_setting) {
            return None;
        }
        if api_key_header.is_some() {
            vars.report_error(&key_setting, format_args!("is missing, though {header_setting} is set"));
            return None;
        }
        let scope_setting = format_setting_name("TOKEN_SCOPE");
        if let Some(rejection_reason) =
            check_token_destination(base_url, token_scope.is_some(), &scope_setting)
        {
            let message = format_args!("is missing, and an Entra token is not sent {rejection_reason}");
            vars.report_error(&key_setting, message);
            return None;
        }
    }
    let name = name.or(name_in_url);
    if name.is_none() && !fallback_for.is_empty() {
        vars.report_error(&name_setting, "is missing; a fallback must name its deployment");
    }
    let tld = detect_azure_tld(base_url).unwrap_or("com");
    let fallback_for = fallback_for.split(',').map(trim_value).filter(|model| !model.is_empty());
    Some(Deployment {
        label: label.to_ascii_lowercase(),
        token_scope: token_scope.unwrap_or(format!("https://cognitiveservices.azure.{tld}/.default")),
        endpoint,
        api_key,
        api_key_header,
        model: model.or_else(|| name.clone()),
        name,
        fallback_for: fallback_for.map(str::to_owned).collect(),
        priority: priority.unwrap_or(1),
        weight: weight.unwrap_or(1),
        tpm,
        rpm,
        quota_group: quota_group.map(|group| group.to_ascii_lowercase()),
        provisioned: provisioned.unwrap_or(false),
        default_output_limit,
        max_concurrency,
        streaming: streaming.unwrap_or(true),
        background: background.unwrap_or(false),
    })
}

fn parse_key_header(text: &str) -> Result<HeaderName, String> {
    const RESERVED_HEADERS: [&str; 7] = [
        "accept-encoding",
        "connection",
        "content-encoding",
        "content-length",
        "content-type",
        "host",
        "transfer-encoding",
    ];
    match text.parse::<HeaderName>() {
        Ok(name) if RESERVED_HEADERS.contains(&name.as_str()) => {
            Err(format!("cannot be {name}, which the HTTP client sets"))
        }
        Ok(name) => Ok(name),
        Err(_) => Err("must be a header name without a value, such as Ocp-Apim-Subscription-Key".into()),
    }
}

/// Returns the reason if an Entra token must not be sent to `base_url`. Unlike a key, a token grants access
/// to every resource that the identity may use.
fn check_token_destination(base_url: &Url, has_scope: bool, scope_setting: &str) -> Option<String> {
    if endpoint::is_loopback(base_url) {
        None
    } else if endpoint::is_openai(base_url) {
        Some("to OpenAI; set the key".into())
    } else if base_url.scheme() == "http" {
        Some("over plain http; set the key (any value, if the server requires none) or use https".into())
    } else if detect_azure_tld(base_url).is_none() && !has_scope {
        Some(format!("outside Azure's domains; set the key, or {scope_setting} for a gateway of your own"))
    } else {
        None
    }
}

fn detect_azure_tld(base_url: &Url) -> Option<&'static str> {
    const CLOUDS: [(&str, &[&str]); 3] = [
        ("com", &[".azure.com", ".microsoft.com", ".azure-api.net"]),
        ("us", &[".azure.us", ".microsoft.us", ".azure-api.us"]),
        ("cn", &[".azure.cn", ".azure-api.cn"]),
    ];
    // Any Azure customer's virtual machine can have a host name under `cloudapp`.
    let host = base_url.domain().filter(|host| !host.contains(".cloudapp."))?.trim_end_matches('.');
    let matches_host = |suffixes: &[&str]| suffixes.iter().any(|suffix| host.ends_with(suffix));
    CLOUDS.into_iter().find_map(|(tld, suffixes)| matches_host(suffixes).then_some(tld))
}
