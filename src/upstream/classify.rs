//! Maps an error response to an `ErrorKind`: first by HTTP status, then by body and headers.

use http::{HeaderMap, StatusCode};

use super::{CallParams, rate_hints};
use crate::protocol::{
    Classification, ErrorBody, ErrorKind, QuotaDimension, UpstreamRequest, is_unsupported_operation,
    sanitize_for_log,
};

const RATE_LIMIT_CODES: &[&str] =
    &["ratelimitexceeded", "ratelimitreached", "ratelimiterror", "toomanyrequests"];
const NO_CAPACITY_CODES: &[&str] = &["nocapacity", "engineoverloaded", "resourceunavailable"];
const NO_CREDIT_CODES: &[&str] = &["insufficientquota", "billinghardlimitreached", "billingnotactive"];
const MODEL_NOT_FOUND_CODES: &[&str] = &["deploymentnotfound", "modelnotfound", "unknownmodel"];

pub struct ErrorClassifier<'a> {
    pub call: &'a CallParams<'a>,
    pub request: UpstreamRequest,
    pub status: StatusCode,
    pub headers: &'a HeaderMap,
    pub body: &'a ErrorBody,
    /// The rejected Entra token may only be outdated, so a retry with a new token can succeed.
    pub is_stale_token: bool,
}

/// The call's URL without user info or any query parameter other than `api-version`.
pub fn get_redacted_url(call: &CallParams<'_>) -> String {
    let url = call.build_url();
    let api_version = url
        .query()
        .into_iter()
        .flat_map(|query| query.split('&'))
        .find(|parameter| parameter.starts_with("api-version="));
    let query = api_version.map(|api_version| format!("?{api_version}")).unwrap_or_default();
    format!("{}{}{query}", url.origin().ascii_serialization(), url.path())
}

impl ErrorClassifier<'_> {
    pub fn classify(&self) -> Classification {
        if self.status.is_success() {
            let (error_kind, cause) = self.classify_status(self.infer_status());
            (error_kind, format!("{cause} (error in an HTTP {} response)", self.status.as_u16()))
        } else {
            let (error_kind, cause) = self.classify_status(self.status.as_u16());
            (error_kind, format!("{cause} (HTTP {})", self.status.as_u16()))
        }
    }

    /// The HTTP status that corresponds to an error in the body of a 2xx response.
    fn infer_status(&self) -> u16 {
        let has_any_code = |code_lists: &[&[&str]]| code_lists.iter().any(|codes| self.body.has_code(codes));
        match self.body.status {
            Some(status) => status,
            None if has_any_code(&[RATE_LIMIT_CODES, NO_CAPACITY_CODES, NO_CREDIT_CODES]) => 429,
            None if self.body.has_request_error_code() || self.body.has_code(MODEL_NOT_FOUND_CODES) => 400,
            None => 500,
        }
    }

    fn classify_status(&self, status: u16) -> Classification {
        let get_url = || get_redacted_url(self.call);
        let build_config_error = |cause: String| (ErrorKind::Misconfigured, cause);
        match status {
            300..400 => build_config_error(format!(
                "{} returned a redirect: set the endpoint to its target URL",
                get_url()
            )),
            401 if self.is_stale_token => (ErrorKind::StaleToken, "the Entra token was rejected".into()),
            401 if self.call.deployment.api_key.is_some() => {
                build_config_error(format!("{} rejected the API key: use this resource's key", get_url()))
            }
            401 => build_config_error(format!(
                "{} rejected a new Entra token: grant the identity the Cognitive Services OpenAI User role, \
                 and check the token scope",
                get_url()
            )),
            402 => build_no_credit_error(),
            404 if self.is_model_not_found() => self.build_not_found_error(),
            404 if let Some(classification) = self.classify_by_protocol(status) => classification,
            404 | 405 => (
                self.build_rejection(status),
                format!(
                    "{} was not found: check the endpoint and api-version, and any id in the request",
                    get_url()
                ),
            ),
            407 => build_config_error("the proxy requires authentication: check the proxy variables".into()),
            410 => build_config_error("the model is retired: deploy a current one".into()),
            429 => self.classify_throttling(),
            408 => (ErrorKind::Unavailable, "the service timed out".into()),
            409 | 424 | 499 => (ErrorKind::Unavailable, "the service failed".into()),
            400..500 => self.classify_rejection(status),
            _ => (ErrorKind::Unavailable, "the service failed".into()),
        }
    }

    fn is_model_not_found(&self) -> bool {
        let body = self.body;
        body.has_code(MODEL_NOT_FOUND_CODES)
            || (body.message_contains(&["model '", "model \"", "model `"])
                && body.message_contains(&["not found", "does not exist"]))
    }

    fn build_not_found_error(&self) -> Classification {
        let (url, name) =
            (get_redacted_url(self.call), sanitize_for_log(self.call.options.model).unwrap_or_default());
        let cause =
            format!("{url} has no deployment `{name}`: check the name; a new one takes up to 5 minutes");
        (ErrorKind::NoSuchDeployment, cause)
    }

    fn classify_throttling(&self) -> Classification {
        let body = self.body;
        let build_provisioned_full_error =
            || (ErrorKind::ProvisionedFull, "the provisioned deployment is fully utilized".into());
        let build_capacity_error = || (ErrorKind::Capacity, "the service has insufficient capacity".into());
        if body.has_code(NO_CREDIT_CODES) {
            build_no_credit_error()
        } else if self.call.deployment.provisioned {
            build_provisioned_full_error()
        } else if body.has_code(NO_CAPACITY_CODES)
            || body.message_contains(&["high demand", "peak load", "temporarily unable"])
        {
            build_capacity_error()
        } else if body.message_contains(&["request too large"]) {
            (ErrorKind::LargerThanQuota, "the request exceeds the deployment's total quota".into())
        } else if self.is_provisioned_response() {
            build_provisioned_full_error()
        } else if body.message_contains(&["capacity", "overloaded"])
            && !body.message_contains(&["rate limit"])
        {
            build_capacity_error()
        } else {
            let dimension = self.detect_dimension();
            let limit_name = match dimension {
                Some(QuotaDimension::Tokens) => "token rate limit",
                Some(QuotaDimension::Requests) => "request rate limit",
                None => "rate limit",
            };
            (ErrorKind::Quota(dimension), format!("the deployment's {limit_name} is reached"))
        }
    }

    fn header_contains(&self, name: &str, word: &str) -> bool {
        rate_hints::get_header(self.headers, name)
            .is_some_and(|value| value.to_ascii_lowercase().contains(word))
    }

    fn is_provisioned_response(&self) -> bool {
        // A Standard deployment's 429 may advertise provisioned throughput.
        let is_advertisement = self.body.message_contains(&["consider", "switch", "upgrade"]);
        (self.body.message_contains(&["provisioned"]) && !is_advertisement)
            || self.headers.contains_key("azure-openai-deployment-utilization")
            || self.header_contains("policy-id", "provisioned")
    }

    fn detect_dimension(&self) -> Option<QuotaDimension> {
        let body = self.body;
        let policy_contains =
            |word| self.header_contains("policy-id", word) || self.header_contains("x-ratelimit-type", word);
        let get_remaining = |name| rate_hints::parse_count_header(self.headers, name);
        let select_dimension = |is_tokens: bool, is_requests: bool| {
            is_tokens.then_some(QuotaDimension::Tokens).or(is_requests.then_some(QuotaDimension::Requests))
        };
        select_dimension(
            body.has_code(&["tokens"])
                || body.message_contains(&["token rate limit", "token limit", "tokens per"]),
            body.has_code(&["requests"])
                || body.message_contains(&["call rate limit", "request rate limit", "requests per"]),
        )
        .or_else(|| {
            select_dimension(policy_contains("token"), policy_contains("call") || policy_contains("request"))
        })
        .or_else(|| {
            select_dimension(
                get_remaining("x-ratelimit-remaining-tokens")
                    .is_some_and(|tokens| tokens < u64::from(self.call.options.output_limit.unwrap_or(1))),
                get_remaining("x-ratelimit-remaining-requests") == Some(0),
            )
        })
    }

    fn classify_by_protocol(&self, status: u16) -> Option<Classification> {
        self.call.api.get_protocol().classify_error(status, self.body, self.request, &self.call.options)
    }

    fn classify_rejection(&self, status: u16) -> Classification {
        let (body, protocol) = (self.body, self.call.api.get_protocol());
        let (is_forbidden, has_parameter_error) = (status == StatusCode::FORBIDDEN, body.names_parameter());
        if body.is_content_filtered() {
            (ErrorKind::ContentFiltered, "the content filter rejected the prompt".into())
        } else if body.has_code(NO_CREDIT_CODES) {
            build_no_credit_error()
        } else if body.has_code(MODEL_NOT_FOUND_CODES) {
            self.build_not_found_error()
        } else if let Some(wrapped_status) =
            body.find_wrapped_status().filter(|_| status == 400 && !has_parameter_error)
        {
            (
                ErrorKind::Downstream,
                format!("a service that the deployment called for this request returned {wrapped_status}"),
            )
        } else if let Some(classification) = self.classify_by_protocol(status) {
            classification
        } else if body.is_context_exceeded() {
            let cause = "the prompt and the output token limit exceed the model's context length";
            (ErrorKind::ContextExceeded, cause.into())
        } else if is_unsupported_operation(body.code.as_deref()) {
            let path = protocol.get_path();
            (
                self.build_rejection(status),
                format!("the deployment's model does not support {path}: use one that does"),
            )
        } else if has_parameter_error && !is_forbidden {
            (ErrorKind::InvalidParameter, "the service rejected a request parameter".into())
        } else {
            let cause = if is_forbidden {
                format!(
                    "{} denied access: check its firewall, role assignments and gateway policies",
                    get_redacted_url(self.call)
                )
            } else {
                "the service rejected the request".into()
            };
            (self.build_rejection(status), cause)
        }
    }

    fn build_rejection(&self, status: u16) -> ErrorKind {
        ErrorKind::Rejected { signature: self.body.compute_signature(status) }
    }
}

fn build_no_credit_error() -> Classification {
    (ErrorKind::Misconfigured, "the account has no remaining credit, so retries cannot succeed".into())
}
