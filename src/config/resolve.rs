//! Builds `Settings` from name-value pairs, without I/O.

use base64::Engine;
use base64::engine::general_purpose::{GeneralPurpose, GeneralPurposeConfig};
use bytesize::ByteSize;

use super::endpoint::parse_url;
use super::host::{self, FunctionTimeout, HOST_JSON, HostConfig};
use super::vars::Vars;
use super::{Limits, Mode, Settings, Webhook, deployments, keys, storage, timeouts};

const STANDALONE_MAX_CONCURRENT_JOBS: usize = 1_000;
const STANDALONE_MAX_WAITING_REQUESTS: usize = 4_000;

/// Fits a 50 MB file in base64.
const DEFAULT_MAX_REQUEST_BYTES: usize = 72 << 20;
/// The host's default limit on a request body.
const MAX_REQUEST_BYTES: usize = 100 << 20;

impl Settings {
    /// Builds a handler's settings, with storage optional. `host_json` defaults to [`HOST_JSON`].
    pub fn from_vars(vars: impl IntoIterator<Item = (String, String)>, host_json: Option<&[u8]>) -> Settings {
        resolve_settings(Vars::new(vars), host_json.unwrap_or(HOST_JSON.as_bytes()), None)
    }

    /// Like [`Settings::load`], with `vars` and `host_json` supplied by the caller.
    pub fn for_mode(
        mode: Mode,
        vars: impl IntoIterator<Item = (String, String)>,
        host_json: Option<&[u8]>,
    ) -> Settings {
        resolve_settings(Vars::new(vars), host_json.unwrap_or(HOST_JSON.as_bytes()), Some(mode))
    }
}

fn resolve_settings(mut vars: Vars, host_json: &[u8], mode: Option<Mode>) -> Settings {
    let is_standalone = mode == Some(Mode::Standalone);
    let host = HostConfig::read(&mut vars, host_json);
    if !is_standalone {
        host.check_proxying(&mut vars);
    }
    // In standalone mode, `functionTimeout` is enforced only if its override setting is set.
    let is_timeout_enforced = host.function_timeout != FunctionTimeout::Unbounded
        && (!is_standalone || vars.is_set(&host::format_override_name("functionTimeout")));
    let limits = read_limits(&mut vars, (!is_standalone).then_some(&host));
    let clients = keys::read_clients(&mut vars);
    Settings {
        deployments: deployments::read_deployments(&mut vars, &limits),
        admin_key: keys::read_key(&mut vars, "OUTLAST__ADMIN_KEY", &clients),
        clients,
        webhook: read_webhook(&mut vars),
        public_url: vars.parse("OUTLAST__PUBLIC_URL", |text| parse_public_url(text, &host.route_prefix)),
        route_prefix: host.route_prefix.clone(),
        website_hostname: vars.read_string("WEBSITE_HOSTNAME"),
        right_size: vars.read_bool("OUTLAST__RIGHT_SIZE").unwrap_or(false),
        limits,
        timeouts: timeouts::read_timeouts(&mut vars, host.get_time_budget(), is_timeout_enforced),
        storage: storage::read_storage(&mut vars, mode == Some(Mode::Hosted), host.queues.is_base64),
        identity: storage::read_identity(&mut vars, "AZURE_CLIENT_ID"),
        host,
        validation_errors: vars.validation_errors,
    }
}

fn read_limits(vars: &mut Vars, host: Option<&HostConfig>) -> Limits {
    const WAITING_SETTING: &str = "OUTLAST__MAX_WAITING_REQUESTS";
    let max_requests = host.and_then(|host| host.max_concurrent_requests);
    let mut max_waiting = vars.read_number(WAITING_SETTING, 0..=1_000_000);
    if let Some(max_requests) = max_requests
        && let Some(max_waiting) = max_waiting.take_if(|max_waiting| *max_waiting >= max_requests)
    {
        let fix = "decrease it or increase maxConcurrentRequests";
        vars.report_error(
            WAITING_SETTING,
            format_args!("is {max_waiting}, so polls could occupy all {max_requests} of the host's request slots; {fix}"),
        );
    }
    let max_jobs = vars
        .read_number("OUTLAST__MAX_CONCURRENT_JOBS", 1..=1_000_000)
        .unwrap_or(STANDALONE_MAX_CONCURRENT_JOBS);
    Limits {
        max_request_bytes: vars
            .parse("OUTLAST__MAX_REQUEST_BYTES", parse_request_bytes)
            .unwrap_or(DEFAULT_MAX_REQUEST_BYTES),
        max_output_tokens: vars.read_number("OUTLAST__MAX_OUTPUT_TOKENS", 1..=10_000_000).unwrap_or(131_072),
        max_attempts: vars.read_number("OUTLAST__MAX_ATTEMPTS", 1..=100).unwrap_or(5),
        max_concurrent_jobs: host.map_or(max_jobs, |host| host.queues.get_concurrency()),
        max_waiting_requests: max_waiting.unwrap_or(
            max_requests.map_or(STANDALONE_MAX_WAITING_REQUESTS, |max_requests| max_requests * 3 / 4),
        ),
    }
}

fn parse_request_bytes(text: &str) -> Result<usize, String> {
    let size = text.parse::<ByteSize>().ok().and_then(|size| usize::try_from(size.as_u64()).ok());
    size.filter(|size| (1..=MAX_REQUEST_BYTES).contains(size)).ok_or_else(|| {
        let max_mebibytes = MAX_REQUEST_BYTES >> 20;
        format!("must be a size from 1 byte to {max_mebibytes}MiB, such as 4194304, 32MB or 72MiB")
    })
}

fn read_webhook(vars: &mut Vars) -> Option<Webhook> {
    const URL_SETTING: &str = "OUTLAST__WEBHOOK__URL";
    const SECRET_SETTING: &str = "OUTLAST__WEBHOOK__SECRET";
    const SECRET_HINT: &str = "generate one with: echo whsec_$(openssl rand -base64 32)";
    const BASE64: GeneralPurpose = GeneralPurpose::new(
        &base64::alphabet::STANDARD,
        GeneralPurposeConfig::new().with_decode_padding_mode(base64::engine::DecodePaddingMode::Indifferent),
    );
    match (vars.is_set(URL_SETTING), vars.is_set(SECRET_SETTING)) {
        (true, false) => vars.report_error(
            SECRET_SETTING,
            format_args!("is missing, and every webhook is signed; {SECRET_HINT}"),
        ),
        (false, true) => {
            vars.report_error(URL_SETTING, format_args!("is missing, though {SECRET_SETTING} is set"))
        }
        _ => {}
    }
    let url = vars.parse(URL_SETTING, parse_url);
    let secret = vars.parse(SECRET_SETTING, |text| {
        let key =
            BASE64.decode(text.strip_prefix("whsec_").unwrap_or(text)).ok().filter(|key| !key.is_empty());
        key.ok_or_else(|| format!("must be whsec_ followed by base64; {SECRET_HINT}"))
    });
    Some(Webhook { url: url?, secret: secret?.into() })
}

fn parse_public_url(text: &str, route_prefix: &str) -> Result<String, String> {
    let url = parse_url(text)?;
    if url.query().is_some() {
        return Err("has a query string, which would be exposed to every client; remove it".into());
    }
    let base_url = url.as_str().trim_end_matches('/');
    let path = url.path().trim_end_matches('/').to_ascii_lowercase();
    if route_prefix.is_empty() || path.ends_with(&format!("/{}", route_prefix.to_ascii_lowercase())) {
        Ok(base_url.to_owned())
    } else {
        Ok(format!("{base_url}/{route_prefix}"))
    }
}
