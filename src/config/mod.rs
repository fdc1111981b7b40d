//! Validated settings from the environment and host.json.

mod deployments;
mod duration;
mod endpoint;
mod host;
mod identity;
mod json;
mod keys;
mod load;
mod names;
mod resolve;
mod storage;
#[cfg(test)]
mod tests;
mod timeouts;
mod vars;

use std::time::Duration;

use http::HeaderName;
use secrecy::SecretString;
use url::Url;

pub use self::identity::create_credential;
pub use deployments::NO_DEPLOYMENT_ERROR;
pub use duration::{format_duration, parse_duration};
pub use endpoint::Endpoint;
pub(crate) use endpoint::parse_url;
pub use host::{FunctionTimeout, HOST_JSON, HostConfig, QueueOptions};
pub use json::{get_member, parse_json};
pub use load::load_local_vars;
pub use names::SETTING_NAMES;
pub use timeouts::{HTTP_IDLE_TIMEOUT, MAX_DEADLINE};
pub(crate) use vars::trim_value;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    /// Under the Functions host: its host.json bounds time and concurrency, and storage is required.
    Hosted,
    /// Without a host: `./local.settings.json` supplies variables that the environment does not set.
    Standalone,
}

/// Always usable: an invalid value is replaced by its default and reported in `validation_errors`.
#[derive(Clone, Debug)]
pub struct Settings {
    /// Sorted by label.
    pub deployments: Vec<Deployment>,
    pub clients: Vec<Client>,
    /// Authorizes the `ops` routes under `serve`. The Functions host uses function keys instead.
    pub admin_key: Option<SecretString>,
    pub webhook: Option<Webhook>,
    /// The base of status URLs, route prefix included, with no trailing slash.
    pub public_url: Option<String>,
    /// host.json's `routePrefix`, without leading or trailing slashes.
    pub route_prefix: String,
    /// `WEBSITE_HOSTNAME`, the final fallback for status URLs.
    pub website_hostname: Option<String>,
    pub right_size: bool,
    pub limits: Limits,
    pub timeouts: Timeouts,
    /// `AzureWebJobsStorage`. Required only under the Functions host.
    pub storage: Option<Storage>,
    pub identity: Identity,
    pub host: HostConfig,
    /// Each error names the setting and the fix, and contains no secret.
    pub validation_errors: Vec<String>,
}

#[derive(Clone, Debug)]
pub struct Deployment {
    /// Lower case; `default` for the `AZURE_OPENAI_*` settings.
    pub label: String,
    pub endpoint: Endpoint,
    /// `None`: authenticate with an Entra token.
    pub api_key: Option<SecretString>,
    /// The header for `api_key`. `None`: the endpoint's default header.
    pub api_key_header: Option<HeaderName>,
    pub token_scope: String,
    /// The upstream deployment name. `None`: use the request's `model`.
    pub name: Option<String>,
    /// The model name that clients request; defaults to `name`. `None` matches any model.
    pub model: Option<String>,
    /// Models whose jobs may use this deployment, marked as degraded, after `Timeouts::fallback_after`.
    pub fallback_for: Vec<String>,
    pub priority: u32,
    /// At least 1.
    pub weight: u32,
    pub tpm: Option<u64>,
    pub rpm: Option<u64>,
    /// Deployments that name the same group share one quota.
    pub quota_group: Option<String>,
    pub provisioned: bool,
    /// The output token limit to add to a request that has none.
    pub default_output_limit: Option<u32>,
    /// The maximum number of calls in progress, across instances.
    pub max_concurrency: Option<u32>,
    pub streaming: bool,
    /// Every stored Responses call uses the service's background mode.
    pub background: bool,
}

#[derive(Clone, Debug)]
pub struct Client {
    /// Lower case.
    pub name: String,
    pub key: SecretString,
}

#[derive(Clone, Debug)]
pub struct Webhook {
    pub url: Url,
    /// The decoded signing key.
    pub secret: secrecy::SecretSlice<u8>,
}

#[derive(Clone, Debug)]
pub struct Limits {
    pub max_request_bytes: usize,
    /// The maximum output token limit that a client may request.
    pub max_output_tokens: u32,
    pub max_attempts: u32,
    /// Per queue function and instance.
    pub max_concurrent_jobs: usize,
    /// The maximum number of open long polls and streams per instance.
    pub max_waiting_requests: usize,
}

impl Limits {
    /// The part of `max_waiting_requests` that bulk jobs cannot use.
    pub fn count_reserved_waiting_requests(&self) -> usize {
        self.max_waiting_requests / 3
    }
}

/// Fitted to `functionTimeout`: `inline_wait + attempt` leaves time in `invocation` to store the outcome.
#[derive(Clone, Debug)]
pub struct Timeouts {
    /// The maximum duration of an invocation; less than `functionTimeout` by a safety margin.
    pub invocation: Duration,
    /// The maximum duration of one model call, from its start to its last token.
    pub attempt: Duration,
    /// The maximum wait within an invocation. A job that must wait longer is requeued.
    pub inline_wait: Duration,
    pub connect: Duration,
    pub between_tokens: Duration,
    /// The maximum delay of an HTTP response; less than 230 s by a margin, and at most `invocation`.
    pub http_wait: Duration,
    pub deadline: Duration,
    pub bulk_deadline: Duration,
    /// How long a job in a terminal state is retained.
    pub retention: Duration,
    /// Replaces `retention` for a stored response of the Responses API.
    pub response_retention: Duration,
    pub fallback_after: Duration,
    /// How long a call on the OpenAI routes may wait to start.
    pub start_within: Duration,
    /// How long `serve` lets calls in progress run after SIGTERM.
    pub shutdown: Duration,
}

#[derive(Clone, Debug)]
pub struct Storage {
    pub blob_endpoint: Url,
    pub queue_endpoint: Url,
    pub auth: StorageAuth,
    /// Whether the host expects queue messages in base64 (`messageEncoding`).
    pub base64_messages: bool,
}

#[derive(Clone, Debug)]
pub enum StorageAuth {
    SharedKey {
        account: String,
        key: SecretString,
    },
    /// A query string, with no leading `?`.
    Sas(SecretString),
    Identity(Identity),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Identity {
    /// Only when `IDENTITY_ENDPOINT` and `IDENTITY_HEADER` are both set.
    Managed { client_id: Option<String> },
    /// `az login`.
    DeveloperTools,
}
